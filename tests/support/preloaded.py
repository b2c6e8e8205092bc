"""Imported once by the fork server, so that a worker process starts in milliseconds."""

import os
import signal
import sys

import mfi_worker.cli.worker
import mfi_worker.runtime.worker  # noqa: F401
from mfi_worker.cli import main
from mfi_worker.runtime.warmup import compile_kernels

compile_kernels()


def run_command(arguments, log_path):
    _redirect_output(log_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(arguments))


def exec_command(arguments, log_path, variables):
    """Replaces this process with a new interpreter that runs `mfi` with `arguments`."""
    _redirect_output(log_path)
    command = [sys.executable, "-m", "mfi_worker", *arguments]
    os.execve(sys.executable, command, os.environ | variables)


def _redirect_output(log_path):
    with log_path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
