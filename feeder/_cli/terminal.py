"""Printing, logging and progress bars.

Text from a corpus or from the network is always shown as it is, and never acts on the terminal.
"""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from feeder._core.errors import FeederError

MAX_EXAMPLES = 10

stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def escape_controls(text: object) -> str:
    """Replaces control characters by escapes, since a terminal would obey them."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: repr(m[0])[1:-1], str(text)
    )


def print_line(line: str) -> None:
    """Prints exactly one line, escaping control characters and what the terminal cannot encode."""
    line = escape_controls(line).replace("\n", "\\n")
    encoding = stdout_console.encoding
    sys.stdout.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Aligns the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print_line("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))


def print_examples(lines: Sequence[str]) -> None:
    for line in shorten_list(lines, MAX_EXAMPLES):
        print_line(line)


def print_json(result: object) -> None:
    # The output is ASCII, which passes unchanged through every console and pipe.
    sys.stdout.write(json.dumps(msgspec.to_builtins(result)) + "\n")
    sys.stdout.flush()


@contextmanager
def reserving_stdout(as_json: bool = False) -> Iterator[None]:
    """Sends what users' functions print to stderr, so that stdout holds only the report.

    With `as_json`, an error is also printed to stdout as JSON, for scripts to read.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (FeederError, OSError) as error:
        if as_json:
            print_json({"error": str(error)})
        raise


def shorten_list(
    lines: Sequence[str], limit: int | None, indent: str = "  ", hint: str = ""
) -> list[str]:
    """Indents the first `limit` lines, and adds a line that counts the rest."""
    shown = list(lines[:limit])
    if more := len(lines) - len(shown):
        shown.append(f"... and {more:,} more{hint}")
    return [indent + line for line in shown]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 360:
        return f"{seconds:.1f} s"
    return f"{seconds / 3600:,.2f} hours"


class _EscapingFormatter(logging.Formatter):
    """A log formatter that escapes control characters."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


def log_to_terminal() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("feeder")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@contextmanager
def progress_bar(task: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. The bar appears at the first call, and only on a terminal."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bars = Progress(*columns, console=Console(stderr=True), transient=True)
    bar = bars.add_task(task.replace("[", "("))

    def update(done: int, total: int) -> None:
        bars.update(bar, completed=done, total=total)
        if stderr_console.is_terminal:
            bars.start()

    try:
        yield update
    finally:
        if stderr_console.is_terminal:
            bars.stop()
