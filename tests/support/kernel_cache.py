"""A script that reports whether a new process loads every kernel from the cache."""

EXPECTED_CACHE_REPORT = ["[] True", "[]"]
"""No cache miss, a plausible number of kernels, and no kernel that was left unloaded."""

_CACHE_REPORT_SCRIPT = """
import sys, mfi_core, numba.core.dispatcher as dispatcher
from {module_name} import compile_kernels
assert mfi_core.are_kernels_cached()
compile_kernels()
kernels = {{
    value
    for name, module in sys.modules.items() if name.startswith(("mfi_core", "mfi_worker"))
    for value in vars(module).values() if isinstance(value, dispatcher.Dispatcher)
}}
entry_points = [kernel for kernel in kernels if not kernel.targetoptions["no_cpython_wrapper"]]
print([kernel for kernel in kernels if kernel.stats.cache_misses], len(entry_points) > 15)
print([kernel.__name__ for kernel in entry_points if not kernel.signatures])
"""


def build_cache_report_script(module_name):
    """The script calls `module_name.compile_kernels`, then checks all imported kernels."""
    return _CACHE_REPORT_SCRIPT.format(module_name=module_name)
