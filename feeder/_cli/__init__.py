"""The commands, one to a file. All printing lives here.

A command imports the daemon's packages only when it runs, so that the others start at once.
"""

import sys

import typer

from feeder._cli import (
    bench,
    check,
    demo,
    init,
    keygen,
    prepare,
    recipes,
    serve,
    show,
    status,
    store,
)
from feeder._cli.terminal import errors, log_to_terminal, plain
from feeder._errors import FeederError

app = typer.Typer(
    help="Keeps GPUs fed while speech models train.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    init.init,
    check.check,
    show.show,
    recipes.recipes,
    prepare.prepare,
    store.store,
    bench.bench,
    serve.serve,
    status.status,
    keygen.keygen,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    log_to_terminal()
    try:
        app(arguments, prog_name="feeder")
    except FeederError as error:
        errors.print(f"Error: {plain(error)}")
        sys.exit(1)
    except OSError as error:
        errors.print(f"Error: {error}. Check that the path exists, and its permissions and space.")
        sys.exit(1)
