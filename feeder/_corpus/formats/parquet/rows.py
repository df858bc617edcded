"""Turns the rows of a Parquet or Arrow file into clip entries."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feeder._codecs.array_refs import ArrayRef
from feeder._codecs.audio import SUFFIXES, is_audio_name
from feeder._core.errors import DataError, SettingsError, StorageUnavailableError
from feeder._corpus.entry import ClipEntry, ColumnUse, Entries, SkippedClip
from feeder._corpus.formats.parquet import lists
from feeder._corpus.formats.parquet.cells import Cell
from feeder._corpus.formats.parquet.files import Batch, flatten, open_table
from feeder._corpus.parsing import ambiguous_columns, guess_columns
from feeder._corpus.parsing.clip_arrays import NOMINAL_HOP
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import stem
from feeder._corpus.parsing.infer_roles import holds_text_files, is_time_name
from feeder._corpus.parsing.json_records import entry_from_json, json_to_sample
from feeder._corpus.parsing.schema import IGNORED, ColumnSchema, parse_columns_setting, role_of
from feeder._corpus.settings import CorpusSettings
from feeder._io.compressed import UNCOMPRESSED, CompressedBlock
from feeder._io.source import BadDataError, open_source

_AUDIO_BYTES_NAMES = ("audio_data", "audio_bytes", "bytes", *(each[1:] for each in SUFFIXES))
_ID_NAMES = ("utt", "__key__")
# Beside a cell of audio, these describe the recording that it was cut from.
_SOURCE_ROLES = ("audio", "start", "end", "duration")
_SAMPLE_ROWS = 200


def read_rows(corpus: CorpusFiles, path: str, name: str, split: str) -> Entries:
    """Yields a file's clips. A row that has no id of its own is named after `name`."""
    try:
        with _bad_data_errors(), closing(open_source(path)) as source:
            table = open_table(source)
            layout = _Layout(table.schema, corpus.settings, path)
            batches = table.batches(layout.names, layout.audio_bytes)
            sample, failure = _first_batches(batches)
            if sample:
                rows = _RowReader(layout, sample, path, name, split, source.size)
                corpus.metadata.columns |= rows.column_uses()
                for batch in chain(sample, batches):
                    yield from rows.entries(batch)
            if failure:
                raise failure
    except BadDataError as error:
        yield SkippedClip(path, 0, f"the rest of the file cannot be read ({error})")


def lists_clips(settings: CorpusSettings, path: str) -> bool:
    """Tells whether a file has audio in its cells, or else both audio paths and texts."""
    try:
        with _bad_data_errors(), closing(open_source(path)) as source:
            layout = _Layout(open_table(source).schema, settings, path)
    except StorageUnavailableError:
        raise
    except (BadDataError, DataError, SettingsError):
        return False
    roles = ColumnSchema(layout.scalars, layout.renames).roles.keys()
    has_paths = bool(layout.audio_path) or "audio" in roles
    return bool(layout.audio_bytes or (has_paths and roles & {"text", "normalized_text"}))


def _first_batches(batches: Iterator[Batch]) -> tuple[list[Batch], BadDataError | None]:
    """Takes enough rows to tell what the columns hold, or those before any damage."""
    sample, rows = [], 0
    try:
        with _bad_data_errors():
            while rows < _SAMPLE_ROWS and (batch := next(batches, None)):
                sample.append(batch)
                rows += len(batch.cells)
    except BadDataError as error:
        return sample, error
    return sample, None


@contextmanager
def _bad_data_errors() -> Iterator[None]:
    """pyarrow reports damage in several ways, among them an `OSError` without a number."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise BadDataError(f"damaged: {' '.join(str(error).split())}") from None


class _Layout:
    """Sorts a file's columns into its audio, its arrays, and the cells that are kept as text."""

    def __init__(self, schema: Any, settings: CorpusSettings, path: str) -> None:
        self.setting = settings.columns
        ordered, self.renames = parse_columns_setting(settings.columns)
        if ordered:
            raise SettingsError(
                f'The columns of {path} have names, so `columns` takes pairs: ["text=caption"].'
            )
        types = {name: array.type for name, array in flatten(schema.empty_table()).items()}
        known = {name.lower() for name in (*types, *schema.names)}
        if unknown := self.renames.keys() - known:
            raise SettingsError(
                f'`columns` refers to "{min(unknown)}", which is not a column of {path}. It has: '
                f"{', '.join(types)}."
            )
        self.all_names = list(types)
        types = {name: kind for name, kind in types.items() if not self._is_ignored(name)}
        self.audio_bytes = self._find_audio(types, path)
        self.audio_path = None
        """The column with the name of each audio cell, or with the path of a row that has none."""
        if self.audio_bytes:
            parent = self.audio_bytes.removesuffix(".bytes")
            self.audio_path = f"{parent}.path" if f"{parent}.path" in types else None
        else:
            self.audio_path = next((name for name in types if self._is_audio(name, ".path")), None)
            if samples := next((name for name in types if self._is_audio(name, ".array")), None):
                raise DataError(
                    f"{path} holds audio as lists of numbers, in `{samples}`. Store it as audio "
                    'files: in `datasets`, call cast_column("audio", Audio()) before saving.'
                )
        self.arrays = {
            name: self.renamed(name) for name, kind in types.items() if lists.is_array(kind)
        }
        self.scalars = [
            name
            for name, kind in types.items()
            if name not in (*self.arrays, self.audio_path) and not _holds_bytes(kind)
        ]
        self.names = [*self.scalars, *self.arrays, *filter(None, [self.audio_path])]

    def renamed(self, name: str) -> str:
        return self.renames.get(name.lower(), name)

    def _is_ignored(self, name: str) -> bool:
        is_pandas_index = name.startswith("__index_level_") and name.lower() not in self.renames
        return is_pandas_index or IGNORED in map(self.renamed, (name, name.partition(".")[0]))

    def _is_audio(self, name: str, suffix: str) -> bool:
        return name.endswith(suffix) and role_of(self.renamed(name[: -len(suffix)])) == "audio"

    def _find_audio(self, types: dict[str, Any], path: str) -> str | None:
        """Finds the column with the bytes of audio files."""
        chosen = [old for old, new in self.renames.items() if role_of(new) == "audio"]
        binary = {
            name: name.removesuffix(".bytes").lower()
            for name, kind in types.items()
            if _is_binary(kind)
        }
        if chosen:
            return next((name for name in binary if {name.lower(), binary[name]} & {*chosen}), None)
        found = (
            [name for name, short in binary.items() if short == "audio"]
            or [
                name
                for name, short in binary.items()
                if role_of(self.renamed(short)) == "audio"
                or self.renamed(short) in _AUDIO_BYTES_NAMES
            ]
            or [name for name in binary if name.endswith(".bytes") and "image" not in binary[name]]
        )
        if len(found) > 1:
            raise DataError(
                f"{path} has several columns that may be the audio: {', '.join(found)}. "
                f'Choose one, as in columns = ["audio={binary[found[0]]}"].'
            )
        return found[0] if found else None


class _RowReader:
    """Converts the batches of one file, in order."""

    def __init__(
        self, layout: _Layout, sample: list[Batch], path: str, name: str, split: str, size: int
    ) -> None:
        self._layout = layout
        self._path = path
        self._name = name
        self._split = split
        first = {
            name: pa.concat_arrays([batch.columns[name] for batch in sample])
            for name in layout.arrays
        }
        self._lists = {name: lists.ListReader(column) for name, column in first.items()}
        self._schema = self._make_schema(sample)
        self._row = 0
        self._last_offset = -1
        self._next_position = size  # for decompressed bytes, after those of the file itself

    def entries(self, batch: Batch) -> Entries:
        layout, count = self._layout, len(batch.cells)
        columns = [_values(batch.columns[name]) for name in layout.scalars]
        paths = (
            batch.columns[layout.audio_path].to_pylist() if layout.audio_path else [None] * count
        )
        arrays = {
            new: self._lists[old].refs(batch.columns[old]) for old, new in layout.arrays.items()
        }
        for at, (cell, path, *values) in enumerate(zip(batch.cells, paths, *columns, strict=True)):
            self._row += 1
            entry = self._entry(cell, path or "", values)
            if isinstance(entry, ClipEntry):
                entry = _with_arrays(entry, {name: refs[at] for name, refs in arrays.items()})
            yield entry

    def _make_schema(self, batches: Sequence[Batch]) -> ColumnSchema:
        """The first column of the schema stands for the audio, unless a column lists paths."""
        layout = self._layout
        sample = {
            name: [
                json_to_sample(value)
                for batch in batches
                for value in _values(batch.columns[name][:_SAMPLE_ROWS])
            ]
            for name in layout.scalars
        }
        renames = dict(layout.renames)
        roles = ColumnSchema(layout.scalars, renames).roles
        if "id" not in roles:
            renames = dict.fromkeys(_ID_NAMES, "id") | renames
        has_cells = bool(layout.audio_bytes or layout.audio_path)
        # A table of tokens often keeps the names of the recordings, which need not be there.
        self._lists_paths = not has_cells and "audio" in roles
        if self._lists_paths and layout.arrays:
            name = layout.scalars[roles["audio"]]
            self._lists_paths = name.lower() in renames or name.lower().startswith("audio")
        if not (has_cells or self._lists_paths or layout.arrays or "text" in roles):
            raise DataError(
                f"{self._path} has no column of audio, text or numbers in lists. It has: "
                f'{", ".join(sample)}. Name the audio, as in columns = ["audio=recording"].'
            )
        self._has_audio = has_cells or self._lists_paths
        if self._has_audio and not layout.renames:
            ambiguous_columns.check_text_is_named(sample, self._path)
        extras = guess_columns.find_flag_columns(sample)
        if not self._lists_paths:
            extras |= {x for x in layout.scalars if role_of(x) in _SOURCE_ROLES or is_time_name(x)}
            extras |= {x for x in sample if not role_of(x) and holds_text_files(sample[x])}
            renames["\0"] = "audio"
        columns = {IGNORED if self._lists_paths else "\0": [], **sample}
        schema = ColumnSchema(list(columns), renames, extras, list(columns.values()))
        if self._has_audio:
            ambiguous_columns.check_roles(schema, columns, layout.setting, self._path)
        paths = list(columns.values())[schema.roles["audio"]]
        self._has_distinct_files = len(set(paths)) == len(paths)
        return schema

    def column_uses(self) -> dict[str, ColumnUse]:
        layout = self._layout
        roles = dict.fromkeys(layout.all_names, "ignored") | dict.fromkeys(layout.arrays, "array")
        roles |= {name: "audio" for name in (layout.audio_bytes, layout.audio_path) if name}
        return {name: ColumnUse(role) for name, role in roles.items()} | self._schema.uses()

    def _entry(self, cell: Cell | None, path: str, values: list[object]) -> ClipEntry | SkippedClip:
        if cell and not cell.size and path:
            cell = None
        audio = self._path if cell or not self._has_audio else path
        if not audio and not self._lists_paths:
            return SkippedClip(self._path, self._row, "the row has no audio")
        entry = entry_from_json(self._schema, [audio, *values], self._path, self._row)
        if isinstance(entry, SkippedClip):
            return entry
        # The index names parts of files. Inferred times may turn out to describe a whole file.
        is_part = entry.start is not None or entry.channel >= 0
        is_certain = entry.start is not None and "start" not in self._schema.inferred
        if not entry.id and not is_certain and (self._has_distinct_files or not is_part):
            file_name = (entry.audio if self._lists_paths else path).replace("\\", "/")
            file_name = file_name.rpartition("/")[2]
            entry.id = stem(file_name) if is_audio_name(file_name) else file_name
        if not entry.id and not self._lists_paths:
            entry.id = f"{self._name}/{self._row - 1}"
        if self._split:
            entry.extras.setdefault("split", self._split)
        if not self._has_audio:
            entry.audio = ""
            if not self._layout.arrays:  # A text's characters count like an array's frames.
                entry.samples = NOMINAL_HOP * len(entry.text)
        if cell is None:
            return entry
        if isinstance(cell.header, str):
            return SkippedClip(self._path, self._row, f"{cell.header}: {entry.id}")
        entry.audio, entry.header = self._path, cell.header
        entry.block, offset = self._place(cell)
        entry.member = offset, cell.size
        return entry

    def _place(self, cell: Cell) -> tuple[CompressedBlock | None, int]:
        """Gives the cell a position that no other row has, or it would count as a duplicate.

        A dictionary stores equal cells only once, but the clips must not depend on the encoding.
        """
        block, offset = cell.block, cell.offset
        if block is None:
            if offset > self._last_offset:
                self._last_offset = offset
                return None, offset
            block, offset = CompressedBlock(UNCOMPRESSED, offset, cell.size, 0, cell.size), 0
        start = self._next_position
        self._next_position += offset + cell.size
        return block._replace(start=start), start + offset


def _with_arrays(
    entry: ClipEntry, arrays: dict[str, ArrayRef | str | None]
) -> ClipEntry | SkippedClip:
    entry.arrays = {}
    for name, ref in arrays.items():
        if isinstance(ref, str):
            return SkippedClip(entry.file, entry.line, f"its array `{name}` {ref}")
        if ref is not None:
            entry.arrays[name] = ref
    return entry


def _values(array: Any) -> list[object]:
    """A column's cells as the values that JSON would give."""
    kind = array.type
    if pa.types.is_float32(kind):  # Through text, 3.1 stays 3.1 and does not become 3.0999999.
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        array = array.cast(pa.string())
    values: list[object] = array.to_pylist()
    is_plain = not (kind.num_fields or pa.types.is_dictionary(kind) or kind == pa.float16())
    return values if is_plain else json.loads(json.dumps(values, default=_to_json))


def _to_json(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _is_binary(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind) in ("binary", "large_binary", "binary_view")


def _holds_bytes(kind: Any) -> bool:
    children = (kind.field(at).type for at in range(kind.num_fields))
    is_bytes = _is_binary(kind) or pa.types.is_fixed_size_binary(kind)
    return is_bytes or any(map(_holds_bytes, children))
