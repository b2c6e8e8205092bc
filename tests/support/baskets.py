"""Random baskets for property tests."""


def generate_short_baskets(rng, basket_count, item_count):
    """Returns short baskets with skewed item frequencies, recurring patterns and duplicates."""
    items = [f"i{item_id}" for item_id in rng.sample(range(1000), item_count)]
    weights = [1 / (rank + rng.choice([2, 30])) for rank in range(item_count)]
    patterns = [rng.sample(items, min(item_count, rng.randint(1, 4))) for _ in range(12)]
    baskets = []
    while len(baskets) < basket_count:
        basket = rng.choices(items, weights, k=rng.randint(0, 5))
        basket += rng.choice(patterns) if rng.random() < 0.5 else []
        baskets += [basket] * rng.choice([1, 1, 1, 1, 2, 5])
    return baskets[:basket_count]


def generate_shop_baskets(rng, basket_count, item_count=300):
    """Returns a stationary Zipf-distributed stream. Item 0 is in about half of the baskets."""
    items = list(map(str, range(item_count)))
    weights = [1 / (rank + 1) for rank in range(item_count)]
    return [rng.choices(items, weights, k=rng.randint(1, 7)) for _ in range(basket_count)]


def inject_pattern(baskets, pattern, indices):
    """Returns `baskets` with the items of `pattern` added to those at `indices`."""
    indices = set(indices)
    return [
        [*basket, *pattern] if index in indices else basket for index, basket in enumerate(baskets)
    ]
