"""Plain columns of text."""

from collections.abc import Sequence

from feeder._cli.terminal import say


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column goes to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        say("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
