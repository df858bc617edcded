"""Printing, logging and progress bars. What comes from a corpus or the wire stays plain text."""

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

EXAMPLES = 10

output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def plain(text: object) -> str:
    """With control characters spelt out, since a terminal would obey them."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: repr(m[0])[1:-1], str(text)
    )


def say(line: str) -> None:
    """Print one line as it is, whatever a corpus put in it and whatever the terminal encodes."""
    line = plain(line).replace("\n", "\\n")
    encoding = output.encoding
    sys.stdout.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column goes to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        say("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))


def say_examples(lines: Sequence[str]) -> None:
    for line in examples(lines, EXAMPLES):
        say(line)


def say_json(result: object) -> None:
    # ASCII, which every console and pipe carries unharmed.
    sys.stdout.write(json.dumps(msgspec.to_builtins(result)) + "\n")
    sys.stdout.flush()


@contextmanager
def working(as_json: bool = False) -> Iterator[None]:
    """Keeps stdout for the report, though a user's function may print; a script gets the error."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (FeederError, OSError) as error:
        if as_json:
            say_json({"error": str(error)})
        raise


def examples(
    lines: Sequence[str], most: int | None, indent: str = "  ", hint: str = ""
) -> list[str]:
    shown = list(lines[:most])
    if more := len(lines) - len(shown):
        shown.append(f"... and {more:,} more{hint}")
    return [indent + line for line in shown]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 360:
        return f"{seconds:.1f} s"
    return f"{seconds / 3600:,.2f} hours"


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def log_to_terminal() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("feeder")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


@contextmanager
def progress_bar(task: str) -> Iterator[Callable[[int, int], None]]:
    """Appears once there is progress to show, and only on a terminal."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bars = Progress(*columns, console=Console(stderr=True), transient=True)
    bar = bars.add_task(task.replace("[", "("))

    def update(done: int, total: int) -> None:
        bars.update(bar, completed=done, total=total)
        if errors.is_terminal:
            bars.start()

    try:
        yield update
    finally:
        if errors.is_terminal:
            bars.stop()
