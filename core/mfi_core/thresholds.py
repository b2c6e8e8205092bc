"""Support thresholds, computed exactly from their decimal representation."""

import math
import operator
import re
from decimal import Decimal
from fractions import Fraction

Share = str | float | Fraction | Decimal
"""A fraction in (0, 1], such as `0.01` or `"1%"`."""

_DEFAULT_MIN_SUPPORT = Fraction(1, 100)
_DEFAULT_MIN_COUNT = 2
_DECIMAL_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def parse_share(value: Share, count_option: str | None = None) -> Fraction:
    """Parses `0.01` or `"1%"`. Raises `ValueError` unless the result is in (0, 1].

    `count_option` is the caller's syntax for an absolute count, such as `"min_count="`. The error
    message suggests it for an integer above 1.

    >>> parse_share("7%") * 100
    Fraction(7, 1)
    """
    text = str(value).strip()
    number = text.removesuffix("%").strip()
    if not isinstance(value, Fraction) and not _DECIMAL_PATTERN.fullmatch(number):
        raise ValueError(f"must be a share such as 0.01 or 1%, not {value!r}")
    share = Fraction(number) / (100 if text.endswith("%") else 1)
    if 0 < share <= 1:
        return share
    suggestions = []
    if 1 < share <= 100 and text == number:
        suggestions.append(f"{text}%")
    if count_option and share and text.isdigit():
        suggestions.append(f"{count_option}{text}")
    hint = f"; did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise ValueError(f"must be above 0 and at most 1 (100%), not {text}{hint}")


def parse_support(value: Share, name: str = "min_support") -> Fraction:
    """Like `parse_share`, with the parameter's `name` in the error message."""
    try:
        return parse_share(value, "min_count=" if name == "min_support" else None)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def compute_min_count(basket_count: int, min_support: Share | None, min_count: int | None) -> int:
    """Returns `max(min_count, ceil(min_support * basket_count))`.

    If both are None, the threshold is 1% and at least 2, because a single basket is not a pattern.
    """
    if min_support is None and min_count is None:
        min_support = _DEFAULT_MIN_SUPPORT
        min_count = _DEFAULT_MIN_COUNT
    if min_count is not None and not 1 <= operator.index(min_count) < 2**62:
        raise ValueError(f"min_count must be at least 1 and below 2**62, not {min_count}")
    share = 0 if min_support is None else parse_support(min_support)
    return max(int(min_count or 1), math.ceil(share * basket_count))
