"""The settings by which a stream takes only some of its corpora's clips."""

from msgspec import Struct


class ChoiceSettings(Struct, frozen=True, kw_only=True):
    exclude: str | None = None
