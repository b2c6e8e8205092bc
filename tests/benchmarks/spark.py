"""`mfi_spark.mine` compared with MLlib's FPGrowth, and on more baskets than an executor holds."""

import tempfile
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

import mfi_core
from tests.benchmarks.measure import Table, format_ratio, time_call
from tests.support.data import read_dat_baskets
from tests.support.memory import get_peak_rss_bytes
from tests.support.quest import generate_quest_batches, generate_quest_lists

MILLION = 1_000_000


def benchmark_mllib():
    """Both mine all frequent itemsets from one cached frame. MLlib's are only counted."""
    pytest.importorskip("pyspark")
    from pyspark.ml.fpm import FPGrowth

    from mfi_spark import mine
    from tests.support.spark import create_basket_frame, open_spark_session

    columns = "Sets", "MLlib, s", "Ours, s", "Ratio", "Ours in 4 partitions, s"
    table = Table("Spark, on two cores", "Data / support", *columns)
    cases = [
        ("generated T10I4, 100,000", generate_quest_lists(10, 4, 100_000), 0.001),
        ("T10I4D100K", read_dat_baskets("T10I4D100K"), 0.001),
        ("retail", read_dat_baskets("retail"), 0.0005),
    ]
    driver_memory = {"spark.driver.memory": "4g"}
    with (
        tempfile.TemporaryDirectory() as directory,
        open_spark_session("local[2]", directory, driver_memory) as spark,
    ):

        def compare_on_frame(frame, support):
            model = FPGrowth(minSupport=support)
            mllib_seconds, count = time_call(lambda: model.fit(frame).freqItemsets.count())
            mfi_seconds, result = time_call(lambda: mine(frame, support, target="all"))
            partitioned_seconds, partitioned_result = time_call(
                lambda: mine(frame, support, target="all", partitions=4)
            )
            assert count == len(result)
            assert list(result) == list(partitioned_result)
            return (
                count,
                f"{mllib_seconds:.1f}",
                f"{mfi_seconds:.2f}",
                format_ratio(mllib_seconds / mfi_seconds),
                f"{partitioned_seconds:.1f}",
            )

        for index, (name, baskets, support) in enumerate(cases):
            frame = create_basket_frame(
                spark, baskets, Path(directory, str(index)), file_count=2
            ).cache()
            for _ in range(1 if index else 3):
                compare_on_frame(frame, 0.02)
            table.print_row(f"{name} / {support:.2%}", *compare_on_frame(frame, support))


def benchmark_long_history():
    """One million baskets repeated, in one file, and so in few and large input partitions."""
    pytest.importorskip("pyspark")
    from mfi_spark import mine
    from tests.support.spark import open_spark_session

    columns = "Partitions", "Seconds", "µs per basket", "Python's peak, MB"
    table = Table("Two executors of 1 GB, at 0.1%", "Baskets", *columns)
    baskets = mfi_core.Baskets.concat(list(generate_quest_batches(10, 4, MILLION)))
    expected = [(itemset.items, itemset.count) for itemset in mfi_core.mine(baskets, "0.1%")]
    items = pyarrow.array(baskets.labels.tolist()).take(baskets.items)
    million_baskets = pyarrow.table({"items": pyarrow.ListArray.from_arrays(baskets.starts, items)})
    whole_files = {"spark.sql.files.maxPartitionBytes": "8g"}
    with (
        tempfile.TemporaryDirectory() as directory,
        open_spark_session("local-cluster[2,1,1024]", directory, whole_files) as spark,
    ):
        for copy_count in (1, 5, 50):
            path = f"{directory}/{copy_count}.parquet"
            with parquet.ParquetWriter(path, million_baskets.schema) as file:
                for _ in range(copy_count):
                    file.write_table(million_baskets)
            seconds, result = time_call(lambda path=path: mine(spark.read.parquet(path), "0.1%"))
            assert [(itemset.items, itemset.count / copy_count) for itemset in result] == expected
            if copy_count > 1:
                cells = f"{seconds:.0f}", f"{seconds / copy_count:.1f}", _get_python_peak_mb()
                table.print_row(copy_count * MILLION, result.partitions, *cells)


def _get_python_peak_mb():
    """Returns the highest peak RSS among the executors' Python workers."""
    from tests.support.spark import find_child_processes

    return (
        max(get_peak_rss_bytes(child.pid) for child in find_child_processes("pyspark.daemon")) >> 20
    )
