"""Records the pickles in window-0.2.0/, with the expected contents of each.

It needs release 0.2.0 (commit 8039d2a), and uses that release's private names:

    PYTHONPATH=CHECKOUT/core python tests/core/samples/record_window_pickles.py
"""

import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np

from mfi_core import Window

OUTPUT_DIRECTORY = Path(__file__).with_name("window-0.2.0")
LABELS = ["tea", "café", "a label of more than seven bytes", "茶", *(f"i{n}" for n in range(20))]


def generate_baskets(seed, basket_count):
    """Returns sorted baskets of skewed items, including empty and duplicate baskets."""
    rng = random.Random(seed)
    weights = [1 / (rank + 1) for rank in range(len(LABELS))]
    return [
        sorted(set(rng.choices(LABELS, weights, k=rng.randint(0, 5)))) for _ in range(basket_count)
    ]


def build_window(size, basket_count, order="frequency"):
    """Returns a window filled in batches of 7, and its baskets, oldest first."""
    window = Window(size, order)
    baskets = generate_baskets(f"{size} {basket_count} {order}", basket_count)
    for batch in itertools.batched(baskets, 7, strict=False):
        window.extend(list(batch))
    return window, baskets[-size:] if size else baskets


def build_after_evict_and_retain():
    window, baskets = build_window(40, 90)
    window.evict(5)
    keep = [index % 3 != 1 for index in range(35)]
    window.retain(keep)
    return window, list(itertools.compress(baskets[5:], keep))


def build_lexicographic():
    window, baskets = build_window(40, 90, "lexicographic")
    # Mining rebuilds the tree in lexicographic order, and the next basket invalidates that order.
    window.mine(min_count=2)
    window.extend([["0 sorts first", "tea"]])
    return window, [*baskets[1:], ["0 sorts first", "tea"]]


def build_with_incremental_counts():
    window, baskets = build_window(60, 60)
    window.record_full_mine(window.mine(min_count=4), seconds=3600)
    new_baskets = generate_baskets(0, 3)
    for basket in new_baskets[:2]:
        window.extend([basket])
        assert window.mine(min_count=4, max_mining_time=None).search_nodes == 0
    # The counts have not processed this basket yet.
    window.extend(new_baskets[2:])
    assert window.incremental_bytes > 0
    return window, baskets[3:] + new_baskets


def record_samples():
    samples = {
        **{f"sliding-protocol-{n}": (*build_window(40, 90), n) for n in (0, 2, 4, 5)},
        "partly-filled": (*build_window(40, 25), 5),
        "numpy-integer-size": (*build_window(np.int64(10), 25), 4),
        "after-evict-and-retain": (*build_after_evict_and_retain(), 4),
        "landmark": (*build_window(None, 60), 5),
        "lexicographic": (*build_lexicographic(), 3),
        "empty-sliding": (*build_window(40, 0), 5),
        "empty-landmark": (*build_window(None, 0), 2),
        "incremental-counts": (*build_with_incremental_counts(), 5),
    }
    lines = []
    for name, (window, baskets, protocol) in samples.items():
        assert len(window) == len(baskets)
        (OUTPUT_DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(window, protocol))
        expected = {"name": name, "size": window.size, "order": window.order, "baskets": baskets}
        lines.append(json.dumps(expected, default=int) + "\n")
    (OUTPUT_DIRECTORY / "expected.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    record_samples()
