"""The commands, one to a file. All printing lives here.

A command imports the daemon's packages only when it runs, so that the others start at once.
"""

import os
import sys
from typing import Annotated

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
from feeder._cli.terminal import errors, log_to_terminal, plain, say
from feeder._core.errors import FeederError

app = typer.Typer(
    context_settings={"help_option_names": ["--help", "-h"]},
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
    # Left to itself, the list of commands cuts each sentence short.
    app.command(short_help=command.__doc__)(command)


def _say_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"feeder {version('speech-feeder')}")
        raise typer.Exit


@app.callback()
def _before_any(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Keeps GPUs fed while speech models train. Start with `feeder demo` or `feeder init`."""
    if context.invoked_subcommand in ("serve", "prepare", "bench"):
        # The workers are the parallelism; BLAS would add a thread per core to each.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")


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
