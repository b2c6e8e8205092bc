"""From a fired window to its result: indexes, mining strategies, limits, changes and trends."""
