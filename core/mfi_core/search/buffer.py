"""The output buffer of a search, and the state that the search shares with its caller."""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import Array, CsrArray, Int64Array, UInt32Array
from mfi_core.jit.intrinsics import find_highest_bit
from mfi_core.jit.kernel import inline

STATUS_OK = 0
STATUS_CAPACITY_EXCEEDED = 1
"""An array of the workspace is full. The caller repeats the search with a larger workspace."""
STATUS_LIMIT_EXCEEDED = 2
"""The search found more than `max_itemsets` itemsets."""

STATE_DTYPE = np.dtype(
    [
        ("min_count", np.int64),
        ("max_itemsets", np.int64),
        ("itemset_count", np.int64),
        ("head_size", np.int64),
        ("status", np.int64),
        ("node_count", np.int64),
    ],
    align=True,
)


class SearchResult(NamedTuple):
    """The output of a search, copied out of its workspace. Empty unless `status` is STATUS_OK."""

    itemsets: CsrArray
    counts: Int64Array
    status: int
    node_count: int


class ItemsetBuffer(NamedTuple):
    """Itemset `i` is `items[starts[i]:starts[i + 1]]`, and has the support `counts[i]`."""

    starts: Int64Array
    items: UInt32Array
    counts: Int64Array
    head: UInt32Array
    """The items of the current search node's head that are outside the bit table."""
    state: Array
    """One record of `STATE_DTYPE`."""
    stop_flag: Int64Array
    """Another thread sets `stop_flag[0]` to end the search."""

    def copy_result(self) -> SearchResult:
        state = self.state[0]
        itemset_count = state["itemset_count"] if state["status"] == STATUS_OK else 0
        starts = self.starts[: itemset_count + 1].copy()
        return SearchResult(
            CsrArray(starts, self.items[: starts[itemset_count]].copy()),
            self.counts[:itemset_count].copy(),
            int(state["status"]),
            int(state["node_count"]),
        )


@inline
def is_running(output: ItemsetBuffer) -> bool:
    return bool(output.state[0].status == STATUS_OK and not output.stop_flag[0])


@inline
def push_head(output: ItemsetBuffer, item: int) -> None:
    state = output.state[0]
    output.head[state.head_size] = item
    state.head_size += 1


@inline
def emit_itemset(output: ItemsetBuffer, item_ids: UInt32Array, mask: int, count: int) -> None:
    """Appends the union of `output.head` and `item_ids[bit]` for each set bit of `mask`."""
    state = output.state[0]
    end = output.starts[state.itemset_count]
    if state.itemset_count >= state.max_itemsets:
        state.status = STATUS_LIMIT_EXCEEDED
    elif state.itemset_count == len(output.counts) or end + state.head_size + 64 > len(
        output.items
    ):
        state.status = STATUS_CAPACITY_EXCEEDED
    else:
        for index in range(state.head_size):
            output.items[np.uint64(end + index)] = output.head[index]
        end += state.head_size
        while mask:
            bit = find_highest_bit(mask)
            output.items[np.uint64(end)] = item_ids[bit]
            mask ^= 1 << bit
            end += 1
        output.counts[state.itemset_count] = count
        state.itemset_count += 1
        output.starts[state.itemset_count] = end
