"""Chooses first settings for a corpus, and words them as a commented config."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._config.recipes import with_recipe
from feeder._corpus.index.index import CorpusIndex
from feeder._tools.init.silences import MAX_SPAN_SECONDS

MAX_SECONDS = 30
SYMBOLS, SPEAKERS = "symbols.json", "speakers.json"

_RECIPE_RATE = 22_050
_CROP_SAMPLES = 8192  # HiFi-GAN's segment
_ROWS, _MAX_BATCH_SECONDS = 32, 200  # about what a 24 GB card takes of a TTS model
_FEWEST_STEPS = 8
_DEV_FRACTION, _MOST_DEV_CLIPS = 0.05, 500
_COMMENT_COLUMN = 22


def too_long(index: CorpusIndex) -> NDArray[np.bool_]:
    return index.seconds > MAX_SECONDS


def keeps_transcripts(index: CorpusIndex) -> bool:
    """Not if most belong to recordings that are too long to train on."""
    return bool(len(index.texts.data) and too_long(index).mean() <= 0.5)


@dataclass(frozen=True)
class Draft:
    name: str
    corpus: Mapping[str, object]
    """The corpus's table, with its paths as the config spells them."""
    index: CorpusIndex
    segmented: bool
    has_dev: bool = True
    recipe: str | None = None
    """One that suits the corpus's format. It then decides the fields and the batch size."""
    dev_recipe: str | None = None
    """One that picks the clips which the corpus itself holds out, so that nothing is split."""

    @property
    def splits(self) -> bool:
        return self.has_dev and not self.dev_recipe

    @property
    def has_text(self) -> bool:
        return keeps_transcripts(self.index) and not self.is_prepared

    @property
    def is_prepared(self) -> bool:
        """Whether the streams serve what the corpus has stored, and compute nothing."""
        return bool(self.recipe or self.index.arrays) or not self.index.has_audio

    @property
    def crops(self) -> bool:
        return not (self.has_text or self.segmented or self.is_prepared)

    def text(self, with_tables: bool) -> str:
        parts = [_HEADER, self._corpus_table()]
        if with_tables:
            parts.insert(1, _TABLES if self.has_text else _SPEAKER_TABLE)
        if self.splits:
            parts.append(self._split_table())
        parts.append(self._stream("train", with_tables))
        parts.append(self._stream("dev", with_tables) if self.has_dev else _NO_DEV)
        return "\n".join(parts)

    def notes(self) -> Iterator[str]:
        if self.dev_recipe:
            yield (
                f'The streams use the recipes "{self.recipe}" and "{self.dev_recipe}", which keep '
                "the corpus's own split."
            )
        elif self.recipe:
            yield f'The streams use the recipe "{self.recipe}", which suits this format.'
        elif self.is_prepared:
            names = ", ".join(self._common_arrays()) or "none"
            yield f"The streams serve the stored arrays: {names}."
        elif long := np.count_nonzero(too_long(self.index)):
            fate = "are left out" if self.has_text else "are served as short random crops"
            if len(self.index.texts.data) and not self.has_text:
                fate += ", without their transcripts"
            yield (
                f"Too long to train on: {long:,} of {len(self.index):,} recordings last over "
                f"{MAX_SECONDS} s, and {fate}. To cut them at silences, remove the files written "
                "here, and run the same command with --segment."
            )
        elif self.crops and not self.index.unread_text_files:
            yield "The corpus has no transcripts, so the streams serve crops of audio."
        if not self.has_dev:
            yield "The corpus has too few clips for a dev split, so there is only a train stream."

    def _corpus_table(self) -> str:
        lines = "".join(_setting(key, value, "") for key, value in self.corpus.items())
        return f"[corpora.{self.name}]\n{lines}"

    def _split_table(self) -> str:
        fraction = float(f"{min(_DEV_FRACTION, _MOST_DEV_CLIPS / len(self.index)):.1g}")
        remark = "by a hash of each clip's id, so new clips move no old one"
        return "[split]\n" + _setting("dev_fraction", fraction, remark)

    def _stream(self, name: str, with_tables: bool) -> str:
        """Only the train stream is explained."""
        settings: list[tuple[str, object, str]] = [("corpora", [self.name], "")]
        recipe = (name == "dev" and self.dev_recipe) or self.recipe
        if self.splits:
            settings.append(("split", name, ""))
        if recipe:
            settings.append(("recipe", recipe, "`feeder recipes` lists the others"))
        elif self.is_prepared:
            settings += self._array_settings()
        else:
            settings += self._text_settings() if self.has_text else self._audio_settings()
        if with_tables and self.has_text:
            settings.append(("symbols", SYMBOLS, ""))
        if with_tables:
            settings.append(("speakers", SPEAKERS, ""))
        remark = "rows x longest clip, for each rank; raise it to fill the GPU"
        if not recipe or not _has_budget(recipe):
            settings.append(("batch_seconds", self._batch_seconds(), remark))
        if name == "train":
            lines = [_setting(*each) for each in (*settings, ("seed", 1, ""))]
        else:
            lines = [_setting(key, value, "") for key, value, _ in settings if key[0] != "#"]
        return f"[streams.{name}]\n" + "".join(lines)

    def _text_settings(self) -> Iterator[tuple[str, object, str]]:
        yield "recipe", "tts", 'tokens, mel and speaker; "vits" gives tokens, spec, wav and speaker'
        rate = self._usual_rate()
        resampled = f", resampled from {rate:,}" if rate != _RECIPE_RATE else ""
        remark = f"in each stream; the default is {_RECIPE_RATE:,} Hz{resampled}"
        yield "# fields.mel.preset", "vocos", remark
        if too_long(self.index).any():
            yield "max_seconds", MAX_SECONDS, "longer clips are left out"

    def _audio_settings(self) -> Iterator[tuple[str, object, str]]:
        mel: dict[str, object] = {"kind": "mel", "preset": "hifigan"}
        # At its own rate, a crop is read without resampling the whole recording.
        if (rate := self._audio_rate()) != _RECIPE_RATE:
            mel |= {"sample_rate": rate, "fmax": rate // 2}
        yield "fields.mel", mel, ""
        yield "fields.wav", {"kind": "waveform"}, "at the mel's rate"
        yield "fields.speaker", {"kind": "speaker"}, ""
        if self.crops:
            yield "crop_samples", _CROP_SAMPLES, "a random window of each clip, new in each epoch"

    def _array_settings(self) -> Iterator[tuple[str, object, str]]:
        for name in self._common_arrays():
            array = self.index.arrays[name]
            shape = ", ".join(map(str, ("B", *array.inner_shape, "T")))
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name)
            yield f"fields.{key}", {"kind": "array"}, f"[{shape}]"
        if len(self.index.texts.data) and "text" not in self.index.arrays:
            yield "fields.text", {"kind": "column"}, ""
        if "speaker" not in self.index.arrays:
            yield "fields.speaker", {"kind": "speaker"}, ""

    def _common_arrays(self) -> list[str]:
        """A field for one that only some clips have would leave the others out."""
        return [name for name, array in self.index.arrays.items() if array.lengths.min() >= 0]

    def _batch_seconds(self) -> int:
        """Room for the longest clip; and a small corpus still gives several steps."""
        seconds = self.index.seconds
        if self.crops:
            seconds = np.minimum(seconds, _CROP_SAMPLES / self._audio_rate())
        if not self.is_prepared:
            seconds = seconds[seconds <= MAX_SECONDS]
        usual = min(_ROWS * np.median(seconds), _MAX_BATCH_SECONDS, seconds.sum() / _FEWEST_STEPS)
        span = MAX_SPAN_SECONDS if self.segmented else 0  # some join later, once they have text
        return math.ceil(max(float(f"{usual:.1g}"), seconds.max(), span))

    def _usual_rate(self) -> int:
        rates, counts = np.unique(self.index.sample_rates, return_counts=True)
        return int(rates[counts.argmax()])

    def _audio_rate(self) -> int:
        return min(max(self._usual_rate(), 8000), 48_000)


def _has_budget(recipe: str) -> bool:
    settings = with_recipe({"recipe": recipe}, Path(), "The new config")
    return "batch_size" in settings or "batch_seconds" in settings


def _setting(key: str, value: object, remark: str) -> str:
    line = f"{key} = {_toml(value)}"
    return f"{line:{_COMMENT_COLUMN}}  # {remark}\n" if remark else f"{line}\n"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    # JSON spells values as TOML does, but leaves one control character bare.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


_HEADER = """\
# Feeder's settings. `feeder check` reports on them, `feeder show` draws a batch, and
# `feeder serve` starts the daemon. Relative paths start from this file.
"""

_TABLES = f"""\
# An entry's id is its position in {SYMBOLS} or {SPEAKERS}: keep both with your checkpoints.
# The tables are closed. A clip with a symbol or a speaker that they lack is left out and reported,
# until you append the entry. Never reorder or remove entries once a model has trained on them.
"""

_SPEAKER_TABLE = f"""\
# A speaker's id is its position in {SPEAKERS}: keep that file with your checkpoints.
# The table is closed. A clip by a speaker that it lacks is left out and reported, until you append
# the name. Never reorder or remove entries once a model has trained on them.
"""

_NO_DEV = """\
# There are too few clips for a dev split. Once there are more, add `split = "train"` above, and
# copy that table as [streams.dev] with `split = "dev"`.
"""
