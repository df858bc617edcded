"""The default aligner: a CTC model from Hugging Face, and the mapping of symbols to its classes.

Torch is imported only when a model is created.
"""

import copy
import functools
import hashlib
import importlib
import unicodedata
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feeder._core.arrays import Audio, Floats, Ints, Mask
from feeder._core.errors import SettingsError
from feeder._core.user_code import model_load_lock
from feeder._dsp.alignment import find_unspoken
from feeder._dsp.arrays import to_float

_SHORTEST_SECONDS = 0.05  # The models' convolutions fail on less than 25 to 35 ms.
_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")
_WORD_PIECE = "\u2581"
_APOSTROPHES = str.maketrans("\u2019\u02bc", "''")
_LONGEST_PHONEME = 3  # code points

_loaded: "weakref.WeakValueDictionary[str, _CtcCheckpoint]" = weakref.WeakValueDictionary()


class CtcModel:
    """Runs a Hugging Face CTC model on audio, for aligning it with its text.

    An instance is for one thread, but all with the same `name` share the weights. `name` is a
    folder, or a name on the hub with an optional `@revision`.
    """

    def __init__(self, name: str) -> None:
        with model_load_lock:
            identity = model_identity(name)
            self._checkpoint = _loaded[identity] = _loaded.get(identity) or _CtcCheckpoint(name)
        # Some layers keep state between calls, so only the weights can be shared.
        network = self._checkpoint.network
        self._network = copy.deepcopy(network, {id(p): p for p in network.parameters()})
        self.sample_rate: int = self._checkpoint.extractor.sampling_rate

    def __call__(self, audio: Audio, symbols: Sequence[str]) -> tuple[Floats, Ints, int]:
        """Logits [steps, classes], each symbol's class or -1, and the blank's class."""
        import torch

        checkpoint = self._checkpoint
        classes = find_classes(symbols, checkpoint.vocabulary, checkpoint.delimiter)
        if len(audio) < _SHORTEST_SECONDS * self.sample_rate:
            raise ValueError(f"{len(audio) / self.sample_rate:.3f} s is too short to align")
        # Each worker has a core already, and other numbers of threads would round sums otherwise.
        torch.set_num_threads(1)
        inputs = checkpoint.extractor(
            to_float(audio), sampling_rate=self.sample_rate, return_tensors="pt"
        )
        with torch.inference_mode():
            logits = self._network(**inputs.to(self._network.device)).logits[0].cpu().numpy().copy()
        if checkpoint.delimiter is not None:
            _blank_outer_delimiters(logits, checkpoint.blank, checkpoint.delimiter)
        return logits, classes, checkpoint.blank


def model_identity(name: str) -> str:
    """Text that changes when the model does: its commit on the hub, or a hash of its folder.

    Torch is not imported. A model that is in the hub's cache is not looked up again, so it stays
    the same until the user fetches a newer one.
    """
    folder = Path(name)
    if not folder.is_dir():
        repository, commit = _resolve(name)
        return f"{repository}@{commit}"
    try:
        files = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES)
        return _hash_files(tuple((p, p.stat().st_size, p.stat().st_mtime_ns) for p in files))
    except OSError as error:
        raise _unusable_model(name, error) from error


class _CtcCheckpoint:
    """The loaded weights, feature extractor and vocabulary of a CTC model."""

    def __init__(self, name: str) -> None:
        torch, transformers = _import_extra("torch"), _import_extra("transformers")
        source, commit = (name, None) if Path(name).is_dir() else _resolve(name)
        transformers.logging.disable_progress_bar()
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # It warns of weights that only training uses.
        try:
            network, report = transformers.AutoModelForCTC.from_pretrained(
                source, revision=commit, output_loading_info=True, trust_remote_code=False
            )
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(
                source, revision=commit, trust_remote_code=False
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, revision=commit, do_phonemize=False, trust_remote_code=False
            )
        except Exception as error:  # Each file format, and each release, raises its own kinds.
            raise _unusable_model(name, error) from error
        finally:
            transformers.logging.set_verbosity(verbosity)
        if any("head" in key for key in report["missing_keys"]):
            raise _unusable_model(name, "it has no trained CTC layer")
        self.network = network.float().eval().to("cuda" if torch.cuda.is_available() else "cpu")
        self.blank: int = network.config.pad_token_id
        table = tokenizer.get_vocab()
        if sum(token.startswith(_WORD_PIECE) for token in table) > 1:
            raise _unusable_model(name, "its classes are pieces of words")
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        self.delimiter: int | None = table.get(str(delimiter), table.get(" "))
        unspoken = {self.blank, self.delimiter, *tokenizer.all_special_ids}
        self.vocabulary: dict[str, int] = {
            token: number
            for token, number in table.items()
            if number < network.config.vocab_size and number not in unspoken
        }


def _blank_outer_delimiters(logits: Floats, blank: int, delimiter: int) -> None:
    """Models may end the last word with a delimiter, for which the text has no token.

    Counting it as a blank keeps it from raising the loss of short clips above that of long ones.
    """
    spoken = ~np.isin(logits.argmax(axis=1), (blank, delimiter))
    inner = np.logical_or.accumulate(spoken) & np.logical_or.accumulate(spoken[::-1])[::-1]
    logits[~inner, blank] = np.maximum(logits[~inner, blank], logits[~inner, delimiter])
    logits[~inner, delimiter] = logits[~inner].min(axis=1)


def _resolve(name: str) -> tuple[str, str]:
    """The repository and the commit that a name on the hub stands for."""
    hub = _import_extra("huggingface_hub")
    repository, _, revision = name.partition("@")
    wanted = {"repo_id": repository, "filename": "config.json", "revision": revision or None}
    try:
        path = hub.try_to_load_from_cache(**wanted)
        if not isinstance(path, str):
            path = hub.hf_hub_download(**wanted)
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by release.
        raise _unusable_model(name, error) from error
    return repository, Path(path).parent.name


@functools.lru_cache(maxsize=16)
def _hash_files(files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, size, _ in files:
        digest.update(f"{path.name} {size}\n".encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]


def _import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(
            f'Aligning with a CTC model needs {module}. Run `pip install "speech-feeder[align]"`.'
        ) from error


def _unusable_model(name: str, cause: object) -> SettingsError:
    first_line = str(cause).strip().partition("\n")[0].rstrip(".")
    return SettingsError(
        f'Cannot align with "{name}": {first_line}. Name a CTC model of characters or phonemes: '
        'its folder, or a name on Hugging Face such as "facebook/wav2vec2-base-960h".'
    )


def find_classes(
    symbols: Sequence[str], vocabulary: Mapping[str, int], delimiter: int | None
) -> Ints:
    """The class of each symbol, or -1. `vocabulary` leaves out the blank and the delimiter."""
    classes = np.array([_look_up(symbol, vocabulary) for symbol in symbols], np.int64)
    pauses = find_unspoken(symbols)
    missing = ~pauses & (classes < 0) & ~_join_phonemes(symbols, vocabulary, classes)
    spoken = np.flatnonzero(~pauses)
    if 2 * missing.sum() > len(spoken):
        examples = sorted({symbols[i] for i in np.flatnonzero(missing).tolist()})[:8]
        raise ValueError(
            f"the aligner lacks most of the text's symbols, such as {' '.join(examples)}. "
            "Use a model of this language and kind of symbol, and write numbers as words"
        )
    for i, symbol in enumerate(symbols):
        in_word = 0 < i < len(symbols) - 1 and not (pauses[i - 1] or pauses[i + 1])
        if symbol.translate(_APOSTROPHES) == "'" and not in_word:
            classes[i] = -1  # It is a quotation mark.
    if delimiter is not None:
        # The model emits one delimiter between two words, whatever separates them.
        for before in np.flatnonzero(np.diff(spoken) > 1):
            between = range(spoken[before] + 1, spoken[before + 1])
            breaks = [i for i in between if classes[i] < 0 and _separates_words(symbols[i])]
            if breaks:
                classes[breaks[-1]] = delimiter
    return classes


def _look_up(symbol: str, vocabulary: Mapping[str, int]) -> int:
    spellings = [symbol, unicodedata.normalize("NFC", symbol).translate(_APOSTROPHES)]
    if len(spellings[1]) == 1 and symbol.isalpha():
        spellings.append(unicodedata.normalize("NFKD", symbol.casefold())[0])  # É -> e, ß -> s
    spellings.append(symbol.strip("\u02c8\u02cc012"))  # without IPA's or ARPAbet's stress
    for spelling in spellings:
        for cased in (spelling, spelling.upper(), spelling.lower()):
            if cased in vocabulary:
                return vocabulary[cased]
    return -1


def _join_phonemes(symbols: Sequence[str], vocabulary: Mapping[str, int], classes: Ints) -> Mask:
    """Where IPA comes by the code point, give a diphthong's or long vowel's class to its first.

    Returns which symbols are now part of such a phoneme.
    """
    joined = np.zeros(len(symbols), bool)
    for first in range(len(symbols)):
        for count in range(_LONGEST_PHONEME, 1, -1):
            parts = symbols[first : first + count]
            text = "".join(parts)
            fits = len(parts) == len(text) == count and not text.isascii() and text in vocabulary
            if fits and not joined[first]:
                classes[first : first + count] = [vocabulary[text]] + [-1] * (count - 1)
                joined[first : first + count] = True
    return joined


def _separates_words(symbol: str) -> bool:
    return len(symbol) == 1 and (
        symbol.isspace() or symbol in "|/" or unicodedata.category(symbol) == "Pd"
    )
