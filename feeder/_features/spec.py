"""A field's table in a config -> its checked settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable, is_default, only, suggest
from feeder._dsp.pitch import PitchSettings
from feeder._dsp.settings import PRESETS, MelSettings, SpectrumSettings
from feeder._features.kinds.column import ColumnSettings
from feeder._features.kinds.durations import DurationSettings, OutlierSettings
from feeder._features.kinds.function import FunctionSettings
from feeder._features.kinds.tokens import TokenSettings
from feeder._features.kinds.windows import WindowSettings
from feeder._features.settings import (
    AudioSettings,
    AveragingSettings,
    CorpusArraySettings,
    LengthMatchSettings,
    OutputSettings,
    PaddingSettings,
    SampleRate,
    SourceFieldSettings,
    StoreSettings,
)

S = TypeVar("S", bound=Struct)


class WaveformSettings(Struct, frozen=True, kw_only=True):
    sample_rate: SampleRate
    channel_axis: bool = False


class TimingSettings(Struct, frozen=True, kw_only=True):
    sample_rate: SampleRate | None = None
    hop_length: Annotated[int, Meta(ge=1, le=2**24)] | None = None


class UnvoicedSettings(Struct, frozen=True, kw_only=True):
    fill_unvoiced: bool = True


class PresetSettings(Struct, frozen=True, kw_only=True):
    preset: str = "hifigan"


Kind = Literal[
    "tokens",
    "waveform",
    "spectrogram",
    "mel",
    "speaker",
    "column",
    "array",
    "function",
    "windows",
    "noise",
    "energy",
    "pitch",
    "durations",
    "position",
]


class _Kind(Struct, frozen=True):
    kind: Kind


_SPECTRAL = (PresetSettings, AudioSettings, CorpusArraySettings, SourceFieldSettings, StoreSettings)
# The blocks of settings that each kind takes. Those of a padded field come first.
BLOCKS: dict[str, tuple[type[Struct], ...]] = {
    "tokens": (PaddingSettings, TokenSettings, OutputSettings, CorpusArraySettings),
    "waveform": (
        PaddingSettings,
        WaveformSettings,
        OutputSettings,
        AudioSettings,
        CorpusArraySettings,
        SourceFieldSettings,
        StoreSettings,
    ),
    "spectrogram": (PaddingSettings, SpectrumSettings, OutputSettings, *_SPECTRAL),
    "mel": (PaddingSettings, MelSettings, OutputSettings, *_SPECTRAL),
    "array": (
        PaddingSettings,
        TimingSettings,
        OutputSettings,
        CorpusArraySettings,
        LengthMatchSettings,
    ),
    "function": (
        PaddingSettings,
        FunctionSettings,
        OutputSettings,
        LengthMatchSettings,
        StoreSettings,
    ),
    "windows": (PaddingSettings, WindowSettings, OutputSettings, SourceFieldSettings),
    "noise": (PaddingSettings, OutputSettings),
    "energy": (
        PaddingSettings,
        AveragingSettings,
        OutputSettings,
        SourceFieldSettings,
        StoreSettings,
    ),
    "pitch": (
        PaddingSettings,
        PitchSettings,
        OutputSettings,
        UnvoicedSettings,
        AveragingSettings,
        SourceFieldSettings,
        StoreSettings,
    ),
    "durations": (
        PaddingSettings,
        DurationSettings,
        OutputSettings,
        OutlierSettings,
        SourceFieldSettings,
    ),
    "speaker": (),
    "position": (),
    "column": (ColumnSettings,),
}
# What each kind adds to the fingerprint: a tag, the blocks that always count, and the blocks that
# count only when something in them is set. Saved states depend on these values and their order.
_FROM_AUDIO = (OutputSettings, AudioSettings, CorpusArraySettings, SourceFieldSettings)
_FINGERPRINTS: dict[str, tuple[str, tuple[type[Struct], ...], tuple[type[Struct], ...]]] = {
    "tokens": ("Tokens", (PaddingSettings, TokenSettings), (OutputSettings, CorpusArraySettings)),
    "waveform": ("Waveform", (PaddingSettings, WaveformSettings), _FROM_AUDIO),
    "spectrogram": ("Spectral", (PaddingSettings, SpectrumSettings), _FROM_AUDIO),
    "mel": ("Spectral", (PaddingSettings, MelSettings), _FROM_AUDIO),
    "array": (
        "Array",
        (PaddingSettings, TimingSettings),
        (OutputSettings, CorpusArraySettings, LengthMatchSettings),
    ),
    "function": (
        "Function",
        (PaddingSettings, FunctionSettings),
        (OutputSettings, LengthMatchSettings),
    ),
    "windows": (
        "Windows",
        (PaddingSettings, WindowSettings),
        (OutputSettings, SourceFieldSettings),
    ),
    "noise": ("Noise", (PaddingSettings, OutputSettings), ()),
    "energy": (
        "Energy",
        (PaddingSettings, AveragingSettings),
        (OutputSettings, SourceFieldSettings),
    ),
    "pitch": (
        "Pitch",
        (PaddingSettings, PitchSettings),
        (OutputSettings, UnvoicedSettings, AveragingSettings, SourceFieldSettings),
    ),
    "durations": (
        "Durations",
        (PaddingSettings, DurationSettings),
        (OutputSettings, OutlierSettings, SourceFieldSettings),
    ),
    "speaker": ("Speaker", (), ()),
    "position": ("Position", (), ()),
    "column": ("Column", (ColumnSettings,), ()),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    kind: {"of": "mel"} for kind in ("windows", "energy", "pitch", "durations")
}


class FieldSpec:
    """`spec[Block]` gives the field's settings of one block."""

    def __init__(
        self, name: str, values: object, place: str, folder: Path, rate: int | None
    ) -> None:
        """`rate` is that of a waveform which names none."""
        self.name = name
        self.stream_place = place
        self.place = f"{place}, field `{name}`"
        self.kind = SettingsTable(only(values, "kind"), self.place, _Kind).read(_Kind).kind
        table = SettingsTable(values, self.place, _Kind, *BLOCKS[self.kind])
        defaults = {"column": name, **_DEFAULTS.get(self.kind, {})}
        if self.kind == "array":
            defaults["array"] = name
        elif self.kind == "waveform" and rate:
            defaults["sample_rate"] = rate
        elif PresetSettings in BLOCKS[self.kind]:
            defaults |= self._preset(table.read(PresetSettings).preset)
        self._blocks = {block: table.read(block, defaults) for block in BLOCKS[self.kind]}
        if self.kind == "column" and isinstance(ids := self[ColumnSettings].ids, str):
            ids_read = self._read_ids(folder / ids)
            self._blocks[ColumnSettings] = replace(self[ColumnSettings], ids=ids_read)

    def __contains__(self, block: type[Struct]) -> bool:
        return block in self._blocks

    def __getitem__(self, block: type[S]) -> S:
        """The defaults, for a block that the kind does not take."""
        found = (settings for settings in self._blocks.values() if isinstance(settings, block))
        return next(found, None) or block()

    @property
    def is_spectral(self) -> bool:
        return self.kind in ("spectrogram", "mel")

    @property
    def has_values(self) -> bool:
        """Whether other fields can be made from it."""
        return PaddingSettings in self and self.kind != "noise"

    @property
    def sample_rate(self) -> int | None:
        """Of the audio that it is computed from."""
        if self.kind == "waveform":
            return self[WaveformSettings].sample_rate
        return self[SpectrumSettings].sample_rate if self.is_spectral else None

    @property
    def sources(self) -> tuple[str | None, ...]:
        """The fields whose values it reads."""
        if self.kind == "function":
            return self[FunctionSettings].inputs
        return (self[SourceFieldSettings].of,) if self.kind == "windows" else ()

    @property
    def is_stored(self) -> bool:
        return self.kind == "durations" or self[StoreSettings].store

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        """For the fingerprint, which saved states hold: so only what is set may join it."""
        blocks = dict(self._blocks)
        if self.kind == "waveform":
            blocks[OutputSettings] = replace(self[OutputSettings], channel_axis=False)
        tag, always, when_set = _FINGERPRINTS[self.kind]
        changed = (block for block in when_set if not is_default(blocks[block]))
        return (tag, *(blocks[block] for block in (*always, *changed)))

    def _preset(self, name: str) -> Mapping[str, Any]:
        if name not in PRESETS:
            raise SettingsError(f"{self.place}: unknown preset `{name}`. {suggest(name, PRESETS)}")
        return PRESETS[name]

    def _read_ids(self, path: Path) -> dict[str, int]:
        try:
            return msgspec.convert(json.loads(path.read_bytes()), dict[str, int])
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise SettingsError(
                f"{self.place}: cannot read `ids` from {path}: {error}. Name a JSON file that "
                "maps each value to a whole number."
            ) from None


def read_specs(tables: Mapping[str, object], place: str, folder: Path) -> dict[str, FieldSpec]:
    """The fields that a stream's `fields` table describes, in its order."""

    def is_waveform(name: str) -> bool:
        table = tables[name]
        return isinstance(table, Mapping) and table.get("kind") == "waveform"

    # A waveform follows the rate of the spectrogram beside it, so those are read first.
    specs: dict[str, FieldSpec] = {}
    for name in sorted(tables, key=is_waveform):
        rates = (spec.sample_rate for spec in specs.values() if spec.is_spectral)
        specs[name] = FieldSpec(name, tables[name], place, folder, next(rates, None))
    for name, spec in specs.items():
        if PaddingSettings in spec and spec[OutputSettings].padded and f"{name}_lengths" in specs:
            raise SettingsError(f"{place}: `{name}_lengths` comes with `{name}`; rename the field.")
    return {name: specs[name] for name in tables}
