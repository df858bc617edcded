"""What a stream's batches hold, before it is known which clips there are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from feeder._batch import checks
from feeder._batch.builder import Arrangement, Builder, Field
from feeder._batch.crops import Crop, ShortClips
from feeder._batch.fields import Form, PaddedField, Padding, StackedField
from feeder._batch.specs import FieldSpec, Fitting, FromArray, FromField, read_specs
from feeder._batch.tools import Tools
from feeder._batch.tracks.tokens import TokenSettings
from feeder._batch.user_code import UserCode
from feeder._batch.values import Column, ColumnSettings, Position, Speaker
from feeder._batch.wiring import Supply, Wiring
from feeder._errors import SettingsError
from feeder._settings import Pair, is_default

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


class Blueprint:
    def __init__(
        self, tables: Mapping[str, object], settings: BatchSettings, folder: Path, place: str
    ) -> None:
        self.settings = settings
        self.place = place
        self.specs = read_specs(tables, place, folder)
        self._tools = Tools(folder)
        checks.check_names(
            self.specs,
            place,
            settings.sort_rows_by,
            None if settings.batch_function else settings.order,
        )
        self.draft = self.builder(Supply())
        """Cannot build, but shows what the settings alone decide."""

    def has(self, kind: str) -> bool:
        return any(spec.kind == kind for spec in self.specs.values())

    @property
    def uses_store(self) -> bool:
        return any(spec.is_stored for spec in self.specs.values())

    @property
    def marks(self) -> list[str]:
        """The symbols that fields name, which a derived table must hold."""
        named = (
            (spec[TokenSettings].start, spec[TokenSettings].end, spec[Padding].pad_value)
            for spec in self.specs.values()
        )
        return [mark for marks in named for mark in marks if isinstance(mark, str)]

    @property
    def identity(self) -> tuple[object, ...]:
        """For the fingerprint, which saved states hold: so only what is set may join it."""
        fields = tuple((name, spec.identity) for name, spec in self.specs.items())
        others = replace(self.settings, crop_samples=None)
        versions = [version for code in self._tools.code if (version := code.stated_version)]
        extras = ([] if is_default(others) else [others]) + ([versions] if versions else [])
        return (fields, self.settings.crop_samples, *extras)

    def builder(self, supply: Supply) -> Builder:
        """A client's items are not cropped, though they may be lengthened."""
        settings = self.settings
        crops = settings.crops and (supply.has_corpora or supply.table is None)
        resample_crops = crops and settings.resample_crops
        wiring = Wiring(self.specs, settings.transforms, resample_crops, self._tools, supply)
        fields = {name: self._field(spec, wiring, crops) for name, spec in self.specs.items()}
        for field in fields.values():
            if isinstance(field, PaddedField):
                checks.check_dtype(field, supply.table, self.specs[field.name].place)
        # Only its corpora can say where an array runs along the audio.
        is_timed = supply.table is not None or not self.has("array")
        is_audio = any(isinstance(f, PaddedField) and f.cropped for f in fields.values())
        lengthens = settings.crops and not crops and is_audio and settings.short_clips == "pad"
        crop = self._crop(fields, lengthens) if lengthens or (crops and is_timed) else None
        finish = None
        if name := settings.batch_function:
            folder = self._tools.folder
            finish = self._tools.get(lambda: UserCode(name, None, folder, "batch_function"), name)
        arrangement = Arrangement(crop, settings.sort_rows_by, finish, settings.order)
        return Builder(fields, arrangement, wiring.kept, wiring.losses)

    def _field(self, spec: FieldSpec, wiring: Wiring, crops: bool) -> Field:
        match spec.kind:
            case "speaker":
                return Speaker()
            case "position":
                return Position()
            case "column":
                return Column(spec[ColumnSettings])
        track, padding, form = wiring.track(spec.name), spec[Padding], spec[Form]
        if (form.min_length or form.max_length) and self._is_guessed(spec):
            raise SettingsError(
                f"{spec.place}: the lengths that a function gives are not known beforehand, so "
                "they cannot be limited. Limit another field, or store this one."
            )
        if not form.padded:
            return StackedField(spec.name, track, form)
        pad = padding.pad_value
        pad = wiring.symbol_id(spec, pad) if isinstance(pad, str) else pad
        # A hidden field that sets a width must be as long as it would be in the batch.
        served = (other for other in self.specs.values() if not other[Form].hidden)
        is_seen = any(spec.name in (other.name, other[Padding].width_of) for other in served)
        by_audio, joins_crop = self._is_by_audio(spec, crops), is_seen and form.crop != "none"
        return PaddedField(spec.name, track, padding, form, pad, by_audio, joins_crop)

    def _is_guessed(self, spec: FieldSpec) -> bool:
        if spec.kind == "function":
            return not (spec.is_stored or spec[Fitting].length_of)
        source = self.specs.get(spec[FromField].of or "")
        return source is not None and self._is_guessed(source)

    def _is_by_audio(self, spec: FieldSpec, crops: bool) -> bool:
        """Whether a field is computed from a crop of the audio, or cut from the whole clip's."""
        mode = spec[Form].crop
        if spec.kind == "waveform":
            return not spec[Padding].context
        if not crops or mode == "none":
            # What another field is made from too is computed once, and copied.
            return not any(spec.name in other.sources for other in self.specs.values())
        needs_frames = bool(spec[FromArray].array or spec[Padding].context)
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

    def _crop(self, fields: Mapping[str, Field], only_lengthens: bool) -> Crop:
        settings = self.settings
        padded = (field for field in fields.values() if isinstance(field, PaddedField))
        cropped = {field.name: field.cropped for field in padded if field.cropped}
        checks.check_one_speed(cropped, self.place)
        frames = settings.crop_frames
        frames = (frames, frames) if isinstance(frames, int) else frames
        steps = (min(frames), max(frames)) if frames else None
        return Crop(
            cropped, settings.crop_samples, steps, settings.short_clips, self.place, only_lengthens
        )
