"""JMESPath expressions, split into the field paths that they read and a residual to interpret.

A field path is read for a whole column at once. jmespath interprets the residual once per distinct
combination of the paths' values, so `op != 'd'` costs a few calls per batch.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jmespath
import msgspec
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

from mfi_core import ItemError, normalize_item
from mfi_worker.config.values import split_list
from mfi_worker.model.errors import UsageError
from mfi_worker.model.invalid_records import InvalidRecordError
from mfi_worker.serde.columns import ErrorsByIndex, format_value, map_distinct_values

NULL_TOKENS = frozenset({"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"})
"""The strings that tables use for a missing value."""
BOOLEANS_BY_TOKEN = {"true": True, "false": False}

_NUMBER = re.compile(r"[-+]?([0-9]{1,40}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LOCALIZED_NUMBER = re.compile(r"[-+$€£]*[0-9][0-9.,' ]*[$€£%]?")
"""Matches strings such as `9,5` and `$1,200.50`, which must not be ordered as text."""

_BRANCH_NODE_TYPES = frozenset(
    {"comparator", "and_expression", "or_expression", "not_expression", "function_expression"}
)
"""Nodes that evaluate every child against the record."""
_CHAIN_NODE_TYPES = frozenset(
    {"subexpression", "index_expression", "pipe", "flatten"}
    | {"projection", "filter_projection", "value_projection"}
)
"""Nodes that evaluate only their first child against the record."""

SyntaxNode = dict[str, Any]
"""A node of jmespath's syntax tree."""


class FieldPath(NamedTuple):
    """A sequence of field names, optionally followed by a projection over an array.

    `a.b` is `FieldPath(("a", "b"))`, `a[].b` is `FieldPath(("a",), ("b",), True)`, and `@` is
    `FieldPath(())`.
    """

    names: tuple[str, ...]
    element_names: tuple[str, ...] | None = None
    """The path to read from each element of the array at `names`."""
    flatten: bool = False
    """Whether one level of nested arrays is flattened first: `[]` as opposed to `[*]`."""


PathReader = Callable[[FieldPath, list[Any]], list[Any]]
"""Returns the path's value in each record, or None where the record has none."""


class Expression:
    """The value that the setting `flag`, written as `text`, extracts from each record."""

    def __init__(
        self, flag: str, text: str, paths: list[FieldPath], residual: SyntaxNode | None = None
    ) -> None:
        self.flag = flag
        self.text = text
        self.paths = paths
        self.residual = residual
        """A syntax tree over the list of the paths' values. None if the expression is one path."""
        self._interpreter: Any = _CoercingInterpreter()

    @classmethod
    def parse(cls, flag: str, text: str) -> Expression:
        """Raises `UsageError` if `text` is not valid JMESPath."""
        try:
            tree: Any = jmespath.compile(text).parsed
            _validate_function_calls(tree)
        except (JMESPathError, RecursionError) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise UsageError(
                f"{flag} {format_value(text)} is not valid JMESPath: {cause}. Write text as "
                "'text', a number as `5`, and a name with spaces or hyphens as \"a name\"."
            ) from None
        path = _match_field_path(tree)
        # A compiled projection keeps null elements, which would change a filter's truth value.
        if path is None and flag != "--filter":
            path = _match_projection(tree)
        if path is not None:
            return cls(flag, text, [path])
        paths: list[FieldPath] = []
        residual = _extract_paths(tree, paths)
        return cls(flag, text, paths, residual)

    def __str__(self) -> str:
        return f"{self.flag} {format_value(self.text)}"

    def evaluate(
        self, records: list[Any], read_path: PathReader
    ) -> tuple[list[Any], ErrorsByIndex]:
        """Returns the expression's value in each record, and the errors of those where it fails."""
        columns = [read_path(path, records) for path in self.paths] or [[None] * len(records)]
        if self.residual is None:
            return columns[0], {}
        if len(columns) == 1:
            return map_distinct_values(lambda value: self._interpret_residual([value]), columns[0])
        rows = list(map(list, zip(*columns, strict=True)))
        return map_distinct_values(self._interpret_residual, rows)

    def _interpret_residual(self, path_values: list[Any]) -> Any:
        try:
            return self._interpreter.visit(self.residual, path_values)
        except _NotANumberError as error:
            operand = format_value(error.args[0])
            cause = f"{operand} is no number. To skip such values, use to_number()"
        except (ValueError, TypeError, ArithmeticError) as error:
            # jmespath's own message would quote the whole value.
            cause = f"{getattr(error, 'function_name', 'a comparison')} got the wrong type of value"
        raise InvalidRecordError("unreadable", f"{self} failed: {cause}")


class CompositeExpression(Expression):
    """A session id or a timestamp that is made of several values: `--basket-by Member,Day`.

    A timestamp's parts are joined by spaces, and an id's parts as a JSON array. The value is None
    if any part is missing.
    """

    def __init__(self, flag: str, text: str, parts: list[Expression]) -> None:
        super().__init__(flag, text, [path for part in parts for path in part.paths])
        self._parts = parts

    def evaluate(
        self, records: list[Any], read_path: PathReader
    ) -> tuple[list[Any], ErrorsByIndex]:
        columns = []
        errors = ErrorsByIndex()
        for part in self._parts:
            values, part_errors = part.evaluate(records, read_path)
            texts, _ = map_distinct_values(_normalize_part, values)
            columns.append(texts)
            errors = part_errors | errors
        join_parts = " ".join if self.flag == "--time" else _format_json_array
        rows = zip(*columns, strict=True)
        return [join_parts(row) if all(row) else None for row in rows], errors


def parse_expression(flag: str, text: str) -> Expression:
    """Parses one expression or, for `--basket-by` and `--time`, a comma-separated list of them."""
    try:
        return Expression.parse(flag, text)
    except UsageError:
        if flag not in ("--basket-by", "--time") or len(parts := split_list(text)) < 2:
            raise
    return CompositeExpression(flag, text, [Expression.parse(flag, part) for part in parts])


def _normalize_part(value: Any) -> str:
    """Returns "" for a missing value, an array or an object."""
    try:
        return normalize_item(value) or ""
    except ItemError:
        return ""


def _format_json_array(texts: tuple[str, ...]) -> str:
    return msgspec.json.encode(texts).decode()


class _NotANumberError(ValueError):
    """Its argument is the string that was ordered against a number."""


class _CoercingInterpreter(TreeInterpreter):
    """Compares strings as the numbers or booleans that they spell, since table cells are strings.

    A numeric string is coerced if the other operand is a number or, in an ordering comparison such
    as `<`, another numeric string.
    """

    def visit_comparator(self, node: Any, value: Any) -> Any:
        visit_node: Any = self.visit
        operands = [visit_node(child, value) for child in node["children"]]
        if bool in map(type, operands):
            operands = list(map(_coerce_to_boolean, operands))
        numbers = list(map(_coerce_to_number, operands))
        is_ordering = node["value"] not in ("eq", "ne")
        has_number = any(type(operand) in (int, float) for operand in operands)
        if None not in numbers and (is_ordering or has_number):
            operands = numbers
        elif is_ordering and numbers != [None, None]:
            non_number = operands[numbers.index(None)]
            if type(non_number) is str:
                text = non_number.strip()
                if not text or text in NULL_TOKENS:
                    return None
                if has_number or _LOCALIZED_NUMBER.fullmatch(text):
                    raise _NotANumberError(non_number)
        literals = [{"type": "literal", "value": operand} for operand in operands]
        compare_operands: Any = super().visit_comparator
        return compare_operands({**node, "children": literals}, value)


def _coerce_to_boolean(value: Any) -> Any:
    """Returns `value` itself unless it is a string that spells a boolean."""
    return BOOLEANS_BY_TOKEN.get(value.lower(), value) if type(value) is str else value


def _coerce_to_number(value: Any) -> int | float | None:
    if type(value) is str and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if len(text) < 40 and text.lstrip("+-").isdecimal() else float(text)
    return value if type(value) in (int, float) else None


def _match_field_path(node: SyntaxNode) -> FieldPath | None:
    """Returns the path if `node` has the form `@`, `a` or `a.b`."""
    if node["type"] in ("identity", "current"):
        return FieldPath(())
    if node["type"] == "field":
        return FieldPath((node["value"],))
    if node["type"] == "subexpression":
        segments = [_match_field_path(child) for child in node["children"]]
        if all(segments):
            return FieldPath(tuple(name for path in segments if path for name in path.names))
    return None


def _match_projection(node: SyntaxNode) -> FieldPath | None:
    """Returns the path if `node` has the form `a.b[].c.d` or `a.b[*].c.d`."""
    if node["type"] != "projection":
        return None
    left, right = node["children"]
    flatten = left["type"] == "flatten"
    array_path = _match_field_path(left["children"][0] if flatten else left)
    element_path = _match_field_path(right)
    if array_path is None or element_path is None:
        return None
    return FieldPath(array_path.names, element_path.names, flatten)


def _extract_paths(node: SyntaxNode, paths: list[FieldPath]) -> SyntaxNode:
    """Appends the paths that `node` reads to `paths`. Returns a copy that reads them by index."""
    if node["type"] in ("literal", "expref"):
        return node
    path = _match_field_path(node)
    if path is None and node["type"] in _BRANCH_NODE_TYPES:
        return {**node, "children": [_extract_paths(child, paths) for child in node["children"]]}
    if path is None and node["type"] in _CHAIN_NODE_TYPES:
        first_child, *other_children = node["children"]
        return {**node, "children": [_extract_paths(first_child, paths), *other_children]}
    input_path = path or FieldPath(())
    if input_path not in paths:
        paths.append(input_path)
    index_node = {"type": "index", "value": paths.index(input_path), "children": []}
    return index_node if path else {"type": "pipe", "children": [index_node, node]}


def _validate_function_calls(node: SyntaxNode) -> None:
    """Raises for a wrong name or argument count, which jmespath reports only on evaluation."""
    if node["type"] == "expref":
        raise JMESPathError("a single & belongs in a function's argument")
    is_call = node["type"] == "function_expression"
    if is_call:
        name = node["value"]
        functions: Any = getattr(Functions, "FUNCTION_TABLE")  # noqa: B009 (absent from the stubs)
        if name not in functions:
            raise JMESPathError(f"there is no function {name}()")
        signature = functions[name]["signature"]
        argument_count = len(node["children"])
        has_too_many = argument_count > len(signature) and "variadic" not in signature[-1]
        if argument_count < len(signature) or has_too_many:
            raise JMESPathError(f"{name}() takes {len(signature)} arguments, not {argument_count}")
    for child in node["children"]:
        if isinstance(child, dict):
            is_reference_argument = is_call and child["type"] == "expref"
            _validate_function_calls(child["children"][0] if is_reference_argument else child)
