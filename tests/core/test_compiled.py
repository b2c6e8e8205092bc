"""The kernels in other processes: from a warm cache, and with bounds checking on."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mfi_core
from mfi_core.jit.kernel import CACHE_DIRECTORY
from tests.support.kernel_cache import EXPECTED_CACHE_REPORT, build_cache_report_script


def test_new_process_loads_every_kernel_from_warm_cache():
    mfi_core.compile_kernels()
    script = build_cache_report_script("mfi_core")
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.splitlines() == EXPECTED_CACHE_REPORT, process.stderr


@pytest.mark.soak
def test_properties_hold_with_bounds_checking():
    # The cache directory's name includes this setting, so no unchecked kernel is loaded.
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    out_of_bounds_script = (
        "from mfi_core import *; b = Baskets.of(['a']); b.items[0] = 1; b.count_items()"
    )
    process = subprocess.run(
        [sys.executable, "-c", out_of_bounds_script], env=environment, capture_output=True
    )
    assert b"IndexError" in process.stderr
    names = "properties", "incremental", "rules", "trends"
    test_paths = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *test_paths]
    command += ["-k", "not retail and not time_limit"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def run_python(script, **options):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, **options)
    assert (process.returncode, process.stderr) == (0, b"")
    return process.stdout.decode().strip()


def test_corrupt_or_unreadable_cache_file_is_a_miss(tmp_path):
    mfi_core.compile_kernels()
    cache_directory = Path(shutil.copytree(CACHE_DIRECTORY, tmp_path / CACHE_DIRECTORY.name))
    (cache_directory / "complete").write_bytes(b"\xff")
    for path in cache_directory.glob("arrays.count_items-*"):
        content = path.read_bytes()
        path.write_bytes(content[:3000] + bytes(50) + content[3050:])
    for path in cache_directory.glob("baskets._remap_items-*"):
        path.write_bytes(b"")
    for path in list(cache_directory.glob("items.find_unnormalized-*")):
        path.unlink()
        path.mkdir()
    script = """
from mfi_core import Baskets, are_kernels_cached
from mfi_core import arrays, baskets, items
print(Baskets.of([["a"], ["a"]]).count_items(), are_kernels_cached())
kernels = arrays.count_items, baskets._remap_items, items.find_unnormalized
print([len(kernel.stats.cache_misses) for kernel in kernels])
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(script, env=environment).splitlines() == ["[2] False", "[1, 1, 1]"]


def test_pickled_window_resumes_in_another_process():
    window = mfi_core.Window(3)
    window.extend([["x"], ["a", "a long name"], ["a", "a long name"]])
    script = """
import pickle, sys
window = pickle.load(sys.stdin.buffer)
window.extend([["a", "a long name"]])
print([tuple(itemset) for itemset in window.mine(min_count=1)])
"""
    assert run_python(script, input=pickle.dumps(window)) == "[(('a', 'a long name'), 3, 1.0)]"
