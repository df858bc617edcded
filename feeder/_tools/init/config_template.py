"""Chooses initial settings for a corpus, and writes them as a config with comments."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import AUDIO
from feeder._config.recipes import with_recipe
from feeder._corpus.index.index import CorpusIndex
from feeder._tools.init.silences import MAX_SPAN_SECONDS
from feeder._tools.lengths import TokenCounts, corpus_tokens
from feeder._wire.messages import IGNORE_INDEX

MAX_SECONDS = 30
SYMBOLS_FILE, SPEAKERS_FILE = "symbols.json", "speakers.json"

_RECIPE_RATE = 22_050
_CROP_SAMPLES = 8192  # HiFi-GAN's segment
_BATCH_ROWS, _MAX_BATCH_SECONDS = 32, 200  # about what fits on a 24 GB GPU with a TTS model
_MAX_BATCH_TOKENS = 16_384
_MIN_STEPS = 8
_DEV_FRACTION, _MAX_DEV_CLIPS = 0.05, 500


def too_long(index: CorpusIndex) -> NDArray[np.bool_]:
    return index.seconds > MAX_SECONDS


def keeps_transcripts(index: CorpusIndex) -> bool:
    """Transcripts are dropped if most of the recordings are too long to train on."""
    return bool(len(index.texts.data) and too_long(index).mean() <= 0.5)


@dataclass(frozen=True)
class ConfigTemplate:
    """Generates the config.toml that `feeder init` writes for a corpus."""

    name: str
    corpus: Mapping[str, object]
    """The corpus's TOML table, with paths as they will appear in the config."""
    index: CorpusIndex
    is_segmented: bool
    has_dev: bool = True
    recipe: str | None = None
    """A recipe that suits the corpus's format. It decides the fields and the batch size."""
    dev_recipe: str | None = None
    """A recipe that selects the corpus's own dev clips, so that no split is needed."""

    @property
    def uses_split(self) -> bool:
        return self.has_dev and not self.dev_recipe

    @property
    def has_text(self) -> bool:
        return self.is_text_only or (keeps_transcripts(self.index) and not self.is_prepared)

    @property
    def is_text_only(self) -> bool:
        return not (self.index.has_audio or self.index.arrays or self.recipe)

    @property
    def has_speakers(self) -> bool:
        return not self.tokens or any(self.index.speakers.names)

    @cached_property
    def tokens(self) -> TokenCounts | None:
        """What the batch budget counts, if that is not seconds."""
        return None if self.recipe or self.is_segmented else corpus_tokens(self.index)

    @property
    def is_prepared(self) -> bool:
        """Whether the streams serve what the corpus has stored, and compute nothing."""
        return (
            bool(self.recipe or self.tokens)
            or bool(self.index.own_arrays)
            or not self.index.has_audio
        )

    @property
    def uses_crops(self) -> bool:
        return not (self.has_text or self.is_segmented or self.is_prepared)

    def render(self, with_id_tables: bool) -> str:
        parts = [_HEADER_COMMENT, self._corpus_table()]
        if with_id_tables and self.has_text and self.has_speakers:
            parts.insert(1, _ID_TABLES_COMMENT)
        elif with_id_tables and (self.has_text or self.has_speakers):
            parts.insert(1, _SYMBOL_TABLE_COMMENT if self.has_text else _SPEAKER_TABLE_COMMENT)
        if self.uses_split:
            parts.append(self._split_table())
        parts.append(self._stream_table("train", with_id_tables))
        parts.append(self._stream_table("dev", with_id_tables) if self.has_dev else _NO_DEV_COMMENT)
        return "\n".join(parts)

    def notes(self) -> Iterator[str]:
        """Yields messages that explain the chosen settings to the user."""
        if self.dev_recipe:
            yield (
                f'The streams use the recipes "{self.recipe}" and "{self.dev_recipe}", which keep '
                "the corpus's own split."
            )
        elif self.recipe:
            yield f'The streams use the recipe "{self.recipe}", which suits this format.'
        elif self.is_text_only:
            yield "The corpus has only texts, so the streams serve their characters as tokens."
        elif self.is_prepared:
            names = ", ".join(self._common_arrays()) or "none"
            yield f"The streams serve the stored arrays: {names}."
        else:
            yield from self._audio_notes()
        if self.index.arrays and not self.is_prepared:
            names = ", ".join(self.index.arrays)
            yield f'The corpus also has arrays, which fields of kind "array" can serve: {names}.'
        if not self.has_dev:
            yield "The corpus has too few clips for a dev split, so there is only a train stream."

    def _audio_notes(self) -> Iterator[str]:
        has_transcripts = bool(len(self.index.texts.data))
        if self.uses_crops and not has_transcripts and not self.index.unread_text_files:
            yield "The corpus has no transcripts, so the streams serve crops of audio."
            if self.index.extras:
                yield (
                    "If an extra column is the transcript, remove the files written here, and run "
                    "the same command with --columns 'text=NAME'."
                )
        if long_clips := np.count_nonzero(too_long(self.index)):
            outcome = ""
            if self.has_text:
                outcome = ", so they are left out"
            elif has_transcripts:
                outcome = ", so the streams serve short random crops without transcripts"
            yield (
                f"{long_clips:,} of {len(self.index):,} clips last over {MAX_SECONDS} s{outcome}. "
                "To cut them at silences, remove the files written here, and run the same command "
                "with --segment."
            )

    def _corpus_table(self) -> str:
        lines = "".join(_setting_line(key, value, "") for key, value in self.corpus.items())
        return f"[corpora.{self.name}]\n{lines}"

    def _split_table(self) -> str:
        fraction = float(f"{min(_DEV_FRACTION, _MAX_DEV_CLIPS / len(self.index)):.1g}")
        comment = (
            "This fraction of the clips is for validation. Adding clips never moves old clips."
        )
        return "[split]\n" + _setting_line("dev_fraction", fraction, comment)

    def _stream_table(self, name: str, with_id_tables: bool) -> str:
        """Only the train stream gets comments."""
        settings: list[tuple[str, object, str]] = [("corpora", [self.name], "")]
        recipe = (name == "dev" and self.dev_recipe) or self.recipe
        if self.uses_split:
            settings.append(("split", name, ""))
        if recipe:
            settings.append(("recipe", recipe, "The recipe decides what a batch holds."))
        elif self.is_prepared:
            settings += self._array_settings()
        else:
            settings += self._text_settings() if self.has_text else self._audio_settings()
        if with_id_tables and self.has_text:
            settings.append(("symbols", SYMBOLS_FILE, ""))
        if with_id_tables and self.has_speakers:
            settings.append(("speakers", SPEAKERS_FILE, ""))
        comment = "This limits each rank's batch, including padding. Raise it to fill the GPU."
        if self.tokens:
            field = "tokens" if self.is_text_only else self.tokens.name
            settings.append(
                ("budget_field", field, "`batch_tokens` counts the length of this field.")
            )
            settings.append(("batch_tokens", _batch_tokens(self.tokens), comment))
        elif not recipe or not _sets_batch_size(recipe):
            settings.append(("batch_seconds", self._batch_seconds(), comment))
        if name == "train":
            lines = [_setting_line(*each) for each in (*settings, ("seed", 1, ""))]
        else:
            lines = [_setting_line(key, value, "") for key, value, _ in settings if key[0] != "#"]
        return f"[streams.{name}]\n" + "".join(lines)

    def _text_settings(self) -> Iterator[tuple[str, object, str]]:
        comment = "Each batch has tokens, mel and speaker. `feeder recipes` lists other recipes."
        yield "recipe", "tts", comment
        comment = (
            f"Clips are resampled to the mel's rate, which is {_RECIPE_RATE:,} Hz by default.\n"
            "# To change the mel, set a preset in each stream."
        )
        yield "# fields.mel.preset", "vocos", comment
        if too_long(self.index).any():
            yield "max_seconds", MAX_SECONDS, "Clips that are longer than this are left out."

    def _audio_settings(self) -> Iterator[tuple[str, object, str]]:
        mel: dict[str, object] = {"kind": "mel", "preset": "hifigan"}
        # At its own rate, a crop is read without resampling the whole recording.
        if (rate := self._audio_rate()) != _RECIPE_RATE:
            mel |= {"sample_rate": rate, "fmax": rate // 2}
        yield "fields.mel", mel, ""
        yield (
            "fields.wav",
            {"kind": "waveform"},
            "The waveform has the same sample rate as the mel.",
        )
        yield "fields.speaker", {"kind": "speaker"}, ""
        if self.uses_crops:
            comment = "Each epoch takes a new random segment of this many samples from each clip."
            yield "crop_samples", _CROP_SAMPLES, comment

    def _array_settings(self) -> Iterator[tuple[str, object, str]]:
        names = self._common_arrays()
        for name in names:
            array = self.index.arrays[name]
            shape = ", ".join(map(str, ("B", *array.inner_shape, "T")))
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml_value(name)
            field: dict[str, object] = {"kind": "array"}
            if self.tokens and array.dtype.kind in "iu" and name != AUDIO:
                field |= {"dtype": "int64"}  # for embeddings and losses
                field |= {"pad_value": IGNORE_INDEX} if name == "labels" else {}
            yield f"fields.{key}", field, f"This array has the shape [{shape}]."
        if "input_ids" in names and not self.index.arrays["input_ids"].inner_shape:
            if "attention_mask" not in names:
                yield "fields.attention_mask", {"kind": "mask"}, ""
            if "labels" not in names:
                comment = f"The labels are the ids, with {IGNORE_INDEX} on the padding."
                yield "fields.labels", {"kind": "labels"}, comment
        if self.is_text_only:
            yield "fields.tokens", {"kind": "tokens"}, "Each character of the text gets one id."
        if len(self.index.texts.data) and "text" not in self.index.arrays:
            yield "fields.text", {"kind": "column"}, ""
        if self.has_speakers and "speaker" not in self.index.arrays:
            yield "fields.speaker", {"kind": "speaker"}, ""

    def _common_arrays(self) -> list[str]:
        """Lists the arrays that every served clip has. A field for another would leave some out."""
        served = self.tokens.values > 0 if self.tokens else slice(None)
        return [name for name, each in self.index.arrays.items() if each.lengths[served].min() > 0]

    def _batch_seconds(self) -> int:
        """Chooses a budget that fits the longest clip, and gives a small corpus several steps."""
        seconds = self.index.seconds
        if self.uses_crops:
            seconds = np.minimum(seconds, _CROP_SAMPLES / self._audio_rate())
        if not self.is_prepared:
            seconds = seconds[seconds <= MAX_SECONDS]
        usual = min(
            _BATCH_ROWS * np.median(seconds), _MAX_BATCH_SECONDS, seconds.sum() / _MIN_STEPS
        )
        # Spans without text are served once the user adds it, so the longest span must fit too.
        span = MAX_SPAN_SECONDS if self.is_segmented else 0
        return math.ceil(max(float(f"{usual:.1g}"), seconds.max(), span))

    def _audio_rate(self) -> int:
        """The corpus's most common sample rate, within the usual range."""
        rates, counts = np.unique(self.index.sample_rates, return_counts=True)
        return min(max(int(rates[counts.argmax()]), 8000), 48_000)


def _batch_tokens(tokens: TokenCounts) -> int:
    """Chooses a power of two that fits the longest clip, and gives a small corpus several steps."""
    lengths = tokens.values[tokens.values > 0]
    usual = min(_BATCH_ROWS * np.median(lengths), _MAX_BATCH_TOKENS, lengths.sum() / _MIN_STEPS)
    return 1 << max(int(math.log2(max(usual, 1))), int(lengths.max() - 1).bit_length())


def _sets_batch_size(recipe: str) -> bool:
    settings = with_recipe({"recipe": recipe}, Path(), "The new config")
    return any(name in settings for name in ("batch_size", "batch_seconds", "batch_tokens"))


def _setting_line(key: str, value: object, comment: str) -> str:
    line = f"{key} = {_toml_value(value)}"
    return f"# {comment}\n{line}\n" if comment else f"{line}\n"


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{key} = {_toml_value(item)}" for key, item in value.items()) + " }"
        )
    # JSON writes these values as TOML does, except that it does not escape the DEL character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


_HEADER_COMMENT = """\
# This is a Feeder config. Relative paths start from the folder of this file.
# Run `feeder check` to check the data, `feeder show` to look at a batch, and `feeder serve` to
# start the daemon.
"""

_ID_TABLES_COMMENT = f"""\
# The id of a symbol or a speaker is its position in {SYMBOLS_FILE} or {SPEAKERS_FILE}. Keep both \
files
# with your checkpoints, and never reorder or remove entries after a model has trained on them.
# A clip with an unknown symbol or speaker is left out and reported, until you append that entry.
"""

_SYMBOL_TABLE_COMMENT = f"""\
# The id of a symbol is its position in {SYMBOLS_FILE}. Keep that file with your checkpoints, and
# never reorder or remove entries after a model has trained on them.
# A text with an unknown symbol is left out and reported, until you append that symbol to the file.
"""

_SPEAKER_TABLE_COMMENT = f"""\
# The id of a speaker is its position in {SPEAKERS_FILE}. Keep that file with your checkpoints, and
# never reorder or remove entries after a model has trained on them.
# A clip with an unknown speaker is left out and reported, until you append that name to the file.
"""

_NO_DEV_COMMENT = """\
# The corpus has too few clips for a dev split. When it has more, add `split = "train"` to
# [streams.train]. Then copy that table as [streams.dev], and set `split = "dev"` in the copy.
"""
