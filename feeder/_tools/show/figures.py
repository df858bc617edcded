"""Draws the fields of a batch's rows as HTML figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats
from feeder._features.settings import SourceFieldSettings
from feeder._tools.show.media import boundaries_svg, curve_svg, escape, heat_map_url, waveform_svg
from feeder._tools.show.overlays import FrameOverlay, find_overlays, symbol_of
from feeder._tools.show.preview import BatchPreview

_LINEAR_RANGE_DB = 90
_MAX_CELLS = 4096
_COARSE_CELLS = 150


class FigureRenderer:
    """Draws each field of a batch's rows as HTML, with one time and colour scale for all rows."""

    def __init__(self, preview: BatchPreview, names: list[str], rows: int) -> None:
        self._preview = preview
        self._rows = {
            name: [preview.row_values(name, row) for row in range(rows)] for name in names
        }
        self._ranges = {name: _value_range(values) for name, values in self._rows.items()}

    def render_row(self, row: int) -> Iterator[str]:
        overlay_of: dict[str, FrameOverlay] = {}
        drawn: set[str] = set()
        for overlay in find_overlays(self._preview, row):
            drawn |= {*overlay.tokens, *(each.name for each in overlay.curves)}
            if name := self._background_field(overlay, row):
                overlay_of[name] = overlay
            else:
                yield self._overlay_figure(overlay, row)
        for name in self._rows:
            if name not in drawn:
                yield self._field_figure(name, row, overlay_of.get(name))

    def _background_field(self, overlay: FrameOverlay, row: int) -> str | None:
        """Finds the field to draw the overlay on: a picture with the same number of frames."""
        for name in [overlay.spectrogram] if overlay.spectrogram else self._rows:
            if name in self._rows and name in self._preview.builder.padded:
                values = self._rows[name][row]
                is_picture = values.ndim == 2 and self._preview.specs[name].kind != "windows"
                if is_picture and values.shape[-1] == overlay.frames:
                    return name
        return None

    def _overlay_figure(self, overlay: FrameOverlay, row: int) -> str:
        """Draws an overlay on the whole of a hidden or cropped spectrogram, or else on a blank."""
        caption, picture = f"{overlay.frames:,} frames", '<div class="blank"></div>'
        if name := overlay.spectrogram:
            values = self._preview.builder.features[name].get(self._preview.example(row))
            if values.shape[-1] == overlay.frames:
                caption = f"<b>{escape(name)}</b> of the whole clip, {caption}"
                picture = self._picture(name, values, _value_range([values]))
        return _figure(caption, picture, 1, overlay, is_padded=False)

    def _field_figure(self, name: str, row: int, overlay: FrameOverlay | None) -> str:
        preview, values = self._preview, self._rows[name][row]
        field, kind = preview.builder.padded.get(name), preview.specs[name].kind
        length = values.shape[-1]
        is_packed = preview.is_packed(name)
        width = preview.width(name) if field and not is_packed else length
        caption = f"<b>{escape(name)}</b> {length:,}"
        is_padded = field is not None and not (field.output.ragged or is_packed)
        pads_left = field is not None and field.padding.pad_side == "left"
        caption += f" of {width:,}" if is_padded else ""
        is_short_integer_list = (
            values.ndim == 1 and values.dtype.kind in "iu" and width <= _MAX_CELLS
        )
        if kind == "tokens" or (is_short_integer_list and field and not field.sample_rate):
            symbols = preview.stream.vocabulary.symbols if kind == "tokens" else []
            cells = _token_cells(values, symbols, width if is_padded else 0, pads_left)
            return f"<details><summary>{caption}</summary>{cells}</details>\n"
        if field is None:
            caption = f"<b>{escape(name)}</b> {list(values.shape)}"
        elif kind == "windows":
            caption += f" frames in each of {len(values)} windows"
        elif field.sample_rate:
            caption += " samples" if self._is_audio(name) else " frames"
        if field and field.padding.context:
            caption += f", {field.padding.context:,} at each end for context"
        low, high = _value_range([values])
        caption += f", from {low:.4g} to {high:.4g}"
        if not np.isfinite(values.astype(np.float32)).all():
            caption += " <mark>NaN or infinity</mark>"
        picture = self._picture(name, values, self._ranges[name])
        return _figure(caption, picture, length / width, overlay, is_padded, pads_left)

    def _picture(self, name: str, array: NDArray[Any], scale: tuple[float, float]) -> str:
        spec, values = self._preview.specs[name], array.astype(np.float32)
        low, high = scale
        if spec.kind == "windows":
            source = spec[SourceFieldSettings].of or ""
            pictures = "".join(self._picture(source, window, scale) for window in array)
            return f'<div class="windows">{pictures}</div>'
        if values.ndim == 1 and self._is_audio(name) and max(-low, high) < 2:
            return waveform_svg(np.nan_to_num(values))
        if values.ndim == 1:
            return curve_svg(np.nan_to_num(values), None, min(low, 0), high, "plain")
        if spec.kind == "spectrogram" and low >= 0:
            # Linear magnitudes would show as black with a few specks.
            floor = max(high * 10 ** (-_LINEAR_RANGE_DB / 20), 1e-12)
            values = np.log(np.maximum(values, floor))
            low, high = np.log(max(low, floor)), np.log(max(high, floor))
        values = values.reshape(-1, values.shape[-1])
        # A browser blurs a small picture when it enlarges it, unless the style forbids that.
        css_class = "coarse" if max(values.shape) <= _COARSE_CELLS else "fine"
        url = heat_map_url(values, low, high)
        return f'<img class="{css_class}" alt="{escape(name)}" src="{url}">'

    def _is_audio(self, name: str) -> bool:
        feature = self._preview.builder.features[name]
        return feature.sample_rate is not None and feature.hop_length == 1


def _figure(
    caption: str,
    picture: str,
    share: float,
    overlay: FrameOverlay | None,
    is_padded: bool,
    pads_left: bool = False,
) -> str:
    """`share` is the part of the figure's width that is not padding."""
    if overlay:
        for name, (durations, symbols) in overlay.tokens.items():
            caption += (
                f' <span class="durations">{escape(name)}</span> of {len(durations):,} tokens'
            )
            picture += boundaries_svg(durations, symbols)
        for each in overlay.curves:
            low, high = _value_range([each.values])
            per = "frame" if each.durations is None else "token"
            caption += f' <span class="{each.role}">{escape(each.name)}</span> per {per}, '
            caption += f"from {low:.4g} to {high:.4g}"
            picture += curve_svg(each.values, each.durations, min(low, 0), high, each.role)
        picture = f'<div class="layers{" labelled" * bool(overlay.tokens)}">{picture}</div>'
    style = f"width:{share:.2%}{';margin-left:auto' * pads_left}"
    return (
        f'<figure><figcaption>{caption}</figcaption><div class="{"padding" * is_padded}">'
        f'<div style="{style}">{picture}</div></div></figure>\n'
    )


def _token_cells(ids: NDArray[Any], symbols: Sequence[str], width: int, pads_left: bool) -> str:
    cells = (
        f"<li><bdi>{escape(symbol_of(id, symbols))}</bdi><small>{id}</small></li>"
        for id in ids.astype(np.int64).tolist()
    )
    padding = '<li class="padding"></li>' * (width - len(ids))
    return f"<ol>{padding * pads_left}{''.join(cells)}{padding * (not pads_left)}</ol>"


def _value_range(rows: list[NDArray[Any]]) -> tuple[float, float]:
    """Returns the smallest and the largest finite value."""
    floats: Iterator[Floats] = (row.astype(np.float32, copy=False) for row in rows)
    extremes = [(f.min(), f.max()) for row in floats if (f := row[np.isfinite(row)]).size]
    return (float(np.min(extremes)), float(np.max(extremes))) if extremes else (0, 0)
