"""Collects a row's durations, pitch and energy, to be drawn over the frames that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Ints
from feeder._features.examples import Example
from feeder._features.kinds.durations import DurationSettings
from feeder._features.settings import AveragingSettings, CorpusArraySettings, SourceFieldSettings
from feeder._features.spec import FieldSpec
from feeder._tools.show.preview import BatchPreview

_ROLES = ("durations", "pitch", "energy")


@dataclass(frozen=True)
class OverlayCurve:
    """A row's pitch or energy values, which `feeder show` draws as a line over a spectrogram."""

    name: str
    role: str  # "pitch" or "energy"
    values: Floats
    durations: Ints | None  # given if there is one value for each token, and not for each frame


@dataclass
class FrameOverlay:
    """The token boundaries and curves that `feeder show` draws over one spectrogram of a row."""

    frames: int
    spectrogram: str | None
    """The field that the `of` setting names, if any."""
    tokens: dict[str, tuple[Ints, list[str]]] = field(default_factory=dict)
    """Maps each durations field to its frame counts and its tokens' symbols."""
    curves: list[OverlayCurve] = field(default_factory=list)


def find_overlays(preview: BatchPreview, row: int) -> list[FrameOverlay]:
    """Returns one overlay for each number of frames that the row's fields have."""
    example = preview.example(row)
    by_frames: dict[int, FrameOverlay] = {}

    def overlay_for(frames: int, spec: FieldSpec) -> FrameOverlay:
        return by_frames.setdefault(frames, FrameOverlay(frames, spec[SourceFieldSettings].of))

    roles = {name: _role(preview.specs[name]) for name in preview.builder.padded}
    durations_by_field = {}
    for name in (name for name, role in roles.items() if role == "durations"):
        durations = _row_values(preview, name, row, example)
        if durations.ndim == 1 and durations.dtype.kind in "iu" and durations.min() >= 0:
            durations_by_field[name] = durations = durations.astype(np.int64)
            symbols = _token_symbols(preview, name, example, len(durations))
            overlay = overlay_for(int(durations.sum()), preview.specs[name])
            overlay.tokens[name] = durations, symbols
    for name, role in roles.items():
        if role not in ("pitch", "energy") or name not in preview.builder.fields:
            continue
        spec, values = preview.specs[name], _row_values(preview, name, row, example)
        # An array does not say whether it has a value for each token or for each frame.
        names = [spec[AveragingSettings].per] if spec.kind == role else list(durations_by_field)
        matching = (n for n in names if n and len(durations_by_field.get(n, ())) == len(values))
        per_token = next((durations_by_field[n] for n in matching), None)
        if values.ndim == 1:
            curve = OverlayCurve(name, role, np.nan_to_num(values.astype(np.float32)), per_token)
            frames = len(values) if per_token is None else int(per_token.sum())
            overlay_for(frames, spec).curves.append(curve)
    return [overlay for overlay in by_frames.values() if overlay.frames]


def _role(spec: FieldSpec) -> str | None:
    """The role is the field's kind, or its name if it is a corpus's array or a user's function."""
    names = (
        (spec.name, spec[CorpusArraySettings].array) if spec.kind in ("array", "function") else ()
    )
    return next((name for name in (spec.kind, *names) if name in _ROLES), None)


def _row_values(preview: BatchPreview, name: str, row: int, example: Example) -> NDArray[Any]:
    if name in preview.builder.fields:
        return preview.row_values(name, row)
    return preview.builder.features[name].get(example)


def _token_symbols(preview: BatchPreview, name: str, example: Example, count: int) -> list[str]:
    """Returns the symbols of the tokens that the durations belong to, or else empty strings."""
    spec, symbols = preview.specs[name], preview.stream.vocabulary.symbols
    names = [name for name, other in preview.specs.items() if other.kind == "tokens"]
    for tokens in [spec[DurationSettings].tokens] if spec.kind == "durations" else names:
        ids = preview.builder.features[tokens].get(example).tolist()
        if len(ids) == count:
            return [symbol_of(id, symbols) for id in ids]
    return [""] * count


def symbol_of(id: int, symbols: Sequence[str]) -> str:
    """Returns "" for ids outside the table, which a corpus's own ids and padding may be."""
    return symbols[id] if 0 <= id < len(symbols) else ""
