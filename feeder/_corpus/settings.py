"""What a user can say about a corpus."""

from typing import Annotated

import msgspec

_MAX_SAMPLE = 1 << 40


class CorpusSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where a corpus is, and whatever its content cannot tell."""

    path: str
    """A folder or a manifest."""
    format: str | None = None
    """The reader to use; detected by default."""
    columns: tuple[str, ...] | None = None
    """A name for each column in order, or pairs such as "text=caption" for named columns."""
    audio_root: str | None = None
    """The folder that the manifest's paths start from."""
    encoding: str | None = None
    """Of manifests and transcripts that are neither UTF-8 nor UTF-16."""
    speaker: str = ""
    """For clips that name none."""
    language: str = ""
    """For clips that name none."""
    optional: bool = False
    """Whether it may be empty, as one is that a trainer fills."""
    start_sample: Annotated[int, msgspec.Meta(ge=0, le=_MAX_SAMPLE)] = 0
    stop_sample: Annotated[int, msgspec.Meta(ge=1, le=_MAX_SAMPLE)] | None = None
    """With `start_sample`: the part of each clip to use, at the clip's own rate."""

    def __post_init__(self) -> None:
        if self.stop_sample is not None and self.stop_sample <= self.start_sample:
            raise ValueError("`stop_sample` must be greater than `start_sample`")
