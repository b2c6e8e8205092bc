"""The executors' functions. Each maps Arrow batches to rows of pickled values."""

import fcntl
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyspark import TaskContext

import mfi_core
from mfi_core import Baskets, CsrArray, HStruct, ItemDictionary, ItemError, LimitError, StringArray

Batches = Iterator[pyarrow.RecordBatch]

BLOCK_SCHEMA = (
    "basket_count long, labels array<string>, counts array<long>, block binary, error string"
)
CHUNK_SCHEMA = "partition_id int, chunk binary"
RESULT_SCHEMA = "result binary"

_MAX_CHUNKS_PER_BLOCK = 16
"""More chunks would make each partition a more uniform sample, but in more, smaller rows."""


def encode_blocks(batches: Batches) -> Batches:
    """Scan 1: yields each batch as a block of encoded baskets, with the counts of its items."""
    _ensure_kernels_compiled()
    for batch in batches:
        try:
            block = Baskets.of(batch["items"])
            errors = batch["error"].drop_null()[:1].to_pylist()
        except ItemError as error:
            block = Baskets.of([])
            errors = [str(error)]
        columns = {
            "basket_count": [len(block)],
            "labels": pyarrow.array([block.labels.tolist()], pyarrow.list_(pyarrow.string())),
            "counts": pyarrow.array([block.count_items()], pyarrow.list_(pyarrow.int64())),
            "block": [pickle.dumps(block)],
            "error": pyarrow.array(errors or [None], pyarrow.string()),
        }
        yield pyarrow.record_batch(columns)


def mine_all_blocks(
    labels: StringArray | None, options: dict[str, Any], batches: Batches
) -> Batches:
    """Mines all blocks in one task. With `labels`, only those items are kept in memory."""

    def load_and_mine() -> object:
        blocks = _load_blocks(batches)
        if labels is not None:
            f_list = ItemDictionary.of(labels)
            blocks = (
                Baskets.from_arrays_unchecked(labels, *_project_block(block, f_list))
                for block in blocks
            )
        return mfi_core.mine(Baskets.concat(list(blocks)), **options)

    yield _call_and_pickle(load_and_mine)


def shuffle_baskets(labels: StringArray, partition_count: int, batches: Batches) -> Batches:
    """Splits each block into random chunks, so that every partition is a sample of all baskets.

    The chunks are assigned to the partitions round-robin.
    """
    f_list = ItemDictionary.of(labels)
    task_context = TaskContext.get()
    rng = np.random.default_rng(task_context.partitionId() if task_context else 0)
    next_partition = int(rng.integers(partition_count))
    split_count = min(partition_count, _MAX_CHUNKS_PER_BLOCK)
    for block in _load_blocks(batches):
        rows = _project_block(block, f_list)
        order = rng.permutation(len(block))
        chunks = [
            pickle.dumps(rows.take(order[offset::split_count].copy()))
            for offset in range(min(split_count, len(block)))
        ]
        partition_ids = (next_partition + np.arange(len(chunks), dtype=np.int32)) % partition_count
        next_partition = (next_partition + len(chunks)) % partition_count
        yield pyarrow.record_batch({"partition_id": partition_ids, "chunk": chunks})


def scan_partitions(
    job: Callable[[int, HStruct], object], item_count: int, batches: Batches
) -> Batches:
    """Yields each partition's id, fingerprint and `job` result. `batches` are sorted by id."""

    def run_job(partition: int, chunks: list[CsrArray]) -> object:
        counts = np.zeros(item_count, np.int64)
        for chunk in chunks:
            np.add.at(counts, chunk.values, 1)
        hstruct = HStruct.from_chunks(chunks, item_count)
        chunks.clear()
        fingerprint = compute_fingerprint(counts, hstruct.basket_count)
        return partition, fingerprint, job(partition, hstruct)

    _ensure_kernels_compiled()
    rows = (
        (partition, chunk.as_py())
        for batch in batches
        for partition, chunk in zip(batch["partition_id"].to_pylist(), batch["chunk"], strict=True)
    )
    for partition, partition_rows in groupby(rows, itemgetter(0)):
        chunks = [pickle.loads(chunk) for _, chunk in partition_rows]
        yield _call_and_pickle(run_job, partition, chunks)


def compute_fingerprint(item_counts: Any, basket_count: int) -> int:
    """Returns a hash that is additive modulo 2**64 over disjoint collections of baskets."""
    weights = np.random.default_rng(0).integers(1 << 64, size=len(item_counts), dtype=np.uint64)
    return (int((item_counts.astype(np.uint64) * weights).sum()) + basket_count) % (1 << 64)


def _call_and_pickle(function: Callable[..., object], *arguments: object) -> pyarrow.RecordBatch:
    """Returns the result or the `LimitError` as one row. Spark would retry a task that raises."""
    try:
        result = function(*arguments)
    except LimitError as error:
        result = error
    return pyarrow.record_batch({"result": [pickle.dumps(result)]})


def _load_blocks(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[Baskets]:
    _ensure_kernels_compiled()
    return (pickle.loads(block.as_py()) for batch in batches for block in batch["block"])


def _project_block(block: Baskets, f_list: ItemDictionary) -> CsrArray:
    """Returns the frequent items of each basket, as ids of `f_list`."""
    item_ids = f_list.find(block.labels.utf8)
    is_frequent = item_ids < len(f_list)
    projected = block.filter_items(is_frequent)
    return CsrArray(projected.starts, item_ids[is_frequent][projected.items])


def _ensure_kernels_compiled() -> None:
    """With a file lock, one Python worker per machine compiles the kernels for the others."""
    if not mfi_core.are_kernels_cached():
        lock_path = Path(tempfile.gettempdir(), f"mfi-stream-{os.getuid()}.lock")
        with lock_path.open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            mfi_core.compile_kernels()
