"""Time and memory as the input grows, and how long the command takes to start."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from mfi_core import Window
from mfi_worker.commands.bounded_mining import mine_baskets
from mfi_worker.commands.file_input import read_file_baskets
from mfi_worker.config import Settings
from mfi_worker.runtime.warmup import compile_kernels
from tests.benchmarks.measure import (
    MFI_COMMAND,
    Table,
    call_in_new_process,
    format_ms,
    time_best_call,
    time_call,
)
from tests.support.memory import get_peak_rss_bytes
from tests.support.quest import generate_quest_batches


def get_rss_bytes():
    return psutil.Process().memory_info().rss


def reset_peak_rss():
    """Resets the kernel's peak RSS to the current RSS, and returns that in bytes."""
    Path("/proc/self/clear_refs").write_text("5")
    return get_rss_bytes()


def fill_and_mine_window(size, basket_count):
    """Returns the seconds to extend and to mine at 0.1%, the window's bytes, and its itemsets."""
    compile_kernels()
    batches = list(generate_quest_batches(10, 5, basket_count, batch_size=10_000))
    window = Window(size)
    initial_bytes = get_rss_bytes()
    extend_seconds, _ = time_call(lambda: [window.extend(batch) for batch in batches])
    window_bytes = max(window.nbytes, get_rss_bytes() - initial_bytes)
    mine_seconds, result = time_call(lambda: window.mine("0.1%"))
    return extend_seconds, mine_seconds, window_bytes, len(result)


def benchmark_window_sizes():
    columns = (
        "Stream",
        "Itemsets",
        "Extend, ms",
        "Mine, ms",
        "µs per basket",
        "MB",
        "Bytes per basket",
    )
    table = Table("Generated T10I5 at 0.1%", "Window", *columns)
    million = 1_000_000
    sizes = [(size, size) for size in (100_000, million, 2 * million, 3 * million, 4 * million)]
    sizes += [(10 * million, 10 * million), (100_000, million), (100_000, 10 * million)]
    for size, basket_count in sizes:
        runs = [call_in_new_process(fill_and_mine_window, size, basket_count) for _ in range(2)]
        extend_seconds, mine_seconds, window_bytes, itemset_count = map(min, *runs, strict=False)
        microseconds_per_basket = f"{(extend_seconds + mine_seconds) / basket_count * 1e6:.2f}"
        table.print_row(
            size,
            basket_count,
            itemset_count,
            format_ms(extend_seconds),
            format_ms(mine_seconds),
            microseconds_per_basket,
            window_bytes // 10**6,
            window_bytes // size,
        )


def mine_with_memory_budget(path, support, memory):
    compile_kernels()
    settings = Settings(min_support=support, target="all", memory=memory)
    idle_bytes = reset_peak_rss()
    batches = (batch.to_baskets() for batch in read_file_baskets(path, settings))
    seconds, result = time_call(lambda: mine_baskets(batches, settings, lambda *_: None))
    peak_bytes = get_peak_rss_bytes() - idle_bytes
    digest = hashlib.sha256(result.to_json()[0]).hexdigest()
    return seconds, peak_bytes, len(result), result.partitions, result.third_scan_share, digest


def benchmark_partitions():
    columns = "Sets", "Partitions", "Seconds", "Peak above idle, MB", "Need scan 3"
    table = Table("T25I15D1280k from a file", "Support, --memory", *columns)
    with tempfile.NamedTemporaryFile("w", suffix=".dat") as file:
        for batch in generate_quest_batches(25, 15, 1_280_000):
            file.writelines(" ".join(basket) + "\n" for basket in batch if basket)
        file.flush()
        for support in ("1%", "0.8%"):
            digests = set()
            for memory in ("16MB", "64MB", "64GB"):
                seconds, peak_bytes, *sizes, third_scan_share, digest = call_in_new_process(
                    mine_with_memory_budget, file.name, support, memory
                )
                digests.add(digest)
                cells = (
                    *sizes,
                    f"{seconds:.1f}",
                    f"{peak_bytes / 1e6:.1f}",
                    f"{third_scan_share:.0%}",
                )
                table.print_row(f"{support}, {memory}", *cells)
            assert len(digests) == 1


def benchmark_startup():
    table = Table("Starting", "Command", "Seconds")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "small.csv").write_text("tea,jam\ntea,jam,ale\nale\n")
        mine_arguments = ["mine", f"{directory}/small.csv"]
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}

        def run_mfi(arguments):
            subprocess.run(
                [*MFI_COMMAND, *arguments], env=environment, capture_output=True, check=True
            )

        table.print_row(
            "The first `mfi mine`, which compiles",
            f"{time_call(lambda: run_mfi(mine_arguments))[0]:.0f}",
        )
        table.print_row(
            "`mfi mine` on a small file",
            f"{time_best_call(lambda: run_mfi(mine_arguments))[0]:.2f}",
        )
        table.print_row("`mfi --help`", f"{time_best_call(lambda: run_mfi(['--help']))[0]:.2f}")
