"""`mfi send`, which produces to the input topic, and `mfi tail`, which reads the output topic."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import validators

from mfi_worker.cli.options import (
    FileArgument,
    JsonOption,
    KeyOption,
    ResultKind,
    collect_names,
    define_option,
    inject_settings,
)
from mfi_worker.cli.process import install_stop_handlers
from mfi_worker.config import Settings
from mfi_worker.config.sections import DisplaySection, GroupingSection, InputSection, KafkaSection
from mfi_worker.display.stdio import print_stderr
from mfi_worker.model.text import pluralize
lazy from mfi_worker.cli.output import ResultWriter
lazy from mfi_worker.commands.send import serialize_file
lazy from mfi_worker.display.output_filters import apply_output_filters
lazy from mfi_worker.display.progress import ProgressBar
lazy from mfi_worker.kafka.result_reader import read_results
lazy from mfi_worker.kafka.sender import KeyValue, produce_batches

_BROKER_DEFAULT_PARTITIONS = -1


@inject_settings(
    collect_names("brokers", "input_topic", "x", InputSection, GroupingSection, "window_by")
    - {"schema_registry"},
    hidden=collect_names(KafkaSection, "schema_registry"),
)
def send(
    file: FileArgument,
    /,
    *,
    settings: Settings,
    raw: Annotated[bool, define_option("Send each row unchanged, not as a JSON basket.")] = False,
    partitions: Annotated[
        int | None,
        define_option(
            "The partition count, if the topic must be created. By default the broker's.",
            validator=validators.Number(gt=0, lte=100_000),
        ),
    ] = None,
) -> None:
    def iterate_batches(progress: ProgressBar) -> Iterator[list[KeyValue]]:
        record_count = 0
        for batch in serialize_file(file, settings, raw):
            yield batch
            record_count += len(batch)
            progress("Sending", record_count, None)

    partition_count = partitions or _BROKER_DEFAULT_PARTITIONS
    with ProgressBar() as progress:
        sent_count = produce_batches(settings, iterate_batches(progress), partition_count)
    print_stderr(f"Sent {pluralize(sent_count, 'record')} to {settings.input_topic}.")


@inject_settings(
    collect_names(
        "brokers", "output_topic", "x", "min_size", "top", "rank_by", DisplaySection, "encoding"
    ),
    hidden=collect_names(KafkaSection),
)
def tail(
    *,
    settings: Settings,
    json: JsonOption = False,
    from_start: Annotated[
        bool, define_option("Start at the oldest result, not the latest.")
    ] = False,
    follow: Annotated[
        bool,
        define_option(
            "Wait for new results (the default), or exit at the end of the topic.",
            negative="--no-follow",
        ),
    ] = True,
    kind: Annotated[ResultKind | None, define_option("Show only results of this kind.")] = None,
    key: KeyOption = None,
) -> None:
    stop_event = install_stop_handlers()
    writer = ResultWriter(settings, json, live=follow)
    found_result = False
    results = read_results(
        settings,
        from_start=from_start,
        follow=follow,
        stop=stop_event,
        kind=kind,
        key=key,
        every_key=key is None,
    )
    with writer.screen as screen:
        screen.show_placeholder(f"Waiting for a result on {settings.output_topic}")
        for result in results:
            found_result = True
            apply_output_filters(result, settings.min_size, settings.top, settings.rank_by)
            if not writer.writes_tables or from_start or result.get("current", True):
                writer.write_result(result)
    if not (found_result or follow):
        print_stderr(f"No result was found on {settings.output_topic}.")
