"""The settings of a `[corpora.NAME]` table."""

from pathlib import Path
from typing import Annotated

import msgspec

_MAX_SAMPLE = 1 << 40


class CorpusSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of one corpus: where it is, and what cannot be detected from its files."""

    path: str
    """A folder or a manifest."""
    format: str | None = None
    """A built-in format's name, or a user's reader as "module:name". It is detected by default."""
    columns: tuple[str, ...] | None = None
    """A name for each column in order, or pairs such as "text=caption" for named columns."""
    audio_root: str | None = None
    """The folder that the manifest's paths start from."""
    split: str | tuple[str, ...] | None = None
    """Names or patterns of a Hugging Face dataset's splits. By default, those for training."""
    index: str | None = None
    """A folder or URL where `feeder index` stores the index, and from which every node takes it."""
    encoding: str | None = None
    """The encoding of manifests and transcripts that are not UTF-8, UTF-16 or UTF-32."""
    speaker: str = ""
    """The speaker of clips that name none."""
    language: str = ""
    """The language of clips that name none."""
    optional: bool = False
    """Whether the corpus may be empty, for example because the trainer fills it later."""
    start_sample: Annotated[int, msgspec.Meta(ge=0, le=_MAX_SAMPLE)] = 0
    stop_sample: Annotated[int, msgspec.Meta(ge=1, le=_MAX_SAMPLE)] | None = None
    """With `start_sample`, the part of each clip to use, counted at the clip's own rate."""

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
