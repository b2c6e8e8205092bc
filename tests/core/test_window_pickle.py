"""Pickling and copying a `Window`, and loading the pickles of release 0.2.0."""

import collections
import copy
import json
import pickle
import pickletools
import random
from pathlib import Path

import numpy as np
import pytest

from mfi_core import Baskets, Window
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.oracle import get_itemset_counts

SAMPLE_DIRECTORY = Path(__file__).parent / "samples" / "window-0.2.0"
SAMPLES = list(map(json.loads, (SAMPLE_DIRECTORY / "expected.jsonl").read_text().splitlines()))
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def assert_window_contains(window, baskets):
    assert len(window) == len(baskets)
    assert sorted(map(sorted, window.get_baskets())) == sorted(sorted(set(row)) for row in baskets)
    assert get_itemset_counts(window.mine(min_count=2)) == oracle.mine_maximal(baskets, 2)


def assert_window_continues(window, baskets):
    """Checks the contents, then replaces them one basket at a time to check the eviction order."""
    assert_window_contains(window, baskets)
    for basket in generate_short_baskets(random.Random(0), (window.size or 0) + 3, 10):
        window.extend([basket])
        baskets = [*baskets, basket][-(window.size or 10**9) :]
        assert_window_contains(window, baskets)


def write_pickle(directory, value, protocol=None):
    path = directory / "window.pickle"
    path.write_bytes(pickle.dumps(value, protocol))
    return path


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["name"])
def test_load_opens_a_pickle_of_release_0_2_0(sample):
    window = Window.load(SAMPLE_DIRECTORY / f"{sample['name']}.pickle")
    assert (window.size, window.order) == (sample["size"], sample["order"])
    assert_window_continues(window, sample["baskets"])


def test_load_opens_a_pickle_of_format_version_1():
    window = Window.load(str(SAMPLE_DIRECTORY.with_name("window-version-1.pickle")))
    assert (window.size, window.order) == (4, "lexicographic")
    assert_window_continues(window, [["tea", "café"], [], ["jam"], ["tea", "café"]])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("basket_count", [0, 12, 70])
@pytest.mark.parametrize(
    ("size", "order"), [(20, "frequency"), (np.int64(20), "lexicographic"), (None, "frequency")]
)
def test_a_window_survives_a_round_trip(tmp_path, size, order, basket_count, protocol):
    baskets = generate_short_baskets(random.Random(basket_count), basket_count, 30)
    window = Window(size, order)
    for basket in baskets:
        window.extend([basket])
    path = write_pickle(tmp_path, window, protocol)
    for restored in (Window.load(path), pickle.loads(path.read_bytes())):
        assert (type(restored), restored.size, restored.order) == (Window, size, order)
        assert_window_continues(restored, baskets[-(size or 10**9) :])


def test_a_landmark_keeps_weights_of_more_than_32_bits():
    window = Window()
    window.extend_distinct(Baskets.of([["a", "b"], []]), np.array([1 << 40, 3]))
    restored = pickle.loads(pickle.dumps(window))
    assert len(restored) == (1 << 40) + 3
    assert get_itemset_counts(restored.mine(min_count=1)) == [(("a", "b"), 1 << 40)]


@pytest.mark.parametrize("size", [5, None])
def test_a_pickle_names_only_the_public_class(size):
    window = Window(size)
    window.extend([["a", "b"], ["a"]])
    operations = pickletools.genops(pickle.dumps(window, 3))
    names = [argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"]
    assert names == ["mfi_core Window"]


@pytest.mark.parametrize("copy_window", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent_and_keeps_the_incremental_counts(copy_window):
    baskets = generate_short_baskets(random.Random(1), 41, 10)
    window = Window(40)
    window.extend(baskets[:40])
    window.record_full_mine(window.mine(min_count=2), seconds=3600)
    window.extend(baskets[40:])
    window.mine(min_count=2, max_mining_time=None)
    duplicate = copy_window(window)
    assert duplicate.incremental_bytes == window.incremental_bytes > 0
    assert_window_continues(duplicate, baskets[1:])
    assert_window_continues(window, baskets[1:])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"size": 3}, "another type of object"),
        ([Window(3)], "another type of object"),
        (np.arange(3), "another type of object"),
        (collections.Counter("ab"), "it refers to collections.Counter"),
    ],
)
def test_load_rejects_a_pickle_of_another_type(tmp_path, value, message):
    with pytest.raises(ValueError, match=rf"cannot load a Window from .*window\.pickle.*{message}"):
        Window.load(write_pickle(tmp_path, value))


def test_load_rejects_other_and_truncated_files(tmp_path):
    path = tmp_path / "window.pickle"
    sample = (SAMPLE_DIRECTORY / "sliding-protocol-5.pickle").read_bytes()
    for content in (b"", b"tea,jam\n", sample[:-100], pickle.dumps(Window(3))[:-10]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a pickled Window"):
            Window.load(path)
    path.write_bytes(sample.replace(b"_tidlist", b"_unknown"))
    with pytest.raises(ValueError, match=r"corrupt or older than 0\.2\.0"):
        Window.load(path)
    with pytest.raises(FileNotFoundError):
        Window.load(tmp_path / "missing.pickle")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 2}, "format version 2, but this release of mfi-stream reads version 1"),
        ({"items": None}, "missing or invalid field"),
        ({"size": 0}, "size must be at least 1"),
        ({"labels": []}, "label"),
    ],
)
def test_load_rejects_an_invalid_state(tmp_path, monkeypatch, overrides, message):
    window = Window(3)
    window.extend([["a"]])
    state = window.__getstate__() | overrides
    monkeypatch.setattr(Window, "__getstate__", lambda _: state)
    with pytest.raises(ValueError, match=message):
        Window.load(write_pickle(tmp_path, window))
