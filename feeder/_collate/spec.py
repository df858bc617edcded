"""What a stream's batches hold, before it is known which clips there are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from feeder._collate.builder import BatchBuilder, BatchOptions, Field
from feeder._collate.crops import CropInput, Cropper, ShortClips
from feeder._collate.fields import PaddedField, StackedField
from feeder._core.errors import SettingsError
from feeder._core.settings import Pair, is_default, suggest
from feeder._core.user_code import UserCode
from feeder._features.audio import ClipAudio, TransformedAudio
from feeder._features.examples import ClipTable
from feeder._features.graph import DataSources, FeatureGraph, UserCodeCache
from feeder._features.kinds.column import ColumnField, ColumnSettings
from feeder._features.kinds.position import PositionField
from feeder._features.kinds.speaker import SpeakerField
from feeder._features.kinds.tokens import TokenSettings, TokensFeature
from feeder._features.kinds.waveform import WaveformFeature
from feeder._features.settings import (
    CorpusArraySettings,
    LengthMatchSettings,
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
)
from feeder._features.spec import FieldSpec, read_specs

_Frames = Annotated[int, Meta(ge=1, le=2**24)]


class BatchSettings(Struct, frozen=True, kw_only=True):
    crop_samples: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    crop_frames: _Frames | Pair[_Frames] | None = None
    short_clips: ShortClips = "keep"
    resample_crops: bool = False
    transforms: tuple[Any, ...] = ()
    sort_rows_by: str | None = None
    batch_function: str | None = None
    order: tuple[str | bool, ...] | None = None

    def __post_init__(self) -> None:
        if self.crop_samples and self.crop_frames:
            raise ValueError("`crop_samples` and `crop_frames` are both set; keep one")

    @property
    def crops(self) -> bool:
        return bool(self.crop_samples or self.crop_frames)


class BatchSpec:
    def __init__(
        self, tables: Mapping[str, object], settings: BatchSettings, folder: Path, place: str
    ) -> None:
        self.settings = settings
        self.place = place
        self.specs = read_specs(tables, place, folder)
        self._tools = UserCodeCache(folder)
        check_names(
            self.specs,
            place,
            settings.sort_rows_by,
            None if settings.batch_function else settings.order,
        )
        self.unbound_builder = self.builder(DataSources())
        """Cannot build, but shows what the settings alone decide."""

    def has(self, kind: str) -> bool:
        return any(spec.kind == kind for spec in self.specs.values())

    @property
    def uses_store(self) -> bool:
        return any(spec.is_stored for spec in self.specs.values())

    @property
    def special_symbols(self) -> list[str]:
        """The symbols that fields name, which a derived table must hold."""
        named = (
            (spec[TokenSettings].start, spec[TokenSettings].end, spec[PaddingSettings].pad_value)
            for spec in self.specs.values()
        )
        return [mark for marks in named for mark in marks if isinstance(mark, str)]

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        """For the fingerprint, which saved states hold: so only what is set may join it."""
        fields = tuple((name, spec.fingerprint_parts) for name, spec in self.specs.items())
        others = replace(self.settings, crop_samples=None)
        versions = [version for code in self._tools.code if (version := code.stated_version)]
        extras = ([] if is_default(others) else [others]) + ([versions] if versions else [])
        return (fields, self.settings.crop_samples, *extras)

    def builder(self, sources: DataSources) -> BatchBuilder:
        """A client's items are not cropped, though they may be lengthened."""
        settings = self.settings
        crops = settings.crops and (sources.has_corpora or sources.table is None)
        resample_crops = crops and settings.resample_crops
        graph = FeatureGraph(self.specs, settings.transforms, resample_crops, self._tools, sources)
        fields = {name: self._field(spec, graph, crops) for name, spec in self.specs.items()}
        for field in fields.values():
            if isinstance(field, PaddedField):
                check_dtype(field, sources.table, self.specs[field.name].place)
        # Only its corpora can say where an array runs along the audio.
        is_timed = sources.table is not None or not self.has("array")
        is_audio = any(isinstance(f, PaddedField) and f.cropped for f in fields.values())
        lengthens = settings.crops and not crops and is_audio and settings.short_clips == "pad"
        crop = self._crop(fields, lengthens) if lengthens or (crops and is_timed) else None
        finish = None
        if name := settings.batch_function:
            folder = self._tools.folder
            finish = self._tools.get(lambda: UserCode(name, None, folder, "batch_function"), name)
        arrangement = BatchOptions(crop, settings.sort_rows_by, finish, settings.order)
        return BatchBuilder(fields, arrangement, graph.stored, graph.losses)

    def _field(self, spec: FieldSpec, graph: FeatureGraph, crops: bool) -> Field:
        match spec.kind:
            case "speaker":
                return SpeakerField()
            case "position":
                return PositionField()
            case "column":
                return ColumnField(spec[ColumnSettings])
        feature, padding, form = (
            graph.feature(spec.name),
            spec[PaddingSettings],
            spec[OutputSettings],
        )
        if (form.min_length or form.max_length) and self._is_guessed(spec):
            raise SettingsError(
                f"{spec.place}: the lengths that a function gives are not known beforehand, so "
                "they cannot be limited. Limit another field, or store this one."
            )
        if not form.padded:
            return StackedField(spec.name, feature, form)
        pad = padding.pad_value
        pad = graph.symbol_id(spec, pad) if isinstance(pad, str) else pad
        # A hidden field that sets a width must be as long as it would be in the batch.
        served = (other for other in self.specs.values() if not other[OutputSettings].hidden)
        is_seen = any(
            spec.name in (other.name, other[PaddingSettings].width_of) for other in served
        )
        by_audio, joins_crop = self._is_by_audio(spec, crops), is_seen and form.crop != "none"
        return PaddedField(spec.name, feature, padding, form, pad, by_audio, joins_crop)

    def _is_guessed(self, spec: FieldSpec) -> bool:
        if spec.kind == "function":
            return not (spec.is_stored or spec[LengthMatchSettings].length_of)
        source = self.specs.get(spec[SourceFieldSettings].of or "")
        return source is not None and self._is_guessed(source)

    def _is_by_audio(self, spec: FieldSpec, crops: bool) -> bool:
        """Whether a field is computed from a crop of the audio, or cut from the whole clip's."""
        mode = spec[OutputSettings].crop
        if spec.kind == "waveform":
            return not spec[PaddingSettings].context
        if not crops or mode == "none":
            # What another field is made from too is computed once, and copied.
            return not any(spec.name in other.sources for other in self.specs.values())
        needs_frames = bool(spec[CorpusArraySettings].array or spec[PaddingSettings].context)
        is_signal = spec.is_spectral or spec.kind in ("energy", "pitch")
        if is_signal and (
            (mode == "audio" and needs_frames)
            or (spec.is_stored and not needs_frames and mode != "frames")
        ):
            raise SettingsError(
                f"{spec.place}: with `store`, `array` or `context`, a crop is cut from the whole "
                "clip's frames, whose edges differ from those computed from a crop of the audio. "
                'Set `crop = "frames"` to have that.'
            )
        return mode != "frames" and not needs_frames

    def _crop(self, fields: Mapping[str, Field], only_lengthens: bool) -> Cropper:
        settings = self.settings
        padded = (field for field in fields.values() if isinstance(field, PaddedField))
        cropped = {field.name: field.cropped for field in padded if field.cropped}
        check_one_speed(cropped, self.place)
        frames = settings.crop_frames
        frames = (frames, frames) if isinstance(frames, int) else frames
        steps = (min(frames), max(frames)) if frames else None
        return Cropper(
            cropped, settings.crop_samples, steps, settings.short_clips, self.place, only_lengthens
        )


# MERGED: Settings that are each valid, but together would give wrong batches.


def check_names(
    specs: Mapping[str, FieldSpec],
    stream_place: str,
    sort_by: str | None,
    order: tuple[str | bool, ...] | None,
) -> None:
    """That settings name fields and symbols only where those can serve."""
    padded = [
        name
        for name, spec in specs.items()
        if PaddingSettings in spec and spec[OutputSettings].padded
    ]
    served = [name for name, spec in specs.items() if not spec[OutputSettings].hidden]
    sized = [name for name in padded if specs[name].kind != "noise"]
    names = [(stream_place, "sort_rows_by", sort_by, sized)]
    for spec in specs.values():
        _check_padding(spec)
        names.append((spec.place, "width_of", spec[PaddingSettings].width_of, sized))
    known = [*served, *(f"{name}_lengths" for name in padded if name in served)]
    names += [(stream_place, "order", n, known) for n in order or () if isinstance(n, str)]
    for place, setting, name, known in names:
        if name and name not in known:
            raise SettingsError(
                f"{place}: `{setting}` names `{name}`, which is no field that it can use. "
                f"{suggest(name, known)}"
            )


def check_dtype(field: PaddedField, table: ClipTable | None, place: str) -> None:
    dtype, feature = field.dtype, field.feature
    if dtype is None or dtype.kind not in "iu":
        return
    field.check_pad(dtype, place)
    if isinstance(feature, WaveformFeature) and isinstance(feature.samples, ClipAudio):
        raise SettingsError(
            f"{place}: samples lie between -1 and 1, so as {dtype} they would all be 0. Use a "
            'float type, or give the field `transforms = [{ kind = "gain", scale = 32767 }]`.'
        )
    is_text = isinstance(feature, TokensFeature) and feature.is_text
    if is_text and table is not None and len(table.symbols) - 1 > np.iinfo(dtype).max:
        raise SettingsError(
            f"{place}: {dtype} cannot hold the ids of {len(table.symbols):,} symbols. Use a wider "
            "`dtype`."
        )


def check_one_speed(fields: Mapping[str, CropInput], place: str) -> None:
    speeds = {
        name: {s for t in field.feature.walk() if isinstance(t, TransformedAudio) for s in t.speeds}
        for name, field in fields.items()
    }
    first = next(iter(speeds), "")
    for name in speeds:
        if speeds[name] != speeds[first]:
            raise SettingsError(
                f"{place}: `{first}` and `{name}` do not go through the same `speed` transform, so "
                "a crop would cut different sounds from them. Give them the same one at the same "
                'place in `transforms`, or give one `crop = "none"`.'
            )


def _check_padding(spec: FieldSpec) -> None:
    padding = spec[PaddingSettings]
    if spec.kind == "noise" and padding.width_of is None:
        raise SettingsError(f"{spec.place}: noise needs `width_of`. Name a field there.")
    if spec.kind == "noise" and (padding.length_multiple > 1 or not spec[OutputSettings].padded):
        raise SettingsError(
            f"{spec.place}: noise has no length of its own. Remove `length_multiple` and `padded`."
        )
    if isinstance(padding.pad_value, str) and spec.sample_rate:
        raise SettingsError(
            f"{spec.place}: `pad_value = {padding.pad_value!r}` is a symbol, and the field holds "
            "no tokens. Give a number, without quotes."
        )
