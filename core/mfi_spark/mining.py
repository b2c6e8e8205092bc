"""The driver: mines a frame in one task if the budget allows, or else in partitions."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import ArrayType

import mfi_core
from mfi_core import (
    Cancel,
    HMine,
    HStruct,
    ItemError,
    Itemsets,
    LimitError,
    Limits,
    Query,
    StringArray,
    compute_min_count,
)
from mfi_spark import tasks

DEFAULT_MEMORY_BYTES = 256_000_000
_MAX_ATTEMPTS = 3


class NondeterministicInputError(RuntimeError):
    """Spark recomputed lost data from reordered input, so the partitions are inconsistent."""


def mine(
    frame: DataFrame,
    min_support: float | str | None = None,
    min_count: int | None = None,
    *,
    items: str | Column = "items",
    basket_by: str | Column | Sequence[str | Column] | None = None,
    memory: int | None = DEFAULT_MEMORY_BYTES,
    partitions: int | None = None,
    cancel: Cancel | None = None,
    **options: Any,
) -> Itemsets:
    """Like `mfi_core.mine`, for a column of lists or, with `basket_by`, for one item per row.

    `memory` is the budget of one task, in bytes.
    """
    # Validates the options on the driver, so that an invalid one does not fail inside a task.
    mfi_core.mine([], min_support, min_count, **options)
    hmine = HMine(
        _build_from_options(Query, options),
        memory,
        partitions,
        options.get("dense_switch", True),
        _build_from_options(Limits, options),
    )
    baskets = _select_baskets(frame, items, basket_by)
    for _ in range(_MAX_ATTEMPTS):
        blocks = baskets.mapInArrow(tasks.encode_blocks, tasks.BLOCK_SCHEMA)
        with suppress(NondeterministicInputError), _persist_on_disk(blocks):
            return _mine_blocks(blocks, hmine, min_support, min_count, cancel, options)
    raise NondeterministicInputError(
        f"in {_MAX_ATTEMPTS} attempts, the frame returned different baskets when Spark recomputed "
        "a lost partition. Write the frame to storage or checkpoint it, and mine that"
    )


def _build_from_options(dataclass_type: Any, options: dict[str, Any]) -> Any:
    """Returns an instance of `dataclass_type` with those `options` that are its fields."""
    names = {field.name for field in fields(dataclass_type)}
    return dataclass_type(**{name: value for name, value in options.items() if name in names})


def _select_baskets(frame: DataFrame, items: Any, basket_by: Any) -> DataFrame:
    """Returns the columns `items` and `error`, which is null unless the basket has no id."""
    if basket_by is None:
        id_columns = []
    else:
        id_columns = list(basket_by) if isinstance(basket_by, list | tuple) else [basket_by]
    id_names = [f"id{index}" for index in range(len(id_columns))]
    rows = frame.select(items, *id_columns).toDF("items", *id_names)
    item_type = rows.schema["items"].dataType
    is_list = isinstance(item_type, ArrayType)
    if not id_columns:
        if not is_list:
            raise ItemError(
                f"{items!r} holds {item_type.simpleString()}, not lists. "
                "For one item per row, name the basket's id column with basket_by"
            )
        return rows.withColumn("error", functions.lit(None).cast("string"))
    id_strings = [
        functions.coalesce(functions.trim(rows[name].cast("string")), functions.lit(""))
        for name in id_names
    ]
    is_missing = functions.arrays_overlap(functions.array(*id_strings), functions.lit(["", "NaN"]))
    error = functions.when(
        is_missing, f"some rows have no {basket_by!r}. Drop them, or assign them ids"
    )
    collected = functions.collect_set("items")
    baskets = rows.groupBy(*id_names).agg(
        (functions.flatten(collected) if is_list else collected).alias("items")
    )
    return baskets.select("items", error.alias("error"))


def _mine_blocks(
    blocks: DataFrame,
    hmine: HMine,
    min_support: float | str | None,
    min_count: int | None,
    cancel: Cancel | None,
    options: dict[str, Any],
) -> Itemsets:
    [(basket_count, occurrence_count, error)] = blocks.selectExpr(
        "coalesce(sum(basket_count), 0)",
        "coalesce(sum(aggregate(counts, 0L, (total, count) -> total + count)), 0)",
        "min(error)",
    ).collect()
    if error:
        raise ItemError(error)
    Limits(cancel=cancel).check_cancelled()
    min_count = compute_min_count(basket_count, min_support, min_count)
    options = options | {"min_count": min_count}
    if (hmine.partitions or hmine.estimate_partition_count(occurrence_count, basket_count)) <= 1:
        return _mine_in_one_task(blocks, basket_count, options, None)

    labels, supports = _build_f_list(blocks, min_count)
    if not len(labels):
        return hmine.mine_partitions(
            lambda _: iter(()), 1, labels, supports, basket_count, min_count
        )
    partition_count = hmine.partitions or hmine.estimate_partition_count(
        int(supports.sum()), basket_count
    )
    partition_count = min(basket_count, partition_count)
    if partition_count == 1:
        return _mine_in_one_task(blocks, basket_count, options, labels)
    with _persist_on_disk(_partition_baskets(blocks, labels, partition_count)) as chunks:
        fingerprint = tasks.compute_fingerprint(supports, basket_count)
        scan = _SparkScan(chunks, len(labels), fingerprint, cancel)
        return hmine.mine_partitions(
            scan, partition_count, labels, supports, basket_count, min_count
        )


def _build_f_list(blocks: DataFrame, min_count: int) -> tuple[StringArray, Any]:
    """Returns the labels and supports of the frequent items, most frequent first.

    Spark sums the counts, because the distinct items may not fit in the driver's memory.
    """
    item_counts = blocks.select(functions.inline(functions.arrays_zip("labels", "counts")))
    totals = item_counts.groupBy("labels").agg(functions.sum("counts").alias("support"))
    rows = totals.where(totals["support"] >= min_count).collect()
    rows.sort(key=lambda row: (-row.support, row.labels))
    supports = np.array([row.support for row in rows], np.int64)
    return StringArray.of([row.labels for row in rows]), supports


def _mine_in_one_task(
    blocks: DataFrame, basket_count: int, options: dict[str, Any], labels: StringArray | None
) -> Itemsets:
    if not basket_count:
        return mfi_core.mine([], **options)
    task = partial(tasks.mine_all_blocks, labels, options)
    [row] = blocks.select("block").repartition(1).mapInArrow(task, tasks.RESULT_SCHEMA).collect()
    result: Itemsets = _unpickle_result(row)
    if result.basket_count != basket_count:
        raise NondeterministicInputError
    return result


def _partition_baskets(blocks: DataFrame, labels: StringArray, partition_count: int) -> DataFrame:
    """Returns the chunks of all partitions. Those of one partition are adjacent, in one task."""
    task = partial(tasks.shuffle_baskets, labels, partition_count)
    chunks = blocks.select("block").mapInArrow(task, tasks.CHUNK_SCHEMA)
    partitioned = chunks.repartitionById(partition_count, "partition_id")
    return partitioned.sortWithinPartitions("partition_id")


class _SparkScan:
    """The `scan` of `HMine.mine_partitions`, which runs a job on each partition as a Spark task.

    `total_fingerprint` is the fingerprint of all baskets.
    """

    def __init__(
        self, chunks: DataFrame, item_count: int, total_fingerprint: int, cancel: Cancel | None
    ) -> None:
        self._chunks = chunks
        self._item_count = item_count
        self._total_fingerprint = total_fingerprint
        self._limits = Limits(cancel=cancel)
        self._fingerprints: dict[int, int] = {}

    def __call__(self, job: Callable[[int, HStruct], Any], /) -> Iterator[tuple[int, Any]]:
        self._limits.check_cancelled()
        task = partial(tasks.scan_partitions, job, self._item_count)
        fingerprint_sum = 0
        with _persist_on_disk(self._chunks.mapInArrow(task, tasks.RESULT_SCHEMA)) as results:
            # `count` computes all partitions in parallel. They are then fetched one at a time.
            results.count()
            for row in results.toLocalIterator(prefetchPartitions=True):
                partition, fingerprint, result = _unpickle_result(row)
                self._limits.check_cancelled()
                if self._fingerprints.setdefault(partition, fingerprint) != fingerprint:
                    raise NondeterministicInputError
                fingerprint_sum += fingerprint
                yield partition, result
        if fingerprint_sum % (1 << 64) != self._total_fingerprint:
            raise NondeterministicInputError


@contextmanager
def _persist_on_disk(frame: DataFrame) -> Iterator[DataFrame]:
    """Caches `frame` on the executors' disks, so that it takes none of their memory."""
    try:
        yield frame.persist(StorageLevel.DISK_ONLY)
    finally:
        frame.unpersist()


def _unpickle_result(row: Any) -> Any:
    """Returns a task's result, or raises the `LimitError` that the task returned."""
    result = pickle.loads(row.result)
    if isinstance(result, LimitError):
        raise result
    return result
