"""The command-line arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feeder._wire.limits import MAX_WORLD_SIZE

DEFAULT_CONFIG = Path("config.toml")

ConfigArgument = Annotated[Path, Argument(help="The file of settings.")]
StreamOption = Annotated[
    str | None, Option(metavar="NAME", help="`train` by default, or else the first.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
FormatOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The corpus's format, where detection is wrong, or your own reader as module:name.",
    ),
]
ColumnsOption = Annotated[
    str | None, Option(metavar="NAME,NAME", help="Such as audio,speaker,text or text=caption.")
]
EncodingOption = Annotated[
    str | None, Option(metavar="NAME", help="Of manifests that are not Unicode, such as gbk.")
]
AudioRootOption = Annotated[
    str | None, Option(metavar="FOLDER", help="Where the manifest's paths start.")
]
SplitOption = Annotated[
    str | None, Option(metavar="NAME,NAME", help="The splits of a Hugging Face dataset to use.")
]
WorldSizeOption = Annotated[int, Option(min=1, max=MAX_WORLD_SIZE, help="The number of ranks.")]
