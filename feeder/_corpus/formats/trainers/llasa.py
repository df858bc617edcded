"""Reads Llasa's `<split>_input_ids.memmap`: int32 rows of one width, padded with the EOS id."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import ArrayRef, read_values
from feeder._codecs.numpy_files import scan_numpy_file
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, Shard, sharded_format
from feeder._corpus.parsing.splits import choose_splits
from feeder._io.source import BadDataError, open_source

_SUFFIX, _SHAPE_SUFFIX = "_input_ids.memmap", "_input_ids_shape.npy"
_DTYPE = "<i4"
_BLOCK_TOKENS = 1 << 22


def recognises(corpus: CorpusFiles) -> bool:
    return any(_memmaps(corpus))


def shards(corpus: CorpusFiles) -> Iterator[Shard]:
    found = [(path, parts, path.name.removesuffix(_SUFFIX)) for path, parts in _memmaps(corpus)]
    chosen = choose_splits(corpus, sorted({split for *_, split in found}))
    for path, parts, split in found:
        if split in chosen:
            names = parts if split == "train" else (*parts, split)
            shape_file = path.with_name(split + _SHAPE_SUFFIX)
            prefix = "".join(f"{name}/" for name in names)
            yield Shard((str(path), str(shape_file)), read_shard, (prefix, split))


def read_shard(corpus: CorpusFiles, path: str, shape_file: str, prefix: str, split: str) -> Entries:
    rows, width = _read_shape(path, shape_file)
    row_bytes, step = 4 * width, max(_BLOCK_TOKENS // width, 1)
    with closing(open_source(path)) as source:
        if source.size != rows * row_bytes:
            raise DataError(
                f"{path} has {source.size:,} bytes, but {shape_file} states an int32 array of "
                f"shape [{rows}, {width}], which takes {rows * row_bytes:,} bytes. Copy both "
                "files again."
            )
        pad_id = None
        for first in range(0, rows, step):
            data = source.read(first * row_bytes, min(step, rows - first) * row_bytes)
            block = np.frombuffer(data, _DTYPE).reshape(-1, width)
            repeats = _final_repeats(block)
            pad_id = _find_pad_id(block[:, -1], repeats) if pad_id is None else pad_id
            lengths = width - np.where(block[:, -1] == pad_id, repeats, 0)
            for row, (ids, length) in enumerate(zip(block, lengths.tolist(), strict=True), first):
                if not length:
                    yield SkippedClip(path, row + 1, "the row holds only padding")
                    continue
                checksum = zlib.crc32(ids[:length].data)
                ref = ArrayRef(path, _DTYPE, (length,), row * row_bytes, checksum=checksum)
                yield ClipEntry(
                    file=path,
                    line=row + 1,
                    id=f"{prefix}{row}",
                    extras={"split": split},
                    arrays={"input_ids": ref},
                )


def _memmaps(corpus: CorpusFiles) -> Iterator[tuple[Path, tuple[str, ...]]]:
    for folder in corpus.named_files():
        yield from ((folder.path / x, folder.parts) for x in folder.files if x.endswith(_SUFFIX))


def _read_shape(path: str, shape_file: str) -> tuple[int, int]:
    try:
        ref = scan_numpy_file(shape_file).arrays.get("")
        if ref and ref.is_integer and ref.shape == (2,):
            rows, width = read_values(ref).tolist()
            if width > 0:
                return rows, width
        cause = "it does not hold a number of rows and their width"
    except FileNotFoundError:
        cause = "it is missing"
    except BadDataError as error:
        cause = str(error)
    raise DataError(
        f"Cannot read the shape of {path} from {shape_file}: {cause}. Copy that file again, or "
        "write it with np.save(file, (rows, width))."
    )


def _final_repeats(block: NDArray[np.int32]) -> NDArray[np.int64]:
    """Counts how often each row's last id occurs at its end."""
    differs = block[:, ::-1] != block[:, -1:]
    repeats: NDArray[np.int64] = differs.argmax(axis=1)
    repeats[repeats == 0] = block.shape[1]
    return repeats


def _find_pad_id(last_ids: NDArray[np.int32], repeats: NDArray[np.int64]) -> int | None:
    """The file does not state it. A code may repeat too, but not once for each row on average."""
    ids, positions = np.unique(last_ids, return_inverse=True)
    totals = np.bincount(positions, repeats - 1)
    if np.count_nonzero(totals >= len(last_ids)) > 1:  # rows that were never written hold zeros
        totals[ids == 0] = 0
    return int(ids[totals.argmax()]) if totals.max() >= len(last_ids) else None


FORMAT = sharded_format("llasa", recognises, shards, ("split",))
