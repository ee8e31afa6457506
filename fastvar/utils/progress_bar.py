"""Progress bars for a terminal and for a notebook."""

import html
import sys
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


class ProgressBar(Protocol):
    """One line that is redrawn in place."""

    def update(self, title: str, completed_count: int, status: str) -> None:
        """Draw the bar at `completed_count` of its total, between `title` and `status`."""

    def close(self) -> None:
        """Remove the bar."""


class _TerminalBar:
    def __init__(self, title: str, total_count: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[status]}")
        self._progress = Progress(
            *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._task = self._progress.add_task(title, total=total_count, status="")
        self._progress.start()

    def update(self, title: str, completed_count: int, status: str) -> None:
        self._progress.update(self._task, description=title, completed=completed_count, status=status, refresh=True)

    def close(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """Updates one HTML output of the cell, which needs no widget extension."""

    def __init__(self, title: str, total_count: int) -> None:
        from IPython.display import display

        self._total_count = total_count
        self._handle = display(self._format_bundle(title, 0, ""), raw=True, display_id=True)

    def update(self, title: str, completed_count: int, status: str) -> None:
        self._handle.update(self._format_bundle(title, completed_count, status), raw=True)

    def close(self) -> None:
        self._handle.update({"text/html": "", "text/plain": ""}, raw=True)

    def _format_bundle(self, title: str, completed_count: int, status: str) -> dict[str, Any]:
        bar = f'<progress value="{completed_count}" max="{self._total_count}"></progress>'
        return {"text/html": f"{html.escape(title)} {bar} {html.escape(status)}", "text/plain": f"{title}  {status}"}


def open_progress_bar(title: str, total_count: int) -> ProgressBar | None:
    """Show a bar of `total_count` steps in a Jupyter kernel or on a terminal. Elsewhere, return None."""
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookBar(title, total_count)
    return _TerminalBar(title, total_count) if sys.stderr.isatty() else None
