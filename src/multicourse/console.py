"""Messages and progress bars. All go to standard error, and users' text is never read as markup."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_PLAIN_LINES = 15
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _relayed_to_a_terminal() -> bool:
    """`accelerate launch` passes standard error through a pipe, which hides the terminal behind it."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ and os.isatty(1) and stat.S_ISFIFO(os.fstat(2).st_mode)


class _Console(Console):
    """A run outlives whatever read its messages, long enough to save."""

    is_closed = False

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError:  # a terminal that has hung up, or a log file on a full disk
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.is_closed = self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or every library's next message would fail too


console = _Console(
    stderr=True,
    force_terminal=_relayed_to_a_terminal() or None,
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
)


def is_closed() -> bool:
    """Whether standard error can no longer be written to."""
    return console.is_closed


def is_main_process() -> bool:
    """Launchers set RANK, so this holds before the process group exists."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    if is_main_process():
        console.print(printable(message))


def warn(message: str) -> None:
    if is_main_process():
        console.print(f"warning: {printable(message)}", style="yellow")


@contextmanager
def hushed() -> Iterator[None]:
    """For work that is repeated, and would say the same each time."""
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([title.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for title, *cells in rows)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


@contextmanager
def progress_bar(title: str, *, visible: bool = True) -> Iterator[Callable[[float | None, str], None]]:
    """Yield `show(share done or None, detail)`. A log file gets an occasional plain line in place of the bar."""
    if visible and console.is_terminal:
        label, detail = TextColumn(title, markup=False), TextColumn("{task.description}", markup=False)
        with Progress(
            label, BarColumn(20), TaskProgressColumn(), detail, console=console, redirect_stdout=False
        ) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, text: bar.update(
                task, total=None if done is None else 1, completed=done, description=printable(text)
            )
        return

    last_line = time.monotonic()

    def show(done: float | None, text: str) -> None:
        nonlocal last_line
        if visible and (done == 1 or time.monotonic() - last_line > SECONDS_BETWEEN_PLAIN_LINES):
            last_line = time.monotonic()
            console.print(printable(f"{title} {text}" if done is None else f"{title} {done:.0%}  {text}"))

    yield show
