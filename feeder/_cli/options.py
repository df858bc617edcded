"""The command-line arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feeder._wire.limits import MAX_WORLD_SIZE

DEFAULT_CONFIG = Path("config.toml")

ConfigArgument = Annotated[Path, Argument(help="The config file. `feeder init` writes one.")]
StreamOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=(
            "The stream to use. The default is `train`, or the first stream if there is no `train`."
        ),
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
FormatOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=(
            "The format of the corpus. Use this option if the detected format is wrong. Name your "
            "own reader as module:name."
        ),
    ),
]
ColumnsOption = Annotated[
    str | None,
    Option(
        metavar="NAME,NAME",
        help=(
            "What the manifest's columns hold. Name all columns in order (audio,speaker,text), or "
            "give pairs for columns that have names (text=caption)."
        ),
    ),
]
EncodingOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The text encoding of a manifest that is not UTF-8 or UTF-16, such as gbk.",
    ),
]
AudioRootOption = Annotated[
    str | None,
    Option(metavar="FOLDER", help="The folder that the manifest's audio paths are relative to."),
]
SplitOption = Annotated[
    str | None, Option(metavar="NAME,NAME", help="Which splits of a Hugging Face dataset to use.")
]
WorldSizeOption = Annotated[
    int,
    Option(min=1, max=MAX_WORLD_SIZE, help="The number of ranks (training processes) in the job."),
]
