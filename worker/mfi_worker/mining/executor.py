"""The threads that turn fired windows into results.

The index thread takes the firings in order. It updates each window's tree, and then either reads
the incremental counts or copies a projection out. A pool of mining threads does the rest.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

from mfi_core import Baskets, HMine, Itemsets, Limits, Query, mine_maximal, project
from mfi_worker.mining.batch_mining import BatchMiner, build_header, group_firings
from mfi_worker.mining.indexes import FPTreeCache, is_small_window
from mfi_worker.mining.miner import INCREMENTAL, WindowMiner
from mfi_worker.mining.results import MiningResult
from mfi_worker.stream.micro_batch import WindowFiring

_MAX_RESULTS_PER_BATCH = 4096
_MAX_RESULT_BYTES_PER_BATCH = 8 << 20
_ASSUMED_EARLY_RESULT_BYTES = 512 << 10
"""Until the first result has been mined."""


class MinedWindows(NamedTuple):
    """The output of one mining job: one window, or a group of small ones."""

    results: list[MiningResult]
    strategy: str
    duration_seconds: float


_Job = Callable[[int], tuple[list[MiningResult], str]]
"""Takes the number of threads, and returns the results and the strategy."""


class MiningExecutor:
    def __init__(self, miner: WindowMiner, thread_count: int, keep_unfiltered: bool) -> None:
        """`keep_unfiltered` sets each result's `unfiltered_itemsets`."""
        self.miner = miner
        self._thread_count = thread_count
        self._keep_unfiltered = keep_unfiltered
        self._index_thread = ThreadPoolExecutor(1, "mfi-index")
        self._mining_pool = ThreadPoolExecutor(thread_count, "mfi-mine")
        self._remine_thread = ThreadPoolExecutor(1, "mfi-remine")
        self._job_slots = threading.Semaphore(2 * thread_count + 1)
        """Each waiting job holds a projection, so the index thread may not run far ahead."""
        self._unfinished_jobs: set[Future[MinedWindows]] = set()
        self.has_input_backlog = False
        """Whether the thread that submits firings has more input, and so needs a core itself."""
        self._mean_result_bytes: int | None = None
        """Of the last job."""

    def close(self) -> None:
        self.miner.cancel.cancel()
        for executor in (self._index_thread, self._mining_pool, self._remine_thread):
            executor.shutdown(cancel_futures=True)

    @property
    def max_results_per_batch(self) -> int:
        """A batch's results are in memory together, so large ones, and the first, come singly."""
        return _limit_result_count(self._mean_result_bytes or _MAX_RESULT_BYTES_PER_BATCH)

    @property
    def max_early_results_per_batch(self) -> int:
        return _limit_result_count(self._mean_result_bytes or _ASSUMED_EARLY_RESULT_BYTES)

    def submit_to_index_thread[Result](self, function: Callable[[], Result]) -> Future[Result]:
        """Runs `function` after the trees have been used for all firings submitted so far."""
        return self._index_thread.submit(function)

    def submit_to_remine_thread[Result](self, function: Callable[[], Result]) -> Future[Result]:
        return self._remine_thread.submit(function)

    def submit_firings(
        self, firings: list[WindowFiring], trees: FPTreeCache
    ) -> Future[list[Future[MinedWindows]]]:
        """Returns the jobs of one micro-batch, whose results are in the order of `firings`."""
        return self._index_thread.submit(self._start_jobs, firings, trees)

    def _start_jobs(
        self, firings: list[WindowFiring], trees: FPTreeCache
    ) -> list[Future[MinedWindows]]:
        miner = self.miner

        def can_be_grouped(firing: WindowFiring) -> bool:
            if not is_small_window(trees.config, firing.contents):
                return False
            trees.discard_tree(firing.contents)
            is_raised = miner.threshold_search.is_raised(("window", firing.key))
            return not miner.query.has_rules and not is_raised

        futures = []
        for group in group_firings(firings, can_be_grouped, self._mean_result_bytes or 0):
            self._job_slots.acquire()
            try:
                miner.limits.check_cancelled()
                start_time = perf_counter()
                if len(group) == 1:
                    job = self._prepare_window(group[0], trees)
                else:
                    job = self._prepare_group(group)
                future = self._mining_pool.submit(self._run_job, job, perf_counter() - start_time)
            except BaseException:
                self._job_slots.release()
                raise
            self._unfinished_jobs.add(future)
            future.add_done_callback(self._finish_job)
            futures.append(future)
        return futures

    def _prepare_window(self, firing: WindowFiring, trees: FPTreeCache | None) -> _Job:
        miner = self.miner
        query = miner.query
        header = build_header("window", firing)
        search = miner.prepare_search(firing.contents, trees, query, ("window", firing.key))
        maximal_search = None
        if firing.baseline is not None and query.target != "maximal":
            # Trends need the maximal itemsets, which the same tree or counts give.
            maximal_search = miner.prepare_search(
                firing.contents,
                trees,
                Query(max_size=query.max_size),
                ("trends", firing.key),
                use_incremental=search.strategy == INCREMENTAL,
            )

        def run(thread_count: int) -> tuple[list[MiningResult], str]:
            itemsets = search.run(thread_count)
            algorithm = miner.get_algorithm(query)
            result = miner.build_result(header, itemsets, algorithm, query, self._keep_unfiltered)
            if maximal_search is not None:
                result.maximal_itemsets = maximal_search.run(thread_count)
            return [result], search.strategy

        return run

    def _prepare_group(self, firings: list[WindowFiring]) -> _Job:
        miner = self.miner
        query = miner.query
        algorithm = miner.get_algorithm(query)

        def search(baskets: Baskets, min_count: int, limits: Limits) -> Itemsets:
            if algorithm == "hmine":
                return HMine(query, limits=limits).mine(baskets, min_count)
            return mine_maximal(project(baskets, min_count), limits=limits)

        def run(thread_count: int) -> tuple[list[MiningResult], str]:
            def mine_alone(firing: WindowFiring) -> MiningResult:
                [result], _ = self._prepare_window(firing, None)(thread_count)
                return result

            batch_miner = BatchMiner(
                miner, "window", query, algorithm, search, self._keep_unfiltered
            )
            return batch_miner.mine(firings, mine_alone), algorithm

        return run

    def _run_job(self, job: _Job, prepare_seconds: float) -> MinedWindows:
        start_time = perf_counter()
        # A parallel search does more work in total, so a job takes only the cores that are idle.
        idle_core_count = self._thread_count - self.has_input_backlog
        thread_count = max(1, idle_core_count // max(1, len(self._unfinished_jobs)))
        results, strategy = job(thread_count)
        self._mean_result_bytes = sum(result.nbytes for result in results) // len(results)
        return MinedWindows(results, strategy, prepare_seconds + perf_counter() - start_time)

    def _finish_job(self, future: Future[MinedWindows]) -> None:
        self._unfinished_jobs.discard(future)
        self._job_slots.release()


def _limit_result_count(result_bytes: int) -> int:
    return min(_MAX_RESULTS_PER_BATCH, max(1, _MAX_RESULT_BYTES_PER_BATCH // result_bytes))
