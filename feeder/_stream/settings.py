"""The settings of a config file that no lower block owns."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from feeder._wire.address import BatchSeconds, BatchSize, Layout, Seed

DEFAULT_BATCH_SIZE = 32

_Values = str | int | Annotated[tuple[str | int, ...], Meta(min_length=1)]
_Limit = Annotated[int, Meta(ge=1, le=2**31)]


class Sections(Struct, frozen=True, kw_only=True):
    server: dict[str, Any] = {}
    split: dict[str, Any] = {}
    corpora: dict[str, Any] = {}
    streams: dict[str, Any] = {}


class ServerSettings(Struct, frozen=True, kw_only=True):
    bind: str = "tcp://127.0.0.1:5555"
    workers: Annotated[int, Meta(ge=1, le=4096)] | None = None
    queue_mb: Annotated[float, Meta(gt=0, le=2**30)] = 1024
    cache: str | None = None
    store: str | None = None
    keys: str | None = None
    metrics: int | str | None = None
    shared_memory: bool = True


class StreamSettings(Struct, frozen=True, kw_only=True):
    corpora: Annotated[tuple[str, ...], Meta(min_length=1)]
    recipe: str | None = None
    requires: tuple[str, ...] = ()
    fields: dict[str, Any] = {}
    seed: Seed = 0
    batch_size: BatchSize | None = None
    batch_seconds: BatchSeconds | None = None
    min_seconds: Annotated[float, Meta(ge=0)] | None = None
    max_seconds: Annotated[float, Meta(gt=0)] | None = None
    split: Literal["train", "dev"] | None = None
    symbols: str | None = None
    speakers: str | None = None
    text_function: str | None = None
    unreadable: Literal["replace", "raise"] = "replace"

    def __post_init__(self) -> None:
        if self.batch_size and self.batch_seconds:
            raise ValueError(
                "`batch_size` and `batch_seconds` are both set; keep one "
                "(`max_batch_size` caps the rows under `batch_seconds`)"
            )
        if self.min_seconds and self.max_seconds and self.min_seconds > self.max_seconds:
            raise ValueError("`min_seconds` is above `max_seconds`; lower it")
        if len(set(self.corpora)) < len(self.corpora):
            raise ValueError("`corpora` names a corpus twice; use `weights` to draw it more often")

    def layout(self, world_size: int = 1) -> Layout:
        rows = None if self.batch_seconds else self.batch_size or DEFAULT_BATCH_SIZE
        return Layout(world_size, rows, self.batch_seconds)


class ChoiceSettings(Struct, frozen=True, kw_only=True):
    """By these a stream takes only some of its corpora's clips."""

    exclude: str | None = None
    where: dict[str, _Values] | None = None
    max_speakers: _Limit | None = None
    max_per_speaker: _Limit | None = None

    def wanted(self) -> dict[str, list[str]]:
        """`where` in one spelling: by column, the sorted values as a manifest has them."""
        return {
            column: sorted(set(map(str, values if isinstance(values, tuple) else [values])))
            for column, values in sorted((self.where or {}).items())
        }
