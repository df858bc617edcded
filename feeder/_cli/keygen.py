"""`feeder keygen` makes the keys for encrypted connections."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from feeder._cli.terminal import print_line
from feeder._core.keys import DEFAULT_CLIENT, make_keys


def keygen(
    folder: Annotated[Path, Argument(help="The daemon's key folder.")] = Path("keys"),
    clients: Annotated[
        list[str] | None, Argument(help=f"Clients to admit; `{DEFAULT_CLIENT}` by default.")
    ] = None,
) -> None:
    """Make the keys that encrypt batches and admit trainers."""
    clients = clients or [DEFAULT_CLIENT]
    for path in make_keys(folder, clients):
        print_line(f"Wrote {path}")
    print_line("")
    print_line(f'For the daemon, under [server]:  keys = "{folder.absolute().as_posix()}"')
    secret = (folder / f"{clients[0]}.secret").absolute().as_posix()
    print_line(f'For a trainer:  Loader(address, keys="{secret}")')
