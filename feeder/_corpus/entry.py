"""The types that a format's reader produces: clip entries, skipped clips and corpus metadata."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from feeder._codecs.array_refs import ArrayRef
from feeder._codecs.audio_info import AudioHeader
from feeder._io.compressed import CompressedBlock


class ClipEntry(msgspec.Struct, kw_only=True):
    """One clip as its corpus lists it, before its audio file has been opened."""

    file: str
    """The manifest that lists the clip, or else the clip's own file."""
    line: int = 0
    """The line in `file`, counted from 1. It is 0 if `file` is not a manifest."""
    audio: str = ""
    """The audio path as listed. It is empty for a clip without a file, which then needs an `id`."""
    member: tuple[int, int] = (0, -1)
    """The offset and length in bytes of the audio, if `audio` is an archive."""
    block: CompressedBlock | None = None
    """The compressed block that holds the audio. `member` is then a range of its positions."""
    header: AudioHeader | None = None
    """For audio in a `Shard`'s own files: its header, as probed.

    For a loose file: the header that its manifest states, with the codec id `STATED`.
    """
    id: str = ""
    text: str = ""
    speaker: str = ""
    language: str = ""
    start: float | None = None
    duration: float | None = None
    """In seconds, like `start`. Without a start it is ignored, and the whole file is used."""
    channel: int = -1
    """The channel to use. -1 averages all channels."""
    extras: dict[str, str] = {}
    arrays: dict[str, ArrayRef] = {}
    samples: int | None = None
    sample_rate: int | None = None
    """With `samples`, the length of a clip that has no audio file, if its arrays do not tell."""


class RowEntry(ClipEntry, kw_only=True):
    """A clip from a row with columns. `ClipEntry` lacks these fields because caches store it."""

    text_is_path: bool = False
    """Whether `text` is the path of a file that holds the transcript."""
    span_samples: tuple[float, float] = (0, 0)
    """Samples to add to `start` and to `duration`, once the audio's sample rate is known."""


class SkippedClip(NamedTuple):
    """A clip that is left out, with the file and line that list it and the cause.

    `line` counts from 1. It is 0 if the cause concerns the whole file.
    """

    file: str
    line: int
    cause: str


Entries = Iterator[ClipEntry | SkippedClip]


class FrameTiming(NamedTuple):
    """The sample rate and hop length that place an array's frames in time.

    Frame `t` belongs to sample `t * hop_length`.
    """

    sample_rate: int
    hop_length: int


class ColumnUse(msgspec.Struct):
    """How a manifest's column was read."""

    role: str
    """A role such as "text" or "start", or else "extra" or "ignored"."""
    unit: str = ""
    """The unit of a time, or how channels are counted. It is empty if the name does not say."""
    is_inferred: bool = False
    """Whether the role comes from a name that could also mean something else."""
    example: str = ""


@dataclass
class CorpusMetadata:
    """Information about a whole corpus, which its reader fills in while it reads."""

    sample_rate: int | None = None
    """The rate of clips that have no audio file and state no rate of their own."""
    timing: dict[str, FrameTiming] = field(default_factory=dict)
    """The frame timing of each array that is aligned with the audio."""
    made_with: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each array, the mel settings that the corpus says it was made with."""
    symbols: list[str] | None = None
    """The symbol of each token id."""
    recipe: str | None = None
    """The recipe that `feeder init` offers, if the format alone does not decide it."""
    repeats_audio: bool = False
    """Whether clips may share audio, as the texts of an inference list share a voice."""
    columns: dict[str, ColumnUse] = field(default_factory=dict)
    """How each column of the manifest was read, by its name."""
    columns_by_manifest: dict[str, dict[str, ColumnUse]] = field(default_factory=dict)
    """The same for each manifest that a pattern matches, until the index merges them."""
    has_bare_names: bool = False
    """Whether the manifest lists names without their folders, which had to be searched for."""
    path_root: Path | None = None
    """The folder from which to look for relative audio paths, if it is not the manifest's.

    A clip in this folder that has no id is named by its path from there.
    """
