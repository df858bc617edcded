"""Validates a stream's fields together, and sets up the builder of their batches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from feeder._collate.builder import BatchBuilder, BatchOptions, Field
from feeder._collate.crops import Cropper, FieldToCrop, ShortClips
from feeder._collate.fields import PaddedField, StackedField
from feeder._collate.packing import Packer
from feeder._core.errors import SettingsError
from feeder._core.settings import Pair, is_default, suggest
from feeder._features.audio import TransformedAudio
from feeder._features.graph import DataSources, FeatureGraph, FeatureSpec, UserCodeCache
from feeder._features.registry import parse_fields
from feeder._features.related import RelatedSettings, RelatedValueField
from feeder._features.settings import CorpusArraySettings, OutputSettings, PaddingSettings
from feeder._features.spec import FieldSpec, ValueSpec
from feeder._functions.function import UserFunction
from feeder._sampling.settings import SamplerSettings
from feeder._wire.messages import PACKING_FIELDS

_Frames = Annotated[int, Meta(ge=1, le=2**24)]


class BatchSettings(Struct, frozen=True, kw_only=True):
    """The settings of a stream that apply to all of its fields, such as crops and transforms."""

    crop_samples: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    """Cuts a random segment of this many samples from each clip. The samples are counted at the
    rate of the first field that has a sample rate."""
    crop_frames: _Frames | Pair[_Frames] | None = None
    """Cuts a random segment of this many frames from each clip, counted in the first field that has
    frames. With a range such as `[140, 180]`, each step has one random length, which is the same on
    all ranks."""
    short_clips: ShortClips = "keep"
    """What happens to a clip that is shorter than the crop. `"keep"` serves the whole clip. `"pad"`
    extends it with silence or `pad_value`, also in `infer`. `"reflect"` extends it at both ends by
    reflection. `"skip"` leaves it out."""
    resample_crops: bool = False
    """For a clip that must be resampled, reads and resamples only the crop instead of the whole
    clip. The samples then differ by at most 1e-6."""
    transforms: tuple[Any, ...] = ()
    """The [transforms](#transforms) that change each clip's audio, in this order, before fields are
    computed from it."""
    sort_rows_by: str | None = None
    """Sorts the rows of a batch by their length in this field, longest first. Rows of equal length
    keep their order."""
    batch_function: str | None = None
    """A function, as `"module:name"`, that is called last on each batch. The call is
    `function(batch, generator)`, where `batch` is a dict of NumPy arrays. The function changes the
    dict or returns a new dict. `loader.info` describes the fields as they are before this call."""
    order: tuple[str | bool, ...] | None = None
    """The names of the values that `batch.as_tuple()` returns, including any lengths. `true` and
    `false` are returned as constants. `""` returns `None`, and so does a field that `infer` could
    not fill. By default, the tuple has every field and its lengths."""
    related: dict[str, RelatedSettings] | None = None
    """Samples [additional clips](#related-clips) for each row, such as a voice prompt or noise.
    Each entry has a name of your choice."""

    def __post_init__(self) -> None:
        if self.crop_samples and self.crop_frames:
            raise ValueError("`crop_samples` and `crop_frames` are both set; keep one")

    @property
    def crops(self) -> bool:
        return bool(self.crop_samples or self.crop_frames)


class BatchSpec:
    """A stream's parsed and validated field settings, from which its `BatchBuilder` is made."""

    def __init__(
        self,
        tables: Mapping[str, object],
        settings: BatchSettings,
        folder: Path,
        place: str,
        sampling: SamplerSettings,
    ) -> None:
        self._sampling = sampling
        self.settings = settings
        self.place = place
        self.related = settings.related or {}
        self.specs = parse_fields(tables, place, folder)
        self._user_code = UserCodeCache(folder)
        for spec in self.specs.values():
            spec.validate()
        self._check_field_names()
        if sampling.pack_length:
            self._check_packing()
        # It has no clips to build from. Setting it up finds the other mistakes in the settings.
        self.unbound_builder = self.builder(DataSources())

    def has(self, kind: str) -> bool:
        return any(spec.kind == kind for spec in self.specs.values())

    @property
    def uses_store(self) -> bool:
        return any(spec.is_stored for spec in self.specs.values())

    @property
    def special_symbols(self) -> list[str]:
        """The symbols that the fields' settings name, which the symbol table must hold."""
        return [symbol for spec in self.specs.values() for symbol in spec.special_symbols]

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        """Saved states depend on this order. Add a new part at the end, and only when it is set."""
        fields = tuple((name, spec.fingerprint_parts) for name, spec in self.specs.items())
        others = replace(self.settings, crop_samples=None)
        versions = [version for code in self._user_code.code if (version := code.stated_version)]
        extras = ([] if is_default(others) else [others]) + ([versions] if versions else [])
        return (fields, self.settings.crop_samples, *extras)

    def builder(self, sources: DataSources) -> BatchBuilder:
        """The items of `infer` are not cropped or packed. They may be padded to a crop's length."""
        settings, table = self.settings, sources.table
        crops = settings.crops and (sources.has_corpora or table is None)
        resample_crops = crops and settings.resample_crops
        graph = FeatureGraph(
            self.specs, settings.transforms, resample_crops, self.related, self._user_code, sources
        )
        fields = {name: self._make_field(spec, graph, crops) for name, spec in self.specs.items()}
        padded = {name: field for name, field in fields.items() if isinstance(field, PaddedField)}
        for name, field in padded.items():
            field.check_dtype(table, self.specs[name].place)

        cropped = {name: field.cropped for name, field in padded.items() if field.cropped}
        # Only the corpora can say whether an array is aligned with the audio.
        is_timing_known = table is not None or not self.has("array")
        only_pads = bool(settings.crops and not crops and cropped) and settings.short_clips == "pad"
        needs_cropper = only_pads or (crops and is_timing_known)
        cropper = self._make_cropper(cropped, only_pads) if needs_cropper else None
        width, budget_field, packer = self._sampling.pack_length, self._sampling.budget_field, None
        if width and budget_field and (sources.has_corpora or table is None):
            packer = Packer(width, budget_field, padded, self.place)
        options = BatchOptions(
            cropper, settings.sort_rows_by, self._batch_function(), settings.order, packer
        )
        return BatchBuilder(
            fields, options, graph.stored, graph.losses, self._related_builders(graph)
        )

    def _related_builders(self, graph: FeatureGraph) -> dict[str, BatchBuilder]:
        """These build no batch. Their fields decide which clips can be drawn as related ones."""
        fields: dict[str, dict[str, Field]] = {
            name: {name: StackedField(name, audio, OutputSettings())}
            for name, audio in graph.related_audio.items()
        }
        for name, spec in self.specs.items():
            if spec.related:
                own = graph.related_graph(spec.related, spec.place)
                field = (
                    spec.make_field()
                    if isinstance(spec, ValueSpec)
                    else self._make_field(spec, own, crops=False)
                )
                fields.setdefault(spec.related, {})[name] = field
        options = BatchOptions(None, None, None, None)
        return {
            name: BatchBuilder(fields[name], options) for name in self.related if name in fields
        }

    def _make_field(self, spec: FieldSpec, graph: FeatureGraph, crops: bool) -> Field:
        if isinstance(spec, ValueSpec):
            field, name = spec.make_field(), spec.related
            return RelatedValueField(field, graph.sources.relations.get(name)) if name else field
        assert isinstance(spec, FeatureSpec)
        feature = graph.feature(spec.name)  # first, since it refuses circles
        is_related = spec.is_of_related_clip(self.specs)
        padding, output = spec[PaddingSettings], spec[OutputSettings]
        if (output.min_length or output.max_length) and spec.has_estimated_length(self.specs):
            raise SettingsError(
                f"{spec.place}: `min_length` and `max_length` cannot be used, because a function's "
                "lengths are not known beforehand. Limit another field, or set `store = true` for "
                "the function."
            )
        if not output.padded:
            return StackedField(spec.name, feature, output)
        pad = padding.pad_value
        pad = graph.symbol_id(spec, pad) if isinstance(pad, str) else pad
        # A hidden field that sets a width must be as long as it would be in the batch.
        served = (each for each in self.specs.values() if not each[OutputSettings].hidden)
        is_used = any(spec.name in (each.name, each[PaddingSettings].width_of) for each in served)
        is_packed = self._sampling.pack_length and not output.ragged
        from_audio = not is_packed and self._is_computed_from_crop(spec, crops and not is_related)
        joins_crop = is_used and not is_related and output.crop != "none"
        return PaddedField(spec.name, feature, padding, output, pad, from_audio, joins_crop)

    def _is_computed_from_crop(self, spec: FeatureSpec, crops: bool) -> bool:
        """Whether a field is computed from a crop of the audio, not cut from its full values."""
        mode = spec[OutputSettings].crop
        if spec.is_samples:
            return not spec[PaddingSettings].context
        if not crops or mode == "none":
            # The input of another field is computed once for both, and then copied.
            return not any(spec.name in other.input_fields for other in self.specs.values())
        needs_frames = bool(spec[CorpusArraySettings].array or spec[PaddingSettings].context)
        if spec.is_framed and (
            (mode == "audio" and needs_frames)
            or (spec.is_stored and not needs_frames and mode != "frames")
        ):
            raise SettingsError(
                f"{spec.place}: with `store`, `array` or `context`, a crop is cut from the whole "
                "clip's frames. The frames at its edges then differ from frames that are computed "
                'from cropped audio. Set `crop = "frames"` to accept this.'
            )
        return mode != "frames" and not needs_frames

    def _make_cropper(self, fields: Mapping[str, FieldToCrop], only_pads: bool) -> Cropper:
        settings = self.settings
        _check_same_speed(fields, self.place)
        frames = settings.crop_frames
        frames = (frames, frames) if isinstance(frames, int) else frames
        frame_range = (min(frames), max(frames)) if frames else None
        return Cropper(
            fields, settings.crop_samples, frame_range, settings.short_clips, self.place, only_pads
        )

    def _batch_function(self) -> UserFunction | None:
        if not (name := self.settings.batch_function):
            return None
        folder = self._user_code.folder
        return self._user_code.get(lambda: UserFunction(name, None, folder, "batch_function"), name)

    def _check_packing(self) -> None:
        for setting in ("crop_samples", "crop_frames", "sort_rows_by"):
            if getattr(self.settings, setting):
                raise SettingsError(
                    f"{self.place}: `pack_length` fills rows with whole examples, and decides "
                    f"their order. Remove `{setting}`."
                )
        if taken := self.specs.keys() & PACKING_FIELDS:
            raise SettingsError(
                f"{self.place}: `pack_length` already adds `{min(taken)}` to the batch. Remove or "
                "rename your field."
            )

    def _check_field_names(self) -> None:
        """Refuse a setting that names a field which it cannot use."""
        specs, settings = self.specs, self.settings
        padded = {
            name: spec
            for name, spec in specs.items()
            if isinstance(spec, FeatureSpec) and spec[OutputSettings].padded
        }
        with_length = [name for name, spec in padded.items() if spec.has_own_length]
        served = [name for name, spec in specs.items() if not spec[OutputSettings].hidden]
        served += [f"{name}_lengths" for name in padded if name in served]
        served += PACKING_FIELDS if self._sampling.pack_length else ()
        # A batch function may add fields of any name.
        order = () if settings.batch_function else settings.order or ()
        uses = [
            (self.place, "budget_field", self._sampling.budget_field, with_length),
            (self.place, "sort_rows_by", settings.sort_rows_by, with_length),
            *(
                (s.place, "width_of", s[PaddingSettings].width_of, with_length)
                for s in specs.values()
            ),
            *((self.place, "order", name, served) for name in order if isinstance(name, str)),
        ]
        for place, setting, name, allowed in uses:
            if name and name not in allowed:
                raise SettingsError(
                    f"{place}: `{setting}` names `{name}`, which is not a field that this setting "
                    f"accepts. {suggest(name, allowed)}"
                )


def _check_same_speed(fields: Mapping[str, FieldToCrop], place: str) -> None:
    speeds = {
        name: {s for f in field.feature.walk() if isinstance(f, TransformedAudio) for s in f.speeds}
        for name, field in fields.items()
    }
    first = next(iter(speeds), "")
    for name in speeds:
        if speeds[name] != speeds[first]:
            raise SettingsError(
                f"{place}: `{first}` and `{name}` do not go through the same `speed` transform, so "
                "their crops would not match. Give both fields the same `speed` transform at the "
                'same position in `transforms`, or give one of them `crop = "none"`.'
            )
