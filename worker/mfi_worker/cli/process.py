"""Process set-up: signal handlers and loading the compiled kernels."""

import os
import signal
import threading
from types import FrameType

import mfi_core
from mfi_worker.display.stdio import print_stderr
from mfi_worker.runtime.tuning import tune_interpreter
lazy from mfi_worker.runtime.warmup import compile_kernels

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def install_stop_handlers() -> threading.Event:
    """Returns an event that SIGTERM and SIGINT set. A repeated signal terminates the process.

    The handler raises no exception, because that could drop a batch that was just consumed.
    """
    stop_event = threading.Event()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        # Set from another thread, because the interrupted code may hold the event's lock.
        threading.Thread(target=stop_event.set).start()

    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, handle_signal)
    return stop_event


def prepare_kernels() -> None:
    """Loads the kernels, with a notice if they must be compiled, and tunes the interpreter."""
    if not mfi_core.are_kernels_cached():
        print_stderr(
            "Compiling the miners for this machine. This happens once and may take a minute."
        )
    load_kernels()
    tune_interpreter()


def load_kernels() -> None:
    """Compiles the kernels or loads them from the cache.

    Compilation cannot be cancelled, so a stop signal terminates the process meanwhile. That is
    safe, because no record has been consumed yet.
    """
    previous_handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for signal_number, handler in previous_handlers.items():
        if handler is signal.default_int_handler:
            # Inside LLVM's callbacks, a KeyboardInterrupt is printed and then ignored.
            signal.signal(signal_number, signal.SIG_DFL)
        elif callable(handler):
            signal.signal(signal_number, lambda *_: os._exit(0))
    try:
        compile_kernels()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
