"""Converts Kafka keys, which are bytes, to strings."""

import re

from mfi_core import normalize_item

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_key(key: bytes) -> str:
    """Returns a text key normalized like an item, and any other key (a Java Long) in hexadecimal.

    >>> format_key(b" tea\\n"), format_key((9).to_bytes(8))
    ('tea', '0x0000000000000009')
    """
    try:
        is_binary = _CONTROL_CHARACTER.search(key.strip().decode())
        text = None if is_binary else normalize_item(key.decode())
    except UnicodeDecodeError:
        text = None
    return text or f"0x{key.hex()}"
