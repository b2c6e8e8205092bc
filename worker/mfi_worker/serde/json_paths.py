"""Decodes only the parts of a JSON message that the settings read, with a generated msgspec type.

msgspec skips the fields that a Struct does not declare, and builds a Struct faster than a dict.
Each node of the type also accepts every other JSON value, so a record of an unexpected shape
behaves as it does in JMESPath: the path finds nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter
from typing import Any, Union

import msgspec

from mfi_worker.serde.columns import collect_results
from mfi_worker.serde.expressions import FieldPath

MISSING_FIELD = "".join([" "] * 2)
"""The value, in a projection, of an element that lacks the field.

It is blank, so it is dropped like null. Its identity distinguishes a misspelled path from a field
that is null.
"""

_SCALAR_TYPES = (str, int, float, bool, None)

_ColumnReader = Callable[[list[Any]], list[Any]]


@dataclass
class _PathNode:
    """A node in the trie of all paths."""

    is_fully_decoded: bool = False
    """Whether the value is decoded to dicts and lists, as it is where a path ends."""
    children: dict[str, _PathNode] = field(default_factory=dict)
    element: _PathNode | None = None
    """The node of an array's elements, if a path projects over them."""

    def add_path(self, names: Iterable[str]) -> _PathNode:
        """Returns the descendant at `names`, which is created if necessary."""
        node = self
        for name in names:
            node = node.children.setdefault(name, _PathNode())
        return node


class JsonPathDecoder:
    """Decodes JSON for a set of paths, and reads those paths from the decoded records."""

    def __init__(self, paths: Sequence[FieldPath]) -> None:
        self._root = _PathNode()
        for path in paths:
            node = self._root
            for name in path.names:
                node.is_fully_decoded |= not _is_valid_struct_field(name)
                node = node.add_path([name])
            element_names = path.element_names
            if element_names is not None and all(map(_is_valid_struct_field, element_names)):
                node.element = node.element or _PathNode()
                node = node.element.add_path(element_names)
            node.is_fully_decoded = True
        names = [name for path in paths for name in (*path.names, *(path.element_names or ()))]
        self._attributes = {
            name: f"field_{index}" for index, name in enumerate(dict.fromkeys(names))
        }
        """The Struct attribute of each JSON name. No built-in type has such an attribute."""
        self.decode = msgspec.json.Decoder(self._build_type(self._root)).decode
        self._compiled_readers = {
            path: self._compile_reader(path) for path in paths if self._is_struct_path(path)
        }

    def read_path(self, path: FieldPath, records: list[Any]) -> list[Any]:
        """Returns the value of `path` in each record from `decode`, or None where it has none."""
        if compiled_reader := self._compiled_readers.get(path):
            with suppress(AttributeError):
                return compiled_reader(records)
        column = records
        node = self._root
        is_fully_decoded = node.is_fully_decoded
        for name in path.names:
            if is_fully_decoded:
                column = [value.get(name) if type(value) is dict else None for value in column]
            else:
                column = list(map(getattr, column, repeat(self._attributes[name]), repeat(None)))
            node = node.children[name]
            is_fully_decoded |= node.is_fully_decoded
        if path.element_names is None:
            return column
        if is_fully_decoded or not path.element_names:
            return [self._project_value(value, path) for value in column]
        return self._project_structs(column, path)

    def _build_type(self, node: _PathNode, default: Any = None, *, is_element: bool = False) -> Any:
        """Returns the msgspec type of `node`. `default` is the value of a missing field."""
        if node.is_fully_decoded:
            return Any
        fields = [
            (self._attributes[name], self._build_type(child, default), default)
            for name, child in node.children.items()
        ]
        json_names = {self._attributes[name]: name for name in node.children}
        struct = msgspec.defstruct("Object", fields, rename=json_names, gc=False)
        element_type = Any
        if is_element:
            # `[]` flattens one level of nested arrays, whose elements are read like the others.
            element_type = self._build_type(node, default)
        elif node.element:
            element_type = self._build_type(node.element, MISSING_FIELD, is_element=True)
        return Union[(struct, list[element_type], *_SCALAR_TYPES)]  # type: ignore[valid-type]

    def _is_struct_path(self, path: FieldPath) -> bool:
        """Returns whether each name of `path` is a field of a Struct, and not a key of a dict."""
        node: _PathNode | None = self._root
        for index, name in enumerate((*path.names, *(path.element_names or ()))):
            if index == len(path.names) and node and not node.is_fully_decoded:
                node = node.element
            if node is None or node.is_fully_decoded:
                return False
            node = node.children[name]
        return bool(path.names if path.element_names is None else path.element_names)

    def _compile_reader(self, path: FieldPath) -> _ColumnReader:
        """Returns a reader of `path` that raises `AttributeError` if a record has another shape.

        The interpreter specializes a literal attribute to a slot load, which is several times as
        fast as `getattr`. The source holds only generated attribute names, and no user input.
        """
        value = ".".join(filter(None, ["record", self._format_attribute_path(path.names)]))
        if path.element_names:
            element_value = f"element.{self._format_attribute_path(path.element_names)}"
            value = f"[{element_value} for element in {value}] if type({value}) is list else None"
        reader: _ColumnReader = eval(f"lambda records: [{value} for record in records]", {})
        return reader

    def _format_attribute_path(self, names: Iterable[str]) -> str:
        return ".".join(self._attributes[name] for name in names)

    def _project_structs(self, arrays: list[Any], path: FieldPath) -> list[Any]:
        """Returns the projection of each value. It is fast where that is a list of Structs."""
        get_value = attrgetter(self._format_attribute_path(path.element_names or ()))
        lists = map(list, map(map, repeat(get_value), map(list.__iter__, arrays)))
        projections: list[Any]
        projections, errors = collect_results(lists, (AttributeError, TypeError))
        for index in errors:
            projections[index] = self._project_value(arrays[index], path)
        return projections

    def _project_value(self, array: Any, path: FieldPath) -> list[Any] | None:
        """Returns the projection of one value of any shape, or None if it is not an array."""
        if type(array) is not list:
            return None
        values: list[Any] = array
        if path.flatten and list in map(type, array):
            values = [
                value
                for element in array
                for value in (element if type(element) is list else [element])
            ]
        for name in path.element_names or ():
            attribute = self._attributes[name]
            values = [
                value.get(name, MISSING_FIELD)
                if type(value) is dict
                else getattr(value, attribute, MISSING_FIELD)
                for value in values
            ]
        return values


def _is_valid_struct_field(name: str) -> bool:
    """msgspec rejects a field name that JSON would have to escape."""
    return name.isprintable() and '"' not in name and "\\" not in name
