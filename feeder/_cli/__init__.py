"""The command line, with one file for each command. All printing is done here.

Each command imports the heavy packages only when it runs, so that the other commands start quickly.
"""

import os
import sys
from typing import Annotated

import typer

from feeder._cli import (
    bench,
    check,
    check_gpu,
    demo,
    index,
    init,
    keygen,
    prepare,
    recipes,
    serve,
    show,
    status,
    store,
)
from feeder._cli.terminal import escape_controls, log_to_terminal, print_line, stderr_console
from feeder._core.child_process import ignore_warning_signals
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
    index.index,
    show.show,
    recipes.recipes,
    prepare.prepare,
    store.store,
    bench.bench,
    check_gpu.check_gpu,
    serve.serve,
    status.status,
    keygen.keygen,
):
    # Without `short_help`, the list of commands would truncate each description.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print_line(f"feeder {version('speech-feeder')}")
        raise typer.Exit


@app.callback()
def _before_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Feeder builds batches of audio, features and text for training speech models.

    To try Feeder, run `feeder demo`. To start with your own data, run `feeder init CORPUS`. Run
    `feeder COMMAND --help` to learn more about a command.
    """
    if context.invoked_subcommand in ("serve", "prepare", "index"):
        ignore_warning_signals()
    if context.invoked_subcommand in ("serve", "prepare", "bench"):
        # The workers already use all cores, and BLAS would add a thread per core to each of them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def main(arguments: list[str] | None = None) -> None:
    log_to_terminal()
    try:
        app(arguments, prog_name="feeder")
    except FeederError as error:
        stderr_console.print(f"Error: {escape_controls(error)}")
        sys.exit(1)
    except OSError as error:
        stderr_console.print(
            f"Error: {error}. Check that the path exists, that its permissions allow this, and "
            "that the disk has free space."
        )
        sys.exit(1)
