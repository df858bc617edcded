"""A batch as one HTML page that needs no other file, no script and no network."""

from collections.abc import Iterator
from importlib.resources import files
from itertools import islice

import numpy as np

from feeder._collate.builder import Value
from feeder._core.errors import DataError
from feeder._tools.show.figures import Figures
from feeder._tools.show.pictures import sound, text
from feeder._tools.show.playback import Sound, sounds
from feeder._tools.show.preview import Preview

# Browsers labour under more players, or more audio, than this.
MAX_ROWS, MAX_SECONDS = 200, 1200

_MAX_NUMBERS_SPELT = 8
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"

Heard = Sound | DataError | None


def rows_shown(preview: Preview) -> list[Heard]:
    """The audio of each row that the page has room for."""
    heard: list[Heard] = []
    seconds = 0.0
    for each in islice(sounds(preview), MAX_ROWS):
        seconds += each.seconds if isinstance(each, Sound) else 0
        if heard and seconds > MAX_SECONDS:
            break
        heard.append(each)
    return heard


def render(preview: Preview, heard: list[Heard]) -> str:
    name, rows = text(preview.stream.config.name), preview.batch.ids
    style = files("feeder._tools.show").joinpath("page.css").read_text(encoding="utf-8")
    drawn = [name for name in preview.builder.fields if not _is_spelt(preview, name)]
    figures = Figures(preview, drawn, len(heard))
    articles = (_row(preview, row, audio, figures) for row, audio in enumerate(heard))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: {preview.place}</title>
<style>
{style}</style>
</head>
<body>
<header>
<div>
<h1>{name} <span>{preview.place}</span></h1>
<p>{len(rows):,} {"rows" if len(rows) > 1 else "row"}{_extent(preview, heard)}
<span class="padding key"></span> is padding.</p>
</div>
<table>
<tr><th>Field</th><th>Type</th><th>Shape</th><th>Padding</th></tr>
{"".join(_summaries(preview))}</table>
</header>
<main>
{"".join(articles)}</main>
</body>
</html>
"""


def _extent(preview: Preview, heard: list[Heard]) -> str:
    seconds = sum(each.seconds for each in heard if isinstance(each, Sound))
    words = f" and {seconds:,.1f} s of audio." if seconds else "."
    if len(heard) < len(preview.batch.ids):
        words = f". The first {len(heard)} rows are shown."
    if preview.values is not preview.batch.values:
        words += " They are drawn as the batch function gets them; the table lists its result."
    return words


def _summaries(preview: Preview) -> Iterator[str]:
    padded, served = preview.builder.padded, preview.batch.values
    lengths = {f"{name}_lengths" for name in padded if name in served}
    for name, value in served.items():
        if name in lengths:
            continue
        padding = ""
        if name in padded and isinstance(before := preview.values.get(name), np.ndarray):
            real = preview.lengths(name).mean() + 2 * padded[name].padding.context
            is_alike = isinstance(value, np.ndarray) and value.shape == before.shape
            padding = f"{1 - real / preview.width(name):.1%}" if is_alike else ""
        cells = (name, *_type_and_shape(value), padding)
        yield f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in cells)}</tr>\n"


def _type_and_shape(value: Value) -> tuple[object, object]:
    if isinstance(value, np.ndarray):
        return value.dtype, list(value.shape)
    arrays = [each for each in value if isinstance(each, np.ndarray)]
    if not arrays:
        return "string", [len(value)]
    axes = zip(*(array.shape for array in arrays), strict=False)
    sizes = (f"{min(a)}" if min(a) == max(a) else f"{min(a)} to {max(a)}" for a in axes)
    return arrays[0].dtype, f"{len(arrays)} of [{', '.join(sizes)}]"


def _is_spelt(preview: Preview, name: str) -> bool:
    is_small = preview.of_row(name, 0).size <= _MAX_NUMBERS_SPELT
    return is_small and name not in preview.builder.padded


def _row(preview: Preview, row: int, audio: Heard, figures: Figures) -> str:
    facts, player = [f"<bdi>{text(preview.cell(row, 'speaker'))}</bdi>"], ""
    if isinstance(audio, Sound):
        facts.append(f"{audio.seconds:.2f} s")
        player = f'<audio controls src="{sound(*audio)}"></audio>'
    facts += [
        f"{text(name)} = <bdi>{text(preview.values[name][row])}</bdi>"
        for name in preview.builder.fields
        if _is_spelt(preview, name)
    ]
    if isinstance(audio, DataError):
        facts.append(f"<mark>cannot be played: {text(audio)}</mark>")
    if preview.batch.repeated[row]:
        facts.append("<mark>repeated: filler, or a stand-in for an unreadable clip</mark>")
    said = preview.cell(row, "text")
    return f"""<article>
<div class="top">
<div>
<h2><span>{row}</span> <bdi>{text(preview.batch.ids[row])}</bdi></h2>
<ul>{"".join(f"<li>{fact}</li>" for fact in facts)}</ul>
</div>
{player}
</div>
{f'<p class="text" dir="auto">{text(said)}</p>' if said else ""}
{"".join(figures.of_row(row))}</article>
"""
