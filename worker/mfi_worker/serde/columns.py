"""Operations on a column (a list with one value per record) that isolate each record's error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

import msgspec
import numpy as np

from mfi_worker.model.invalid_records import InvalidRecord, InvalidRecordError
from mfi_worker.model.records import Int64Array

# Values of these types are equal only if they are the same JSON value, unlike 1, 1.0 and true.
_EXACT_KEY_TYPES = frozenset({str, int, type(None)})
_MAX_FORMATTED_CHARS = 60

ErrorsByIndex = dict[int, InvalidRecordError]
"""The error of each invalid value, by its index in the column."""


@dataclass
class ParsedBatch:
    """The records of a batch that are still valid, as Python objects, and those rejected so far."""

    records: list[Any]
    indices: Int64Array
    """Each record's index among the messages or, in a file, its line number."""
    invalid_records: list[InvalidRecord] = field(default_factory=list)
    """The `position` of each is its former value in `indices`."""

    def keep_records(self, mask: list[bool]) -> None:
        """Removes the records for which `mask` is false, without reporting them."""
        if not all(mask):
            self.records = list(compress(self.records, mask))
            self.indices = self.indices[np.array(mask, np.bool_)]

    def reject_records(self, errors: ErrorsByIndex) -> list[bool] | None:
        """Moves the records in `errors` to `invalid_records`.

        Returns the mask of the records that remain, or None if `errors` is empty.
        """
        if not errors:
            return None
        mask = [True] * len(self.records)
        for index, error in errors.items():
            mask[index] = False
            position = int(self.indices[index])
            self.invalid_records.append(InvalidRecord(position, error.reason, error.detail))
        self.keep_records(mask)
        return mask


def collect_results[T, E: Exception](
    results: Iterator[T], error_types: type[E] | tuple[type[E], ...], default: Any = None
) -> tuple[list[T], dict[int, E]]:
    """Exhausts a `map`. Returns its results, with `default` where it raised, and the errors.

    A `map` continues with the next value after an error, and `list.extend` keeps the values that it
    received before one. An invalid value therefore costs one exception, and slows no other value.
    """
    column: list[T] = []
    errors: dict[int, E] = {}
    while True:
        try:
            column.extend(results)
        except error_types as error:
            # The traceback would put the column in a reference cycle, which delays freeing it.
            errors[len(column)] = error.with_traceback(None)
            column.append(default)
        else:
            return column, errors


def map_values[T](
    function: Callable[[Any], T], values: Iterable[Any]
) -> tuple[list[T], ErrorsByIndex]:
    """Applies `function` to each value. The result is None where it raised `InvalidRecordError`."""
    return collect_results(map(function, values), InvalidRecordError)


def map_distinct_values[T](
    function: Callable[[Any], T], values: Sequence[Any]
) -> tuple[list[T], ErrorsByIndex]:
    """Returns what `map_values` does, but calls `function` once per distinct JSON value."""
    keys = values
    if not _EXACT_KEY_TYPES.issuperset(map(type, values)):
        keys = list(map(msgspec.json.encode, values))
    values_by_key = dict(zip(keys, values, strict=True))
    results, errors = map_values(function, values_by_key.values())
    if len(values_by_key) == len(values):
        return results, errors
    distinct_keys = list(values_by_key)
    results_by_key = dict(zip(distinct_keys, results, strict=True))
    if errors:
        errors_by_key = {distinct_keys[index]: error for index, error in errors.items()}
        invalid_indices = find_true_indices(map(errors_by_key.__contains__, keys))
        errors = {index: errors_by_key[keys[index]] for index in invalid_indices}
    return list(map(results_by_key.__getitem__, keys)), errors


def find_true_indices(flags: Iterable[object]) -> list[int]:
    return list(compress(count(), flags))


def format_value(value: object) -> str:
    """Returns a user's value for an error message: quoted, escaped and truncated."""
    text = repr(value)
    if len(text) <= _MAX_FORMATTED_CHARS:
        return text
    return text[: _MAX_FORMATTED_CHARS - 3] + "..."
