"""The settings by which a stream takes only some of its corpora's clips."""

from typing import Annotated

from msgspec import Meta, Struct

Values = str | int | Annotated[tuple[str | int, ...], Meta(min_length=1)]
Limit = Annotated[int, Meta(ge=1, le=2**31)]


class ChoiceSettings(Struct, frozen=True, kw_only=True):
    exclude: str | None = None
    where: dict[str, Values] | None = None
    max_speakers: Limit | None = None
    max_per_speaker: Limit | None = None

    def wanted(self) -> dict[str, list[str]]:
        """`where` in one spelling: by column, the sorted values as a manifest has them."""
        return {
            column: sorted(set(map(str, values if isinstance(values, tuple) else [values])))
            for column, values in sorted((self.where or {}).items())
        }
