import importlib.util
import runpy
from contextlib import closing
from pathlib import Path

from feeder._cli.terminal import say

_PACKAGE = Path(__file__).parents[1]


def demo() -> None:
    """Generate a small corpus, start a daemon, and train a small model from it."""
    from feeder._client.private_daemon import PrivateDaemon

    # A wheel carries copies of the examples that a checkout has at its top.
    examples = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parent
    say("Starting a daemon on a generated corpus. The first start compiles its kernel.")
    with closing(PrivateDaemon(str(examples / "config.toml"), examples)) as daemon:
        say(f"The daemon listens on {daemon.address}")
        if importlib.util.find_spec("torch"):
            runpy.run_path(str(examples / "client.py"))["main"]([daemon.address])
        else:
            _stream_arrays(daemon.address)


def _stream_arrays(address: str) -> None:
    from feeder._client.loader import Loader

    say("PyTorch is not installed, so this streams NumPy batches and trains nothing.")
    with Loader(address, output="numpy") as loader:
        for batch in loader:
            say(repr(batch))
    say("Run `pip install torch` to see a model train.")
