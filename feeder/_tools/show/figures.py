"""Each field of a batch's rows as a piece of HTML."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats
from feeder._features.settings import SourceFieldSettings
from feeder._tools.show.pictures import boundaries, curve, heat_map, outline, text
from feeder._tools.show.preview import Preview
from feeder._tools.show.prosody import Overlay, overlays, symbol_of

_LINEAR_RANGE_DB = 90
_MAX_CELLS = 2000
_COARSE_CELLS = 150


class Figures:
    """The rows of a field share one scale of time and of colour."""

    def __init__(self, preview: Preview, names: list[str], rows: int) -> None:
        self._preview = preview
        self._rows = {name: [preview.of_row(name, row) for row in range(rows)] for name in names}
        self._ranges = {name: _range(values) for name, values in self._rows.items()}

    def of_row(self, row: int) -> Iterator[str]:
        over: dict[str, Overlay] = {}
        drawn: set[str] = set()
        for overlay in overlays(self._preview, row):
            drawn |= {*overlay.tokens, *(curve.name for curve in overlay.curves)}
            if name := self._backdrop(overlay, row):
                over[name] = overlay
            else:
                yield self._apart(overlay, row)
        for name in self._rows:
            if name not in drawn:
                yield self._field(name, row, over.get(name))

    def _backdrop(self, overlay: Overlay, row: int) -> str | None:
        """The field of the batch that has the overlay's frames."""
        for name in [overlay.of] if overlay.of else self._rows:
            if name in self._rows and name in self._preview.builder.padded:
                values = self._rows[name][row]
                is_picture = values.ndim == 2 and self._preview.specs[name].kind != "windows"
                if is_picture and values.shape[-1] == overlay.frames:
                    return name
        return None

    def _apart(self, overlay: Overlay, row: int) -> str:
        """Over the whole of a spectrogram that the batch hides or crops; or over nothing."""
        caption, picture = f"{overlay.frames:,} frames", '<div class="blank"></div>'
        if name := overlay.of:
            values = self._preview.builder.features[name].get(self._preview.item(row))
            if values.shape[-1] == overlay.frames:
                caption = f"<b>{text(name)}</b> of the whole clip, {caption}"
                picture = self._picture(name, values, _range([values]))
        return _figure(caption, picture, 1, overlay, is_padded=False)

    def _field(self, name: str, row: int, overlay: Overlay | None) -> str:
        preview, values = self._preview, self._rows[name][row]
        field, kind = preview.builder.padded.get(name), preview.specs[name].kind
        length = values.shape[-1]
        width = preview.width(name) if field else length
        caption = f"<b>{text(name)}</b> {length:,}"
        is_padded = field is not None and not field.output.ragged
        caption += f" of {width:,}" if is_padded else ""
        is_counted = values.ndim == 1 and values.dtype.kind in "iu" and width <= _MAX_CELLS
        if kind == "tokens" or (is_counted and field and not field.sample_rate):
            symbols = preview.stream.vocabulary.symbols if kind == "tokens" else []
            cells = _cells(values, symbols, width if is_padded else 0)
            return f"<details><summary>{caption}</summary>{cells}</details>\n"
        if field is None:
            caption = f"<b>{text(name)}</b> {list(values.shape)}"
        elif kind == "windows":
            caption += f" frames in each of {len(values)} windows"
        elif field.sample_rate:
            caption += " samples" if self._is_audio(name) else " frames"
        if field and field.padding.context:
            caption += f", {field.padding.context:,} at each end for context"
        low, high = _range([values])
        caption += f", from {low:.4g} to {high:.4g}"
        if not np.isfinite(values.astype(np.float32)).all():
            caption += " <mark>NaN or infinity</mark>"
        picture = self._picture(name, values, self._ranges[name])
        return _figure(caption, picture, length / width, overlay, is_padded)

    def _picture(self, name: str, given: NDArray[Any], scale: tuple[float, float]) -> str:
        spec, values = self._preview.specs[name], given.astype(np.float32)
        low, high = scale
        if spec.kind == "windows":
            source = spec[SourceFieldSettings].of or ""
            pictures = "".join(self._picture(source, window, scale) for window in given)
            return f'<div class="windows">{pictures}</div>'
        if values.ndim == 1 and self._is_audio(name) and max(-low, high) < 2:
            return outline(np.nan_to_num(values))
        if values.ndim == 1:
            return curve(np.nan_to_num(values), None, min(low, 0), high, "plain")
        if spec.kind == "spectrogram" and low >= 0:
            # Plain magnitudes would show as black with a few specks.
            floor = max(high * 10 ** (-_LINEAR_RANGE_DB / 20), 1e-12)
            values = np.log(np.maximum(values, floor))
            low, high = np.log(max(low, floor)), np.log(max(high, floor))
        values = values.reshape(-1, values.shape[-1])
        # A browser would smear few cells into each other.
        look = "coarse" if max(values.shape) <= _COARSE_CELLS else "fine"
        return f'<img class="{look}" alt="{text(name)}" src="{heat_map(values, low, high)}">'

    def _is_audio(self, name: str) -> bool:
        feature = self._preview.builder.features[name]
        return feature.sample_rate is not None and feature.hop_length == 1


def _figure(
    caption: str, picture: str, share: float, overlay: Overlay | None, is_padded: bool
) -> str:
    if overlay:
        for name, (durations, symbols) in overlay.tokens.items():
            caption += f' <span class="durations">{text(name)}</span> of {len(durations):,} tokens'
            picture += boundaries(durations, symbols)
        for each in overlay.curves:
            low, high = _range([each.values])
            per = "frame" if each.durations is None else "token"
            caption += f' <span class="{each.role}">{text(each.name)}</span> per {per}, '
            caption += f"from {low:.4g} to {high:.4g}"
            picture += curve(each.values, each.durations, min(low, 0), high, each.role)
        picture = f'<div class="layers{" labelled" * bool(overlay.tokens)}">{picture}</div>'
    return (
        f'<figure><figcaption>{caption}</figcaption><div class="{"padding" * is_padded}">'
        f'<div style="width:{share:.2%}">{picture}</div></div></figure>\n'
    )


def _cells(ids: NDArray[Any], symbols: list[str], width: int) -> str:
    cells = (
        f"<li><bdi>{text(symbol_of(id, symbols))}</bdi><small>{id}</small></li>"
        for id in ids.astype(np.int64).tolist()
    )
    padding = '<li class="padding"></li>' * (width - len(ids))
    return f"<ol>{''.join(cells)}{padding}</ol>"


def _range(rows: list[NDArray[Any]]) -> tuple[float, float]:
    """Of the finite values."""
    floats: Iterator[Floats] = (row.astype(np.float32, copy=False) for row in rows)
    ends = [(f.min(), f.max()) for row in floats if (f := row[np.isfinite(row)]).size]
    return (float(np.min(ends)), float(np.max(ends))) if ends else (0, 0)
