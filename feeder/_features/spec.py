"""The base class of the field kinds: one field's table in a config, parsed and validated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from msgspec import Struct

from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable, is_default
from feeder._features.base import ValueField
from feeder._features.settings import PaddingSettings, SourceFieldSettings, StoreSettings

S = TypeVar("S", bound=Struct)
SettingsGroups = tuple[type[Struct], ...]


class FingerprintRule(NamedTuple):
    """Which settings of a field kind go into the stream's fingerprint, and in which order.

    Saved states hold fingerprints. So a rule may change only by a new group at the end of
    `when_set`.
    """

    tag: str
    always: SettingsGroups = ()
    when_set: SettingsGroups = ()  # left out while all their settings have the default value


class CommonFieldSettings(Struct, rename={"related": "from"}):
    """The settings that every field has: its kind, and the related clip that it may come from."""

    kind: str
    """What the field holds. It is one of the [field kinds](#field-kinds)."""
    related: str | None = None
    """Computes the field from the [related clip](#related-clips) of this name, such as a voice
    prompt, instead of the row's own clip."""


class FieldSpec:
    """The validated settings of one field. Each kind of field is a subclass.

    `spec[Group]` gives the field's settings of one group.
    """

    kind: ClassVar[str]
    groups: ClassVar[SettingsGroups] = ()  # the settings that the kind accepts
    fingerprint: ClassVar[FingerprintRule]
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Whether its defaults depend on other fields, which must then be parsed first.
    is_parsed_last: ClassVar[bool] = False

    def __init__(
        self, name: str, values: object, place: str, folder: Path, others: Mapping[str, "FieldSpec"]
    ) -> None:
        """`place` names the stream in errors, and `others` are the fields parsed so far."""
        self.name = name
        self.stream_place = place
        self.place = field_place(place, name)
        self.folder = folder
        table = SettingsTable(values, self.place, CommonFieldSettings, *self.groups)
        self.related = table.read(CommonFieldSettings).related
        defaults = self._defaults(table, others)
        self._settings = {group: table.read(group, defaults) for group in self.groups}

    def __contains__(self, group: type[Struct]) -> bool:
        return group in self._settings

    def __getitem__(self, group: type[S]) -> S:
        """A group that the kind does not accept has its default values."""
        found = (settings for settings in self._settings.values() if isinstance(settings, group))
        return next(found, None) or group()

    @property
    def sample_rate(self) -> int | None:
        """The rate of the audio that the field reads, if it reads audio itself."""
        return None

    @property
    def input_fields(self) -> tuple[str | None, ...]:
        """The fields whose values it reads."""
        return ()

    @property
    def is_stored(self) -> bool:
        return self[StoreSettings].store

    @property
    def special_symbols(self) -> list[str]:
        """The symbols that its settings name, which the symbol table must hold."""
        pad = self[PaddingSettings].pad_value
        return [pad] if isinstance(pad, str) else []

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        tag, always, when_set = self.fingerprint
        settings = self._fingerprinted_settings()
        changed = (group for group in when_set if not is_default(settings[group]))
        related = [("from", self.related)] if self.related else []
        return (tag, *(settings[group] for group in (*always, *changed)), *related)

    def has_estimated_length(self, specs: Mapping[str, "FieldSpec"]) -> bool:
        """Whether its lengths are unknown until a batch is built."""
        source = specs.get(self[SourceFieldSettings].of or "")
        return source is not None and source.has_estimated_length(specs)

    def is_of_related_clip(self, specs: Mapping[str, "FieldSpec"]) -> bool:
        """Whether it runs along a related clip, so that it has no part in the row's crop."""
        source = specs.get(self[SourceFieldSettings].of or "")
        return bool(self.related) or (source is not None and source.is_of_related_clip(specs))

    def validate(self) -> None:
        """Refuse settings that are each valid, but that do not work together."""
        pad = self[PaddingSettings].pad_value
        if isinstance(pad, str) and self.sample_rate:
            raise SettingsError(
                f"{self.place}: `pad_value = {pad!r}` is a symbol, and the field holds no tokens. "
                "Give a number, without quotes."
            )

    def _defaults(
        self, table: SettingsTable, others: Mapping[str, "FieldSpec"]
    ) -> Mapping[str, Any]:
        return self.defaults

    def _fingerprinted_settings(self) -> Mapping[type[Struct], Struct]:
        return self._settings


class ValueSpec(FieldSpec, ABC):
    """The base of the field kinds that give one number or string for each clip."""

    @abstractmethod
    def make_field(self) -> ValueField: ...


def field_place(stream_place: str, name: str) -> str:
    """How errors name a field."""
    return f"{stream_place}, field `{name}`"
