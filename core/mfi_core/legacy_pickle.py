"""Reads a pickled `Window` of any release from 0.2.0 on, without running code that it names.

Release 0.2.0 pickled the window's internal objects, whose classes no longer exist. They are loaded
as inert placeholders, and the baskets are decoded from the FP-tree's bytes. The layout constants
here describe that release, and must not follow changes in `fp_tree`.
"""

import os
import pickle
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from mfi_core.arrays import Array, starts_from_sizes

_LEGACY_NODE = np.dtype([("parent", "<u4"), ("item", "<u4"), ("leaf_weight", "<i8")])
_LEGACY_LEAF_FLAG = 1 << 31
"""A leaf's `item` is this flag plus the length of its path."""


class _Placeholder:
    """Stores the constructor arguments and the state of a pickled object."""

    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> Self:
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        placeholder.state = None
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PickledWindow(_Placeholder):
    """A `Window` whose state is the versioned dict of `Window.__getstate__`."""


class _LegacyWindow(_Placeholder):
    """A `Window` of release 0.2.0, whose state is its `__dict__`."""


def _reconstruct_placeholder(cls: type[_Placeholder], base: object, value: Any) -> _Placeholder:
    """Replaces `copyreg._reconstructor` in protocols 0 and 1. `value` is a named tuple's fields."""
    return cls(*(value or ()))


def _decode_bytes(text: str = "", encoding: str = "latin1") -> bytes:
    """Replaces `bytes()` and `codecs.encode(text, "latin1")`, the bytes of protocols 0 to 2."""
    return text.encode("latin1")


_PLACEHOLDER_NAMES = (
    "builtins.object",
    "builtins.tuple",
    "mfi_core.carried.border.Border",
    "mfi_core.carried.choice.Choice",
    "mfi_core.carried.choice.FullMine",
    "mfi_core.carried.counts.Counts",
    "mfi_core.carried.index.BasketIndex",
    "mfi_core.carried.index.Index",
    "mfi_core.carried.listing.Subsets",
    "mfi_core.data.ragged.Ragged",
    "mfi_core.data.vocabulary.Labels",
    "mfi_core.data.vocabulary.Vocabulary",
    "mfi_core.data.vocabulary._Table",
    "mfi_core.window.carrying.Carrying",
    "mfi_core.window.tidlist.Tidlist",
    "mfi_core.window.tree.Tree",
    "mfi_core.window.tree._Arrays",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
    "numpy.dtype",
    "numpy.ndarray",
)
_ALLOWED_GLOBALS: dict[str, object] = {
    "mfi_core.Window": _PickledWindow,
    "mfi_core.window.window.Window": _LegacyWindow,
    "copyreg._reconstructor": _reconstruct_placeholder,
    "builtins.bytes": _decode_bytes,
    "_codecs.encode": _decode_bytes,
    **dict.fromkeys(_PLACEHOLDER_NAMES, _Placeholder),
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
"""Protocols 0 to 2 use these module names."""


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {qualified_name}")
        return _ALLOWED_GLOBALS[qualified_name]


def read_window_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the argument for `Window.__setstate__` from the pickle file `path`.

    Raises `ValueError` if the file is not a pickled `Window`, and `OSError` if it is unreadable.
    """
    with Path(path).open("rb") as file:
        try:
            window = _RestrictedUnpickler(file).load()
        except OSError:
            raise
        except Exception as error:
            # pickle raises many types of exception for malformed input.
            raise ValueError(f"the file is not a pickled Window ({error})") from error
    if isinstance(window, _PickledWindow) and isinstance(window.state, dict):
        return window.state
    if not isinstance(window, _LegacyWindow):
        raise ValueError("the file is not a pickled Window (it contains another type of object)")
    try:
        return _migrate_legacy_state(window.state)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the Window is corrupt or older than 0.2.0 ({error!r})") from error


def _migrate_legacy_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Converts the attributes of a `Window` of release 0.2.0 to state format version 1."""
    size = None if attributes["size"] is None else _read_integer(attributes["size"])
    labels = _read_labels(attributes["_vocabulary"].state)
    nodes = _read_array(attributes["_tree"].state["_arrays"].arguments[0], _LEGACY_NODE)
    if size is None:
        leaves = np.flatnonzero(nodes["item"] >= _LEGACY_LEAF_FLAG)
        weights = nodes["leaf_weight"][leaves]
        basket_count = int(weights.sum())
    else:
        tidlist = attributes["_tidlist"].state
        start = _read_integer(tidlist["_first"])
        end = _read_integer(tidlist["_end"])
        leaves = _read_array(tidlist["_buffer"], "<u4")[start:end]
        weights = None
        basket_count = len(leaves)
    if basket_count != (expected_count := _read_integer(attributes["_baskets"])):
        raise ValueError(f"the tree has {basket_count} baskets, expected {expected_count}")
    basket_sizes = nodes["item"][leaves].astype(np.int64) - _LEGACY_LEAF_FLAG
    if ((basket_sizes < 0) | (basket_sizes > len(labels))).any():
        raise ValueError(f"a basket's size is not between 0 and the {len(labels)} labels")
    return {
        "version": 1,
        "size": size,
        "order": attributes["order"],
        "labels": labels,
        "basket_sizes": basket_sizes.astype("<u4").tobytes(),
        "items": _read_path_items(nodes, leaves, basket_sizes).tobytes(),
        "weights": None if weights is None else weights.tobytes(),
    }


def _read_path_items(nodes: Array, leaves: Array, basket_sizes: Array) -> Array:
    """Returns the concatenated items of the paths that end in `leaves`, one level at a time."""
    starts = starts_from_sizes(basket_sizes)
    items = np.empty(starts[-1], "<u4")
    positions = starts[:-1]
    ends = starts[1:]
    current_nodes = leaves
    while (is_unfinished := positions < ends).any():
        positions = positions[is_unfinished]
        ends = ends[is_unfinished]
        current_nodes = nodes["parent"][current_nodes[is_unfinished]]
        items[positions] = nodes["item"][current_nodes]
        positions += 1
    return items


def _read_labels(attributes: dict[str, Any]) -> list[str]:
    """Returns the labels of a legacy item dictionary, in the order of their ids."""
    _, _, pickled_starts, pickled_text = attributes["_table"].arguments
    starts = _read_array(pickled_starts, "<i8")[: _read_integer(attributes["_size"]) + 1]
    text = _read_array(pickled_text, "u1").tobytes()
    return [text[start:end].decode() for start, end in pairwise(starts.tolist())]


def _read_array(array: _Placeholder, dtype: np.dtype[Any] | str) -> Array:
    # In protocol 5 the data is the first argument of `_frombuffer`. In earlier protocols it is the
    # last element of the array's state.
    data = array.arguments[0] if array.state is None else array.state[-1]
    return np.frombuffer(data, dtype)


def _read_integer(value: int | _Placeholder) -> int:
    """Returns the value of a Python integer, or of a NumPy scalar that is not negative."""
    return value if isinstance(value, int) else int.from_bytes(value.arguments[1], "little")
