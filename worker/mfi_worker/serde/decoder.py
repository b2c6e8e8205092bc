"""Decodes message values in the configured format, within the limits on a message's size."""

import csv
from itertools import compress, repeat
from operator import contains, is_not
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mfi_core import kernel, starts_from_sizes
from mfi_worker.model.invalid_records import (
    MAX_CONTAINERS,
    MAX_MESSAGE_BYTES,
    MAX_NESTING,
    InvalidRecordError,
)
from mfi_worker.model.records import DecodeResult, Dictionaries, Int64Array
from mfi_worker.serde.columns import (
    ErrorsByIndex,
    ParsedBatch,
    collect_results,
    find_true_indices,
    map_values,
)
from mfi_worker.serde.extractor import ExtractionPlan, FieldExtractor
from mfi_worker.serde.json_paths import JsonPathDecoder
lazy from mfi_worker.config import Settings
lazy from mfi_worker.serde.schema_registry import SchemaRegistryConverter

_BRACKET_TO_BRACE_BIT = 0x20
"""Setting this bit turns `[` into `{` and `]` into `}`."""
_OPENING_BRACE = ord("{")
_CLOSING_BRACE = ord("}")
_QUOTE = ord('"')
_BACKSLASH = ord("\\")


class MessageDecoder:
    """Turns message values into records. Raises `UsageError` for an invalid expression."""

    def __init__(self, settings: Settings) -> None:
        plan = ExtractionPlan.from_settings(settings)
        self._json_decoder = JsonPathDecoder(plan.get_paths())
        self._extractor = FieldExtractor(settings, plan, self._json_decoder.read_path)
        self._is_text = settings.format in ("text", "csv")
        self._delimiter = settings.delimiter or ","
        self._encoding = settings.encoding
        self._registry_converter = None
        if settings.schema_registry is not None and not self._is_text:
            self._registry_converter = SchemaRegistryConverter(
                settings.get_registry_properties(), settings.input_topic, settings.format
            )

    def decode_messages(
        self, values: list[bytes | None], dictionaries: Dictionaries | None = None
    ) -> DecodeResult:
        """Returns the records as ids of `dictionaries`, or else with their own strings.

        Positions are indices in `values`, and timestamps are 0 without `--time`. An invalid message
        is reported in the result. Raises `ServiceUnavailableError` while the Schema Registry is
        down, and `FatalError` if it denies access.
        """
        batch = ParsedBatch(values, np.arange(len(values)))
        if not all(values):
            batch.keep_records(list(map(is_not, values, repeat(None))))
        sizes = _reject_long_messages(batch)
        if self._registry_converter:
            convert_to_json = self._registry_converter.convert_to_json
            batch.records, errors = map_values(convert_to_json, batch.records)
            batch.reject_records(errors)
            sizes = _reject_long_messages(batch)
        if self._is_text:
            batch.records, errors = self._parse_text(batch.records)
        else:
            batch.reject_records(_check_nesting(batch.records, sizes))
            batch.records, errors = self._parse_json(batch.records)
        batch.reject_records(errors)
        return self._extractor.extract_records(batch, dictionaries)

    def _parse_json(self, messages: list[bytes]) -> tuple[list[Any], ErrorsByIndex]:
        records, errors = collect_results(
            map(self._json_decoder.decode, messages), (msgspec.DecodeError, UnicodeDecodeError)
        )
        return records, {
            index: _build_json_error(messages[index], error) for index, error in errors.items()
        }

    def _parse_text(self, messages: list[bytes]) -> tuple[list[Any], ErrorsByIndex]:
        texts, unicode_errors = collect_results(
            map(bytes.decode, messages, repeat(self._encoding)), UnicodeError, ""
        )
        detail = f"not {self._encoding} text; see --encoding"
        errors = dict.fromkeys(unicode_errors, InvalidRecordError("unreadable", detail))
        separator = None if self._delimiter == " " else self._delimiter
        records = list(map(str.split, texts, repeat(separator)))
        if len(self._delimiter) != 1:
            return records, errors
        for index in find_true_indices(map(contains, texts, repeat('"'))):
            line = texts[index].strip()
            rows = csv.reader([line], delimiter=self._delimiter, skipinitialspace=True, strict=True)
            try:
                records[index] = next(rows)
            except csv.Error as error:
                errors[index] = InvalidRecordError("unreadable", f"badly quoted text: {error}")
        return records, errors


def _build_json_error(message: bytes, error: Exception) -> InvalidRecordError:
    if not message.strip():
        cause = "the message is empty"
    elif message.startswith((b"\0", b"\1")):
        cause = "it starts like a Schema Registry frame; give --schema-registry"
    else:
        cause = str(error).removeprefix("JSON is malformed: ")[:120]
    return InvalidRecordError("unreadable", f"not JSON: {cause}")


def _reject_long_messages(batch: ParsedBatch) -> Int64Array:
    """Enforces `MAX_MESSAGE_BYTES`. Returns the sizes of the remaining messages."""
    sizes = np.fromiter(map(len, batch.records), np.int64, len(batch.records))
    errors: ErrorsByIndex = {}
    for index in (sizes > MAX_MESSAGE_BYTES).nonzero()[0].tolist():
        detail = f"a message of {sizes[index]:,} bytes; the limit is {MAX_MESSAGE_BYTES:,}"
        errors[index] = InvalidRecordError("too_large", detail)
    mask = batch.reject_records(errors)
    return sizes[mask] if mask else sizes


def _check_nesting(messages: list[bytes], sizes: Int64Array) -> ErrorsByIndex:
    """Returns the errors of the JSON messages that exceed `MAX_NESTING` or `MAX_CONTAINERS`."""
    # A message that is too deep is long enough for that many pairs of brackets.
    is_candidate = sizes > 2 * MAX_NESTING
    indices = is_candidate.nonzero()[0]
    if not len(indices):
        return {}
    text = b"".join(compress(messages, is_candidate.tobytes()))
    depths, bracket_counts = _measure_nesting(
        np.frombuffer(text, np.uint8), starts_from_sizes(sizes[indices]), MAX_NESTING
    )
    errors: ErrorsByIndex = {}
    for is_invalid, detail in (
        (bracket_counts > 2 * MAX_CONTAINERS, f"over {MAX_CONTAINERS:,} arrays and objects"),
        (depths > MAX_NESTING, f"JSON nested over {MAX_NESTING} levels deep"),
    ):
        error = InvalidRecordError("too_large", detail)
        errors |= dict.fromkeys(indices[is_invalid].tolist(), error)
    return errors


@kernel
def _measure_nesting(
    text: NDArray[np.uint8], starts: Int64Array, max_unchecked_count: int
) -> tuple[Int64Array, Int64Array]:
    """Returns each message's maximum depth, and its number of brackets outside strings.

    Message `i` is `text[starts[i]:starts[i + 1]]`. Both results are 0 for a message that has at
    most `max_unchecked_count` opening brackets, which a vectorized loop finds out.
    """
    max_depths = np.zeros(len(starts) - 1, np.int64)
    bracket_counts = np.zeros(len(starts) - 1, np.int64)
    for row in range(len(starts) - 1):
        start = np.uint64(starts[row])
        end = np.uint64(starts[row + 1])
        opening_count = np.int32(0)
        for offset in range(start, end):
            is_opening = (text[offset] | _BRACKET_TO_BRACE_BIT) == _OPENING_BRACE
            opening_count = np.int32(opening_count + is_opening)
        if opening_count <= max_unchecked_count:
            continue
        depth = 0
        is_in_string = False
        is_escaped = False
        for offset in range(start, end):
            character = text[offset]
            if is_escaped:
                is_escaped = False
            elif character == _QUOTE:
                is_in_string = not is_in_string
            elif is_in_string:
                is_escaped = character == _BACKSLASH
            elif (character | _BRACKET_TO_BRACE_BIT) == _OPENING_BRACE:
                depth += 1
                bracket_counts[row] += 1
                max_depths[row] = max(max_depths[row], depth)
            elif (character | _BRACKET_TO_BRACE_BIT) == _CLOSING_BRACE:
                depth -= 1
                bracket_counts[row] += 1
    return max_depths, bracket_counts


def compile_decoder_kernels() -> None:
    """Compiles this module's kernel, or loads it from the cache. Otherwise its first use does."""
    _measure_nesting(np.frombuffer(b"[]", np.uint8), np.array([0, 2]), MAX_NESTING)
