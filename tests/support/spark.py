"""Spark sessions for tests and benchmarks."""

import os
import sys
from contextlib import contextmanager, suppress

import psutil
import pyarrow
from pyarrow import parquet
from pyspark.sql import SparkSession


@contextmanager
def open_spark_session(master, directory, settings=()):
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.warehouse.dir": str(directory),
        "spark.local.dir": str(directory),
    } | dict(settings)
    spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    try:
        yield spark
    finally:
        spark.stop()


def find_child_processes(program):
    """Returns the child processes that run `program`. Other tests may have left zombies."""
    children = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(argument.endswith(program) for argument in child.cmdline()):
                children.append(child)
    return children


def create_basket_frame(spark, baskets, directory, file_count=4):
    """Returns a DataFrame of `baskets` in order, as a list column in new Parquet files."""
    directory.mkdir()
    column = pyarrow.array(baskets, pyarrow.list_(pyarrow.string()))
    rows_per_file = -(-len(baskets) // file_count)
    for index in range(file_count):
        rows = column[index * rows_per_file : (index + 1) * rows_per_file]
        parquet.write_table(pyarrow.table({"items": rows}), directory / f"{index}.parquet")
    return spark.read.parquet(str(directory))
