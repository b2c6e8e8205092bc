"""The MFI-trees of the nodes with more than 64 tail items, as one inverted index.

Each item has a linked list of the MFIs that contain it. Lists grow at the front, and all links are
allocated on one stack. A search node saves the stack's top as its `stack_base`, and pushes the MFIs
of its own MFI-tree above it. So the front of an item's list, down to `stack_base`, is the MFI-tree
of the node's child for that item.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import Int64Array, UInt32Array
from mfi_core.jit.kernel import inline, routine
from mfi_core.search.buffer import STATUS_CAPACITY_EXCEEDED, ItemsetBuffer


class MfiIndex(NamedTuple):
    """An MFI is identified by its index in the `ItemsetBuffer`. Links are numbered from 1."""

    first_links: UInt32Array
    """By item id: the newest link, or 0."""
    link_mfis: UInt32Array
    link_items: UInt32Array
    next_links: UInt32Array
    selected: UInt32Array
    """The MFIs of the current child's MFI-tree."""
    codes: Int64Array
    """By item id: the code of an item of the current tail. All zero between uses."""


@routine
def push_mfi(mfi_index: MfiIndex, output: ItemsetBuffer, mfi: int, stack_top: int) -> int:
    """Adds `mfi` to the lists of its items, and returns the new `stack_top`."""
    if stack_top + output.starts[mfi + 1] - output.starts[mfi] >= len(mfi_index.link_mfis):
        output.state[0].status = STATUS_CAPACITY_EXCEEDED
        return stack_top
    for index in range(output.starts[mfi], output.starts[mfi + 1]):
        item = output.items[np.uint64(index)]
        stack_top += 1
        mfi_index.link_mfis[stack_top] = mfi
        mfi_index.link_items[stack_top] = item
        mfi_index.next_links[stack_top] = mfi_index.first_links[item]
        mfi_index.first_links[item] = stack_top
    return stack_top


@inline
def pop_links(mfi_index: MfiIndex, stack_top: int, stack_base: int) -> None:
    """Removes the links above `stack_base` from their lists."""
    for link in range(stack_top, stack_base, -1):
        mfi_index.first_links[mfi_index.link_items[link]] = mfi_index.next_links[link]


@inline
def select_mfis(mfi_index: MfiIndex, item: int, stack_base: int) -> int:
    """Selects the MFIs above `stack_base` that contain `item`, and returns their number."""
    link = mfi_index.first_links[item]
    mfi_count = 0
    while link > stack_base:
        mfi_index.selected[mfi_count] = mfi_index.link_mfis[link]
        link = mfi_index.next_links[link]
        mfi_count += 1
    return mfi_count


@inline
def select_all_mfis(mfi_index: MfiIndex, stack_top: int, stack_base: int) -> int:
    """Selects every MFI above `stack_base`, and returns their number."""
    mfi_count = 0
    for link in range(stack_base + 1, stack_top + 1):
        if mfi_count == 0 or mfi_index.selected[mfi_count - 1] != mfi_index.link_mfis[link]:
            mfi_index.selected[mfi_count] = mfi_index.link_mfis[link]
            mfi_count += 1
    return mfi_count


@routine
def check_superset(
    mfi_index: MfiIndex,
    output: ItemsetBuffer,
    mfi_count: int,
    tail_code: int,
    mfi_codes: Int64Array,
) -> bool:
    """The paper's superset_checking (lines 8 and 16): whether a selected MFI contains the tail.

    `tail_code` is the sum of `mfi_index.codes` over the tail. The same sum for each selected MFI is
    stored in `mfi_codes`, which is then the MFI-tree for a search on bit tables.
    """
    has_superset = False
    for position in range(mfi_count):
        mfi = mfi_index.selected[position]
        mfi_code = 0
        for index in range(output.starts[mfi], output.starts[mfi + 1]):
            mfi_code += mfi_index.codes[output.items[np.uint64(index)]]
        mfi_codes[position] = mfi_code
        has_superset |= mfi_code == tail_code
    return has_superset
