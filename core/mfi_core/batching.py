"""Mines many small databases in one search, to amortize the fixed cost of a search.

Each database gets its own item ids, so no itemset spans two databases, and the combined result is
the union of their results. Each label is prefixed with a tag that encodes its database's index.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import CsrArray, Int64Array, UInt32Array, starts_from_sizes
from mfi_core.baskets import Baskets
from mfi_core.dictionary import StringArray
from mfi_core.formatting import serialize_itemsets, sort_labels
from mfi_core.jit.kernel import kernel
from mfi_core.results import ItemsetArrays, Itemsets

_TAG_SHIFTS = np.array([14, 7, 0])
"""Each byte of a tag holds 7 bits of the index, so that a tagged label is valid UTF-8."""
_TAG_BYTES = len(_TAG_SHIFTS)
_MAX_DATABASES = (1 << 7 * _TAG_BYTES) - 1


class BatchedDatabases:
    """Database `i` is `baskets[first_rows[i] : first_rows[i] + sizes[i]]`.

    >>> from mfi_core import mine
    >>> baskets = Baskets.of([["a", "b"], ["a"], ["a"]])
    >>> databases = BatchedDatabases(baskets, np.array([0, 1]), np.array([1, 2]), min_count=1)
    >>> databases.split_result(mine(databases.baskets, min_count=1)).get_itemsets(1)[:]
    [Itemset(items=('a',), count=2, support=1.0)]
    """

    def __init__(
        self, baskets: Baskets, first_rows: Int64Array, sizes: Int64Array, min_count: int
    ) -> None:
        if len(sizes) > _MAX_DATABASES:
            raise ValueError(f"expected at most {_MAX_DATABASES:,} databases, not {len(sizes):,}")
        if (np.minimum(first_rows, sizes) < 0).any():
            raise ValueError("a database has a negative first row or size")
        if len(first_rows) != len(sizes) or (first_rows + sizes > len(baskets)).any():
            raise ValueError(f"each database must be a range within the {len(baskets):,} baskets")
        self._sizes = sizes
        starts, items, item_databases, source_ids = _assign_disjoint_ids(
            *baskets.rows, len(baskets.labels), first_rows, sizes, min_count
        )
        labels = _add_tags(baskets.labels, source_ids, item_databases)
        self.baskets = Baskets.from_arrays_unchecked(labels, starts, items)
        """The frequent-item projections of all databases, to be mined at `min_count`."""

    def split_result(self, result: Itemsets) -> BatchedResults:
        """Splits the `result` of mining `self.baskets` into the results of the databases."""
        tagged_labels, itemsets, counts = result.arrays
        tagged_labels, itemsets = sort_labels(tagged_labels, itemsets)
        labels, item_databases = _strip_tags(tagged_labels)
        itemset_databases = item_databases[itemsets.values[itemsets.starts[:-1]]]
        max_count = counts.max(initial=0)
        order = itemsets.argsort(itemset_databases * (max_count + 1) + max_count - counts)
        database_count = len(self._sizes)
        return BatchedResults(
            ItemsetArrays(labels, itemsets.take(order), counts[order]),
            starts_from_sizes(np.bincount(itemset_databases, minlength=database_count)),
            starts_from_sizes(np.bincount(item_databases, minlength=database_count)),
            self._sizes,
            result.min_count,
        )


class BatchedResults(NamedTuple):
    """The concatenated, sorted results of the databases."""

    arrays: ItemsetArrays
    itemset_starts: Int64Array
    """The offset of each database's itemsets."""
    label_starts: Int64Array
    """The offset of each database's labels."""
    basket_counts: Int64Array
    """The number of baskets in each database."""
    min_count: int

    def select(self, min_size: int = 1, top: int | None = None) -> BatchedResults:
        """Applies `Itemsets.select` to each database."""
        labels, itemsets, counts = self.arrays
        rows = np.flatnonzero(itemsets.sizes >= min_size)
        if top is not None:
            starts = np.searchsorted(rows, self.itemset_starts)
            ranks = np.arange(len(rows)) - np.repeat(starts[:-1], np.diff(starts))
            rows = rows[ranks < top]
        return BatchedResults(
            ItemsetArrays(labels, itemsets.take(rows), counts[rows]),
            np.searchsorted(rows, self.itemset_starts),
            self.label_starts,
            self.basket_counts,
            self.min_count,
        )

    def to_json(self) -> tuple[bytes, Int64Array]:
        """Like `Itemsets.to_json`, for the itemsets of all databases."""
        return serialize_itemsets(
            *self.arrays, np.repeat(self.basket_counts, np.diff(self.itemset_starts))
        )

    def get_itemsets(self, database: int) -> Itemsets:
        """Returns the result of the database with this index."""
        labels, itemsets, counts = self.arrays
        start, end = self.itemset_starts[database : database + 2].tolist()
        label_start, label_end = self.label_starts[database : database + 2].tolist()
        starts, items = itemsets.slice_rows(start, end)
        return Itemsets(
            StringArray(labels.utf8.slice_rows(label_start, label_end)),
            CsrArray(starts, items - np.uint32(label_start)),
            counts[start:end],
            int(self.basket_counts[database]),
            self.min_count,
        )


def _add_tags(labels: StringArray, source_ids: Int64Array, databases: Int64Array) -> StringArray:
    """Returns, for each `i`, the tag of `databases[i]` followed by `labels[source_ids[i]]`."""
    tag_bytes = (databases[:, None] >> _TAG_SHIFTS & 127).astype(np.uint8).ravel()
    tags = CsrArray(np.arange(0, len(tag_bytes) + 1, _TAG_BYTES), tag_bytes)
    interleaved = np.column_stack([np.arange(len(databases)), len(databases) + source_ids]).ravel()
    starts, text = CsrArray.concat([tags, labels.utf8]).take(interleaved)
    return StringArray(CsrArray(starts[::2].copy(), text))


def _strip_tags(tagged_labels: StringArray) -> tuple[StringArray, Int64Array]:
    """Returns the labels without their tags, and the database index of each."""
    tag_starts = tagged_labels.utf8.starts[:-1]
    text = tagged_labels.utf8.values
    tags = text[tag_starts[:, None] + np.arange(_TAG_BYTES)]
    databases = (tags.astype(np.int64) << _TAG_SHIFTS).sum(1)
    starts = np.append(np.column_stack([tag_starts, tag_starts + _TAG_BYTES]).ravel(), len(text))
    labels = CsrArray(starts, text).take(np.arange(1, 2 * len(tagged_labels), 2))
    return StringArray(labels), databases


@kernel
def _assign_disjoint_ids(
    starts: Int64Array,
    items: UInt32Array,
    item_count: int,
    first_rows: Int64Array,
    sizes: Int64Array,
    min_count: int,
) -> tuple[Int64Array, UInt32Array, Int64Array, Int64Array]:
    """Assigns a new id to each frequent item of each database.

    Returns the non-empty projections (starts, items), and each new id's database and old id.
    """
    capacity = 0
    row_count = 0
    for index in range(len(first_rows)):
        capacity += starts[first_rows[index] + sizes[index]] - starts[first_rows[index]]
        row_count += sizes[index]
    new_starts = np.zeros(row_count + 1, np.int64)
    new_items = np.empty(capacity, np.uint32)
    databases = np.empty(capacity, np.int64)
    source_ids = np.empty(capacity, np.int64)
    counts = np.zeros(item_count, np.int64)
    new_ids = np.zeros(item_count, np.int64)
    row_count = 0
    end = 0
    id_count = 0
    for database in range(len(first_rows)):
        first_row = first_rows[database]
        end_row = first_rows[database] + sizes[database]
        for index in range(starts[first_row], starts[end_row]):
            counts[items[index]] += 1
            if counts[items[index]] == min_count:
                new_ids[items[index]] = id_count
                databases[id_count] = database
                source_ids[id_count] = items[index]
                id_count += 1
        for row in range(first_row, end_row):
            for index in range(starts[row], starts[row + 1]):
                new_items[end] = new_ids[items[index]]
                end += counts[items[index]] >= min_count
            row_count += end > new_starts[row_count]
            new_starts[row_count] = end
        for index in range(starts[first_row], starts[end_row]):
            counts[items[index]] = 0
    return new_starts[: row_count + 1], new_items[:end], databases[:id_count], source_ids[:id_count]
