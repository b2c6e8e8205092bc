"""Reads a file's rows as baskets."""

from collections.abc import Iterator

from mfi_core import ItemDictionary
from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.display.stdio import print_stderr
from mfi_worker.files import read_file
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.pipeline_config import KAFKA_KEY
from mfi_worker.model.records import RecordBatch
from mfi_worker.model.text import pluralize
from mfi_worker.stream.bounded_input import aggregate_baskets, sort_by_time

_MAX_COUNTED_ITEMS = 200_000
"""Standard input may bring new items without end."""


def read_file_baskets(
    path: str, settings: Settings, streaming: bool = False
) -> Iterator[RecordBatch]:
    """A basket's positions are line numbers. At the end, stderr says how the file was read."""
    config = build_pipeline_config(settings)
    if KAFKA_KEY in (settings.window_by, settings.basket_by):
        raise UsageError(f"A file has no Kafka keys: give a path or a column, not {KAFKA_KEY}.")
    has_timed_baseline = config.baseline_size and config.baseline_size.unit == "ms"
    needs_time = config.session_lifetime_ms or config.unit == "ms" or has_timed_baseline
    if needs_time and not settings.time:
        raise UsageError("A file has no Kafka timestamps: name each row's time with --time.")

    def raise_error(invalid: InvalidRecord) -> None:
        raise FatalError(f"{path}, line {invalid.position}: {invalid.detail}")

    format_descriptions: list[str] = []
    decoded_batches = read_file(path, settings, streaming, format_descriptions.append)
    baskets = aggregate_baskets((batch.records for batch in decoded_batches), config, raise_error)
    baskets = _print_summary_at_end(baskets, format_descriptions)
    return sort_by_time(baskets) if config.unit == "ms" else baskets


def _print_summary_at_end(
    batches: Iterator[RecordBatch], format_descriptions: list[str]
) -> Iterator[RecordBatch]:
    basket_count = 0
    items = ItemDictionary()
    for baskets in batches:
        basket_count += len(baskets)
        if len(items) <= _MAX_COUNTED_ITEMS:
            items.add(baskets.items.compact().labels.utf8)
        yield baskets
    item_count = pluralize(min(len(items), _MAX_COUNTED_ITEMS), "item")
    if len(items) > _MAX_COUNTED_ITEMS:
        item_count = f"over {item_count}"
    print_stderr(
        f"{''.join(format_descriptions)}: {pluralize(basket_count, 'basket')}, {item_count}."
    )
