"""Prints 2,000 random baskets as JSON Lines, for `mfi send -`.

One promoted itemset is frequent at a time, and it changes every minute.
"""

import json
import random
import time

BASKET_COUNT = 2000
ITEMSET_SUPPORT = 0.1
NOISE_ITEMS = [
    "apples",
    "bananas",
    "cheese",
    "eggs",
    "juice",
    "milk",
    "onions",
    "rice",
    "soap",
    "tea",
]
CONSTANT_ITEMSETS = [["bread", "butter"], ["pasta", "tomatoes", "basil"], ["coffee", "sugar"]]
PROMOTED_ITEMSETS = [
    ["charcoal", "sausages", "beer"],
    ["cocoa", "marshmallows"],
    ["tortillas", "salsa"],
]


def generate_basket() -> list[str]:
    """Returns one to three noise items, plus each itemset with probability `ITEMSET_SUPPORT`."""
    items = random.sample(NOISE_ITEMS, random.randint(1, 3))
    epoch_minute = int(time.time() // 60)
    promoted_itemset = PROMOTED_ITEMSETS[epoch_minute % len(PROMOTED_ITEMSETS)]
    for itemset in (*CONSTANT_ITEMSETS, promoted_itemset):
        if random.random() < ITEMSET_SUPPORT:
            items += itemset
    return items


if __name__ == "__main__":
    for _ in range(BASKET_COUNT):
        print(json.dumps(generate_basket()))
