"""Timing, and tables in Markdown."""

import ast
import gc
import subprocess
import sys
import time
from statistics import geometric_mean

MFI_COMMAND = [sys.executable, "-m", "mfi_worker"]


def time_call(call):
    """Returns the seconds that `call()` takes with garbage collection off, and its result."""
    gc.disable()
    try:
        start_time = time.perf_counter()
        result = call()
        return time.perf_counter() - start_time, result
    finally:
        gc.enable()


def time_best_call(call, repeat_count=3):
    """Like `time_call`, with the minimum of several runs. A call of 2 s or more runs once."""
    seconds, result = time_call(call)
    for _ in range(repeat_count - 1 if seconds < 2 else 0):
        seconds = min(seconds, time_call(call)[0])
    return seconds, result


def call_in_new_process(function, *arguments):
    """Returns `function(*arguments)` from a new interpreter. Arguments and result are literals."""
    code = f"from {function.__module__} import *; print({function.__name__}{arguments!r})"
    completed = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return ast.literal_eval(completed.stdout.decode())


class Table:
    def __init__(self, title, *columns):
        print(f"\n### {title}\n")
        self.print_row(*columns)
        print("|---" + "|--:" * (len(columns) - 1) + "|")

    def print_row(self, *cells):
        texts = (f"{cell:,}" if isinstance(cell, int) else cell for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)


def format_ms(seconds):
    return f"{seconds * 1000:,.1f}" if seconds < 0.1 else f"{seconds * 1000:,.0f}"


def format_ratio(ratio):
    return f"{ratio:.1f}×" if ratio >= 1.5 else f"{ratio:.2f}×"  # noqa: RUF001


def summarize_ratios(ratios):
    return f"**{format_ratio(geometric_mean(ratios))}** (minimum {format_ratio(min(ratios))})"
