"""What a user can say about a corpus."""

import msgspec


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
