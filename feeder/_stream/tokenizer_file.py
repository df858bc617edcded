"""Loads a Hugging Face `tokenizer.json`, and encodes texts with the `tokenizers` library."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from feeder._core.errors import SettingsError
from feeder._features.examples import SpecialIds

_FILE_NAME = "tokenizer.json"
_MAX_IDS = 1 << 24  # The table has an entry for every id, so one wrong id could exhaust memory.
_TEXT_MARK = 2**32 - 1  # stands for a text's own ids while the post-processor is examined


class TokenizerFile:
    """A Hugging Face tokenizer with padding, truncation and dropout switched off.

    `path` is a `tokenizer.json` or its folder, and `place` names the stream in errors.
    """

    def __init__(self, path: Path, place: str) -> None:
        self.path = path / _FILE_NAME if path.is_dir() else path
        self._place = place
        try:
            import tokenizers
        except ImportError:
            raise SettingsError(
                f"{place}: `tokenizer` needs the `tokenizers` library. "
                'Run `pip install "speech-feeder[tokenizers]"`.'
            ) from None
        try:
            content = self.path.read_bytes()
            self._tokenizer = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # The library has no error class of its own.
            raise SettingsError(
                f"{place}: cannot load the tokenizer {self.path}: {error}. Set `tokenizer` to a "
                f"{_FILE_NAME} on this host, or to its folder. In transformers, "
                "`tokenizer.save_pretrained(folder)` writes that file."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if isinstance(model := self._tokenizer.model, tokenizers.models.BPE):
            model.dropout = None

        self.digest = hashlib.blake2b(content, digest_size=16).hexdigest()
        self.library_version: str = tokenizers.__version__
        self.special_ids = self._find_special_ids()
        self.symbols = self._list_symbols(self._tokenizer.get_vocab(with_added_tokens=True))

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids without `special_ids`. The library uses all cores for this."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _find_special_ids(self) -> SpecialIds:
        """Find what the post-processor puts around a text, so that each field can add it or not."""
        encoding = self._tokenizer.encode("", add_special_tokens=False)
        encoding.truncate(0)
        encoding.pad(1, pad_id=_TEXT_MARK)
        ids = self._tokenizer.post_process(encoding).ids
        if ids.count(_TEXT_MARK) != 1:
            raise SettingsError(
                f"{self._place}: the `post_processor` of {self.path} repeats or drops the text. "
                "Give its `single` template exactly one `$A`."
            )
        position = ids.index(_TEXT_MARK)
        return SpecialIds(tuple(ids[:position]), tuple(ids[position + 1 :]))

    def _list_symbols(self, vocabulary: Mapping[str, int]) -> list[str]:
        """Return a different name for each id, so that a name leads back to its id."""
        # The library's order changes from run to run, and two tokens may have the same id.
        names = {id: token for token, id in sorted(vocabulary.items())}
        last = max([*names, *self.special_ids.before, *self.special_ids.after], default=0)
        if last >= _MAX_IDS:
            raise SettingsError(
                f"{self._place}: {self.path} has the id {last:,}. Keep ids below {_MAX_IDS:,}."
            )

        def name_of_gap(id: int) -> str:
            name = f"<no token {id}>"
            while name in vocabulary:
                name = f"<{name}>"
            return name

        return [names[id] if id in names else name_of_gap(id) for id in range(last + 1)]
