"""A row's durations, pitch and energy, laid along the frames that they describe."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Ints
from feeder._features.examples import Example
from feeder._features.kinds.durations import DurationSettings
from feeder._features.settings import AveragingSettings, CorpusArraySettings, SourceFieldSettings
from feeder._features.spec import FieldSpec
from feeder._tools.show.preview import Preview

_ROLES = ("durations", "pitch", "energy")


@dataclass(frozen=True)
class Curve:
    name: str
    role: str
    values: Floats
    durations: Ints | None  # where there is one value for each token


@dataclass
class Overlay:
    """All that a row has for one number of frames."""

    frames: int
    of: str | None
    """The spectrogram that the settings name."""
    tokens: dict[str, tuple[Ints, list[str]]] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)


def overlays(preview: Preview, row: int) -> list[Overlay]:
    item = preview.item(row)
    found: dict[int, Overlay] = {}

    def overlay(frames: int, spec: FieldSpec) -> Overlay:
        return found.setdefault(frames, Overlay(frames, spec[SourceFieldSettings].of))

    roles = {name: _role(preview.specs[name]) for name in preview.builder.padded}
    spread = {}
    for name in (name for name, role in roles.items() if role == "durations"):
        durations = _values(preview, name, row, item)
        if durations.ndim == 1 and durations.dtype.kind in "iu" and durations.min() >= 0:
            spread[name] = durations = durations.astype(np.int64)
            symbols = _symbols(preview, name, item, len(durations))
            overlay(int(durations.sum()), preview.specs[name]).tokens[name] = (durations, symbols)
    for name, role in roles.items():
        if role not in ("pitch", "energy") or name not in preview.builder.fields:
            continue
        spec, values = preview.specs[name], _values(preview, name, row, item)
        # An array does not say whether it has a value for each token or for each frame.
        owners = [spec[AveragingSettings].per] if spec.kind == role else list(spread)
        per = next((spread[o] for o in owners if o and len(spread.get(o, ())) == len(values)), None)
        if values.ndim == 1:
            curve = Curve(name, role, np.nan_to_num(values.astype(np.float32)), per)
            overlay(len(values) if per is None else int(per.sum()), spec).curves.append(curve)
    return [overlay for overlay in found.values() if overlay.frames]


def _role(spec: FieldSpec) -> str | None:
    """A corpus's arrays and a user's functions go by their names."""
    names = (
        (spec.name, spec[CorpusArraySettings].array) if spec.kind in ("array", "function") else ()
    )
    return next((name for name in (spec.kind, *names) if name in _ROLES), None)


def _values(preview: Preview, name: str, row: int, item: Example) -> NDArray[Any]:
    if name in preview.builder.fields:
        return preview.of_row(name, row)
    return preview.builder.features[name].get(item)


def _symbols(preview: Preview, name: str, item: Example, count: int) -> list[str]:
    """Those of the tokens that the durations belong to, if the stream has them."""
    spec, symbols = preview.specs[name], preview.stream.vocabulary.symbols
    names = [name for name, other in preview.specs.items() if other.kind == "tokens"]
    for tokens in [spec[DurationSettings].tokens] if spec.kind == "durations" else names:
        ids = preview.builder.features[tokens].get(item).tolist()
        if len(ids) == count:
            return [symbol_of(id, symbols) for id in ids]
    return [""] * count


def symbol_of(id: int, symbols: list[str]) -> str:
    """A corpus's own ids, and padding, may lie outside the table."""
    return symbols[id] if 0 <= id < len(symbols) else ""
