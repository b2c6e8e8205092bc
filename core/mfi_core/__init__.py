"""Exact frequent itemsets of baskets and of sliding windows. See docs/library.md.

The public names are those of `mfi_core.api`. Most are imported on first use, because numba is slow
to import and a program may only need to validate a threshold.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mfi_core.errors import LimitError as LimitError
from mfi_core.query import RANKINGS as RANKINGS
from mfi_core.query import Query as Query
from mfi_core.query import Rank as Rank
from mfi_core.thresholds import parse_share as parse_share

if TYPE_CHECKING:
    from mfi_core.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        api = import_module("mfi_core.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'mfi_core' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
