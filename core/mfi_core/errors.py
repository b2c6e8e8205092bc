"""The exceptions of the core."""


class ItemError(ValueError):
    """A value is not a valid item, or an input cannot be interpreted as baskets."""


class LimitError(RuntimeError):
    """Mining exceeded a limit. `limit` is `max_itemsets`, `max_mining_time` or `memory`."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class Cancelled(Exception):
    """Mining was stopped through its `Cancel` token."""
