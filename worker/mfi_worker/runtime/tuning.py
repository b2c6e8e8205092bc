"""Tunes the interpreter for batch processing."""

import gc
import sys


def tune_interpreter(gc_threshold: int = 1_000_000, switch_interval_seconds: float = 0.001) -> None:
    """Call it once all modules are loaded. The collector then runs every `gc_threshold` objects."""
    # A batch creates many objects and no cycles. The collector would scan them, and numba, in vain.
    gc.freeze()
    gc.set_threshold(gc_threshold)
    # The index, mining, output and commit threads need the GIL often, and briefly.
    sys.setswitchinterval(switch_interval_seconds)
