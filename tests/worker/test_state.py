"""The stored samples of each state format, and seeded corruption of them."""

import base64
import random

import msgspec
import numpy as np
import pytest

from mfi_core import TrendState
from mfi_worker.config import Settings
from mfi_worker.mining.changes import ChangeTracker
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.model.errors import CorruptStateError, FatalError
from mfi_worker.model.published import PublishedTrends
from mfi_worker.state import changelog
from mfi_worker.state.changelog import Changelog
from mfi_worker.state.columns import pack_integers, unpack_records
from mfi_worker.state.migrations import format_2
from mfi_worker.state.replay import DECODERS
from mfi_worker.state.schema import FORMAT_VERSION, AppliedBatch
from mfi_worker.stream.micro_batch import BatchTotals, MicroBatch
from mfi_worker.stream.pipeline import Pipeline
from tests.worker import state_sample
from tests.worker.timeline import (
    Record,
    StateTopic,
    Timeline,
    format_baskets,
    get_window_info,
    mine_firings,
)

FORMAT_VERSIONS = range(1, FORMAT_VERSION + 1)
CASES = {
    case_id: case
    for version in FORMAT_VERSIONS
    for case_id, case in state_sample.load_cases(f"format_{version}").items()
}
KILLED_CASES = state_sample.load_cases("format_1_killed")
MUTATION_COUNT = 150
REPLACEMENT_VALUES = [
    *(None, True, 1.5, [], [0], {}),
    *(0, 1, 2, 8, -1, 999, 2**40, 2**59, 2**62, -(2**60), -(2**62), 2**64 - 1),
    *("", "x", "ms", "baskets", "landmark"),
    *(b"", b"\0", b"\xff" * 8),
]

parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def load_topic(records):
    state_topic = StateTopic()
    state_topic.records = dict(records)
    return state_topic


def restore_case(case, records=None):
    """Restores the case's records, or else `records`, under the case's settings."""
    state_topic = load_topic(case["records"] if records is None else records)
    return state_topic.restore_state(Settings(**case["settings"]))


def read_payloads(case):
    """Returns the case's format version and the payloads of its entries."""
    entries = list(Changelog(0).read_entries(dict(case["records"])))
    return entries[0].format_version, [entry.payload for entry in entries]


def build_topic(version, payloads):
    """Returns a state topic that holds `payloads` in format `version`, under valid checksums."""
    state_topic = StateTopic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changelog, "FORMAT_VERSION", version)
        records = list(state_topic.changelog.write_entries(payloads, max_record_bytes=1 << 20))
    state_topic.commit_records(records)
    return state_topic


def restore_change_tracker(case, restored):
    tracker = ChangeTracker(case["settings"]["changes_topic"], case["settings"]["changes_after"])
    tracker.restore(restored.published, {state.key for state in restored.pipeline.keyed_states})
    return tracker


@parametrize_cases
def test_a_stored_sample_continues_with_the_expected_results(case):
    restored = restore_case(case)
    tracker = restore_change_tracker(case, restored)
    settings = Settings(**case["settings"])
    results = state_sample.apply_batches(restored.pipeline, settings, case["steps"])
    assert results
    assert state_sample.convert_to_json(results) == case["results"]
    assert sorted(state_sample.compute_change_records(tracker, results), key=str) == case["changes"]


@parametrize_cases
@pytest.mark.parametrize("finishes_upload", [False, True])
def test_a_stored_sample_continues_its_journal_in_the_current_format(case, finishes_upload):
    """The task restarts after every micro-batch, each time with a new snapshot half uploaded."""
    timeline = Timeline(**case["settings"])
    state_topic = load_topic(case["records"])
    timeline.state_topic = state_topic
    for clock_ms, rows in case["steps"]:
        timeline.restart_task(defers_snapshot=True)
        state_topic.begin_snapshot(timeline.pipeline.take_snapshot())
        state_topic.upload_parts(max_bytes=0)
        timeline.apply_batch(clock_ms, [Record(*row) for row in rows])
        if finishes_upload and clock_ms == case["steps"][1][0]:
            state_topic.upload_parts()
    assert state_sample.convert_to_json(timeline.results) == case["results"]
    sample_version, _ = read_payloads(case)
    versions = {value[3] for value in state_topic.records.values()}
    assert versions == {FORMAT_VERSION, FORMAT_VERSION if finishes_upload else sample_version}
    restored = state_topic.restore_state(timeline.settings)
    assert restored.snapshot_policy.is_due == (versions != {FORMAT_VERSION})


def convert_binary_key(stored_key):
    """Returns today's name of a one-byte Java Long, which 0.1.0 stored as text or as `\\xNN`."""
    value = ord(stored_key[-1]) if stored_key[-3] == "\0" else int(stored_key[-2:], 16)
    return f"0x{value:016x}"


@pytest.mark.parametrize("case", KILLED_CASES.values(), ids=KILLED_CASES)
def test_the_state_of_a_killed_worker_is_restored_completely(case):
    restored = restore_case(case)
    pipeline = restored.pipeline
    windows = []
    for state in pipeline.keyed_states:
        remine = state.get_remine_input().firing
        windows.append(
            [
                state.key,
                state.metadata.sequence,
                state.metadata.remine_sequence,
                format_baskets(state.get_window_view().read_batches()),
                format_baskets(remine.contents.read_batches()),
                get_window_info(remine)[:5],
            ]
        )
    expected_windows = case["windows"]
    tracker = restore_change_tracker(case, restored)
    if case["name"] == "by binary key":
        expected_windows = [[convert_binary_key(key), *fields] for key, *fields in expected_windows]
        tombstones = tracker.remove_orphaned_keys()
    else:
        assert tracker.remove_orphaned_keys() == []
        tombstones = [
            change for state in pipeline.keyed_states for change in tracker.remove_key(state.key)
        ]
    assert msgspec.json.encode(windows) == msgspec.json.encode(expected_windows)
    assert sorted(key.decode() for key, *_ in tombstones) == case["changes"]
    offsets = {str(partition): offset for partition, offset in pipeline.offsets.items()}
    assert offsets == case["positions"]
    assert restored.snapshot_policy.is_due


@pytest.mark.parametrize(
    "case", [case for case in KILLED_CASES.values() if case["steps"]], ids=lambda case: case["name"]
)
def test_a_batch_of_format_1_gives_its_original_results(case):
    """The sample has further journal entries, with the results that 0.1.0 gave for them."""
    version, payloads = read_payloads(case)
    snapshot, *entries = DECODERS[version]([*payloads, *map(base64.b64decode, case["steps"])])
    pipeline = Pipeline(snapshot.config, snapshot)
    trees = FPTreeCache(pipeline.config)
    results_by_batch = [
        mine_firings(pipeline.apply(entry.batch).firings, trees)
        for entry in entries
        if isinstance(entry, AppliedBatch)
    ]
    results = [result for batch in results_by_batch[-len(case["steps"]) :] for result in batch]
    expected = sorted(case["results"], key=lambda result: result[0] or "")
    assert state_sample.convert_to_json(results) == expected


def mutate_bytes(rng, data):
    """Returns `data` truncated, or with one byte inserted or replaced."""
    index = rng.randrange(len(data) + 1)
    changed = data[:index] + rng.randbytes(1) + data[index + rng.randrange(2) :]
    return rng.choice([data[:index], changed])


@parametrize_cases
def test_any_corruption_of_a_record_is_rejected(case):
    rng = random.Random(case["name"])
    # A restore does not read the parts of an unfinished snapshot.
    unread_records = dict(case["records"])
    list(Changelog(0).read_entries(unread_records))
    keys = sorted(case["records"].keys() - unread_records.keys())
    assert len(unread_records) == (read_payloads(case)[0] >= 3)
    for _ in range(60):
        records = dict(case["records"])
        key, other_key = rng.sample(keys, 2)
        value = rng.choice([None, records[other_key], *[mutate_bytes(rng, records[key])] * 4])
        if value != records.pop(key):
            with pytest.raises(FatalError, match="mfi reset"):
                restore_case(case, records if value is None else records | {key: value})


def walk_elements(node):
    """Yields `(container, index)` for every element in a tree of lists and dicts."""
    if isinstance(node, list | dict):
        for index in node if isinstance(node, dict) else range(len(node)):
            yield node, index
            yield from walk_elements(node[index])


def mutate_payloads(rng, payloads):
    if rng.random() < 0.1:
        index = rng.randrange(len(payloads))
        return [*payloads[:index], mutate_bytes(rng, payloads[index]), *payloads[index + 1 :]]
    documents = list(map(msgspec.msgpack.decode, payloads))
    (container, index), (source, source_index) = rng.sample(list(walk_elements(documents)), 2)
    old_value = container[index]
    mutation = rng.randrange(6)
    if mutation == 0:
        del container[index]
    elif mutation == 1:
        container[index] = msgspec.Raw(msgspec.msgpack.encode(source[source_index]))
    elif mutation < 4 and type(old_value) is int:
        container[index] = old_value + rng.choice([-1, 1, -1000, 10**9, -(10**12)])
    elif mutation < 4 and isinstance(old_value, bytes):
        container[index] = mutate_bytes(rng, old_value)
    elif mutation < 4 and isinstance(old_value, list):
        container[index] = old_value + old_value[-1:]
    else:
        container[index] = rng.choice(REPLACEMENT_VALUES)
    return list(map(msgspec.msgpack.encode, documents))


@parametrize_cases
def test_a_mutated_entry_with_a_valid_checksum_is_rejected_or_usable(case):
    rng = random.Random(case["name"])
    rejected_count = 0
    settings = Settings(**case["settings"])
    version, payloads = read_payloads(case)
    for _ in range(MUTATION_COUNT):
        state_topic = build_topic(version, mutate_payloads(rng, payloads))
        try:
            pipeline = state_topic.restore_state(settings).pipeline
        except FatalError as error:
            rejected_count += 1
            assert "mfi reset" in str(error)
        else:
            state_sample.apply_batches(pipeline, settings, case["steps"][-1:])
            state_topic.write_snapshot(pipeline.take_snapshot())
            state_topic.restore_state(settings)
    assert MUTATION_COUNT // 2 < rejected_count < MUTATION_COUNT


def test_the_error_for_a_newer_format_names_its_version():
    case = CASES[f"format_{FORMAT_VERSION} count"]
    header = b"MFI" + bytes([FORMAT_VERSION + 1])
    with pytest.raises(FatalError, match=f"format {FORMAT_VERSION + 1}, from a newer version"):
        restore_case(case, {key: header + value[4:] for key, value in case["records"].items()})


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_an_unknown_field_is_rejected(version):
    case = CASES[f"format_{version} count"]
    _, (snapshot, *_) = read_payloads(case)
    payload = msgspec.msgpack.encode(msgspec.msgpack.decode(snapshot) | {"extra": 1})
    with pytest.raises(CorruptStateError, match="unknown field `extra`"):
        restore_case(case, build_topic(version, [payload]).records)


def test_a_changelog_must_start_with_a_snapshot():
    state_topic = StateTopic()
    state_topic.append_entries(AppliedBatch(MicroBatch(0), None))
    with pytest.raises(CorruptStateError, match="snapshot"):
        state_topic.restore_state(Settings())


def test_a_replay_with_other_totals_is_rejected():
    timeline = Timeline(window=2)
    totals = BatchTotals(0, 0, [(None, 1)], [])
    timeline.state_topic.append_entries(AppliedBatch(MicroBatch(0), totals))
    with pytest.raises(CorruptStateError, match="totals and sequence numbers"):
        timeline.restart_task()


def remove_segments(snapshot):
    snapshot.segments = []


def repeat_segment(snapshot):
    snapshot.segments.append(snapshot.segments[-1])


def overflow_basket_id_difference(snapshot):
    [segment] = snapshot.segments
    segment.sparse_ids = segment.basket_ids.copy()
    segment.sparse_ids[-1] = np.iinfo(np.int64).min
    snapshot.keys[0].window = segment.sparse_ids[-1:]


def repeat_basket_in_window(snapshot):
    snapshot.keys[0].window = snapshot.keys[0].window[[0, 0]]


def share_basket_with_baseline(snapshot):
    snapshot.keys[0].baseline = snapshot.keys[0].window[:1]


@pytest.mark.parametrize(
    "corrupt_snapshot",
    [
        remove_segments,
        repeat_segment,
        overflow_basket_id_difference,
        repeat_basket_in_window,
        share_basket_with_baseline,
    ],
)
def test_inconsistent_basket_ids_are_rejected(corrupt_snapshot):
    timeline = Timeline(window=3, slide=1, trends_topic="trends")
    timeline.send_records("a b c d e")
    snapshot = timeline.pipeline.take_snapshot()
    corrupt_snapshot(snapshot)
    timeline.state_topic.write_snapshot(snapshot)
    with pytest.raises(CorruptStateError):
        timeline.restart_task()


def build_pooled_snapshot():
    """Returns a format 2 snapshot, as a document, in which one window's chunk is pooled."""
    _, (payload, *_) = read_payloads(CASES["format_2 keyed"])
    stored = msgspec.msgpack.decode(payload, type=format_2.StoredSnapshot)
    window = stored.keys[-1].window
    sizes = pack_integers(np.array([len(unpack_records(window[0]))]))
    stored.pooled_chunks = [(window[0], sizes)]
    window[0] = None
    return msgspec.msgpack.decode(msgspec.msgpack.encode(stored))


@pytest.mark.parametrize(
    "corrupt_document",
    [
        lambda document: document["pooled"].clear(),
        lambda document: document["lanes"].pop(),
        lambda document: document["pooled"][0][1].__setitem__(0, 3),
    ],
    ids=["missing pool", "missing window", "wrong sizes"],
)
def test_a_format_2_pool_that_does_not_match_its_windows_is_rejected(corrupt_document):
    case = CASES["format_2 keyed"]

    def restore_windows(payload):
        pipeline = restore_case(case, build_topic(2, [payload]).records).pipeline
        views = [state.get_window_view() for state in pipeline.keyed_states]
        return [format_baskets(view.read_batches()) for view in views]

    _, (unpooled_payload, *_) = read_payloads(case)
    document = build_pooled_snapshot()
    assert restore_windows(msgspec.msgpack.encode(document)) == restore_windows(unpooled_payload)
    corrupt_document(document)
    with pytest.raises(CorruptStateError, match="pool"):
        restore_windows(msgspec.msgpack.encode(document))


def test_a_snapshot_stays_as_small_as_the_window():
    timeline = Timeline(window=20)
    sizes = []
    for first_code_point in range(0x4E00, 0x4E00 + 240, 20):
        timeline.send_records(" ".join(chr(first_code_point + index) for index in range(20)))
        timeline.write_snapshot()
        sizes.append(sum(map(len, timeline.state_topic.records.values())))
    assert max(sizes) < 1.5 * sizes[0]


@pytest.mark.parametrize("version", FORMAT_VERSIONS[1:])
def test_a_stored_sample_keeps_its_baseline(version):
    [key_snapshot] = restore_case(CASES[f"format_{version} baseline"]).pipeline.take_snapshot().keys
    assert len(key_snapshot.baseline) == 5


@pytest.mark.parametrize("version", FORMAT_VERSIONS[1:])
def test_the_stored_form_of_trend_states_is_unchanged(version):
    stored = {"type": "trends", "topic": "t", "windows": [["x", [[["a", "b"], 1, True, 0.5, 9]]]]}
    state = TrendState(direction=1, is_ongoing=True, extreme_support=0.5, rise_end_position=9)
    expected = PublishedTrends("t", [("x", [(("a", "b"), *state)])])
    assert list(DECODERS[version]([msgspec.msgpack.encode(stored)])) == [expected]
