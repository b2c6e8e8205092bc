"""Renders tables to stdout: with rich on a terminal, and as plain columns otherwise."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Self

lazy from rich import box
lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.table import Table
lazy from rich.text import Text

from mfi_worker.display.stdio import write_line
from mfi_worker.display.tables import TableData

# rich renders a few thousand rows per second, and a result may have a million.
_MAX_RICH_ROWS = 500
_RESERVED_LINES = 8
"""The terminal lines that are not available for table rows."""


class Screen:
    """Renders successive views. With `live`, on a terminal, a view replaces the previous one."""

    def __init__(self, live: bool) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._live: Live | None = None
        self._is_first_view = True
        if live and self._is_terminal:
            # Log lines print above the table, unless the user has redirected stderr.
            self._live = Live(redirect_stderr=sys.stderr.isatty())

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def is_live(self) -> bool:
        return self._live is not None

    @property
    def max_rows(self) -> int | None:
        """The maximum number of table rows in a view, or None if there is no limit."""
        return max(1, shutil.get_terminal_size().lines - _RESERVED_LINES) if self._live else None

    def show_placeholder(self, message: str) -> None:
        """Shows `message` on a live screen until the first view replaces it."""
        if self._live:
            self.show_tables([TableData([], footer=[f"{message}..."])])

    def show_tables(self, tables: Sequence[TableData]) -> None:
        """Renders `tables` as one view."""
        if self._live:
            self._live.update(_render_rich(tables))
            return
        if not self._is_first_view:
            write_line(b"")
        self._is_first_view = False
        if self._is_terminal and sum(len(table.rows) for table in tables) <= _MAX_RICH_ROWS:
            Console().print(_render_rich(tables))
        else:
            text = "\n\n".join("\n".join(_render_plain_lines(table)) for table in tables)
            write_line(text.encode(sys.stdout.encoding, "backslashreplace"))


def _render_plain_lines(table: TableData) -> Iterator[str]:
    yield from table.heading
    if table.rows:
        rows = [table.columns, *table.rows]
        widths = [max(len(row[index]) for row in rows) for index in range(len(table.columns) - 1)]
        row_format = "".join(f"%{width}s  " for width in widths) + "%s"
        yield from ((row_format % row).rstrip() for row in rows)
    yield from table.footer


def _render_rich(tables: Sequence[TableData]) -> RenderableType:
    # All user data is wrapped in Text, which rich never parses as markup.
    renderables: list[RenderableType] = []
    for table in tables:
        if renderables:
            renderables.append(Text())
        for index, line in enumerate(table.heading):
            renderables.append(Text(line, "dim" if index else "bold"))
        if table.rows:
            rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column_name in table.columns[:-1]:
                rich_table.add_column(column_name, justify="right", style="cyan", no_wrap=True)
            rich_table.add_column(table.columns[-1], overflow="fold")
            for row in table.rows:
                rich_table.add_row(*map(Text, row))
            renderables.append(rich_table)
        renderables += [Text(line) for line in table.footer]
    return Group(*renderables)
