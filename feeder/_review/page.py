"""A batch as one HTML page that needs no other file, no script and no network."""

import html
import unicodedata
from collections.abc import Iterator
from importlib.resources import files

import numpy as np

from feeder._batch.fields import PaddedField
from feeder._batch.tracks.signals import Spectral
from feeder._batch.tracks.tokens import Tokens
from feeder._dsp import MelSettings
from feeder._review.pictures import Floats, heat_map, outline, sound
from feeder._review.preview import Preview

# Browsers labour under more players, or more audio, than this.
MAX_ROWS, MAX_SECONDS = 200, 1200

_LINEAR_RANGE_DB = 90
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"


def rows_shown(preview: Preview) -> int:
    samples = np.cumsum([len(preview.audio(row)) for row in range(len(preview.batch.ids))])
    return int(np.clip(np.count_nonzero(samples <= MAX_SECONDS * preview.sample_rate), 1, MAX_ROWS))


def render(preview: Preview) -> str:
    name, rows, shown = _text(preview.stream.config.name), preview.batch.ids, rows_shown(preview)
    seconds = sum(len(preview.audio(row)) for row in range(len(rows))) / preview.sample_rate
    part = f" The first {shown} rows are shown." if shown < len(rows) else ""
    style = files("feeder._review").joinpath("page.css").read_text(encoding="utf-8")
    padded = [name for name, field in preview.fields.items() if isinstance(field, PaddedField)]
    drawings = [list(_drawings(preview, name, shown)) for name in padded]
    articles = (_row(preview, row, [each[row] for each in drawings]) for row in range(shown))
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
<p>{len(rows):,} {"rows" if len(rows) > 1 else "row"} and {seconds:,.1f} s of audio.{part}
<span class="padding key"></span> is padding.</p>
</div>
<table>
<tr><th>Field</th><th>Type</th><th>Shape</th><th>Padding</th></tr>
{"".join(_field_summary(preview, name) for name in preview.fields)}</table>
</header>
<main>
{"".join(articles)}</main>
</body>
</html>
"""


def _field_summary(preview: Preview, name: str) -> str:
    field, values = preview.fields[name], preview.padded(name)
    padding = ""
    if isinstance(field, PaddedField):
        padding = f"{1 - preview.lengths(name).mean() / values.shape[-1]:.1%}"
    cells = (name, field.dtype or "string", list(values.shape), padding)
    return f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in cells)}</tr>\n"


def _row(preview: Preview, row: int, drawings: list[str]) -> str:
    audio, rate = preview.audio(row), preview.sample_rate
    facts = [f"<bdi>{_text(preview.cell(row, 'speaker'))}</bdi>", f"{len(audio) / rate:.2f} s"]
    facts += [
        f"{_text(name)} = <bdi>{_text(preview.batch.values[name][row])}</bdi>"
        for name, field in preview.fields.items()
        if not isinstance(field, PaddedField)
    ]
    if preview.batch.repeated[row]:
        facts.append("<mark>repeated: filler, or a stand-in for an unreadable clip</mark>")
    text = preview.cell(row, "text")
    return f"""<article>
<div class="top">
<div>
<h2><span>{row}</span> <bdi>{_text(preview.batch.ids[row])}</bdi></h2>
<ul>{"".join(f"<li>{fact}</li>" for fact in facts)}</ul>
</div>
<audio controls src="{sound(audio, rate)}"></audio>
</div>
{f'<p class="text" dir="auto">{_text(text)}</p>' if text else ""}
{"".join(drawings)}</article>
"""


def _drawings(preview: Preview, name: str, rows: int) -> Iterator[str]:
    """A padded field's picture for each row. They share one scale of time and of colour."""
    field = preview.stream.builder.tracks[name]
    values, lengths = preview.padded(name), preview.lengths(name)
    width = values.shape[-1]
    real = [values[row, ..., : lengths[row]] for row in range(rows)]
    captions = [f"<b>{_text(name)}</b> {length:,} of {width:,}" for length in lengths[:rows]]
    if isinstance(field, Tokens):
        for ids, caption in zip(real, captions, strict=True):
            cells = _tokens(ids.tolist(), preview.stream.vocabulary.symbols, width)
            yield f"<details><summary>{caption}</summary><ol>{cells}</ol></details>\n"
        return
    is_spectral = isinstance(field, Spectral)
    pictures = (
        _spectrograms(field, real)
        if isinstance(field, Spectral)
        else (outline(r.ravel()) for r in real)
    )
    for picture, row, caption in zip(pictures, real, captions, strict=True):
        unit = "frames" if is_spectral else "samples"
        yield (
            f"<figure><figcaption>{caption} {unit}, from {row.min():.3g} to {row.max():.3g}"
            f'</figcaption><div class="padding"><div style="width:{row.shape[-1] / width:.2%}">'
            f"{picture}</div></div></figure>\n"
        )


def _spectrograms(field: Spectral, rows: list[Floats]) -> Iterator[str]:
    if not isinstance(field.spectrum, MelSettings):
        # Plain magnitudes would show as black with a few specks.
        floor = max(max(row.max() for row in rows) * 10 ** (-_LINEAR_RANGE_DB / 20), 1e-12)
        rows = [np.log(np.maximum(row, floor)) for row in rows]
    low, high = min(row.min() for row in rows), max(row.max() for row in rows)
    return (f'<img alt="spectrogram" src="{heat_map(row, low, high)}">' for row in rows)


def _tokens(ids: list[int], symbols: list[str], width: int) -> str:
    cells = "".join(f"<li><bdi>{_text(symbols[id])}</bdi><small>{id}</small></li>" for id in ids)
    return cells + '<li class="padding"></li>' * (width - len(ids))


def _text(value: object) -> str:
    """What a corpus says stays text: markup is escaped, and control characters are spelt out."""
    spelt = (repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(value))
    return html.escape("".join(spelt))
