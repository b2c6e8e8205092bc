"""`mfi mine`: mines a file as one database, or as a stream through the worker's pipeline."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from copy import replace

from mfi_core import Progress
from mfi_worker.commands.bounded_mining import mine_bounded_input
from mfi_worker.commands.file_input import read_file_baskets
from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.mining.executor import MinedWindows, MiningExecutor
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import MiningResult
from mfi_worker.mining.trends import TrendTracker, serialize_trend
from mfi_worker.model.errors import FatalError
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import RecordBatch
from mfi_worker.stream.micro_batch import MicroBatch, WindowFiring
from mfi_worker.stream.pipeline import Pipeline

ResultWithTrends = tuple[bytes, list[bytes]]
"""A result record in one part, and its trend records."""

_MAX_BATCHES_IN_FLIGHT = 2


def mine_file(path: str, settings: Settings, progress: Progress) -> Iterator[ResultWithTrends]:
    batches = read_file_baskets(path, settings)
    if settings.window:
        yield from _mine_windows(batches, settings, progress)
    else:
        for result in mine_bounded_input(batches, "window", settings, progress):
            yield _serialize_result(result, settings), []


def _serialize_result(result: MiningResult, settings: Settings) -> bytes:
    """A file has no offsets, and it has times only with `--time`."""
    window = result.header.window._replace(offsets=None)
    if not settings.time:
        window = window._replace(start_ms=None, end_ms=None)
    result.header = result.header._replace(window=window)
    [record] = result.serialize()
    return record


def _mine_windows(
    batches: Iterator[RecordBatch], settings: Settings, progress: Progress
) -> Iterator[ResultWithTrends]:
    config = build_pipeline_config(settings)
    miner = WindowMiner(settings, raises_threshold=False)
    trees = FPTreeCache(config)
    trends = TrendTracker("", config, miner) if settings.trends else None
    in_flight: deque[tuple[list[WindowFiring], Future[list[Future[MinedWindows]]]]] = deque()

    def is_oldest_mined() -> bool:
        _, jobs = in_flight[0]
        return jobs.done() and all(job.done() for job in jobs.result())

    def pop_oldest() -> Iterator[ResultWithTrends]:
        firings, jobs = in_flight.popleft()
        results = (result for job in jobs.result() for result in job.result().results)
        for firing, result in zip(firings, results, strict=True):
            events = trends.compute_events(firing, result) if trends else []
            trend_records = [serialize_trend(event, firing) for event in events]
            yield _serialize_result(result, settings), trend_records

    with closing(MiningExecutor(miner, settings.threads, bool(trends))) as executor:
        executor.has_input_backlog = True
        for firings in _fire_windows(batches, config, executor, progress):
            if firings:
                in_flight.append((firings, executor.submit_firings(firings, trees)))
            while in_flight and (len(in_flight) > _MAX_BATCHES_IN_FLIGHT or is_oldest_mined()):
                yield from pop_oldest()
        executor.has_input_backlog = False
        while in_flight:
            yield from pop_oldest()


def _fire_windows(
    batches: Iterator[RecordBatch],
    config: PipelineConfig,
    executor: MiningExecutor,
    progress: Progress,
) -> Iterator[list[WindowFiring]]:
    """Yields the firings of each micro-batch. The rows of `batches` are already aggregated."""
    extraction = replace(config.extraction, basket_by=None, basket_every=None)
    pipeline = Pipeline(
        replace(config, extraction=extraction, session_gap_ms=None, remine_size=None)
    )
    basket_count = 0
    for baskets in batches:
        start = 0
        while start < len(baskets):
            end = start + pipeline.compute_batch_size(
                baskets, baskets.timestamps, start, executor.max_results_per_batch
            )
            result = pipeline.apply(MicroBatch(0, baskets.slice_rows(start, end)))
            yield result.firings
            if result.invalid_records:
                raise FatalError(f"Cannot mine the file: {result.invalid_records[0].detail}")
            start = end
        basket_count += len(baskets)
        progress("mining windows", basket_count, None)
    yield pipeline.finish_input().firings
