"""Renders a batch as one HTML page that needs no other file, no script and no network."""

from collections.abc import Iterator
from importlib.resources import files
from itertools import islice

import numpy as np

from feeder._collate.builder import Value
from feeder._core.errors import DataError
from feeder._tools.show.figures import FigureRenderer
from feeder._tools.show.media import escape, wav_url
from feeder._tools.show.playback import RowAudio, row_audio
from feeder._tools.show.preview import BatchPreview

# Browsers become slow with more audio players, or more seconds of audio, than this.
MAX_ROWS, MAX_SECONDS = 200, 1200

_MAX_NUMBERS_AS_TEXT = 8
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
)

AudioOrError = RowAudio | DataError | None


def audio_of_shown_rows(preview: BatchPreview) -> list[AudioOrError]:
    """Returns the audio of the first rows, as many as the page has room for."""
    audio_rows: list[AudioOrError] = []
    seconds = 0.0
    for each in islice(row_audio(preview), MAX_ROWS):
        seconds += each.seconds if isinstance(each, RowAudio) else 0
        if audio_rows and seconds > MAX_SECONDS:
            break
        audio_rows.append(each)
    return audio_rows


def render_page(preview: BatchPreview, audio_rows: list[AudioOrError]) -> str:
    name = escape(preview.stream.config.name)
    style = files("feeder._tools.show").joinpath("page.css").read_text(encoding="utf-8")
    drawn = [name for name in preview.builder.fields if not _is_shown_as_text(preview, name)]
    figures = FigureRenderer(preview, drawn, len(audio_rows))
    articles = (_render_row(preview, row, audio, figures) for row, audio in enumerate(audio_rows))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: {preview.title}</title>
<style>
{style}</style>
</head>
<body>
<header>
<div>
<h1>{name} <span>{preview.title}</span></h1>
<p>{preview.describe_rows()}{_summary_text(preview, audio_rows)}
<span class="padding key"></span> is padding.</p>
</div>
<table>
<tr><th>Field</th><th>Type</th><th>Shape</th><th>Padding</th></tr>
{"".join(_field_table_rows(preview))}</table>
</header>
<main>
{"".join(articles)}</main>
</body>
</html>
"""


def _summary_text(preview: BatchPreview, audio_rows: list[AudioOrError]) -> str:
    seconds = sum(each.seconds for each in audio_rows if isinstance(each, RowAudio))
    summary = f" and {seconds:,.1f} s of audio." if seconds else "."
    if len(audio_rows) < len(preview.batch.ids):
        summary = f". The first {len(audio_rows)} rows are shown."
    if preview.values is not preview.batch.values:
        summary += (
            " The rows are drawn as the batch function receives them. The table lists the "
            "function's result."
        )
    return summary


def _field_table_rows(preview: BatchPreview) -> Iterator[str]:
    padded, served = preview.builder.padded, preview.batch.values
    lengths = {f"{name}_lengths" for name in padded if name in served}
    for name, value in served.items():
        if name in lengths:
            continue
        padding = ""
        if name in padded and isinstance(before := preview.values.get(name), np.ndarray):
            real = preview.lengths(name).mean() + 2 * padded[name].padding.context
            if preview.is_packed(name):
                real = preview.lengths(name).sum() / len(before)
            has_same_shape = isinstance(value, np.ndarray) and value.shape == before.shape
            padding = f"{1 - real / preview.width(name):.1%}" if has_same_shape else ""
        cells = (name, *_type_and_shape(value), padding)
        yield f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>\n"


def _type_and_shape(value: Value) -> tuple[object, object]:
    if isinstance(value, np.ndarray):
        return value.dtype, list(value.shape)
    arrays = [each for each in value if isinstance(each, np.ndarray)]
    if not arrays:
        return "string", [len(value)]
    axes = zip(*(array.shape for array in arrays), strict=False)
    sizes = (f"{min(a)}" if min(a) == max(a) else f"{min(a)} to {max(a)}" for a in axes)
    return arrays[0].dtype, f"{len(arrays)} of [{', '.join(sizes)}]"


def _is_shown_as_text(preview: BatchPreview, name: str) -> bool:
    is_small = preview.row_values(name, 0).size <= _MAX_NUMBERS_AS_TEXT
    return is_small and name not in preview.builder.padded


def _render_row(
    preview: BatchPreview, row: int, audio: AudioOrError, figures: FigureRenderer
) -> str:
    details, player = [f"<bdi>{escape(preview.cell(row, 'speaker'))}</bdi>"], ""
    if isinstance(audio, RowAudio):
        details.append(f"{audio.seconds:.2f} s")
        player = f'<audio controls src="{wav_url(*audio)}"></audio>'
    if packed := preview.packed:
        details.append(f"packed row {packed.rows[row]}, from position {packed.columns[row]:,}")
    details += [
        f"{escape(name)} = <bdi>{escape(preview.values[name][row])}</bdi>"
        for name in preview.builder.fields
        if _is_shown_as_text(preview, name)
    ]
    if isinstance(audio, DataError):
        details.append(f"<mark>cannot be played: {escape(audio)}</mark>")
    if preview.batch.repeated[row]:
        details.append("<mark>repeated: filler, or a substitute for an unreadable clip</mark>")
    transcript = preview.cell(row, "text")
    return f"""<article>
<div class="top">
<div>
<h2><span>{row}</span> <bdi>{escape(preview.batch.ids[row])}</bdi></h2>
<ul>{"".join(f"<li>{detail}</li>" for detail in details)}</ul>
</div>
{player}
</div>
{f'<p class="text" dir="auto">{escape(transcript)}</p>' if transcript else ""}
{"".join(figures.render_row(row))}</article>
"""
