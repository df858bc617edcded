"""A field's table in a config -> its checked settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from feeder._batch.fields import Form, Padding
from feeder._batch.tracks.durations import Averaging, DurationSettings, OutlierSettings
from feeder._batch.tracks.functions import FunctionSettings
from feeder._batch.tracks.tokens import TokenSettings
from feeder._batch.tracks.windows import WindowSettings
from feeder._batch.values import ColumnSettings
from feeder._dsp import PRESETS, MelSettings, Resampler, SpectrumSettings
from feeder._dsp.pitch import PitchSettings
from feeder._errors import SettingsError
from feeder._settings import Table, is_default, only, suggest

S = TypeVar("S", bound=Struct)
_Rate = Annotated[int, Meta(ge=1000, le=768_000)]


class WaveformSettings(Struct, frozen=True, kw_only=True):
    sample_rate: _Rate
    channel_axis: bool = False


class AudioSettings(Struct, frozen=True, kw_only=True):
    transforms: tuple[Any, ...] | None = None  # None: the stream's
    resampler: Resampler = "soxr"
    audio_column: str | None = None


class Timing(Struct, frozen=True, kw_only=True):
    sample_rate: _Rate | None = None
    hop_length: Annotated[int, Meta(ge=1, le=2**24)] | None = None


class Filling(Struct, frozen=True, kw_only=True):
    fill_unvoiced: bool = True


class FromArray(Struct, frozen=True, kw_only=True):
    array: str | None = None


class FromField(Struct, frozen=True, kw_only=True):
    of: str | None = None


class Fitting(Struct, frozen=True, kw_only=True):
    length_of: str | None = None


class Storing(Struct, frozen=True, kw_only=True):
    store: bool = False


class Preset(Struct, frozen=True, kw_only=True):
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


_SPECTRAL = (Preset, AudioSettings, FromArray, FromField, Storing)
# The blocks of settings that each kind takes. Those of a padded field come first.
BLOCKS: dict[str, tuple[type[Struct], ...]] = {
    "tokens": (Padding, TokenSettings, Form, FromArray),
    "waveform": (Padding, WaveformSettings, Form, AudioSettings, FromArray, FromField, Storing),
    "spectrogram": (Padding, SpectrumSettings, Form, *_SPECTRAL),
    "mel": (Padding, MelSettings, Form, *_SPECTRAL),
    "array": (Padding, Timing, Form, FromArray, Fitting),
    "function": (Padding, FunctionSettings, Form, Fitting, Storing),
    "windows": (Padding, WindowSettings, Form, FromField),
    "noise": (Padding, Form),
    "energy": (Padding, Averaging, Form, FromField, Storing),
    "pitch": (Padding, PitchSettings, Form, Filling, Averaging, FromField, Storing),
    "durations": (Padding, DurationSettings, Form, OutlierSettings, FromField),
    "speaker": (),
    "position": (),
    "column": (ColumnSettings,),
}
# What each kind adds to the fingerprint: a tag, the blocks that always count, and the blocks that
# count only when something in them is set. Saved states depend on these values and their order.
_FROM_AUDIO = (Form, AudioSettings, FromArray, FromField)
_FINGERPRINTS: dict[str, tuple[str, tuple[type[Struct], ...], tuple[type[Struct], ...]]] = {
    "tokens": ("Tokens", (Padding, TokenSettings), (Form, FromArray)),
    "waveform": ("Waveform", (Padding, WaveformSettings), _FROM_AUDIO),
    "spectrogram": ("Spectral", (Padding, SpectrumSettings), _FROM_AUDIO),
    "mel": ("Spectral", (Padding, MelSettings), _FROM_AUDIO),
    "array": ("Array", (Padding, Timing), (Form, FromArray, Fitting)),
    "function": ("Function", (Padding, FunctionSettings), (Form, Fitting)),
    "windows": ("Windows", (Padding, WindowSettings), (Form, FromField)),
    "noise": ("Noise", (Padding, Form), ()),
    "energy": ("Energy", (Padding, Averaging), (Form, FromField)),
    "pitch": ("Pitch", (Padding, PitchSettings), (Form, Filling, Averaging, FromField)),
    "durations": ("Durations", (Padding, DurationSettings), (Form, OutlierSettings, FromField)),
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
        self.kind = Table(only(values, "kind"), self.place, _Kind).read(_Kind).kind
        table = Table(values, self.place, _Kind, *BLOCKS[self.kind])
        defaults = {"column": name, **_DEFAULTS.get(self.kind, {})}
        if self.kind == "array":
            defaults["array"] = name
        elif self.kind == "waveform" and rate:
            defaults["sample_rate"] = rate
        elif Preset in BLOCKS[self.kind]:
            defaults |= self._preset(table.read(Preset).preset)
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
        return Padding in self and self.kind != "noise"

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
        return (self[FromField].of,) if self.kind == "windows" else ()

    @property
    def is_stored(self) -> bool:
        return self.kind == "durations" or self[Storing].store

    @property
    def identity(self) -> tuple[object, ...]:
        """For the fingerprint, which saved states hold: so only what is set may join it."""
        blocks = dict(self._blocks)
        if self.kind == "waveform":
            blocks[Form] = replace(self[Form], channel_axis=False)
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
        if Padding in spec and spec[Form].padded and f"{name}_lengths" in specs:
            raise SettingsError(f"{place}: `{name}_lengths` comes with `{name}`; rename the field.")
    return {name: specs[name] for name in tables}
