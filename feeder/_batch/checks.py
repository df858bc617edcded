"""Settings that are each valid, but together would give wrong batches."""

from collections.abc import Mapping

import numpy as np

from feeder._batch.crops import Cropped
from feeder._batch.fields import Form, PaddedField, Padding
from feeder._batch.items import Clips
from feeder._batch.specs import FieldSpec
from feeder._batch.tracks.samples import Recording, Transformed
from feeder._batch.tracks.signals import Waveform
from feeder._batch.tracks.tokens import Tokens
from feeder._errors import SettingsError
from feeder._settings import suggest


def check_names(
    specs: Mapping[str, FieldSpec],
    stream_place: str,
    sort_by: str | None,
    order: tuple[str | bool, ...] | None,
) -> None:
    """That settings name fields and symbols only where those can serve."""
    padded = [name for name, spec in specs.items() if Padding in spec and spec[Form].padded]
    served = [name for name, spec in specs.items() if not spec[Form].hidden]
    sized = [name for name in padded if specs[name].kind != "noise"]
    names = [(stream_place, "sort_rows_by", sort_by, sized)]
    for spec in specs.values():
        _check_padding(spec)
        names.append((spec.place, "width_of", spec[Padding].width_of, sized))
    known = [*served, *(f"{name}_lengths" for name in padded if name in served)]
    names += [(stream_place, "order", n, known) for n in order or () if isinstance(n, str)]
    for place, setting, name, known in names:
        if name and name not in known:
            raise SettingsError(
                f"{place}: `{setting}` names `{name}`, which is no field that it can use. "
                f"{suggest(name, known)}"
            )


def check_dtype(field: PaddedField, table: Clips | None, place: str) -> None:
    dtype, track = field.dtype, field.track
    if dtype is None or dtype.kind not in "iu":
        return
    field.check_pad(dtype, place)
    if isinstance(track, Waveform) and isinstance(track.samples, Recording):
        raise SettingsError(
            f"{place}: samples lie between -1 and 1, so as {dtype} they would all be 0. Use a "
            'float type, or give the field `transforms = [{ kind = "gain", scale = 32767 }]`.'
        )
    is_text = isinstance(track, Tokens) and track.is_text
    if is_text and table is not None and len(table.symbols) - 1 > np.iinfo(dtype).max:
        raise SettingsError(
            f"{place}: {dtype} cannot hold the ids of {len(table.symbols):,} symbols. Use a wider "
            "`dtype`."
        )


def check_one_speed(fields: Mapping[str, Cropped], place: str) -> None:
    speeds = {
        name: {s for t in field.track.walk() if isinstance(t, Transformed) for s in t.speeds}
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
    padding = spec[Padding]
    if spec.kind == "noise" and padding.width_of is None:
        raise SettingsError(f"{spec.place}: noise needs `width_of`. Name a field there.")
    if spec.kind == "noise" and (padding.length_multiple > 1 or not spec[Form].padded):
        raise SettingsError(
            f"{spec.place}: noise has no length of its own. Remove `length_multiple` and `padded`."
        )
    if isinstance(padding.pad_value, str) and spec.sample_rate:
        raise SettingsError(
            f"{spec.place}: `pad_value = {padding.pad_value!r}` is a symbol, and the field holds "
            "no tokens. Give a number, without quotes."
        )
