"""Frequent-item projections: baskets reduced to their frequent items, renumbered by frequency."""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import ABSENT, Int64Array, UInt32Array, invert_indices, sort_descending
from mfi_core.baskets import Baskets
from mfi_core.dictionary import StringArray
from mfi_core.jit.intrinsics import PADDING
from mfi_core.jit.kernel import kernel
from mfi_core.thresholds import compute_min_count

WORD_BITS = 64
"""An itemset over at most this many items is one machine word."""


class WeightedRows(NamedTuple):
    """Rows of item ids, where row `i` occurs `weights[i]` times. Item 0 is the most frequent.

    A row lists its items from `WORD_BITS` up in descending order, then the others in any order.
    `items` ends in `PADDING` unused elements.
    """

    starts: Int64Array
    items: UInt32Array
    weights: Int64Array


class Projection(NamedTuple):
    """The input of FpMFI-DS. `labels` and `supports` are those of the frequent items, by id."""

    rows: WeightedRows
    labels: StringArray
    supports: Int64Array
    basket_count: int
    """The number of baskets, including those without a frequent item."""
    min_count: int

    def with_min_count(self, min_count: int) -> Projection:
        """Returns the projection of the same baskets at an equal or higher `min_count`."""
        if min_count == self.min_count:
            return self
        if min_count < self.min_count:
            raise ValueError(
                f"a projection made at min_count {self.min_count} lacks the items "
                f"that are frequent at {min_count}"
            )
        return _build_projection(
            self.rows, self.labels, self.supports, self.basket_count, min_count
        )


def build_f_list(counts: Int64Array, min_count: int) -> Int64Array:
    """Returns the F-list: the ids with a count of at least `min_count`, most frequent first."""
    frequent_ids = np.flatnonzero(counts >= min_count)
    return frequent_ids[np.argsort(-counts[frequent_ids], kind="stable")]


def project(baskets: Baskets, min_count: int) -> Projection:
    """Returns the equivalent of `Window.snapshot`, directly from `baskets`."""
    rows = WeightedRows(baskets.starts, baskets.items, np.ones(len(baskets), np.int64))
    return _build_projection(rows, baskets.labels, baskets.count_items(), len(baskets), min_count)


def _build_projection(
    source: WeightedRows, labels: StringArray, counts: Int64Array, basket_count: int, min_count: int
) -> Projection:
    f_list = build_f_list(counts, compute_min_count(basket_count, None, min_count))
    capacity = min(len(source.items), int(counts[f_list].sum(dtype=np.float64)))
    target = WeightedRows(
        np.empty_like(source.starts),
        np.empty(capacity + PADDING, np.uint32),
        np.empty_like(source.weights),
    )
    scratch = np.empty(len(f_list) + PADDING, np.uint32)
    row_count = _project_rows(source, invert_indices(f_list, len(counts)), target, scratch)
    rows = WeightedRows(target.starts[: row_count + 1], target.items, target.weights[:row_count])
    return Projection(rows, labels.take(f_list), counts[f_list], basket_count, min_count)


@kernel
def _project_rows(
    source: WeightedRows, id_map: UInt32Array, target: WeightedRows, scratch: UInt32Array
) -> int:
    """Maps `source` through `id_map` into `target`, dropping empty rows. Returns the row count."""
    starts, items, weights = source
    needs_sorting = len(scratch) - PADDING > WORD_BITS
    row_count = 0
    end = 0
    target.starts[0] = 0
    for row in range(len(starts) - 1):
        size = 0
        if needs_sorting:
            for index in range(starts[row], starts[row + 1]):
                item = id_map[items[np.uint64(index)]]
                scratch[np.uint64(size)] = item
                size += item != ABSENT
            sort_descending(scratch, size, target.items, end)
        else:
            for index in range(starts[row], starts[row + 1]):
                item = id_map[items[np.uint64(index)]]
                target.items[np.uint64(end + size)] = item
                size += item != ABSENT
        end += size
        target.weights[row_count] = weights[row]
        row_count += size > 0
        target.starts[row_count] = end
    return row_count
