"""Schedules the periodic re-mines of a task's windows, and handles their consistency checks."""

import logging
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from mfi_core import LimitError
from mfi_worker.mining.batch_mining import group_firings
from mfi_worker.mining.consistency import CheckedResult, ConsistencyCheck
from mfi_worker.mining.executor import MiningExecutor
from mfi_worker.mining.indexes import is_small_window
from mfi_worker.mining.results import MiningResult
from mfi_worker.model.records import UNLIMITED, Key
from mfi_worker.runtime.checkpoint import TaskState
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.stream.keyed_state import RemineInput
from mfi_worker.stream.landmark import Landmark, LandmarkView

log = logging.getLogger(__name__)

_MAX_RUNNING_JOBS = 32
_MAX_RUNNING_BASKETS = 100_000
_MAX_KEYS_PER_JOB = 1000


class FinishedRemine(NamedTuple):
    result: MiningResult
    is_consistent: bool
    covered_basket_count: int
    """How many baskets its key had been given when the re-mine started."""


class _RunningJob(NamedTuple):
    covered_basket_counts: list[int]
    """For each of its keys."""
    basket_count: int
    results: Future[list[CheckedResult]]


class RemineScheduler:
    """It only reads the pipeline. The task puts what it finds into a micro-batch."""

    def __init__(self, state: TaskState, context: WorkerContext, executor: MiningExecutor) -> None:
        settings = context.settings
        self._pipeline = state.pipeline
        self._trees = state.trees
        self._executor = executor
        self._metrics = context.metrics
        self._query = settings.filters.build_query(settings.remine_target)
        self._interval_ms = settings.remine_every or UNLIMITED
        self._round_number = self._pipeline.clock_ms // self._interval_ms
        self._queued_keys: deque[Key] = deque()
        self._running_jobs: deque[_RunningJob] = deque()

    def poll(self, clock_ms: int) -> list[FinishedRemine]:
        """Starts the re-mines that are due, and returns those that have finished."""
        round_number = clock_ms // self._interval_ms
        if round_number > self._round_number and not self._queued_keys and not self._running_jobs:
            self._round_number = round_number
            for state in self._pipeline.keyed_states:
                if state.metadata.basket_count > state.metadata.remined_basket_count:
                    self._queued_keys.append(state.key)
        while (
            self._queued_keys
            and len(self._running_jobs) < _MAX_RUNNING_JOBS
            and sum(job.basket_count for job in self._running_jobs) <= _MAX_RUNNING_BASKETS
        ):
            self._start_next_keys()
        finished = []
        while self._running_jobs and self._running_jobs[0].results.done():
            job = self._running_jobs.popleft()
            try:
                for checked, count in zip(
                    job.results.result(), job.covered_basket_counts, strict=True
                ):
                    finished.append(FinishedRemine(*checked, count))
            except LimitError as error:
                log.error("A re-mine was left out; window results go on. %s", error)
        for remine in finished:
            if not remine.is_consistent:
                self._handle_inconsistency(remine.result)
        return finished

    def _start_next_keys(self) -> None:
        """Small windows share a job, and every other one has its own."""
        inputs: dict[Key, RemineInput] = {}
        covered_counts: dict[Key, int] = {}
        basket_count = 0
        while self._queued_keys and len(inputs) < _MAX_KEYS_PER_JOB:
            state = self._pipeline.keyed_states.get(self._queued_keys.popleft())
            if state is None:
                continue
            remine_input = state.get_remine_input()
            if not len(remine_input.firing.contents):
                continue
            inputs[state.key] = remine_input
            covered_counts[state.key] = state.metadata.basket_count
            basket_count += len(remine_input.firing.contents)
            if not self._can_be_grouped(remine_input) or basket_count > _MAX_RUNNING_BASKETS:
                break
        firings = [remine_input.firing for remine_input in inputs.values()]
        for group in group_firings(
            firings, lambda firing: self._can_be_grouped(inputs[firing.key])
        ):
            job = _RunningJob(
                [covered_counts[firing.key] for firing in group],
                sum(len(firing.contents) for firing in group),
                self._submit_check([inputs[firing.key] for firing in group]),
            )
            self._running_jobs.append(job)

    def _submit_check(self, inputs: list[RemineInput]) -> Future[list[CheckedResult]]:
        executor = self._executor
        prepared_check = executor.submit_to_index_thread(
            partial(ConsistencyCheck, inputs, self._query, self._trees, executor.miner)
        )

        def run_check() -> list[CheckedResult]:
            check = prepared_check.result()
            with self._metrics.mining_seconds.labels("hmine").time():
                return check.run()

        return executor.submit_to_remine_thread(run_check)

    def _can_be_grouped(self, remine_input: RemineInput) -> bool:
        return (
            is_small_window(self._pipeline.config, remine_input.firing.contents)
            and not isinstance(remine_input.window, LandmarkView)
            and not self._query.has_rules
        )

    def _handle_inconsistency(self, result: MiningResult) -> None:
        self._metrics.disagreements.inc()
        state = self._pipeline.keyed_states.get(result.header.key)
        remedy = "the tree is rebuilt from the baskets"
        if state is not None and not isinstance(state.window, Landmark):
            discard_tree = partial(self._trees.discard_tree, state.get_window_view())
            self._executor.submit_to_index_thread(discard_tree)
        elif state is not None and not state.can_rebuild_landmark:
            remedy = "the landmark is larger than --remine-size, so only `mfi reset` can rebuild it"
        log.error(
            "H-mine, FpMFI-DS and a recount disagree on a window of %d baskets: %s",
            result.header.window.basket_count,
            remedy,
        )
