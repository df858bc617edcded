"""The kinds of field that streams and recipes are made of."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._batch.fields import Field, PaddedField, Padding, ValueField
from feeder._batch.items import Integers, Item, Items
from feeder._dsp import PRESETS, MelSettings, Spectrogram, SpectrumSettings, write_waveform
from feeder._errors import DataError, SettingsError
from feeder._settings import Table, suggest


class TokenSettings(Struct, frozen=True, kw_only=True):
    blanks: bool = False


class Tokens(PaddedField):
    dtype = np.dtype(np.int64)

    def __init__(self, padding: Padding, settings: TokenSettings) -> None:
        super().__init__(padding, settings)
        self._blanks = settings.blanks

    def lengths(self, items: Items) -> Integers:
        counts = items.table.token_counts[items.clips]
        return np.where(counts > 0, 2 * counts + 1, 0) if self._blanks else counts

    def write(self, item: Item, row: NDArray[Any]) -> None:
        tokens = item.table.tokens(item.clip)
        length = 2 * len(tokens) + 1 if self._blanks else len(tokens)
        if self._blanks:
            row[:length:2] = 0
            row[1:length:2] = tokens
        else:
            row[:length] = tokens
        row[length:] = self.padding.pad_value


class WaveformSettings(Struct, frozen=True, kw_only=True):
    sample_rate: Annotated[int, Meta(ge=1000, le=768_000)]
    channel_axis: bool = False


class Waveform(PaddedField):
    sample_rate: int

    def __init__(self, padding: Padding, settings: WaveformSettings) -> None:
        super().__init__(padding, settings)
        self.sample_rate = settings.sample_rate
        self.inner_shape = (1,) if settings.channel_axis else ()

    def lengths(self, items: Items) -> Integers:
        return items.samples(self.sample_rate)

    def write(self, item: Item, row: NDArray[Any]) -> None:
        write_waveform(item.audio(self.sample_rate), row.reshape(-1), pad=self.padding.pad_value)

    def warm(self) -> None:
        write_waveform(np.zeros(1, np.int16), np.empty(1, np.float32))


class Spectral(PaddedField):
    """A linear or a mel spectrogram."""

    sample_rate: int

    def __init__(self, padding: Padding, settings: SpectrumSettings) -> None:
        super().__init__(padding, settings)
        self._transform = Spectrogram(settings)
        self.sample_rate = settings.sample_rate
        self.hop_length = settings.hop_length
        self.inner_shape = (self._transform.bins,)

    def lengths(self, items: Items) -> Integers:
        return self._transform.frames(items.samples(self.sample_rate))

    def write(self, item: Item, row: NDArray[Any]) -> None:
        self._transform.write(item.audio(self.sample_rate), row, pad=self.padding.pad_value)

    def warm(self) -> None:
        self._transform.warm()


class Speaker(ValueField):
    dtype = np.dtype(np.int64)
    identity = ("Speaker",)

    def values(self, items: Items) -> Integers:
        return items.table.speakers[items.clips]


class ColumnSettings(Struct, frozen=True, kw_only=True):
    column: str
    dtype: Literal["string", "int64", "float32"] = "string"


class Column(ValueField):
    """A manifest's column, or a clip's `text`, `speaker` or `language`."""

    def __init__(self, settings: ColumnSettings) -> None:
        self.column = settings.column
        self.dtype = None if settings.dtype == "string" else np.dtype(settings.dtype)
        self.identity = ("Column", settings)

    def accepts(self, cell: str) -> bool:
        try:
            self._number(cell)
        except ValueError:
            return False
        return True

    def _number(self, cell: str) -> int | float:
        # Spreadsheets write decimal commas. Three digits after one might be thousands instead.
        whole, comma, decimals = cell.rpartition(",")
        if comma and len(decimals) != 3:
            cell = f"{whole}.{decimals}"
        value = int(cell) if self.dtype == np.int64 else float(cell)
        if not abs(value) < 2**63:
            raise ValueError(cell)
        return value

    def values(self, items: Items) -> NDArray[Any] | list[str]:
        cells = [items.table.cell(clip, self.column) for clip in items.clips.tolist()]
        if self.dtype is None:
            return cells
        try:
            return np.array([self._number(cell) for cell in cells], self.dtype)
        except ValueError as error:
            raise DataError(f"The column `{self.column}` must hold numbers: {error}.") from None


class _Kind(Struct, frozen=True):
    kind: Literal["tokens", "waveform", "spectrogram", "mel", "speaker", "column"]


class _Preset(Struct, frozen=True):
    preset: str = "hifigan"


def make_fields(tables: Mapping[str, object], place: str) -> dict[str, Field]:
    """The fields that a stream's `fields` table describes, in its order."""

    def is_waveform(name: str) -> bool:
        table = tables[name]
        return isinstance(table, Mapping) and table.get("kind") == "waveform"

    # A waveform follows the rate of the spectrogram beside it, so those are made first.
    fields: dict[str, Field] = {}
    for name in sorted(tables, key=is_waveform):
        rates = (field.sample_rate for field in fields.values() if isinstance(field, Spectral))
        fields[name] = _make_field(
            name, tables[name], f"{place}, field `{name}`", next(rates, None)
        )
    for name in fields:
        if isinstance(fields[name], PaddedField) and f"{name}_lengths" in fields:
            raise SettingsError(f"{place}: `{name}_lengths` comes with `{name}`; rename the field.")
    return {name: fields[name] for name in tables}


def _make_field(name: str, values: object, place: str, sample_rate: int | None) -> Field:
    kind = (
        {k: v for k, v in values.items() if k == "kind"} if isinstance(values, Mapping) else values
    )
    match Table(kind, place, _Kind).read(_Kind).kind:
        case "tokens":
            table = Table(values, place, _Kind, Padding, TokenSettings)
            padding = table.read(Padding)
            if not abs(padding.pad_value) < 2**53 or padding.pad_value % 1:
                raise SettingsError(f"{place}: `pad_value` must be a whole number for tokens.")
            return Tokens(padding, table.read(TokenSettings))
        case "waveform":
            table = Table(values, place, _Kind, Padding, WaveformSettings)
            defaults = {"sample_rate": sample_rate} if sample_rate else {}
            return Waveform(table.read(Padding), table.read(WaveformSettings, defaults))
        case "spectrogram":
            return _make_spectral(values, place, SpectrumSettings)
        case "mel":
            return _make_spectral(values, place, MelSettings)
        case "speaker":
            Table(values, place, _Kind)
            return Speaker()
        case "column":
            table = Table(values, place, _Kind, ColumnSettings)
            return Column(table.read(ColumnSettings, {"column": name}))


def _make_spectral(values: object, place: str, block: type[SpectrumSettings]) -> Spectral:
    table = Table(values, place, _Kind, _Preset, Padding, block)
    preset = table.read(_Preset).preset
    if preset not in PRESETS:
        raise SettingsError(f"{place}: unknown preset `{preset}`. {suggest(preset, PRESETS)}")
    return Spectral(table.read(Padding), table.read(block, PRESETS[preset]))
