"""Integer hash functions, and lookup by additive hash.

The additive hash of an itemset is the sum of its items' hashes, so the hash of a subset takes one
subtraction per removed item. The itemsets in one table must have distinct hashes. Looking up an
itemset that is in the table is then exact.
"""

from mfi_core.arrays import Int64Array, UInt32Array
from mfi_core.jit.intrinsics import wrapping_multiply
from mfi_core.jit.kernel import inline

HASH_MULTIPLIER = -0x61C8864680B583EB
"""2**64 divided by the golden ratio, as an int64 (Fibonacci hashing)."""


@inline
def mix_hash(key: int) -> int:
    """Returns a 32-bit hash of a 64-bit key."""
    key = wrapping_multiply(key, HASH_MULTIPLIER)
    return wrapping_multiply(key ^ (key >> 32 & 0xFFFFFFFF), HASH_MULTIPLIER) >> 32 & 0xFFFFFFFF


@inline
def hash_item(item: int, seed: int) -> int:
    """Returns a signed 56-bit hash, so that the additive hash of an itemset does not overflow."""
    key = wrapping_multiply(item + seed, HASH_MULTIPLIER)
    key = wrapping_multiply(key ^ (key >> 32 & 0xFFFFFFFF), HASH_MULTIPLIER)
    return wrapping_multiply(key ^ (key >> 32 & 0xFFFFFFFF), HASH_MULTIPLIER) >> 8


@inline
def find_slot(slots: UInt32Array, hashes: Int64Array, key: int) -> int:
    """Returns the slot whose entry has the hash `key`, or else the empty slot where it belongs.

    `slots` holds indices into `hashes`, and 0 for an empty slot. Its length is a power of two.
    """
    slot = key & len(slots) - 1
    while slots[slot] and hashes[slots[slot]] != key:
        slot = slot + 1 & len(slots) - 1
    return slot
