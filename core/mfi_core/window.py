"""A sliding or landmark window of baskets."""

import copy
import operator
import os
from collections.abc import Callable, Iterable
from itertools import islice
from time import perf_counter
from typing import Any, Literal, Self

import numpy as np

from mfi_core.arrays import (
    ABSENT,
    BoolArray,
    CsrArray,
    Int64Array,
    UInt32Array,
    invert_indices,
    starts_from_sizes,
)
from mfi_core.baskets import Baskets, BasketSource, encode_baskets
from mfi_core.dataframes import reject_one_hot_rows
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.fp_tree import FPTree, Tidlist
from mfi_core.fpmfi.miner import Prunings, mine_maximal
from mfi_core.hmine.miner import HMine
from mfi_core.incremental.miner import INCREMENTAL_EXTRA_BYTES, IncrementalMiner, WindowContents
from mfi_core.legacy_pickle import read_window_state
from mfi_core.projection import WORD_BITS, Projection, build_f_list
from mfi_core.query import Query, Rank, Target
from mfi_core.results import Itemsets, apply_query
from mfi_core.search.limits import DEFAULT_MAX_ITEMSETS, DEFAULT_MAX_MINING_SECONDS, Cancel, Limits
from mfi_core.thresholds import Share, compute_min_count

_PICKLE_VERSION = 1
_ITERATOR_BATCH_SIZE = 1 << 15
_MAX_ORDER_DRIFT = 0.4
"""The tree is rebuilt when the mean log2 of an item's rank exceeds its minimum by this much."""


class Window:
    """The last `size` baskets, or with `size=None` all of them. Use it from one thread at a time.

    >>> window = Window(size=3)
    >>> window.extend([["ale"], ["tea", "jam"], ["tea", "jam"], ["ale"]])
    >>> [(itemset.items, itemset.count) for itemset in window.mine(min_count=2)]
    [(('jam', 'tea'), 2)]

    `order` is the order of items in the root FP-tree. "frequency" is descending frequency, and is
    restored when it has drifted. "lexicographic" is the order that the FpMFI-DS paper uses.
    """

    def __init__(
        self, size: int | None = None, order: Literal["frequency", "lexicographic"] = "frequency"
    ) -> None:
        if size is not None and operator.index(size) < 1:
            raise ValueError(f"size must be at least 1, or None for a landmark, not {size}")
        if order not in ("frequency", "lexicographic"):
            raise ValueError(f"order must be 'frequency' or 'lexicographic', not {order!r}")
        self.size = size
        self.order = order
        self._incremental_miner = IncrementalMiner()
        self._clear()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Returns the window that release 0.2.0 or any later release pickled into the file `path`.

        Raises `ValueError` if the file contains anything else. Unlike `pickle.load`, it imports
        and calls nothing that the file names.
        """
        window = cls.__new__(cls)
        try:
            window.__setstate__(read_window_state(path))
        except ValueError as error:
            raise ValueError(f"cannot load a Window from {path}: {error}") from error
        return window

    def __len__(self) -> int:
        return self._basket_count

    def __copy__(self) -> Self:
        """Returns a deep copy, since two windows cannot share a tree."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the arrays, which is faster than `__setstate__` and keeps incremental counts."""
        window = type(self).__new__(type(self))
        memo[id(self)] = window
        vars(window).update(copy.deepcopy(vars(self), memo))
        return window

    def __getstate__(self) -> dict[str, Any]:
        """Returns the settings and the baskets in built-in types. Later releases must read this.

        A sliding window stores its baskets oldest first. A landmark stores its distinct baskets
        with their weights. Arrays are little-endian bytes, and `items` are indices into `labels`.
        """
        if self.size is None:
            baskets, weights = self.get_distinct_baskets()
        else:
            baskets = self._read_baskets_in_order()
            weights = None
        return {
            "version": _PICKLE_VERSION,
            "size": None if self.size is None else int(self.size),
            "order": str(self.order),
            "labels": baskets.labels.tolist(),
            "basket_sizes": baskets.sizes.astype("<u4").tobytes(),
            "items": baskets.items.astype("<u4", copy=False).tobytes(),
            "weights": None if weights is None else weights.astype("<i8", copy=False).tobytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise ValueError(
                f"the pickle has format version {version!r}, "
                f"but this release of mfi-stream reads version {_PICKLE_VERSION}"
            )
        try:
            Window.__init__(self, state["size"], state["order"])
            baskets = Baskets(
                StringArray.of(state["labels"]),
                starts_from_sizes(np.frombuffer(state["basket_sizes"], "<u4")),
                np.frombuffer(state["items"], "<u4"),
            )
            if self.size is None:
                weights = np.frombuffer(state["weights"], "<i8").astype(np.int64)
                self.extend_distinct(baskets, weights)
            else:
                self._add_batch(baskets)
        except (KeyError, TypeError) as error:
            raise ValueError(f"the pickle has a missing or invalid field: {error}") from error

    @property
    def nodes(self) -> int:
        """The number of nodes in the FP-tree."""
        return self._tree.node_count

    @property
    def nbytes(self) -> int:
        components = (self._tree, self._dictionary, self._tidlist, self._incremental_miner)
        return sum(component.nbytes for component in components)

    def extend(self, baskets: BasketSource) -> None:
        """Adds `baskets`, and evicts the oldest baskets in excess of `size`.

        If a list of baskets contains an invalid item, none of its baskets is added.
        """
        if type(baskets) is list and len(baskets) <= len(self) // 4:
            reject_one_hot_rows(baskets)
            self._add_small_batch(baskets)
            return
        if hasattr(baskets, "__len__") or not hasattr(baskets, "__iter__"):
            self._add_batch(Baskets.of(baskets))
            return
        iterator = iter(baskets)
        while len(batch := Baskets.of(islice(iterator, _ITERATOR_BATCH_SIZE))):
            self._add_batch(batch)

    def evict(self, count: int) -> None:
        """Removes the `count` oldest baskets of a sliding window."""
        if self.size is None or not 0 <= operator.index(count) <= len(self):
            raise ValueError(f"cannot evict {count} of {len(self)} baskets, or from a landmark")
        if count == len(self):
            self._clear()
        else:
            self._incremental_miner.on_evict(np.zeros(count, np.bool_), count)
            self._remove_from_tree(self._tidlist.pop_oldest(count))

    def retain(self, keep: BoolArray, *, oldest: bool = False) -> None:
        """Keeps the baskets of a sliding window for which the mask `keep`, oldest first, is true.

        With `oldest`, `keep` may be shorter than the window, and all later baskets are kept.
        """
        keep = np.array(keep, np.bool_)
        is_valid_mask = keep.ndim == 1 and (
            len(keep) <= len(self) if oldest else len(keep) == len(self)
        )
        if self.size is None or not is_valid_mask:
            raise ValueError("retain needs a sliding window, and one flag for each basket")
        evicted_leaves = self._tidlist.retain_oldest(keep)
        self._incremental_miner.on_evict(keep, len(evicted_leaves))
        self._remove_from_tree(evicted_leaves)

    def mine(
        self,
        min_support: Share | None = None,
        min_count: int | None = None,
        *,
        target: Target = "maximal",
        max_size: int | None = None,
        min_confidence: Share | None = None,
        min_lift: float | None = None,
        consequent: str | Iterable[str] | None = None,
        max_consequent: int | None = None,
        rank_by: Rank | None = None,
        threads: int = 1,
        max_itemsets: int | None = DEFAULT_MAX_ITEMSETS,
        max_mining_time: float | None = DEFAULT_MAX_MINING_SECONDS,
        cancel: Cancel | None = None,
        prunings: Prunings | None = None,
    ) -> Itemsets:
        """Returns the frequent itemsets. docs/library.md describes the parameters.

        They come from the incremental counts if that is cheaper than a full mine. Otherwise, and
        always if `prunings` is given, FpMFI-DS mines maximal itemsets and H-mine all others.
        Raises `LimitError` if `max_itemsets` or `max_mining_time` is exceeded.
        """
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        min_count = compute_min_count(len(self), min_support, min_count)
        query = Query(
            target, max_size, min_confidence, min_lift, consequent, max_consequent, rank_by
        )
        limits = Limits(max_itemsets, max_mining_time, cancel)
        if (
            prunings is None
            and (result := self.mine_incrementally(min_count, query, limits)) is not None
        ):
            return apply_query(result, query, limits) if query.has_rules else result
        start_time = perf_counter()
        if query.is_supported_by_fpmfi:
            result = mine_maximal(
                self.snapshot(min_count),
                threads=threads,
                limits=limits,
                prunings=Prunings() if prunings is None else prunings,
            )
        else:
            result = HMine(query, limits=limits).mine(self.get_baskets(), min_count)
        if prunings is None:
            self.record_full_mine(result, perf_counter() - start_time, target)
        return result

    def mine_incrementally(
        self,
        min_count: int,
        query: Query,
        limits: Limits,
        extra_bytes: int = INCREMENTAL_EXTRA_BYTES,
        check_cancelled: Callable[[], None] | None = None,
    ) -> Itemsets | None:
        """Returns the itemsets from the incremental counts, or None if a full mine is cheaper.

        If `query` has rules, returns all frequent itemsets, which any thread can then pass to
        `apply_query`. The negative border may use `extra_bytes`, plus 100 bytes per basket.
        `check_cancelled` is called often, and may raise.
        """
        if self.order == "lexicographic":
            return None
        leaves = None if self.size is None else self._tidlist.leaves
        limits.check_cancelled()
        result = self._incremental_miner.mine_itemsets(
            WindowContents(self._tree, self._dictionary, leaves, len(self)),
            min_count=min_count,
            target="all" if query.has_rules else query.target,
            max_size=query.size_limit,
            extra_bytes=extra_bytes,
            timeout_seconds=limits.max_mining_time or np.inf,
            check_cancelled=check_cancelled or limits.check_cancelled,
        )
        if result is None:
            return None
        # The full mine decides whether a limit is exceeded, so that both strategies agree.
        frequent_count = self._incremental_miner.frequent_count
        if len(result) > limits.itemset_limit or (
            query.max_size and frequent_count > limits.itemset_limit
        ):
            return None
        result.max_size = query.max_size
        return result

    @property
    def incremental_bytes(self) -> int:
        """The part of `nbytes` that the incremental counts use."""
        return self._incremental_miner.nbytes

    def drop_incremental_counts(self) -> None:
        """Frees the incremental counts. A later result may build them again."""
        self._incremental_miner.drop_counts()

    def record_full_mine(
        self, result: Itemsets, seconds: float, target: Target = "maximal"
    ) -> None:
        """Records the duration of a full mine for the cost model. Any thread may call it."""
        self._incremental_miner.record_full_mine(result, seconds, target)

    def snapshot(self, min_count: int) -> Projection:
        """Returns a copy of the tree's paths, restricted to the items frequent at `min_count`.

        Another thread may mine the copy while the window changes.
        """
        self._restore_item_order(compute_min_count(len(self), None, min_count))
        supports = self._get_supports()
        frequent_items = np.flatnonzero(supports >= min_count)
        if self.order == "frequency":
            bitmap_items = frequent_items[:WORD_BITS]
            frequent_items[:WORD_BITS] = bitmap_items[build_f_list(supports[bitmap_items], 1)]
        item_map = invert_indices(frequent_items, len(supports))
        frequent_supports = supports[frequent_items]
        paths, _ = self._tree.read_paths(item_map, int(frequent_supports.sum(dtype=np.float64)))
        labels = StringArray(self._dictionary.take(frequent_items))
        return Projection(paths, labels, frequent_supports, len(self), min_count)

    def get_distinct_baskets(self) -> tuple[Baskets, Int64Array]:
        """Returns the distinct baskets and the count of each: the whole state of a landmark."""
        used_items = np.flatnonzero(self._get_supports())
        paths, weights, _ = self._read_paths(used_items)
        return Baskets.from_arrays_unchecked(
            StringArray(self._dictionary.take(used_items)), *paths
        ), weights

    def get_baskets(self) -> Baskets:
        """Returns all the baskets, in no particular order."""
        distinct_baskets, weights = self.get_distinct_baskets()
        return distinct_baskets.take(np.repeat(np.arange(len(weights)), weights))

    def extend_distinct(self, baskets: Baskets, weights: Int64Array) -> None:
        """Adds `weights[i]` copies of basket `i` to a landmark."""
        if self.size is not None or len(weights) != len(baskets) or (weights < 1).any():
            raise ValueError("only a landmark takes weights, a positive one for each basket")
        self._incremental_miner.drop_counts()
        self._insert_into_tree(baskets, weights)
        self._basket_count += int(weights.sum())

    def _clear(self) -> None:
        self._incremental_miner.drop_counts()
        self._tree = FPTree()
        self._dictionary = ItemDictionary()
        self._tidlist = Tidlist()
        self._basket_count = 0
        self._inserts_since_rebuild = 0
        # The size of the dictionary when it was last sorted, and last checked for unused items.
        self._sorted_item_count = 0
        self._checked_item_count = 0

    def _get_supports(self) -> Int64Array:
        return self._tree.get_supports(len(self._dictionary))

    def _add_batch(self, baskets: Baskets) -> None:
        if self.size is not None:
            baskets = baskets[-self.size :]
            self.evict(max(0, len(self) + len(baskets) - self.size))
        self._record_insertion(self._insert_into_tree(baskets, None))

    def _add_small_batch(self, baskets: list[Iterable[object]]) -> None:
        """Encodes directly into the dictionary: with few new items, their order is unimportant."""
        rows = encode_baskets(baskets, self._dictionary)
        self._record_insertion(self._tree.insert_baskets(rows, len(self._dictionary)))
        if self.size is not None and len(self) > self.size:
            self.evict(len(self) - self.size)

    def _record_insertion(self, leaves: UInt32Array) -> None:
        if self.size is not None:
            self._tidlist.append(leaves)
        if self._basket_count:
            self._inserts_since_rebuild += len(leaves)
        self._basket_count += len(leaves)
        self._incremental_miner.on_insert(leaves, self._basket_count)

    def _insert_into_tree(self, baskets: Baskets, weights: Int64Array | None) -> UInt32Array:
        """Returns the leaf of each basket."""
        item_map = self._dictionary.find(baskets.labels.utf8)
        new_labels = np.flatnonzero(item_map == ABSENT)
        if len(new_labels):
            # An item's id is its rank in the tree's order, so the most frequent are added first.
            new_labels = new_labels[build_f_list(baskets.count_items()[new_labels], 0)]
            item_map[new_labels] = self._dictionary.add(baskets.labels.take(new_labels).utf8)
        return self._tree.insert_baskets(baskets.rows, len(self._dictionary), item_map, weights)

    def _remove_from_tree(self, leaves: UInt32Array) -> None:
        self._tree.remove_baskets(leaves)
        self._basket_count -= len(leaves)
        # A rebuild reclaims unused items, once there are enough of them to justify its cost.
        slack = 1024 + self.nodes // 8
        if len(self._dictionary) > self._checked_item_count * 5 // 4 + slack // 4:
            supports = self._get_supports()
            if len(supports) > np.count_nonzero(supports) * 5 // 4 + slack:
                self._rebuild_tree(build_f_list(supports, 1))
            self._checked_item_count = len(self._dictionary)

    def _restore_item_order(self, min_count: int) -> None:
        """Rebuilds the tree if the order of the item ids has drifted from `self.order`."""
        if self.order == "lexicographic":
            if self._sorted_item_count != len(self._dictionary):
                used_items = np.flatnonzero(self._get_supports())
                labels = StringArray(self._dictionary.take(used_items))
                self._rebuild_tree(used_items[labels.argsort()])
                self._sorted_item_count = len(self._dictionary)
        elif 2 * self._inserts_since_rebuild > len(self):
            supports = self._get_supports()
            frequent_supports = supports[supports >= min_count]
            log_ranks = np.log2(np.arange(len(frequent_supports)) + WORD_BITS / 4)
            drift = (frequent_supports - np.sort(frequent_supports)[::-1]) @ log_ranks
            if drift > _MAX_ORDER_DRIFT * frequent_supports.sum():
                self._rebuild_tree(build_f_list(supports, 1))

    def _read_baskets_in_order(self) -> Baskets:
        """Returns the baskets of a sliding window, oldest first."""
        used_items = np.flatnonzero(self._get_supports())
        starts, items = self._tree.read_baskets(self._tidlist.leaves)
        items = invert_indices(used_items, len(self._dictionary))[items]
        return Baskets.from_arrays_unchecked(
            StringArray(self._dictionary.take(used_items)), starts, items
        )

    def _read_paths(self, used_items: Int64Array) -> tuple[CsrArray, Int64Array, UInt32Array]:
        """Returns every path as indices into `used_items`, with its weight and its leaf."""
        item_map = invert_indices(used_items, len(self._dictionary))
        paths, leaves = self._tree.read_paths(item_map, max_total_length=1 << 62)
        return CsrArray(paths.starts, paths.items[: paths.starts[-1]]), paths.weights, leaves

    def _rebuild_tree(self, used_items: Int64Array) -> None:
        """Rebuilds the tree and the dictionary with their items in the order of `used_items`."""
        self._incremental_miner.drop_counts()
        paths, weights, old_leaves = self._read_paths(used_items)
        labels = self._dictionary.take(used_items)
        self._tree = FPTree()
        self._dictionary = ItemDictionary(len(used_items) + 64)
        item_map = self._dictionary.add(labels)
        leaf_map = np.empty(int(old_leaves.max(initial=0)) + 1, np.uint32)
        leaf_map[old_leaves] = self._tree.insert_baskets(paths, len(used_items), item_map, weights)
        self._tidlist = Tidlist(leaf_map[self._tidlist.leaves])
        self._inserts_since_rebuild = 0
        self._sorted_item_count = 0


# Pickles name the class by its public path, which does not depend on the layout of the package.
Window.__module__ = "mfi_core"
# doctest skips a class whose `__module__` is another module, unless it is listed here.
__test__ = {"Window": Window.__doc__}
