import gc
import logging
import signal
from types import SimpleNamespace

import pytest

import mfi_core
from mfi_worker.cli import main


@pytest.fixture
def mfi(capsys, monkeypatch):
    """Yields a function that runs `mfi` in this process and returns its `code`, `out` and `err`.

    Afterwards it restores the process-wide state that a command changes.
    """

    def run_command(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return SimpleNamespace(code=exit_code, out=captured.out, err=captured.err)

    monkeypatch.setattr(mfi_core, "are_kernels_cached", lambda: True)
    monkeypatch.setattr(mfi_core, "compile_kernels", lambda: None)
    monkeypatch.setattr(logging.root, "handlers", [])
    log_level = logging.root.level
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    gc_thresholds = gc.get_threshold()
    yield run_command
    gc.unfreeze()
    gc.set_threshold(*gc_thresholds)
    logging.root.setLevel(log_level)
    logging.captureWarnings(False)
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)
