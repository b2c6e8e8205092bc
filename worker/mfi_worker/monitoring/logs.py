"""Logging to stderr, as plain text or JSON.

Both formats escape control characters, so text from a record can neither inject a log line nor
send escape sequences to a terminal.
"""

import logging
import sys
from datetime import UTC, datetime
from typing import Literal, override

lazy from pythonjsonlogger.json import JsonFormatter

from mfi_worker.model.text import escape_control_characters

# Below WARNING, these log every compiler pass and every HTTP request.
_VERBOSE_LOGGERS = ("numba", "httpx", "httpcore")


def configure_logging(log_format: Literal["plain", "json"], level: str) -> None:
    """Sends log records at `level` or above, and Python warnings, to stderr.

    Replaces any earlier logging configuration.
    """
    handler = _StderrHandler()
    if log_format == "json":
        handler.addFilter(_add_json_fields)
        handler.setFormatter(
            JsonFormatter(
                ["time", "level", "name", "message"],
                rename_fields={"name": "logger", "exc_info": "exception"},
            )
        )
    else:
        handler.setFormatter(_PlainFormatter())
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))


def _add_json_fields(record: logging.LogRecord) -> logging.LogRecord:
    """Returns `record` with the attributes `time` (ISO 8601, UTC) and `level` (lower case)."""
    record.time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    record.level = record.levelname.lower()
    return record


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for every record: a live display replaces it to print above itself."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


class _PlainFormatter(logging.Formatter):
    """Formats a record as one line, followed by the indented lines of its traceback, if any."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        lines = [f"{timestamp} {record.levelname:<7} {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(map(escape_control_characters, lines))
