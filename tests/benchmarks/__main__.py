"""`make bench`, or selected sections: `make bench ARGS="refresh worker"`. Prints Markdown."""

import argparse

import pytest

from mfi_worker.runtime.warmup import compile_kernels
from tests.benchmarks import (
    large_windows,
    library,
    rules,
    scale,
    serving,
    slides,
    spark,
    streams,
    tables,
)

SECTIONS = {
    "slides": slides.benchmark_small_slides,
    "dense": slides.benchmark_dense_data,
    "million": slides.benchmark_million_baskets,
    "refresh": library.benchmark_refresh,
    "once": library.benchmark_single_mine,
    "mlxtend": library.benchmark_mlxtend,
    "hmine": library.benchmark_hmine,
    "papers": library.benchmark_paper_claims,
    "rules": rules.benchmark_rules,
    "frames": tables.benchmark_one_hot_frames,
    "lines": tables.benchmark_order_lines,
    "partitions": scale.benchmark_partitions,
    "spark": spark.benchmark_mllib,
    "history": spark.benchmark_long_history,
    "scale": scale.benchmark_window_sizes,
    "startup": scale.benchmark_startup,
    "worker": streams.benchmark_baselines,
    "release": streams.benchmark_last_release,
    "fresh": large_windows.benchmark_large_windows,
    "memory": large_windows.benchmark_memory_per_basket,
    "shapes": streams.benchmark_input_shapes,
    "keys": streams.benchmark_many_keys,
    "trends": streams.benchmark_trends,
    "serve": serving.benchmark_suggestions,
}

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
selected_sections = parser.parse_args().sections or list(SECTIONS)
if unknown_sections := set(selected_sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(unknown_sections)}")
compile_kernels()
for name in selected_sections:
    try:
        SECTIONS[name]()
    except pytest.skip.Exception as reason:
        print(f"\nSkipped {name}: {reason}")
