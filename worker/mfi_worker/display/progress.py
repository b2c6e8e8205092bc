"""A progress bar on stderr that appears only for long-running commands."""

import sys
import threading
from typing import Self

lazy from rich import progress
lazy from rich.console import Console

from mfi_worker.model.text import escape_control_characters

_START_DELAY_SECONDS = 0.5
"""A command that finishes sooner shows no bar, and avoids the cost of importing rich."""


class ProgressBar:
    """A progress callback. It writes nothing unless stderr is a terminal."""

    def __init__(self) -> None:
        self._is_enabled = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._stage = ""
        self._completed = 0
        self._total: int | None = None
        self._start_timer: threading.Timer | None = None
        self._bar: progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()

    def __call__(self, stage: str, completed: int, total: int | None) -> None:
        """Reports `completed` of `total` units of work in `stage`. `total` is None if unknown."""
        if not self._is_enabled:
            return
        with self._lock:
            self._stage = escape_control_characters(stage)
            self._completed = completed
            self._total = total
            if self._bar:
                self._update_bar(self._bar)
            elif not self._start_timer:
                self._start_timer = threading.Timer(_START_DELAY_SECONDS, self._start_bar)
                self._start_timer.start()

    def clear_before_output(self) -> None:
        """Clears the bar if stdout is a terminal too. The next progress report restarts it."""
        if sys.stdout.isatty():
            self._stop_bar()

    def _start_bar(self) -> None:
        with self._lock:
            # The timer may have been cancelled while this thread waited for the lock.
            if self._start_timer is not threading.current_thread():
                return
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,}"),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._update_bar(self._bar)
            self._bar.start()

    def _update_bar(self, bar: progress.Progress) -> None:
        if [(task.description, task.total) for task in bar.tasks] != [(self._stage, self._total)]:
            for task_id in bar.task_ids:
                bar.remove_task(task_id)
            bar.add_task(self._stage, total=self._total)
        bar.update(bar.task_ids[0], completed=self._completed)

    def _stop_bar(self) -> None:
        with self._lock:
            if self._start_timer:
                self._start_timer.cancel()
            if self._bar:
                self._bar.stop()
            self._start_timer = None
            self._bar = None
