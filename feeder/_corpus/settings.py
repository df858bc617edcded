"""The settings of a `[corpora.NAME]` table."""

from pathlib import Path
from typing import Annotated

import msgspec

_MAX_SAMPLE = 1 << 40


class CorpusSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of one corpus: where it is, and what cannot be detected from its files."""

    path: str
    """The location of the corpus: a folder, a manifest or a [pattern](corpora.md#patterns). It may
    be on disk or [at a URL](../guides/bucket.md). `"<demo>"` is a small generated corpus."""
    format: str | None = None
    """The name of a [built-in format](corpora.md#formats), or [your own
    reader](../guides/own-format.md) as `"module:name"`. By default, Feeder detects the format."""
    columns: tuple[str, ...] | None = None
    """Says what the manifest's [columns](manifests.md#columns) hold. Give a name for each column in
    order, such as `["audio", "text", "speaker"]`, where `"-"` ignores a column. For a header or
    JSON keys, give pairs such as `["text=caption"]`."""
    audio_root: str | None = None
    """The folder from which the relative audio paths in the manifest start."""
    split: str | tuple[str, ...] | None = None
    """The [splits](corpora.md#splits) to read from a Hugging Face dataset or from Llasa's files, as
    names or patterns. By default, Feeder reads the training splits."""
    index: str | None = None
    """A folder or URL where `feeder index` [saves the index](../guides/bucket.md#indexing), and
    from which every node loads it."""
    encoding: str | None = None
    """The encoding of manifests and transcripts that are not UTF-8, UTF-16 or UTF-32, such as
    `"gbk"` or `"cp1252"`. Feeder never guesses such an encoding."""
    speaker: str = ""
    """The speaker of the clips for which the corpus names no speaker."""
    language: str = ""
    """The language of the clips for which the corpus names no language."""
    optional: bool = False
    """Allows the corpus to be empty, because [the trainer writes
    it](prepared-data.md#a-corpus-that-the-trainer-writes) later. PVCGAN does this."""
    start_sample: Annotated[int, msgspec.Meta(ge=0, le=_MAX_SAMPLE)] = 0
    """Uses only the [part of each clip](corpora.md#a-part-of-each-clip) from this sample on,
    counted at the clip's own sample rate. PVCGAN splits its songs in this way."""
    stop_sample: Annotated[int, msgspec.Meta(ge=1, le=_MAX_SAMPLE)] | None = None
    """Uses only the part of each clip before this sample, counted like `start_sample`."""

    def __post_init__(self) -> None:
        if self.stop_sample is not None and self.stop_sample <= self.start_sample:
            raise ValueError("`stop_sample` must be greater than `start_sample`")

    @property
    def has_user_reader(self) -> bool:
        return ":" in (self.format or "")

    def with_module_folder(self, folder: Path) -> "CorpusSettings":
        """Returns these settings, with `folder` as a place to look for a user's reader."""
        if not self.has_user_reader:
            return self
        values = {name: getattr(self, name) for name in CorpusSettings.__struct_fields__}
        return UserCorpusSettings(**values, module_folder=str(folder))


class UserCorpusSettings(CorpusSettings, frozen=True, kw_only=True):
    """The settings of a corpus with a user's reader, plus the folder that may hold its module.

    The folder is not a field of `CorpusSettings`, because users do not set it and it must stay out
    of the cache key: a run has to find its snapshots after the config file has moved.
    """

    module_folder: str
