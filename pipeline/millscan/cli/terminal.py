"""Progress bars and messages. User-supplied text is never interpreted as markup or escape codes."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from millscan.core.background import run_background_thread

_LOG_INTERVAL_S = 30

ProgressStatus = tuple[str, float | None]
"""A description of the current work, and the fraction completed (None if it is unknown)."""


def print_message(text: str = "", *, to_stderr: bool = False) -> None:
    """Print `text` to stdout, or to stderr if `to_stderr`, and flush.

    Non-printable characters other than newlines are escaped.
    """
    escaped_text = "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )
    print(escaped_text, file=sys.stderr if to_stderr else sys.stdout, flush=True)


def format_counts(counts: Counter[str]) -> str:
    """Format the total and the nonzero `counts`, largest first, such as `5 (3 pass, 2 hold)`."""
    breakdown = ", ".join(f"{count:,} {name}" for name, count in counts.most_common() if count)
    return f"{counts.total():,} ({breakdown})" if breakdown else "0"


@contextmanager
def show_polled_progress(get_status: Callable[[], ProgressStatus]) -> Iterator[None]:
    """Show progress on stderr during the block: a bar on a terminal, or else a line every 30 s.

    Args:
        get_status: Polled from a background thread every 0.25 s.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    text_column = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), text_column)

    def poll_status(stop_event: threading.Event) -> None:
        """Update the progress bar every 0.25 s until stopped. Without a terminal, log to stderr."""
        last_log_time = time.monotonic()
        while not stop_event.wait(0.25):
            description, fraction = get_status()
            progress_bar.update(
                task_id,
                description=description,
                completed=fraction or 0,
                total=None if fraction is None else 1,
            )
            if console.is_terminal:
                progress_bar.refresh()
            elif time.monotonic() - last_log_time >= _LOG_INTERVAL_S:
                last_log_time = time.monotonic()
                print_message(
                    description if fraction is None else f"{fraction:.0%} {description}",
                    to_stderr=True,
                )

    is_disabled = not console.is_terminal
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=is_disabled
    ) as progress_bar:
        task_id = progress_bar.add_task("", total=None)
        with run_background_thread(poll_status):
            yield


@contextmanager
def show_progress(initial_description: str) -> Iterator[Callable[[str, float], None]]:
    """Show progress as `show_polled_progress` does, for work that reports through a callback.

    Args:
        initial_description: The text shown until the first report.

    Yields:
        The callback. It takes a description and the fraction completed, from 0 to 1.
    """
    latest_status: list[ProgressStatus] = [(initial_description, None)]
    with show_polled_progress(lambda: latest_status[0]):
        yield lambda description, fraction: latest_status.__setitem__(0, (description, fraction))
