"""Detects how a text file's lines split into cells, and reads them as batches of rows.

Besides delimited text, the dialects cover list literals and the formats of Weka, Orange and SPMF.
"""

import csv
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

import msgspec
import numpy as np

from mfi_worker.files.text_file import TextFile
from mfi_worker.model.errors import UsageError
from mfi_worker.model.invalid_records import MAX_MESSAGE_BYTES
from mfi_worker.serde.columns import ParsedBatch
from mfi_worker.serde.expressions import NULL_TOKENS

type Row = list[str]
type LineParser = Callable[[Iterable[str]], Iterator[Row]]

WHITESPACE = " "
"""As a delimiter, this stands for any run of whitespace."""

BATCH_CELLS = 25_000
"""The target size of a batch. A cell takes 100 bytes as a `str`, and counts against `--memory`."""
_ROWS_PER_READ = 64
_SAMPLE_LINES = 200

_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
_EXCEL_SEP_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"[^"]*"')
_R_STRING_START = re.compile(r"(?!NA$|NaN$|TRUE$|FALSE$)[^\W\d]")
_ZERO_FRACTION = re.compile(r"\.0\b")
_STRING_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""

_LIST_LITERAL = re.compile(r"(?s)(?:c|set|frozenset|array)?(?:\((.*)\)|\[(.*)\]|\{(.*)\})")
_UNMATCHED_CLOSING_BRACKET = re.compile(r"[^\[{(]*[\]})]")
_SPACE_SEPARATED_INTEGERS = re.compile(r"[0-9\s]+")
_LIST_ELEMENT = re.compile(r"""\s*(?:"([^"]*)"(?=[\s,]|$)|'([^']*)'(?=[\s,]|$)|([^,]+)),?""")

_ARFF_START = re.compile(r"(?i)(\s|%.*\n)*+@relation\s")
_ARFF_ATTRIBUTE = re.compile(
    rf"(?i)@attribute\s+({_STRING_LITERAL}|[^\s{{]+)\s*(?:\{{\s*({_STRING_LITERAL}|[^,}}]*))?"
)
_ARFF_CELL = re.compile(rf"(?:^|,)\s*((?:[0-9]+\s+)?{_STRING_LITERAL}|[^,]*)")

_ORANGE_TYPES_LINE = re.compile(
    r"(?i)(?:(?:[dcst]|discrete|continuous|string|time|\S+(?: \S+)+)(?:\t|$))+"
)
_ORANGE_ROLES_LINE = re.compile(r"(?i)(?:class|meta|ignore)?(?:\t(?:class|meta|ignore)?)+")

_SPMF_ITEM_NAME = re.compile(r"@ITEM=(-?[0-9]+)=(.*)")
_SPMF_LINE = re.compile(
    r"@CONVERTED_FROM_[A-Z]+|@ITEM=.*|[-<>0-9 ]* -1 -2|[0-9 ]+:-?[0-9.]+:[-0-9. ]+"
)
_SPMF_SEQUENCE_SEPARATOR = re.compile(r"-1|-2|<[0-9]+>")


class Dialect(NamedTuple):
    description: str
    delimiter: str
    parse_lines: LineParser
    """Yields an empty row for a line without data, so that line numbers can be computed."""
    has_header: bool | None = None
    """None if the format does not specify it."""
    non_csv_substrings: tuple[str, ...] | None = None
    """Text without these substrings parses as plain CSV. None if no text does."""
    keeps_blank_rows: bool = False
    """Whether blank cells are explicit missing values, so that a row of them is an empty basket."""


class RowReader(Iterator[ParsedBatch]):
    """Yields batches of non-blank rows, with the line number on which each row starts.

    It parses all of `source`, unless it is given `lines`, which start at `first_line_number`.
    """

    def __init__(
        self,
        source: TextFile,
        dialect: Dialect,
        lines: Iterable[str] | None = None,
        first_line_number: int = 1,
    ) -> None:
        self._source = source
        self._keeps_blank_rows = dialect.keeps_blank_rows
        self._rows = dialect.parse_lines(source.iter_lines() if lines is None else lines)
        self.next_line_number = first_line_number

    def __next__(self) -> ParsedBatch:
        while rows := self._read_rows():
            batch = self._build_batch(rows)
            if batch.records:
                return batch
        raise StopIteration

    def _read_rows(self) -> list[Row]:
        """Returns rows of about `BATCH_CELLS` cells in total, or none at the end of the input."""
        rows: list[Row] = []
        cell_count = 0
        try:
            while cell_count < BATCH_CELLS and not (rows and self._source.should_flush()):
                previous_count = len(rows)
                rows.extend(islice(self._rows, self._source.limit_line_count(_ROWS_PER_READ)))
                if len(rows) == previous_count:
                    break
                cell_count += sum(map(len, rows[previous_count:])) or _ROWS_PER_READ
        except csv.Error as error:
            parsed_line_count = len(rows) + "".join(chain(*rows)).count("\n")
            line_number = self.next_line_number + parsed_line_count
            cause = f"a quoted cell is not closed properly ({error})"
            raise self._source.build_error(line_number, cause) from None
        return rows

    def _build_batch(self, rows: list[Row]) -> ParsedBatch:
        """Assigns line numbers to `rows`, and drops the blank ones."""
        row_texts = list(map("".join, rows))
        line_counts = np.ones(len(rows), np.int64)
        if "\n" in "".join(row_texts):
            line_counts += np.fromiter(map(str.count, row_texts, repeat("\n")), np.int64, len(rows))
        batch = ParsedBatch(rows, self.next_line_number + np.cumsum(line_counts) - line_counts)
        contents = rows if self._keeps_blank_rows else map(str.strip, row_texts)
        batch.keep_records(list(map(bool, contents)))
        self.next_line_number += int(line_counts.sum())
        return batch


def detect_dialect(
    source: TextFile, delimiter: str | None, file_format: str | None = None
) -> Dialect:
    """Returns the dialect of `source.head`, given the values of `--delimiter` and `--format`."""
    lines = list(filter(None, map(str.strip, source.head.split("\n", _SAMPLE_LINES)[:-1])))
    lines = lines or [source.head.strip()]
    if _ARFF_START.match(source.head):
        return _keep_missing_value_rows(Dialect("ARFF", ",", _parse_arff, has_header=True))
    if _is_orange(source.head):
        parse_lines = _skip_lines(_build_delimited_dialect("\t", source).parse_lines, {1, 2})
        dialect = Dialect("Orange", "\t", parse_lines, has_header=True)
        return _keep_missing_value_rows(_erase_null_token(dialect, "?"))
    if not delimiter and _is_spmf(lines):
        return Dialect("SPMF", WHITESPACE, _parse_spmf, has_header=False)
    if not delimiter and are_list_literals(lines):
        return Dialect("lists in brackets", ",", partial(map, parse_list_literal), has_header=False)
    if sep_line := _EXCEL_SEP_LINE.match(source.head):
        dialect = _build_delimited_dialect(delimiter or sep_line[1], source)
        parse_lines = _skip_lines(dialect.parse_lines, {0})
        return dialect._replace(parse_lines=parse_lines, non_csv_substrings=None)
    is_csv = file_format == "csv" or (file_format is None and source.suffix in (".csv", ".tsv"))
    dialect = _build_delimited_dialect(delimiter or _detect_delimiter(source, is_csv), source)
    if _has_integers_as_floats(lines, dialect.delimiter):
        return _strip_zero_fractions(dialect, lines[0])
    if _quotes_all_strings(lines, dialect.delimiter):
        return _erase_null_token(dialect, "NA")
    return dialect


# Delimited text


def _detect_delimiter(source: TextFile, is_csv: bool) -> str:
    """Returns the delimiter found in the most lines. `csv.Sniffer` needs equal-length rows."""
    unquoted_lines = _QUOTED_CELL.sub("x", source.head).split("\n")
    lines = list(filter(None, map(str.strip, unquoted_lines, repeat(" "))))

    def count_lines(delimiter: str) -> int:
        return sum(delimiter in line for line in lines)

    def compute_score(delimiter: str) -> tuple[int, int]:
        return count_lines(delimiter), sum(line.count(delimiter) for line in lines)

    is_dat = source.suffix == ".dat" and not is_csv
    candidates = [candidate for candidate in _DELIMITER_NAMES if candidate != "\t" or not is_dat]
    delimiter = max(candidates, key=compute_score)
    delimited_line_count = count_lines(delimiter)
    if not delimited_line_count:
        if not is_csv:
            return WHITESPACE
        return "\t" if source.suffix == ".tsv" else ","
    if is_csv or delimited_line_count * (2 if is_dat else 5) > len(lines):
        return delimiter
    if is_dat:
        return WHITESPACE

    # Few lines contain the delimiter. If it separates items, their cells occur in other lines too.
    cell_counts = Counter(cell.strip() for line in lines for cell in line.split(delimiter))
    if not any(" " in cell for cell in cell_counts):
        return delimiter
    split_cells = [
        cell.strip() for line in lines if delimiter in line for cell in line.split(delimiter)
    ]
    if sum(cell_counts[cell] > 1 for cell in split_cells) * 2 > len(split_cells):
        return delimiter
    if delimiter == "\t":
        return WHITESPACE
    raise UsageError(
        f"The items of {source.name} could be separated by spaces or by "
        f"{_DELIMITER_NAMES[delimiter]}. Pass --delimiter space or --delimiter '{delimiter}'."
    )


def _build_delimited_dialect(delimiter: str, source: TextFile) -> Dialect:
    def parse_lines(lines: Iterable[str]) -> Iterator[Row]:
        if delimiter == WHITESPACE and '"' not in source.head:
            return map(str.split, lines)
        if len(delimiter) > 1:
            return map(str.split, map(str.rstrip, lines, repeat("\n")), repeat(delimiter))
        if delimiter == WHITESPACE:
            lines = map(str.expandtabs, lines, repeat(1))
        csv.field_size_limit(MAX_MESSAGE_BYTES)
        # Without `strict`, an unclosed quote would silently consume all the following lines.
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    delimiter_name = {**_DELIMITER_NAMES, WHITESPACE: "spaces"}.get(delimiter, repr(delimiter))
    return Dialect(
        f"split at {delimiter_name}",
        delimiter,
        parse_lines,
        non_csv_substrings=() if delimiter in _DELIMITER_NAMES else None,
    )


def _skip_lines(parse_lines: LineParser, line_indices: set[int]) -> LineParser:
    """Returns a parser that treats the lines at the zero-based `line_indices` as empty."""
    return lambda lines: parse_lines(
        "" if index in line_indices else line for index, line in enumerate(lines)
    )


def _keep_missing_value_rows(dialect: Dialect) -> Dialect:
    """Returns a dialect that keeps a row of `?` as blank cells, and still skips blank lines."""
    blank_characters = dialect.delimiter + string.whitespace

    def parse_lines(lines: Iterable[str]) -> Iterator[Row]:
        return dialect.parse_lines(line if line.strip(blank_characters) else "\n" for line in lines)

    return dialect._replace(parse_lines=parse_lines, keeps_blank_rows=True)


def _quotes_all_strings(lines: list[str], delimiter: str) -> bool:
    """Whether every string is quoted, as R writes it. An unquoted NA is then a missing value."""
    unquoted_cells = _QUOTED_CELL.sub("", delimiter.join(lines)).split(delimiter)
    return (
        delimiter in _DELIMITER_NAMES
        and lines[0].startswith('"')
        and not any(map(_R_STRING_START.match, unquoted_cells))
    )


def _erase_null_token(dialect: Dialect, token: str) -> Dialect:
    """Returns a dialect in which an unquoted cell that equals `token` is blank."""
    delimiter = dialect.delimiter
    pattern = re.compile(rf'("[^"]*")|(?<![^{delimiter}]){re.escape(token)}(?![^{delimiter}\n])')

    def parse_lines(lines: Iterable[str]) -> Iterator[Row]:
        return dialect.parse_lines(
            pattern.sub(r"\1", line) if token in line else line for line in lines
        )

    non_csv_substrings = None
    if dialect.non_csv_substrings is not None:
        non_csv_substrings = (delimiter + token, token + delimiter)
    return dialect._replace(parse_lines=parse_lines, non_csv_substrings=non_csv_substrings)


def _has_integers_as_floats(lines: list[str], delimiter: str) -> bool:
    """Whether both 7 and 7.0 occur. pandas writes the latter in a column that has blanks."""
    cells = {cell for line in lines[1:] for cell in line.split(delimiter)}
    integers = {cell.removesuffix(".0") for cell in cells}
    are_integers = "" in cells and all(map(str.isdecimal, integers - {""}))
    return are_integers and len(integers) < len(cells)


def _strip_zero_fractions(dialect: Dialect, first_line: str) -> Dialect:
    """Returns a dialect that reads 7.0 as 7, and pandas' default `0,1,2` as a header."""

    def parse_lines(lines: Iterable[str]) -> Iterator[Row]:
        return dialect.parse_lines(map(partial(_ZERO_FRACTION.sub, ""), lines))

    names = first_line.removeprefix(dialect.delimiter).split(dialect.delimiter)
    has_default_header = names == list(map(str, range(len(names))))
    return dialect._replace(
        parse_lines=parse_lines, has_header=has_default_header or None, non_csv_substrings=(".0",)
    )


# List literals


def are_list_literals(texts: list[str], require_punctuation: bool = True) -> bool:
    """Whether every non-null text is one list, such as `['a', 'b']` or `{a,b}` but not `[a] b [c]`.

    With `require_punctuation`, at least one text must also contain a comma or a quote.
    """
    texts = [text for text in texts if text and text not in NULL_TOKENS]
    unquoted_contents = (_strip_brackets(re.sub(_STRING_LITERAL, "", text)) for text in texts)
    return (
        bool(texts)
        and all(map(_LIST_LITERAL.fullmatch, texts))
        and not any(map(_UNMATCHED_CLOSING_BRACKET.match, unquoted_contents))
        and (not require_punctuation or any(char in text for text in texts for char in ",'\""))
    )


def parse_list_literal(text: str) -> Row:
    """Returns the elements of a list as JSON, Python, numpy, R or PostgreSQL writes it."""
    text = text.strip()
    if text.startswith("[") and ('"' in text or "null" in text):
        with suppress(msgspec.DecodeError):
            return list(filter(None, msgspec.json.decode(text, type=list[str | None])))
    contents = "" if text in NULL_TOKENS else _strip_brackets(text)
    if _SPACE_SEPARATED_INTEGERS.fullmatch(contents):
        return contents.split()
    return list(map("".join, _LIST_ELEMENT.findall(contents)))


def _strip_brackets(text: str) -> str:
    # `frozenset({1, 2})` and `array([1, 2])` have two pairs of brackets.
    depth = 2 if text.startswith(("frozenset", "array")) else 1
    for _ in range(depth):
        if match := _LIST_LITERAL.fullmatch(text):
            text = "".join(match.groups(""))
    return text


# The formats of other mining programs


def _parse_arff(lines: Iterable[str]) -> Iterator[Row]:
    """Parses Weka's ARFF. A value that a sparse row omits is 0, or the first nominal value."""
    names: Row = []
    defaults: Row = []
    for line in map(str.strip, lines):
        if attribute := _ARFF_ATTRIBUTE.match(line):
            names.append(_unquote_arff_value(attribute[1]))
            defaults.append(_unquote_arff_value(attribute[2] or "0"))
        if not line or line[0] in "%@":
            yield names.copy() if line.lower().startswith("@data") else []
        elif line[0] == "{":
            pairs = [cell.split(None, 1) for cell in _ARFF_CELL.findall(line[1:].rstrip("}"))]
            values = {pair[0]: _unquote_arff_value(pair[-1]) for pair in pairs if pair}
            yield [values.get(str(index), default) for index, default in enumerate(defaults)]
        else:
            cells = map(_unquote_arff_value, _ARFF_CELL.findall(line))
            yield ["" if cell == "?" else cell for cell in cells]


def _unquote_arff_value(text: str) -> str:
    text = text.strip()
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text.startswith(("'", '"')) else text


def _is_orange(head: str) -> bool:
    """Whether the second and third lines declare the types and roles of the columns."""
    lines = head.split("\n", 3)
    return len(lines) >= 3 and bool(
        _ORANGE_ROLES_LINE.fullmatch(lines[2]) and _ORANGE_TYPES_LINE.fullmatch(lines[1])
    )


def _is_spmf(lines: list[str]) -> bool:
    data_lines = [line for line in lines if not line.startswith(("#", "%"))]
    if not data_lines or not _SPMF_LINE.fullmatch(data_lines[0]):
        return False
    # A time of day also matches `items:total:utilities`, but utilities have one value per item.
    utility_lines = [line.split(":") for line in data_lines if ":" in line and line[0] != "@"]
    return not utility_lines or any(" " in parts[-1] and " " in parts[0] for parts in utility_lines)


def _parse_spmf(lines: Iterable[str]) -> Iterator[Row]:
    """Parses SPMF. A sequence becomes one basket of all its items, and utilities are ignored."""
    names_by_id: dict[str, str] = {}
    for line in map(str.strip, lines):
        if item_name := _SPMF_ITEM_NAME.fullmatch(line):
            names_by_id[item_name[1]] = item_name[2]
        tokens = [] if line.startswith(("#", "%", "@")) else line.partition(":")[0].split()
        yield [
            names_by_id.get(token, token)
            for token in tokens
            if not _SPMF_SEQUENCE_SEPARATOR.fullmatch(token)
        ]
