"""`compile_kernels` covers every kernel of the worker, so none is compiled while records wait."""

import subprocess
import sys

from mfi_worker.runtime.warmup import compile_kernels
from tests.support.kernel_cache import EXPECTED_CACHE_REPORT, build_cache_report_script


def test_new_process_loads_every_worker_kernel_from_warm_cache():
    compile_kernels()
    script = build_cache_report_script("mfi_worker.runtime.worker")
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.splitlines() == EXPECTED_CACHE_REPORT, process.stderr
