"""Opens the stream that a command's `--stream` option names."""

from feeder._config.config import Config
from feeder._stream.catalog import ProgressDisplay, StreamCatalog
from feeder._stream.stream import Stream


def open_stream(config: Config, name: str | None, display: ProgressDisplay) -> Stream:
    """Opens the named stream. The default is `train`, or else the config's first stream."""
    name = name or ("train" if "train" in config.streams else next(iter(config.streams)))
    name = config.stream(name).name  # reports a misspelt name before any time goes into indexing
    return StreamCatalog(config, display, lenient=True).stream(name)
