"""Applies the input settings to parsed records, whether they come from a topic or from a file."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from mfi_core import ItemDictionary
from mfi_worker.model.invalid_records import InvalidReason, InvalidRecordError
from mfi_worker.model.pipeline_config import KAFKA_KEY
from mfi_worker.model.records import DecodeResult, Dictionaries, EncodedColumn, RecordBatch
from mfi_worker.serde.columns import (
    ErrorsByIndex,
    ParsedBatch,
    find_true_indices,
    map_distinct_values,
)
from mfi_worker.serde.expressions import Expression, FieldPath, PathReader, parse_expression
from mfi_worker.serde.json_paths import MISSING_FIELD
from mfi_worker.serde.labels import (
    SCALAR_TYPES,
    EncodedBaskets,
    GlobFilter,
    encode_identifiers,
    encode_item_lists,
    encode_normalized_scalars,
    find_oversized_baskets,
    format_item,
)
from mfi_worker.serde.timestamps import ParsedTimestamps, parse_timestamps
lazy from mfi_worker.config import Settings

_DEFAULT_ITEMS_PATH = FieldPath(("items",))


@dataclass
class ExtractionPlan:
    """The expression of each input setting. It is None if the setting is unset or is `@key`."""

    items: Expression | None
    fields: list[Expression]
    filter: Expression | None
    time: Expression | None
    basket_by: Expression | None
    window_by: Expression | None

    @classmethod
    def from_settings(
        cls, settings: Settings, parse: Callable[[str, str], Expression] = parse_expression
    ) -> ExtractionPlan:
        """`parse` takes a flag and its value. Raises `UsageError` for an invalid expression."""

        def parse_optional(flag: str, text: str | None) -> Expression | None:
            is_kafka_key = text == KAFKA_KEY and flag in ("--basket-by", "--window-by")
            return None if text is None or is_kafka_key else parse(flag, text)

        def parse_field(text: str) -> Expression:
            # JMESPath's `*` would drop the field names, so read the enclosing object.
            if text == "*" or text.endswith(".*"):
                parent = Expression.parse("--fields", text[:-2] or "@")
                return Expression("--fields", text, parent.paths, parent.residual)
            return parse("--fields", text)

        return cls(
            parse_optional("--items", settings.items),
            [parse_field(text) for text in settings.fields],
            parse_optional("--filter", settings.filter),
            parse_optional("--time", settings.time),
            parse_optional("--basket-by", settings.basket_by),
            parse_optional("--window-by", settings.window_by),
        )

    def get_expressions(self) -> list[Expression]:
        optional = [self.filter, self.time, self.basket_by, self.window_by]
        return list(filter(None, [self.items, *self.fields, *optional]))

    def get_paths(self) -> list[FieldPath]:
        """Returns every path that is read."""
        paths = [path for expression in self.get_expressions() for path in expression.paths]
        return paths if self.items else [*paths, _DEFAULT_ITEMS_PATH]


class FieldExtractor:
    """Filters records, and extracts the items, timestamp, window key and session id of each."""

    def __init__(
        self,
        settings: Settings,
        plan: ExtractionPlan,
        read_path: PathReader,
        parse_times: Callable[[list[Any], ZoneInfo | None], ParsedTimestamps] = parse_timestamps,
    ) -> None:
        self._plan = plan
        self._read_path = read_path
        self._parse_times = parse_times
        self._zone = ZoneInfo(settings.time_zone) if settings.time_zone else None
        has_globs = settings.include or settings.exclude
        self._glob_filter = GlobFilter(settings.include, settings.exclude) if has_globs else None

    def extract_records(
        self, batch: ParsedBatch, dictionaries: Dictionaries | None = None
    ) -> DecodeResult:
        """Returns the valid records as ids of `dictionaries`, or else with their own strings.

        The positions are `batch.indices`, and the timestamps are 0 without `--time`.
        """
        plan = self._plan
        self.apply_filter(batch)
        baskets, item_errors = self._extract_baskets(
            batch.records, dictionaries.items if dictionaries else None
        )
        timestamps, time_errors = self.extract_timestamps(batch.records)
        keys, key_errors = self.extract_identifiers(
            batch.records, plan.window_by, "no_key", dictionaries.keys if dictionaries else None
        )
        session_ids, session_errors = self.extract_identifiers(
            batch.records,
            plan.basket_by,
            "no_basket_id",
            dictionaries.session_ids if dictionaries else None,
        )
        item_starts, items = self.apply_globs(baskets)
        records = RecordBatch(
            item_starts, items, timestamps, batch.indices, keys=keys, session_ids=session_ids
        )
        # The rightmost error wins, so a record is rejected for the first check that it fails.
        if mask := batch.reject_records(session_errors | key_errors | time_errors | item_errors):
            records = replace(records.take(np.flatnonzero(mask)), positions=batch.indices)
        return DecodeResult(records, batch.indices, sorted(batch.invalid_records))

    def apply_filter(self, batch: ParsedBatch) -> None:
        """Removes the records for which `--filter` is false, and rejects those where it fails."""
        if self._plan.filter is None:
            return
        values, errors = self._plan.filter.evaluate(batch.records, self._read_path)
        if mask := batch.reject_records(errors):
            values = list(compress(values, mask))
        if set(map(type, values)) != {bool}:
            # JMESPath's truth values are Python's, except that zero is true.
            values = [bool(value) or type(value) in (int, float) for value in values]
        batch.keep_records(values)

    def apply_globs(self, baskets: EncodedBaskets) -> EncodedBaskets:
        """Returns the baskets without the items that `--include` and `--exclude` drop."""
        return self._glob_filter.filter_baskets(baskets) if self._glob_filter else baskets

    def extract_timestamps(self, records: list[Any]) -> ParsedTimestamps:
        """Returns the values of `--time`, or zeros if it is unset."""
        if self._plan.time is None:
            return np.zeros(len(records), np.int64), {}
        values, evaluation_errors = self._plan.time.evaluate(records, self._read_path)
        timestamps, parse_errors = self._parse_times(values, self._zone)
        return timestamps, parse_errors | evaluation_errors

    def extract_identifiers(
        self,
        records: list[Any],
        expression: Expression | None,
        reason: InvalidReason,
        dictionary: ItemDictionary | None = None,
    ) -> tuple[EncodedColumn | None, ErrorsByIndex]:
        """Returns window keys or session ids. A record that has none has an error with `reason`."""
        if expression is None:
            return None, {}
        values, evaluation_errors = expression.evaluate(records, self._read_path)
        column, value_errors = encode_identifiers(values, expression, reason, dictionary)
        return column, value_errors | evaluation_errors

    def _extract_baskets(
        self, records: list[Any], dictionary: ItemDictionary | None
    ) -> tuple[EncodedBaskets, ErrorsByIndex]:
        expression = self._plan.items
        has_fields = bool(self._plan.fields)
        errors: ErrorsByIndex = {}
        if expression is None:
            values = self._read_default_items(records)
        else:
            values, errors = expression.evaluate(records, self._read_path)
        if not has_fields and (items := encode_normalized_scalars(values, dictionary)):
            return EncodedBaskets(np.arange(len(values) + 1), items), errors

        path_lists, missing_indices = _wrap_scalars(values)
        item_lists = path_lists
        if has_fields:
            item_lists, field_errors = self._append_field_items(path_lists, records)
            errors = field_errors | errors
            if expression is None:
                missing_indices = [index for index in missing_indices if not item_lists[index]]
        baskets, item_errors = encode_item_lists(item_lists, dictionary)
        if expression and any(path.element_names for path in expression.paths):
            # An array in which no element has the field is an error, not an empty basket.
            indices = range(len(values)) if has_fields else np.flatnonzero(baskets.sizes == 0)
            missing_indices += [
                int(index) for index in indices if _is_field_always_missing(path_lists[index])
            ]
        if missing_indices:
            errors = dict.fromkeys(missing_indices, self._build_no_items_error()) | errors
        return baskets, find_oversized_baskets(baskets) | item_errors | errors

    def _read_default_items(self, records: list[Any]) -> list[Any]:
        """Returns each record itself if it is an array, and otherwise its field `items`."""
        record_types = set(map(type, records))
        if record_types <= {list}:
            return records
        values = self._read_path(_DEFAULT_ITEMS_PATH, records)
        if list not in record_types:
            return values
        pairs = zip(records, values, strict=True)
        return [record if type(record) is list else value for record, value in pairs]

    def _append_field_items(
        self, item_lists: list[list[Any]], records: list[Any]
    ) -> tuple[list[list[Any]], ErrorsByIndex]:
        """Returns copies of `item_lists` that also have the `name=value` items of `--fields`."""
        columns = [item_lists]
        errors = ErrorsByIndex()
        for expression in self._plan.fields:
            values, evaluation_errors = expression.evaluate(records, self._read_path)
            build_items = partial(_build_field_items, expression.text)
            column, value_errors = map_distinct_values(build_items, values)
            for index in value_errors:
                column[index] = []
            columns.append(column)
            errors = value_errors | evaluation_errors | errors
        return list(map(list, map(chain, *columns, strict=False))), errors

    def _build_no_items_error(self) -> InvalidRecordError:
        if self._plan.items:
            detail = f"{self._plan.items} finds nothing"
        elif self._plan.fields:
            detail = "--fields finds nothing"
        else:
            detail = "the record is not an array and has no 'items'; give the path with --items"
        return InvalidRecordError("no_items", detail)


def _wrap_scalars(values: list[Any]) -> tuple[list[list[Any]], list[int]]:
    """Returns each value as a list of items, and the indices of the values that are None."""
    value_types = set(map(type, values))
    if value_types <= {list}:
        return values, []
    if value_types <= {str, int}:
        return [[value] for value in values], []
    item_lists = values.copy()
    scalar_indices = find_true_indices(map(is_not, map(type, values), repeat(list)))
    for index in scalar_indices:
        item_lists[index] = [] if values[index] is None else [values[index]]
    return item_lists, [index for index in scalar_indices if values[index] is None]


def _is_field_always_missing(projection: list[Any]) -> bool:
    return bool(projection) and not any(map(is_not, projection, repeat(MISSING_FIELD)))


def _build_field_items(name: str, value: Any) -> list[str]:
    """Returns the items of the field `name`. A `*` at its end expands to an object's members."""
    if type(value) is dict and name.endswith("*"):
        return [
            item
            for key, member in value.items()
            if type(member) is not dict
            for item in _format_field_items(name[:-1] + key, member)
        ]
    return _format_field_items(name, value)


def _format_field_items(name: str, value: Any) -> list[str]:
    """Returns one `name=value` item for a scalar, and one per element for an array."""
    values = value if type(value) is list else [value]
    if not SCALAR_TYPES.issuperset(map(type, values)):
        detail = "--fields finds an object; name a field in it, or all with '.*'"
        raise InvalidRecordError("bad_item", detail)
    return [f"{name}={text}" for text in map(format_item, values) if text is not None]
