"""`feeder demo` runs the example daemon and trainer on a generated corpus."""

import importlib.util
import runpy
from contextlib import closing
from pathlib import Path

from feeder._cli.terminal import print_line

_PACKAGE = Path(__file__).parents[1]


def demo() -> None:
    """Run a small training example on generated audio.

    Use this command to check that Feeder is installed correctly. It generates a small corpus,
    starts a daemon (the process that builds batches), and trains a small model. Without PyTorch, it
    only prints the batches.
    """
    from feeder._client.private_daemon import PrivateDaemon

    # A checkout has the examples at its top level, and a wheel has copies inside the package.
    examples = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parent
    print_line(
        "Starting a daemon on a generated corpus. The first start is slower, because Feeder "
        "compiles its audio code."
    )
    with closing(PrivateDaemon(str(examples / "config.toml"), examples)) as daemon:
        print_line(f"The daemon listens on {daemon.address}")
        if importlib.util.find_spec("torch"):
            runpy.run_path(str(examples / "client.py"))["main"]([daemon.address])
        else:
            _stream_arrays(daemon.address)


def _stream_arrays(address: str) -> None:
    from feeder._client.loader import Loader

    print_line("PyTorch is not installed, so this streams NumPy batches and trains nothing.")
    with Loader(address, output="numpy") as loader:
        for batch in loader:
            print_line(repr(batch))
    print_line("Run `pip install torch` to see a model train.")
