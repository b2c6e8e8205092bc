"""Small slides: a refresh, including every rebuild, compared with pyfim re-mining the window."""

from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from mfi_core import Prunings, Window
from tests.benchmarks.library import load_baskets, time_fastest_pyfim
from tests.benchmarks.measure import Table, format_ms, format_ratio, summarize_ratios, time_call
from tests.support.data import read_invoice_lines
from tests.support.quest import generate_quest_lists

# Thresholds for a window of half the data.
SPARSE_MIN_COUNTS = {
    "retail": (100, 10),
    "T10I4D100K": (250, 50, 10),
    "BMS-WebView-1": (50, 20),
    "online-retail": (130, 80),
    "drifting T10I4": (250, 50),
}
DENSE_MIN_COUNTS = {"chess": (1000, 500), "mushroom": (200, 20), "connect": (20_000, 7000)}
SHORT_RUN_SLIDES = 30
LONG_RUN_SLIDES = 300
CHART_SLIDES_PER_WINDOW = 10, 20, 100, 1000, 10_000
CHART_PATH = Path(__file__).parents[2] / "docs" / "refresh.png"


@cache
def load_stream(name):
    if name == "online-retail":
        invoices = defaultdict(dict)
        for row in read_invoice_lines():
            invoices[row["InvoiceNo"]][row["StockCode"]] = None
        return list(map(list, invoices.values()))
    if name == "drifting T10I4":
        # Every 200 baskets, one more of the 1,000 items is replaced by a new one.
        baskets = enumerate(generate_quest_lists(10, 4, 100_000))
        return [
            [f"{item}-{index // 200 > int(item)}" for item in basket] for index, basket in baskets
        ]
    return load_baskets(name)


def time_refreshes(baskets, size, slide, min_count, max_slides=LONG_RUN_SLIDES, **options):
    """Returns the seconds of each refresh after the first result, and the window after the last."""
    window = Window(size)
    seconds = []
    window.extend(baskets[:size])
    window.mine(min_count=min_count)

    def refresh_window(new_baskets):
        window.extend(new_baskets)
        return window.mine(min_count=min_count, **options)

    for end in range(size + slide, len(baskets) + 1, slide)[:max_slides]:
        elapsed_seconds, result = time_call(partial(refresh_window, baskets[end - slide : end]))
        seconds.append(elapsed_seconds)
    assert result == window.mine(min_count=min_count, prunings=Prunings())
    return seconds, window


def time_pyfim(baskets, size, min_count, sample_count=3):
    """Returns pyfim's mean seconds on a few windows. They do not depend on the slide."""
    starts = [(len(baskets) - size) * index // sample_count for index in range(sample_count)]
    return mean(
        time_fastest_pyfim(baskets[start : start + size], min_count, "maximal", time_call)[0]
        for start in starts
    )


def benchmark_small_slides():
    columns = (
        f"1%, first {SHORT_RUN_SLIDES}",
        "1%, 100",
        f"0.1%, first {SHORT_RUN_SLIDES}",
        f"0.1%, {LONG_RUN_SLIDES}",
    )
    table = Table("Small slides", "Data, window / count", "pyfim, ms", *columns)
    ratios = []
    for name, min_counts in SPARSE_MIN_COUNTS.items():
        for min_count in min_counts:
            baskets = load_stream(name)
            size = len(baskets) // 2
            pyfim_seconds = time_pyfim(baskets, size, min_count)
            row = []
            for slide, max_slides in ((size // 100, 100), (size // 1000, LONG_RUN_SLIDES)):
                seconds, _ = time_refreshes(baskets, size, slide, min_count, max_slides)
                row += [
                    pyfim_seconds / mean(seconds[:SHORT_RUN_SLIDES]),
                    pyfim_seconds / mean(seconds),
                ]
            table.print_row(
                f"{name}, {size:,} / {min_count}", format_ms(pyfim_seconds), *map(format_ratio, row)
            )
            ratios.append(row)
    table.print_row("Geometric mean", "", *map(summarize_ratios, zip(*ratios, strict=True)))


def benchmark_dense_data():
    table = Table(
        "Dense data at a 1% slide", "Data, window / count", "Full mine, ms", "As chosen, ms"
    )
    for name, min_counts in DENSE_MIN_COUNTS.items():
        for min_count in min_counts:
            baskets = load_stream(name)
            size = len(baskets) // 2
            run_refreshes = partial(
                time_refreshes, baskets, size, size // 100, min_count, SHORT_RUN_SLIDES
            )
            runs = [
                (mean(run_refreshes(prunings=Prunings())[0]), mean(run_refreshes()[0]))
                for _ in range(3)
            ]
            table.print_row(
                f"{name}, {size:,} / {min_count:,}",
                *map(format_ms, map(min, zip(*runs, strict=True))),
            )


def benchmark_million_baskets():
    """Prints the table, and draws the chart for a window of a million baskets."""
    table = Table(
        "Generated T10I4, slide 1,000, support 0.1%",
        "Window",
        "pyfim, ms",
        "Refresh, ms",
        f"First {SHORT_RUN_SLIDES}",
        f"All {LONG_RUN_SLIDES}",
        "Bytes per basket",
    )
    baskets = generate_quest_lists(10, 4, 2_000_000)
    for size in (100_000, 1_000_000):
        pyfim_seconds = time_pyfim(baskets, size, size // 1000, sample_count=1)
        seconds, window = time_refreshes(baskets, size, 1000, size // 1000)
        ratios = (
            format_ratio(pyfim_seconds / mean(run)) for run in (seconds[:SHORT_RUN_SLIDES], seconds)
        )
        table.print_row(
            size, format_ms(pyfim_seconds), format_ms(mean(seconds)), *ratios, window.nbytes // size
        )
    slides = [size // slides_per_window for slides_per_window in CHART_SLIDES_PER_WINDOW]
    seconds_by_slide = {
        slide: mean(time_refreshes(baskets, size, slide, 1000)[0]) for slide in slides
    }
    draw_chart(seconds_by_slide, pyfim_seconds)


def draw_chart(seconds_by_slide, pyfim_seconds):
    """Writes the chart of docs/performance.md."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(
        1000 * pyfim_seconds, color="black", linewidth=1, label="pyfim, re-mining the window"
    )
    refresh_ms = [1000 * seconds for seconds in seconds_by_slide.values()]
    axes.loglog(list(seconds_by_slide), refresh_ms, "o-", label="mfi-stream")
    for slide, seconds in seconds_by_slide.items():
        label = f"{pyfim_seconds / seconds:,.0f}×"  # noqa: RUF001
        point = slide, 1000 * seconds
        axes.annotate(label, point, xytext=(-6, 6), textcoords="offset points", ha="right")
    axes.set_xlabel("Slide, baskets")
    axes.set_ylabel("Mean refresh, ms")
    axes.set_title("A window of 1,000,000 baskets at 0.1%, on one thread")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(CHART_PATH, dpi=100)
