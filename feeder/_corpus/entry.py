"""What a format's reader yields: an `Entry` for each clip, or the reason why there is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from feeder._codecs.array_refs import ArrayRef


class ClipEntry(msgspec.Struct, kw_only=True):
    """A clip as its corpus describes it, before anyone has looked at the audio."""

    file: str
    line: int = 0
    """From 1; 0 where `file` is the audio itself."""
    audio: str = ""
    """The path as listed; empty where the clip has no audio file, and then `id` is needed."""
    member: tuple[int, int] = (0, -1)
    """Offset and length in bytes, where `audio` is an archive."""
    id: str = ""
    text: str = ""
    speaker: str = ""
    language: str = ""
    start: float | None = None
    duration: float | None = None
    """In seconds, like `start`. Without a start it only restates the file's length."""
    channel: int = -1
    """The channel to take; -1 mixes them all."""
    extras: dict[str, str] = {}
    arrays: dict[str, ArrayRef] = {}
    samples: int | None = None
    sample_rate: int | None = None
    """With `samples`: the length of a clip without an audio file, if its arrays do not tell."""


class SkippedClip(NamedTuple):
    """A clip that is left out. `line` counts from 1, and is 0 for a file as a whole."""

    file: str
    line: int
    cause: str


Entries = Iterator[ClipEntry | SkippedClip]


class FrameTiming(NamedTuple):
    """Frame `t` of an array belongs to sample `t * hop_length`, at `sample_rate`."""

    sample_rate: int
    hop_length: int


@dataclass
class CorpusMetadata:
    """What holds for all clips. A reader may fill this in at any time before it ends."""

    sample_rate: int | None = None
    """Of clips that have no audio file, and state no rate of their own."""
    timing: dict[str, FrameTiming] = field(default_factory=dict)
    """For each array that runs along the audio."""
    made_with: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each array, the mel settings that the corpus says it was made with."""
    symbols: list[str] | None = None
    """The symbol of each token id."""
    recipe: str | None = None
    """For `feeder init`, where the format alone does not tell."""
    repeats_audio: bool = False
    """Whether clips share audio by design, as texts in a list for inference share a voice."""
