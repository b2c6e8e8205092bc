"""Heuristics that infer a file's header and column roles from a sample of its first rows.

`sample` is the output of `build_sample`. Where it has been split, `header` is the candidate header
row and `body` is the rows after it. Columns are identified by zero-based index.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, dropwhile, pairwise, takewhile, zip_longest

from mfi_worker.files.dialects import Row
from mfi_worker.serde.expressions import NULL_TOKENS

SAMPLE_ROWS = 1000
HEADER_SEARCH_ROWS = 20
"""A header must be among this many leading rows."""
_MIN_EVIDENCE_ROWS = 10
"""In fewer rows, a pattern in the values may be a coincidence."""
_MIN_BOOLEAN_FRACTION = 0.85
"""The fraction of a column's non-blank cells that must be boolean for it to count as one-hot."""

TRUE_VALUES = frozenset({"1", "true", "t", "yes", "y", "x"})
FALSE_VALUES = frozenset({"0", "false", "f", "no", "n", ""})
# A one-hot table uses a single encoding, so baskets of the items t, x and y do not match.
_BOOLEAN_ENCODINGS = [("0", "1"), ("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f"), ("x",)]

QUANTITY = re.compile(r"-?[0-9]+([.,][0-9]+)?")
COMMENT = re.compile(r"#( |$)|```")
_DECIMAL_BIT = re.compile(r"[01][.,]0+")
_NUMBER_SUFFIX = re.compile(r"(.*?)([0-9]+)")
_NUMERIC = re.compile(r"[-+]?[0-9][0-9.,:/ TZ+-]*")
"""Matches numbers, and also dates and times that are written in digits."""
_DATE = re.compile(r"[0-9]{4}([-/.])[0-9]{1,2}\1[0-9]|[0-9]{1,2}([-/.])[0-9]{1,2}\2[0-9]{4}")

# These patterns match the output of `normalize_column_name`.
_CUSTOMER_ID_NAME = re.compile(r"(customer|member|user|visitor)(id|no|nr|num|number)?")
_ID_NAME = re.compile(
    r"(t?id|transactions?|trans|txn|order|invoice|basket|bill|receipt|ticket|session|cart"
    rf"|index|row|unnamed0)(id|no|nr|num|number)?|{_CUSTOMER_ID_NAME.pattern}"
)
_ITEM_NAME = re.compile(r"(item|product|sku|article|stock)s?(id|no|code|name|description|list)?")
_METADATA_NAME = re.compile(r".*(date|timestamp)|time|quantity|qty|(unit)?price|amount|description")


def build_sample(rows: Sequence[Row]) -> list[Row]:
    """Returns the first `SAMPLE_ROWS` rows, with trimmed cells and no trailing blank cells."""
    sample = [[cell.strip() for cell in row] for row in rows[:SAMPLE_ROWS]]
    for row in sample:
        while row and not row[-1]:
            row.pop()
    return sample


# Column names


def normalize_column_name(name: str) -> str:
    """Returns `name` case-folded, without spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(normalize_column_name(name)))


def is_metadata_name(name: str) -> bool:
    """Whether `name` denotes a property of the row, such as an id, a date or a price."""
    return is_id_name(name) or bool(_METADATA_NAME.fullmatch(normalize_column_name(name)))


def _is_item_name(name: str) -> bool:
    return bool(_ITEM_NAME.fullmatch(normalize_column_name(name)))


def _is_known_name(name: str) -> bool:
    return is_metadata_name(name) or _is_item_name(name)


# Headers and titles


def find_header_candidates(sample: list[Row]) -> list[int]:
    """Returns 0, and the index of every row that follows only much shorter (title) rows."""
    cell_counts = [sum(map(bool, row)) for row in sample[:HEADER_SEARCH_ROWS]]
    return [0] + [
        index
        for index in range(1, len(cell_counts))
        if max(cell_counts[:index]) < min(cell_counts[index], 3)
    ]


def infer_header_index(sample: list[Row]) -> int | None:
    """Returns the index of the row that is evidently a header, or None if there is none."""
    for index in find_header_candidates(sample):
        header = sample[index]
        body = [row for row in sample[index + 1 :] if row != header]
        if (
            body
            and not find_recurring_cells(header, body)
            and (
                find_numbered_columns(header, body)
                or _is_table_header(header, body)
                or _has_unnamed_index_column(header, body)
            )
        ):
            return index
        if _is_one_hot_header(header, body):
            return index
    return None


def find_header_by_names(sample: list[Row], names: list[str]) -> int:
    """Returns the index of the first row that contains the most of `names`.

    If no row contains any, returns the index of the widest header candidate.
    """
    expected_names = set(map(normalize_column_name, names))
    match_counts = [
        len(expected_names.intersection(map(normalize_column_name, filter(None, row))))
        for row in sample[:HEADER_SEARCH_ROWS]
    ]
    if any(match_counts):
        return match_counts.index(max(match_counts))
    return max(find_header_candidates(sample), key=lambda index: len(sample[index]))


def has_space_delimited_header(sample: list[Row]) -> bool:
    """Whether a space-delimited file starts with a header. That is rare, so the test is strict."""
    header, *body = sample
    if any(map(is_id_name, header)) and any(map(_is_item_name, header)):
        return not find_recurring_cells(header, body)
    return set(map(len, sample)) == {len(header)} and _is_one_hot_header(header, body)


def find_recurring_cells(header: Row, body: list[Row]) -> set[str]:
    """Returns the cells of `header` that occur in `body`. Items recur, and column names do not."""
    # An unnamed first column is a row index, whose values are no evidence.
    first_column = 0 if header[0] else 1
    return set(header).intersection(cell for row in body for cell in row[first_column:] if cell)


def count_title_rows(sample: list[Row], line_numbers: list[int]) -> int:
    """Returns the number of leading rows that are comments, or a title before the only blank line.

    `line_numbers[i]` is the line on which `sample[i]` starts.
    """
    if comment_count := len(list(takewhile(lambda row: COMMENT.match(row[0]), sample))):
        return comment_count
    rows_after_gaps = [
        index
        for index, (previous, current) in enumerate(pairwise(line_numbers), 1)
        if current > previous + 1
    ]
    if len(rows_after_gaps) != 1 or rows_after_gaps[0] * 4 > min(len(sample), HEADER_SEARCH_ROWS):
        return 0
    titles = sample[: rows_after_gaps[0]]
    body = sample[rows_after_gaps[0] :]
    is_phrase = len(titles[0]) == 1 and " " in titles[0][0]
    if is_phrase and not any(find_recurring_cells(row, body) for row in titles):
        return len(titles)
    return 0


def _has_unnamed_index_column(header: Row, body: list[Row]) -> bool:
    return not header[0] and is_first_column_sequential(body)


def _is_one_hot_header(header: Row, body: list[Row]) -> bool:
    if not body or max(map(len, body)) > len(header):
        return False
    one_hot_columns = find_one_hot_columns(header, body, find_item_candidates(header, body))
    columns = _transpose(header, body)
    values = set(chain.from_iterable(columns[index] for index in one_hot_columns))
    return bool(one_hot_columns) and values.isdisjoint(header[index] for index in one_hot_columns)


def _is_table_header(header: Row, body: list[Row]) -> bool:
    """Whether `header` has well-known names, or precedes numeric or categorical columns."""
    names = list(filter(None, header))
    if any(map(_NUMERIC.fullmatch, names)) or _has_duplicates(names):
        return False
    known_name_count = sum(map(_is_known_name, names))
    if known_name_count == len(names) or known_name_count > 1:
        return True
    row_count_by_width = Counter(map(len, body))
    if len(names) < 2 or max(row_count_by_width) > len(header):
        return False
    value_sets = [set(column) - {""} for column in _transpose(header, body)]
    is_numeric = [bool(values) and all(map(_NUMERIC.fullmatch, values)) for values in value_sets]
    if row_count_by_width[len(header)] * 2 < len(body):
        return all(is_numeric[1:])
    if known_name_count or any(is_numeric):
        return True
    # A categorical attribute has few values, which occur only in its column. An item may occur in
    # any column.
    column_count_by_value = Counter(chain.from_iterable(value_sets))
    return len(body) >= _MIN_EVIDENCE_ROWS and any(
        all(column_count_by_value[value] == 1 for value in values)
        for values in value_sets
        if 0 < len(values) * 3 <= len(body)
    )


# One-hot and quantity tables


def normalize_boolean(cell: str) -> str:
    """Returns `cell` in the spelling of `TRUE_VALUES` and `FALSE_VALUES`. A null is blank."""
    cell = cell.strip()
    if cell in NULL_TOKENS or cell == "?":
        return ""
    return cell[0] if _DECIMAL_BIT.fullmatch(cell) else cell.lower()


def find_item_candidates(header: Row, body: list[Row]) -> list[int]:
    """Returns the columns whose names could be items.

    A column with a metadata name, such as `cart` or `date`, qualifies only if it is boolean. A
    first column of unique values is an id, and does not qualify.
    """
    columns = _transpose(header, body)

    def is_boolean_column(index: int) -> bool:
        values = set(map(normalize_boolean, set(columns[index])))
        has_true_and_false = values & TRUE_VALUES and values & FALSE_VALUES
        return bool(has_true_and_false) and values <= TRUE_VALUES | FALSE_VALUES

    candidates = [
        index
        for index, name in enumerate(header)
        if name and (not is_metadata_name(name) or is_boolean_column(index))
    ]
    first_column = columns[0] if len(candidates) > 2 and candidates[0] == 0 else ()
    is_unique = len(set(first_column) - {""}) == len(first_column) > 2
    # A few small quantities, such as 2, 1 and 5, may be unique too.
    may_be_quantities = len(first_column) < _MIN_EVIDENCE_ROWS and all(
        len(cell) < 3 and cell.isdecimal() for cell in first_column
    )
    is_id_column = is_unique and (not may_be_quantities or is_first_column_sequential(body))
    return candidates[1:] if is_id_column else candidates


def find_one_hot_columns(header: Row, body: list[Row], candidates: list[int]) -> list[int]:
    """Returns the boolean columns among `candidates`, or an empty list if there are fewer than 2.

    A few non-boolean cells are tolerated here, so that the reader reports them with their lines.
    """
    columns = _transpose_as_booleans(header, body)
    value_counts = {index: Counter(filter(None, columns[index])) for index in candidates}

    def count_matching_cells(encoding: tuple[str, ...]) -> int:
        return sum(counts[value] for counts in value_counts.values() for value in encoding)

    encoding = max(_BOOLEAN_ENCODINGS, key=count_matching_cells)
    one_hot_columns = [
        index
        for index, counts in value_counts.items()
        if sum(counts[value] for value in encoding) >= _MIN_BOOLEAN_FRACTION * counts.total()
    ]
    true_column_count = sum(
        not TRUE_VALUES.isdisjoint(value_counts[index]) for index in one_hot_columns
    )
    non_blank_column_count = sum(bool(value_counts[index]) for index in one_hot_columns)
    if true_column_count > 1 or (one_hot_columns == candidates and non_blank_column_count > 1):
        return one_hot_columns
    return []


def is_quantity_table(header: Row, body: list[Row], candidates: list[int]) -> bool:
    """Whether `candidates` contain numbers with interior zeros or blanks, unlike item ids."""
    columns = [
        column
        for index, column in enumerate(_transpose_as_booleans(header, body))
        if index in candidates
    ]
    if len(columns) < 2 or not all(map(QUANTITY.fullmatch, set(chain(*columns)) - {""})):
        return False
    # In a sorted basket the item 0 comes first and the padding last, so neither is interior.
    adjacent_cells = [
        pair for left, right in pairwise(columns) for pair in zip(left, right, strict=True)
    ]
    blank_count = sum(not left and right not in FALSE_VALUES for left, right in adjacent_cells)
    if find_numbered_columns(header, body):
        zero_count = sum(
            left == "0" and right not in FALSE_VALUES for left, right in adjacent_cells[len(body) :]
        )
    else:
        zero_count = sum(right == "0" for _, right in adjacent_cells)
    return 10 * (blank_count + zero_count) > len(body)


def find_dense_columns(
    header: Row, body: list[Row], candidates: list[int], one_hot_columns: list[int]
) -> list[int]:
    """Returns the `candidates` that are never zero or blank, and so may be an age or a total.

    That is evidence only next to one-hot columns, or over `_MIN_EVIDENCE_ROWS` rows.
    """
    if not one_hot_columns and len(body) < _MIN_EVIDENCE_ROWS:
        return []
    columns = _transpose_as_booleans(header, body)
    return [
        index
        for index in candidates
        if index not in one_hot_columns and FALSE_VALUES.isdisjoint(columns[index])
    ]


def is_one_hot_matrix(sample: list[Row]) -> bool:
    """Whether the rows after the first are one-hot. As baskets, they would repeat their items."""
    first_row, *body = sample
    if len(body) < 2:
        return False
    width = len(body[0])
    if width < 3 or set(map(len, body)) != {width}:
        return False
    return len(find_one_hot_columns(first_row, body, list(range(width)))) >= max(3, width - 1)


def has_repeated_numbers(body: list[Row], columns: list[int]) -> bool:
    """Whether over a third of the rows repeat a number or a boolean. Counts do; items do not."""

    def is_number_or_boolean(cell: str) -> bool:
        return bool(_NUMERIC.fullmatch(cell)) or cell.lower() in ("true", "false", "yes", "no")

    rows = [
        [row[index] for index in columns if index < len(row) and is_number_or_boolean(row[index])]
        for row in body
    ]
    return sum(map(_has_duplicates, rows)) * 3 > len(rows)


def has_numeric_column(header: Row, body: list[Row]) -> bool:
    return any(all(map(_NUMERIC.fullmatch, column)) for column in _transpose(header, body))


# One basket per row


def find_numbered_columns(header: Row, body: list[Row]) -> list[int]:
    """Returns the columns named like `Item 1, Item 2, ...`, if every row is one basket."""
    matches = {
        index: match
        for index, name in enumerate(header)
        if (match := _NUMBER_SUFFIX.fullmatch(normalize_column_name(name)))
    }
    numbers = [int(match[2]) for match in matches.values() if len(match[2]) < 6]
    is_consecutive = all(current == previous + 1 for previous, current in pairwise(numbers))
    if len(numbers) < 2 or numbers[0] > 1 or not is_consecutive:
        return []
    other_names = [name for index, name in enumerate(header) if name and index not in matches]
    prefixes = {match[1] for match in matches.values()}
    if len(prefixes) > 1 or not all(map(_is_known_name, other_names)):
        return []
    # If the body has cells such as `item7, item9` or `7, 9`, then `header` is just another basket.
    body_matches = (
        _NUMBER_SUFFIX.fullmatch(normalize_column_name(cell))
        for row in body
        for cell in row[min(matches) :]
    )
    if any(match and match[1] in prefixes for match in body_matches):
        return []
    return [] if max(map(len, body), default=0) > len(header) else list(matches)


def find_padding_tokens(body: list[Row], has_header: bool) -> list[str]:
    """Returns the null tokens, such as NaN, that only pad rows to the same width.

    `NA` and `None` may be items, so without a header they must occur twice within one row.
    """
    if len(set(map(len, body))) != 1 or len(body[0]) <= 1:
        return []
    padding_tokens = []
    for token in sorted(NULL_TOKENS.intersection(chain(*body))):
        suffixes = [list(dropwhile(token.__ne__, row)) for row in body if token in row]
        is_only_trailing = set(chain(*suffixes)) == {token}
        is_unambiguous = has_header or token not in ("NA", "None") or max(map(len, suffixes)) > 1
        if is_only_trailing and is_unambiguous:
            padding_tokens.append(token)
    return padding_tokens


def is_first_column_sequential(body: list[Row]) -> bool:
    """Whether the first column is 1, 2, 3... or 0, 1, 2..."""
    start = 1 if body[0][:1] == ["1"] else 0
    return all(row[:1] == [str(number)] for number, row in enumerate(body, start))


def has_row_numbers(sample: list[Row]) -> bool:
    """Whether the first column numbers the rows. Non-numeric items need fewer rows of evidence."""
    has_numeric_items = any(cell.isdecimal() for row in sample for cell in row[1:])
    min_row_count = _MIN_EVIDENCE_ROWS if has_numeric_items else 3
    return (
        len(sample) >= min_row_count
        and max(map(len, sample)) > 1
        and is_first_column_sequential(sample)
    )


def count_leading_time_columns(sample: list[Row]) -> int:
    """Returns 1 if every row starts with a date, 2 if a time of day follows it, and otherwise 0."""
    if not all(_DATE.match(row[0]) and row[1:] for row in sample):
        return 0
    return 2 if all(":" in row[1] and _NUMERIC.fullmatch(row[1]) for row in sample) else 1


# Long format: one item per row


def infer_long_format_columns(header: Row, body: list[Row]) -> tuple[list[int], int | None]:
    """Returns the likeliest basket id columns, and the item column or None if it is ambiguous."""
    columns = _transpose(header, body)[: len(header)]
    date_columns = [index for index, cells in enumerate(columns) if all(map(_DATE.match, cells))]
    named_id_columns = [
        index
        for index, name in enumerate(header)
        if is_id_name(name) and _has_duplicates(columns[index])
    ]
    order_id_columns = [
        index
        for index in named_id_columns
        if not _CUSTOMER_ID_NAME.fullmatch(normalize_column_name(header[index]))
    ]
    if order_id_columns:
        id_columns = order_id_columns[:1]
    elif named_id_columns:
        # A customer has one basket per date.
        id_columns = named_id_columns[:1] + date_columns[:1]
    else:
        id_columns = [
            index
            for index, cells in enumerate(columns)
            if index not in date_columns and _has_contiguous_ids(cells)
        ][:1]

    remaining = [index for index in range(len(columns)) if index not in id_columns + date_columns]
    item_columns = (
        [index for index in remaining if _is_item_name(header[index])][:1]
        or [index for index in remaining if not all(map(_NUMERIC.fullmatch, columns[index]))]
        or [index for index in remaining if ":" not in "".join(columns[index])]
    )
    return id_columns, item_columns[0] if len(item_columns) == 1 else None


def is_long_format(sample: list[Row]) -> bool:
    """Whether headerless rows look like `1,bread  1,milk  2,tea`, or have a date column."""
    if len(sample) < 4 or len(set(map(len, sample))) > 1 or len(sample[0]) < 2:
        return False
    columns = _transpose([], sample)
    if any(all(map(_DATE.match, cells)) for cells in columns):
        return True
    ids, *other_columns = columns
    if not _has_contiguous_ids(ids):
        return False
    other_values = set(chain(*other_columns))
    if all(map(_NUMBER_SUFFIX.fullmatch, other_values)):
        return len(other_columns) == 1 and len(set(ids)) >= _MIN_EVIDENCE_ROWS
    return other_values.isdisjoint(ids)


def _has_contiguous_ids(cells: Sequence[str]) -> bool:
    """Whether `cells` are several ids, of which some repeat, and equal ids are adjacent."""
    run_count = 1 + sum(previous != current for previous, current in pairwise(cells))
    are_ids = all(_NUMBER_SUFFIX.fullmatch(cell) and ":" not in cell for cell in cells)
    return are_ids and 1 < run_count == len(set(cells)) < len(cells)


def _has_duplicates(cells: Sequence[str]) -> bool:
    return len(set(cells)) < len(cells)


def _transpose(header: Row, body: Iterable[Row]) -> list[tuple[str, ...]]:
    """Returns the columns of `body`, at least as many as `header` has, padded with blanks."""
    return [column[1:] for column in zip_longest(header, *body, fillvalue="")]


def _transpose_as_booleans(header: Row, body: list[Row]) -> list[list[str]]:
    """Returns the columns of `body` with `normalize_boolean` applied to every cell."""
    normalized = {cell: normalize_boolean(cell) for cell in set(chain([""], *body))}
    return [list(map(normalized.__getitem__, column)) for column in _transpose(header, body)]
