"""The library compared with pyfim and mlxtend, from Python lists of strings."""

from functools import cache, partial

import fim
import pandas
from mlxtend.frequent_patterns import fpmax
from mlxtend.preprocessing import TransactionEncoder

from mfi_core import Prunings, Window, mine
from tests.benchmarks.measure import (
    Table,
    format_ms,
    format_ratio,
    summarize_ratios,
    time_best_call,
    time_call,
)
from tests.support.data import read_dat_baskets
from tests.support.quest import generate_quest_lists

# Thresholds for the whole data set. A window of half the data uses half the threshold.
MAXIMAL_MIN_COUNTS = {
    "chess": (2000, 1000),
    "mushroom": (400, 40),
    "connect": (40_000, 14_000),
    "retail": (200, 20),
    "T10I4D100K": (500, 20),
    "BMS-WebView-1": (100, 40),
}
UNTUNED_MIN_COUNTS = {"T20I6D50K": (500, 100), "T5I2D400K": (400, 40)}
SPARSE_MIN_COUNTS = {
    "retail": (100, 10),
    "T10I4D100K": (200, 20),
    "BMS-WebView-1": (60, 36),
    "T25I15D10k": (100, 75),
}
DENSE_MIN_COUNTS = {"chess": (2400, 1900), "mushroom": (1500, 800), "connect": (62_000, 56_000)}
QUEST_PARAMETERS = {
    "T25I15D10k": (25, 15, 10_000),
    "T20I6D50K": (20, 6, 50_000),
    "T5I2D400K": (5, 2, 400_000, 20_000, 10_000),
}
SLIDE_COUNT = 10


@cache
def load_baskets(name):
    if name not in QUEST_PARAMETERS:
        return read_dat_baskets(name)
    # Through text, so that equal items are separate strings, as when they are read from a file.
    return [" ".join(basket).split() for basket in generate_quest_lists(*QUEST_PARAMETERS[name])]


def build_one_hot_frame(baskets):
    encoder = TransactionEncoder()
    return pandas.DataFrame(encoder.fit_transform(baskets), columns=encoder.columns_)


def list_cases(min_counts):
    return [
        (name, min_count) for name, thresholds in min_counts.items() for min_count in thresholds
    ]


def build_pyfim_call(algorithm, baskets, min_count, target):
    # Without an empty basket, pyfim omits an itemset that is in every basket.
    return partial(algorithm, [*baskets, []], target=target[0], supp=-min_count)


def time_fastest_pyfim(baskets, min_count, target, timer):
    """Returns the seconds and result of the faster of FP-growth and Eclat on `baskets`."""
    runs = [
        timer(build_pyfim_call(algorithm, baskets, min_count, target))
        for algorithm in (fim.fpgrowth, fim.eclat)
    ]
    return min(runs, key=lambda run: run[0])


def measure_refresh(name, min_count):
    """Returns a label, the last result's size, and the mean seconds of a refresh.

    The seconds are those of pyfim, of one thread and of two threads.
    """
    baskets = load_baskets(name)
    size = len(baskets) // 2
    min_count = min_count // 2
    slide = size // SLIDE_COUNT
    windows = {threads: Window(size) for threads in (1, 2)}
    total_seconds = [0, 0, 0]
    for window in windows.values():
        window.extend(baskets[:size])
        window.mine(min_count=min_count)

    def refresh_window(threads, new_baskets):
        windows[threads].extend(new_baskets)
        return windows[threads].mine(min_count=min_count, threads=threads)

    for end in range(size + slide, size + slide * SLIDE_COUNT + 1, slide):
        seconds, expected = time_fastest_pyfim(
            baskets[end - size : end], min_count, "maximal", time_call
        )
        total_seconds[0] += seconds
        for threads in windows:
            seconds, result = time_call(
                partial(refresh_window, threads, baskets[end - slide : end])
            )
            total_seconds[threads] += seconds
            assert len(result) == len(expected)
    return (
        f"{name}, {size:,} / {min_count:,}",
        len(result),
        [total / SLIDE_COUNT for total in total_seconds],
    )


def benchmark_refresh():
    for title, min_counts in (
        ("Window refresh", MAXIMAL_MIN_COUNTS),
        ("Window refresh, generated data", UNTUNED_MIN_COUNTS),
    ):
        columns = "Itemsets", "pyfim, ms", "1 thread, ms", "2 threads, ms", "1 thread", "2 threads"
        table = Table(title, "Data, window / count", *columns)
        ratios = {}
        for case in list_cases(min_counts):
            label, size, seconds = measure_refresh(*case)
            ratios[label] = seconds[0] / seconds[1], seconds[0] / seconds[2]
            table.print_row(
                label, size, *map(format_ms, seconds), *map(format_ratio, ratios[label])
            )
        table.print_row(
            "Geometric mean",
            "",
            "",
            "",
            "",
            *map(summarize_ratios, zip(*ratios.values(), strict=True)),
        )


def compare_with_pyfim(title, min_counts, targets):
    columns = [
        f"{target}: {column}" for target in targets for column in ("sets", "pyfim, ms", "ratio")
    ]
    table = Table(title, "Data / count", *columns)
    ratios = {target: [] for target in targets}
    for name, min_count in list_cases(min_counts):
        baskets = load_baskets(name)
        cells = []
        for target in targets:
            pyfim_seconds, expected = time_fastest_pyfim(baskets, min_count, target, time_best_call)
            mfi_seconds, result = time_best_call(
                partial(mine, baskets, min_count=min_count, target=target)
            )
            assert len(result) == len(expected)
            ratios[target].append(pyfim_seconds / mfi_seconds)
            cells += (
                len(result),
                format_ms(pyfim_seconds),
                format_ratio(pyfim_seconds / mfi_seconds),
            )
        table.print_row(f"{name} / {min_count:,}", *cells)
    summary_cells = []
    for target_ratios in ratios.values():
        summary_cells += "", "", summarize_ratios(target_ratios)
    table.print_row("Geometric mean", *summary_cells)


def benchmark_single_mine():
    compare_with_pyfim("One-off mine", MAXIMAL_MIN_COUNTS, ["maximal"])


def benchmark_hmine():
    compare_with_pyfim("H-mine, sparse data", SPARSE_MIN_COUNTS, ["all", "closed"])
    compare_with_pyfim("H-mine, dense data", DENSE_MIN_COUNTS, ["all", "closed"])


def benchmark_mlxtend():
    table = Table("Beside mlxtend's fpmax", "Data / count", "mlxtend, ms", "mine, ms", "Ratio")

    def run_mlxtend(baskets, min_count):
        return fpmax(build_one_hot_frame(baskets), (min_count - 0.5) / len(baskets))

    for name in ("chess", "mushroom", "BMS-WebView-1"):
        baskets = load_baskets(name)
        min_count = MAXIMAL_MIN_COUNTS[name][0]
        mlxtend_seconds, expected = time_call(partial(run_mlxtend, baskets, min_count))
        mfi_seconds, result = time_best_call(partial(mine, baskets, min_count=min_count))
        assert len(result) == len(expected)
        table.print_row(
            f"{name} / {min_count:,}",
            format_ms(mlxtend_seconds),
            format_ms(mfi_seconds),
            format_ratio(mlxtend_seconds / mfi_seconds),
        )


def benchmark_paper_claims():
    table = Table(
        "ESEquivPS on mushroom, lexicographic order", "Count", "Nodes without", "With", "Saved"
    )
    window = Window(order="lexicographic")
    window.extend(load_baskets("mushroom"))
    for min_count in (2000, 800, 400, 100, 40):
        nodes_without, nodes_with = (
            window.mine(
                min_count=min_count, prunings=Prunings(True, True, True, is_enabled)
            ).search_nodes
            for is_enabled in (False, True)
        )
        table.print_row(
            min_count, nodes_without, nodes_with, f"{1 - nodes_with / nodes_without:.0%}"
        )
    columns = "Sets", "Apriori, ms", "FP-growth, ms", "H-mine, ms", "Without the switch, ms"
    table = Table("All frequent sets, as in the H-mine paper", "Data / count", *columns)
    for name, min_count in list_cases(
        {name: SPARSE_MIN_COUNTS[name] for name in ("BMS-WebView-1", "T25I15D10k")}
    ):
        baskets = load_baskets(name)
        calls = [
            build_pyfim_call(algorithm, baskets, min_count, "all")
            for algorithm in (fim.apriori, fim.fpgrowth)
        ]
        run_hmine = partial(mine, baskets, min_count=min_count, target="all")
        runs = list(
            map(time_best_call, [*calls, run_hmine, partial(run_hmine, dense_switch=False)])
        )
        table.print_row(
            f"{name} / {min_count:,}",
            len(runs[-1][1]),
            *(format_ms(seconds) for seconds, _ in runs),
        )
