"""`feeder keygen` makes the keys for encrypted connections."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from feeder._cli.terminal import print_line
from feeder._core.keys import DEFAULT_CLIENT, make_keys


def keygen(
    folder: Annotated[
        Path, Argument(help="The folder for the keys. The daemon reads this folder.")
    ] = Path("keys"),
    clients: Annotated[
        list[str] | None,
        Argument(help=f"The names of the clients to create keys for.  [default: {DEFAULT_CLIENT}]"),
    ] = None,
) -> None:
    """Create the keys for encrypted connections to a daemon.

    Use this command before trainers on other hosts connect to a daemon. The daemon then encrypts
    all batches, and accepts only the clients that have a key. To add a client later, run the
    command again with the same folder and a new name.
    """
    clients = clients or [DEFAULT_CLIENT]
    for path in make_keys(folder, clients):
        print_line(f"Wrote {path}")
    print_line("")
    print_line(f'For the daemon, under [server]:  keys = "{folder.absolute().as_posix()}"')
    secret = (folder / f"{clients[0]}.secret").absolute().as_posix()
    print_line(f'For a trainer:  Loader(address, keys="{secret}")')
