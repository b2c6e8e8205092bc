"""Mines all the baskets of a file, or of a range of the topic, as one database."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

from mfi_core import Baskets, Itemsets, Progress, mine
from mfi_worker.config import Settings
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import MiningResult, ResultHeader
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.records import Key, RecordBatch
from mfi_worker.model.results import ResultKind


class _BlockFile:
    """Holds H-mine's blocks between its scans, in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._block_starts = [0]

    def append(self, block: bytes) -> None:
        self._block_starts.append(self._block_starts[-1] + self._file.write(block))

    def __getitem__(self, index: int) -> bytes:
        self._file.seek(self._block_starts[index])
        return self._file.read(self._block_starts[index + 1] - self._block_starts[index])


def mine_bounded_input(
    batches: Iterable[RecordBatch], kind: ResultKind, settings: Settings, progress: Progress
) -> Iterator[MiningResult]:
    """Yields one result or, with `--window-by`, one for each key."""
    if not settings.window_by:
        yield _mine_key(batches, kind, None, settings, progress)
        return
    baskets = RecordBatch.concat(list(batches))
    if baskets.keys is None:
        return
    keys, rows_by_key = baskets.keys.group_rows()
    for index, key in enumerate(keys):
        rows = rows_by_key.values[rows_by_key.starts[index] : rows_by_key.starts[index + 1]]
        yield _mine_key([baskets.take(rows)], kind, key, settings, progress)


def mine_baskets(batches: Iterable[Baskets], settings: Settings, progress: Progress) -> Itemsets:
    """Only H-mine stays within `--memory`, as it holds one batch at a time."""
    miner = WindowMiner(settings, raises_threshold=False)
    if miner.get_algorithm(miner.query) == "hmine":
        with tempfile.TemporaryFile(prefix="mfi-") as file:
            hmine = replace(miner.create_hmine(miner.query), progress=progress)
            return hmine.mine_batches(
                batches, _BlockFile(file), settings.min_support, settings.min_count
            )
    loaded_batches = []
    basket_count = 0
    for batch in batches:
        loaded_batches.append(batch)
        basket_count += len(batch)
        progress("reading baskets", basket_count, None)
    progress("mining", 0, None)
    return mine(
        Baskets.concat(loaded_batches),
        min_count=miner.compute_min_count(basket_count),
        threads=settings.threads,
        max_itemsets=miner.limits.max_itemsets,
        max_mining_time=miner.limits.max_mining_time,
    )


def _mine_key(
    batches: Iterable[RecordBatch],
    kind: ResultKind,
    key: Key,
    settings: Settings,
    progress: Progress,
) -> MiningResult:
    batch_range = BatchRange()

    def read_baskets() -> Iterator[Baskets]:
        nonlocal batch_range
        for batch in batches:
            batch_range = BatchRange.merge([batch_range, BatchRange.from_records(batch)])
            yield batch.to_baskets()

    itemsets = mine_baskets(read_baskets(), settings, progress)
    header = ResultHeader(
        kind, key, 1, batch_range.to_window_info(itemsets.basket_count, is_full=True)
    )
    miner = WindowMiner(settings, raises_threshold=False)
    return miner.build_result(header, itemsets, miner.get_algorithm(miner.query), miner.query)
