"""Frames and files of order lines, compared with mlxtend and pandas."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
import pyarrow
from mlxtend.frequent_patterns import association_rules, fpgrowth
from pyarrow import csv, parquet

from mfi_core import Baskets, mine
from tests.benchmarks.library import build_one_hot_frame
from tests.benchmarks.measure import Table, format_ms, format_ratio, time_best_call
from tests.benchmarks.rules import sort_rule_frame
from tests.support.data import read_csv_baskets
from tests.support.quest import generate_quest_batches

_PRINT_STATUS_AT_EXIT = (
    "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
)


def benchmark_one_hot_frames():
    columns = "Rules", "mlxtend, ms", "Ours, ms", "Ratio"
    table = Table(
        "From a one-hot frame to a frame of rules", "Data / support, confidence", *columns
    )
    for name, support, confidence in (
        ("groceries", 0.002, 0.5),
        ("groceries", 0.002, 0.1),
        ("bakery", 0.001, 0.1),
    ):
        frame = build_one_hot_frame(read_csv_baskets(f"{name}.csv"))
        (baseline_seconds, expected), (mfi_seconds, actual) = _time_rule_mining(
            frame, support, confidence
        )
        pandas.testing.assert_frame_equal(sort_rule_frame(actual), sort_rule_frame(expected))
        row = (
            len(actual),
            format_ms(baseline_seconds),
            format_ms(mfi_seconds),
            format_ratio(baseline_seconds / mfi_seconds),
        )
        table.print_row(f"{name} / {support:.1%}, {confidence:.0%}", *row)


def _time_rule_mining(frame, support, confidence):
    def run_mlxtend():
        itemsets = fpgrowth(frame, support, use_colnames=True)
        # mlxtend's division can round down for a rule whose confidence equals the threshold.
        return association_rules(itemsets, min_threshold=confidence - 1e-12)

    def run_mfi():
        return mine(frame, support, min_confidence=confidence).rules.to_pandas()

    return time_best_call(run_mlxtend), time_best_call(run_mfi)


def generate_order_lines(line_count, shuffled=False):
    baskets = Baskets.concat(list(generate_quest_batches(10, 4, line_count // 9, item_count=5000)))
    rows = np.random.default_rng(0).permutation(line_count) if shuffled else np.arange(line_count)
    skus = pyarrow.array([f"SKU-{label:0>5}" for label in baskets.labels.tolist()])
    orders = np.repeat(np.arange(len(baskets)), baskets.sizes)[rows] + 5_000_000
    return pyarrow.table({"order": orders, "sku": skus.take(baskets.items[rows]), "qty": rows % 7})


def time_command(path):
    """Returns the seconds of `mfi mine` from start to exit, and its peak RSS in MB."""
    flags = ["--basket-by", "order", "--items", "sku", "--min-support", "0.1%", "--top", "1"]
    code = f"{_PRINT_STATUS_AT_EXIT}; from mfi_worker.cli import main; main()"
    command = [sys.executable, "-c", code, "mine", os.fspath(path), *flags, "--json"]
    seconds, completed = time_best_call(
        lambda: subprocess.run(command, capture_output=True, check=True, text=True)
    )
    return seconds, int(completed.stdout.partition("VmHWM:")[2].split()[0]) // 1024


def benchmark_order_lines():
    columns = "From", "pandas, ms", "Ours, ms", "Ours / pandas", "Peak MB"
    table = Table("From order lines to a result", "Lines", *columns)
    for line_count, shuffled in ((1_000_000, False), (10_000_000, False), (10_000_000, True)):
        name = f"{line_count:,}" + ", shuffled" * shuffled
        for source, baseline_seconds, mfi_seconds, peak_mb in _time_each_source(
            generate_order_lines(line_count, shuffled)
        ):
            table.print_row(
                name,
                source,
                format_ms(baseline_seconds),
                format_ms(mfi_seconds),
                format_ratio(mfi_seconds / baseline_seconds),
                peak_mb,
            )


def _time_each_source(line_table):
    frame = line_table.to_pandas()
    groupby_seconds, _ = time_best_call(lambda: frame.groupby("order")["sku"].agg(list))
    mfi_seconds, _ = time_best_call(lambda: mine(Baskets.from_table(frame, "order", "sku"), "0.1%"))
    yield "DataFrame", groupby_seconds, mfi_seconds, ""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "lines.parquet")
        parquet.write_table(line_table, path)
        yield "Parquet", groupby_seconds, *time_command(path)
        path = Path(directory, "lines.csv")
        csv.write_csv(line_table, path, csv.WriteOptions(quoting_style="none"))
        yield "CSV", time_best_call(lambda: pandas.read_csv(path))[0], *time_command(path)
