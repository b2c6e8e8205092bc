"""`mfi mine`, `mfi remine` and `mfi verify`: the commands that mine a bounded input and exit."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import validators

from mfi_core import parse_share
from mfi_worker.cli.options import (
    WORKER_SETTINGS,
    FileArgument,
    JsonOption,
    KeyOption,
    ResultKind,
    collect_names,
    define_option,
    inject_settings,
    require_stream_settings,
)
from mfi_worker.cli.output import ResultWriter
from mfi_worker.cli.process import prepare_kernels
from mfi_worker.config import RangeBound, Settings
from mfi_worker.config.sections import (
    DisplaySection,
    GroupingSection,
    InputSection,
    KafkaSection,
    LimitsSection,
    MiningSection,
    RulesSection,
    TrendsSection,
    WindowsSection,
)
from mfi_worker.config.values import split_list
from mfi_worker.display.progress import ProgressBar
from mfi_worker.display.screen import Screen
from mfi_worker.display.stdio import print_stderr, write_line
from mfi_worker.display.tables import ItemLabels, build_sweep_table
from mfi_worker.model.errors import UsageError
from mfi_worker.model.text import escape_control_characters, pluralize
lazy from mfi_worker.commands.mine import mine_file
lazy from mfi_worker.commands.remine import remine_range
lazy from mfi_worker.commands.sweep import sweep_supports
lazy from mfi_worker.commands.verify import verify_result
lazy from mfi_worker.web.report import HtmlReport

_BOUND_SYNTAX = "an ISO time, an offset (1200), or one offset per partition (0:100,1:250)"
_LIMIT_SETTINGS = collect_names(LimitsSection) - {"max_result_size"}
_QUERY_SETTINGS = collect_names(MiningSection, RulesSection, DisplaySection)
_FILE_INPUT_SETTINGS = collect_names(
    InputSection, GroupingSection, WindowsSection, TrendsSection
) - {"schema_registry", "max_wait", "trends_topic"}
_TOPIC_INPUT_SETTINGS = collect_names(
    "brokers", "input_topic", "x", InputSection, GroupingSection
) - {"header"}


@inject_settings(
    _FILE_INPUT_SETTINGS | _LIMIT_SETTINGS | _QUERY_SETTINGS | {"html"},
    hidden={"schema_registry", "trends_topic"},
)
def mine(
    file: FileArgument,
    /,
    *,
    settings: Settings,
    json: JsonOption = False,
    sweep: Annotated[
        bool, define_option("Count itemsets over a range of supports, to choose a threshold.")
    ] = False,
    supports: Annotated[
        str | None, define_option("The supports to sweep, as in 5%,1%,0.5%.")
    ] = None,
) -> None:
    # Validated before the kernels are compiled, so that a typo does not cost a minute.
    if supports is not None and not sweep:
        raise UsageError("--supports needs --sweep. For one threshold, use --min-support.")
    _validate_mine_options(settings, json, sweep)
    thresholds = [
        _parse_option("--supports", parse_share, text) for text in split_list(supports or "")
    ]
    if file != "-" and not Path(file).exists():
        raise UsageError(f"No such file: {file}")
    if settings.html:
        _validate_report_path(Path(settings.html), Path(file))
    # A worker's MFI_TRENDS_TOPIC in the environment must not enable trends for a file.
    settings = settings.model_copy(update={"trends_topic": None})
    writer = _prepare_mining(settings, json)
    if sweep:
        _run_sweep(file, settings, thresholds or None, json, writer.labels)
    elif settings.html:
        _write_report(file, settings, settings.html, writer.labels)
    else:
        with ProgressBar() as progress:
            _write_results(mine_file(file, settings, progress), writer, progress, settings.trends)


@inject_settings(
    _TOPIC_INPUT_SETTINGS | _LIMIT_SETTINGS | _QUERY_SETTINGS | {"window_by", "max_keys"},
    hidden=collect_names(KafkaSection, "grace"),
    algorithm="hmine",
)
def remine(
    *,
    settings: Settings,
    range_start: Annotated[
        str | None, define_option(f"The start of the range: {_BOUND_SYNTAX}.", name="--from")
    ] = None,
    range_end: Annotated[
        str | None,
        define_option("The end of the range, exclusive, in the syntax of --from.", name="--to"),
    ] = None,
    json: JsonOption = False,
) -> None:
    require_stream_settings(settings)
    parse_bound = partial(RangeBound.parse, time_zone=settings.time_zone)
    start = None if range_start is None else _parse_option("--from", parse_bound, range_start)
    end = None if range_end is None else _parse_option("--to", parse_bound, range_end)
    if start and end and _is_range_reversed(start, end):
        raise UsageError(f"--from {range_start} is after --to {range_end}.")
    writer = _prepare_mining(settings, json)
    with ProgressBar() as progress:
        results = remine_range(settings, start, end, progress)
        _write_results(((result, []) for result in results), writer, progress)


@inject_settings(
    _TOPIC_INPUT_SETTINGS
    | _LIMIT_SETTINGS
    | (collect_names(WindowsSection) - {"max_wait"})
    | {"output_topic", "min_size", "top", "min_confidence"},
    hidden=WORKER_SETTINGS,
)
def verify(
    *,
    settings: Settings,
    sequence: Annotated[
        int | None,
        define_option(
            "The sequence number of the result to verify. By default the latest.",
            validator=validators.Number(gt=0, lt=2**63),
        ),
    ] = None,
    key: KeyOption = None,
    kind: Annotated[ResultKind, define_option("The result's kind.", show_default=True)] = "window",
) -> None:
    require_stream_settings(settings)
    prepare_kernels()
    with ProgressBar() as progress:
        message = verify_result(settings, sequence, key, kind, progress)
    print(escape_control_characters(message))


def _parse_option[Parsed](flag: str, parser: Callable[[str], Parsed], text: str) -> Parsed:
    """Returns `parser(text)`, or raises a UsageError that names `flag`."""
    try:
        return parser(text.strip())
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _validate_mine_options(settings: Settings, as_json: bool, is_sweep: bool) -> None:
    if settings.slide and not settings.window:
        raise UsageError("--slide needs --window, without which the file is mined as one batch.")
    if settings.trends and not settings.window:
        raise UsageError(
            "--trends needs --window, such as 10000 or 7d, to compare with the previous window."
        )
    if settings.csv and (is_sweep or settings.trends):
        raise UsageError("--csv is for itemsets and rules. Omit it, or use --json.")
    if settings.html and (is_sweep or as_json or settings.csv):
        raise UsageError("--html is the whole output. Omit --json, --csv and --sweep.")


def _validate_report_path(report_path: Path, input_path: Path) -> None:
    if report_path.is_dir() or not report_path.parent.is_dir():
        raise UsageError(f"--html: {report_path} must be a file in a directory that exists.")
    if report_path.exists() and input_path.exists() and report_path.samefile(input_path):
        raise UsageError(f"--html: {report_path} is the file to be mined.")


def _is_range_reversed(start: RangeBound, end: RangeBound) -> bool:
    """Returns whether `start` is after `end`. Only two times or two single offsets are compared."""
    if start.timestamp_ms is not None and end.timestamp_ms is not None:
        return start.timestamp_ms > end.timestamp_ms
    if isinstance(start.offsets, int) and isinstance(end.offsets, int):
        return start.offsets > end.offsets
    return False


def _prepare_mining(settings: Settings, as_json: bool) -> ResultWriter:
    """Validates the output format, loads the kernels and returns the writer for the results."""
    if settings.csv == "rules" and not settings.filters.build_query(settings.target).has_rules:
        raise UsageError("--csv rules needs rules: give --min-confidence.")
    prepare_kernels()
    return ResultWriter(settings, as_json)


def _write_results(
    results: Iterable[tuple[bytes, list[bytes]]],
    writer: ResultWriter,
    progress: ProgressBar,
    with_trends: bool = False,
) -> None:
    """Writes `results`, which are pairs of a serialized result and its serialized trend events."""
    result_count = 0
    event_count = 0
    for result, trend_events in results:
        result_count += 1
        event_count += len(trend_events)
        progress.clear_before_output()
        if with_trends:
            writer.write_trends(result, trend_events)
        else:
            writer.write_serialized_result(result)
    if not result_count:
        print_stderr("No result: the input holds too few baskets.")
    elif with_trends and not event_count:
        print_stderr(
            f"No trend in {pluralize(result_count, 'result')}: no change was statistically "
            "significant, or the input is too short for a --window and its baseline."
        )


def _write_report(file: str, settings: Settings, report_path: str, labels: ItemLabels) -> None:
    with ProgressBar() as progress:
        results = mine_file(file, settings, progress)
        report = HtmlReport("standard input" if file == "-" else Path(file).name, labels, settings)
        for result, trend_events in results:
            report.add_result(result, trend_events)
    report.write_html(Path(report_path))
    print_stderr(f"Wrote {report_path}. It opens in a browser, and needs no server.")


def _run_sweep(
    file: str,
    settings: Settings,
    supports: list[Fraction] | None,
    as_json: bool,
    labels: ItemLabels,
) -> None:
    """Writes one row per support. If `supports` is None, the sweep chooses them."""
    rows = []
    support_count = len(supports) if supports else None
    with ProgressBar() as progress:
        try:
            progress("Sweeping", 0, support_count)
            for row in sweep_supports(file, settings, supports):
                rows.append(row._asdict())
                if as_json:
                    progress.clear_before_output()
                    write_line(msgspec.json.encode(rows[-1]))
                progress("Sweeping", len(rows), support_count)
        finally:
            # After Ctrl-C, the table still shows the completed rows.
            progress.clear_before_output()
            if rows and not as_json:
                Screen(live=False).show_tables([build_sweep_table(rows, settings.target, labels)])
