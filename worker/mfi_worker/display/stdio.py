"""Writes to stdout and stderr. It uses no third-party library, so it is cheap to import."""

import sys

from mfi_worker.model.text import escape_control_characters


def print_stderr(message: str, end: str = "\n") -> None:
    """Prints `message` to stderr. Continuation lines are indented, so none can forge a log line."""
    print(
        "\n  ".join(map(escape_control_characters, message.split("\n"))),
        end=end,
        file=sys.stderr,
        flush=True,
    )


def write_line(line: bytes) -> None:
    """Writes `line` and a newline to stdout, and flushes it."""
    write_stdout(line + b"\n")


def write_stdout(data: bytes) -> None:
    """Writes `data` to stdout and flushes it, since the reader of a pipe may be blocked on it."""
    # An unbuffered stdout may perform a partial write.
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[sys.stdout.buffer.write(remaining) :]
    sys.stdout.buffer.flush()
