import json
import logging
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.formats import parquet
from feeder._io import compressed, disk_cache, source
from tests.corpus.files import (
    assert_holds,
    assert_skips,
    chirp,
    clips,
    encoded,
    noise,
    write,
    write_clips,
)
from tests.support.docs import section
from tests.support.streams import from_toml, ids


def samples(number, frames=20_000):
    """Noise, with stretches that repeat, so that Snappy writes every kind of element."""
    values = noise(str(number), frames + 997 * (number % 7))
    values[1000:3000] = np.tile(values[:50], 40)
    values[4000:4400] = 0
    values[-4000:] = values[200:4200]
    values[5000:9000:2] = 7
    return values


def audio_column(cells, kind="binary"):
    cells = [cell if cell is None or isinstance(cell, dict) else {"bytes": cell} for cell in cells]
    return pa.array(cells, pa.struct([("bytes", kind), ("path", pa.string())]))


def table(numbers, frames=20_000, **columns):
    return pa.table(
        {
            "audio": audio_column(encoded(samples(n, frames)) for n in numbers),
            "id": [f"clip{n}" for n in numbers],
            "text": [f"Text {n}." for n in numbers],
            **columns,
        }
    )


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = pa.table(content)
    if path.suffix != ".arrow":
        pq.write_table(content, path, **options)
        return path
    new = pa.ipc.new_file if options.pop("as_file", False) else pa.ipc.new_stream
    with new(path, content.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(content, max_chunksize=5)
    return path


@pytest.fixture(autouse=True)
def _own_disk_cache(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_current", disk_cache.DiskCache(cache))


@pytest.fixture
def bytes_read(monkeypatch):
    """The sizes of all reads from tables, which leaves out those from the disk cache."""
    sizes = []
    read, read_into = source.FileSource.read, source.FileSource.read_into

    def counted_read(self, offset, count):
        data = read(self, offset, count)
        sizes.append(len(data) * self._path.endswith((".parquet", ".arrow")))
        return data

    def counted_read_into(self, array, offset):
        sizes.append(array.nbytes * self._path.endswith((".parquet", ".arrow")))
        read_into(self, array, offset)

    monkeypatch.setattr(source.FileSource, "read", counted_read)
    monkeypatch.setattr(source.FileSource, "read_into", counted_read_into)
    return sizes


ENCODINGS = {
    "dictionary": {},
    "full-dictionary": {"dictionary_pagesize_limit": 100_000, "write_batch_size": 3},
    **{
        name: {"use_dictionary": False, "column_encoding": {"audio.bytes": name}}
        for name in ("PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY")
    },
}
# pyarrow 14, the lowest version that Feeder allows, cannot write checksums.
CHECKSUMS = {} if pa.__version__.startswith("14.") else {"write_page_checksum": True}
SIZES = [
    {},
    {"row_group_size": 7, "write_page_index": True, **CHECKSUMS},
    {"data_page_size": 1, "write_batch_size": 1},
]


def assert_reads_any_layout(path, index_of, bytes_read, kind="binary", **options):
    numbers = [0, 1, None, 2, 1, 3, None, None, *range(4, 14)]
    cells = [None if n is None else encoded(samples(n)) for n in numbers]
    cells[6] = {"bytes": None}
    save(path, {"before": [[1.5]] * 18, "audio": audio_column(cells, kind)}, **options)
    index = index_of(path)
    assert_skips(index, *((line, "no audio") for line in (3, 7, 8)))
    bytes_read.clear()
    kept = [n for n in numbers if n is not None]
    assert len(index) == len(kept)
    for row in np.random.default_rng(0).permutation(len(kept)):
        np.testing.assert_array_equal(index.read(row), samples(kept[row]))
    assert 0 < sum(bytes_read) < 3 * sum(len(cell) for cell in cells if isinstance(cell, bytes))
    np.testing.assert_array_equal(index.read(5, 10_000, 10_100), samples(kept[5])[10_000:10_100])


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
def test_parquet_is_read_whatever_wrote_it(tmp_path, index_of, bytes_read, compression, encoding):
    for number, (version, sizes) in enumerate(product(["1.0", "2.0"], SIZES)):
        assert_reads_any_layout(
            tmp_path / f"{number}.parquet",
            index_of,
            bytes_read,
            "large_binary" if number % 2 else "binary",
            **(ENCODINGS[encoding] | sizes),
            compression=compression,
            data_page_version=version,
            **({"compression_level": 1} if compression in ("gzip", "brotli") else {}),
        )


@pytest.mark.parametrize("kind", ["binary", "large_binary"])
@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow_is_read_whatever_wrote_it(
    tmp_path, index_of, bytes_read, kind, as_file, compression
):
    options = {"as_file": as_file, "compression": compression}
    assert_reads_any_layout(tmp_path / "a.arrow", index_of, bytes_read, kind, **options)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columns_of_any_type_may_come_before_the_audio(tmp_path, index_of, name):
    columns = {
        "nothing": pa.nulls(2),
        "accent": pa.array(["us", "uk"]).dictionary_encode(),
        "words": [["a", "b"], []],
        "notes": [{"score": 3.5, "picture": b"\x89PNG"}, None],
        "dnsmos": pa.array([3.1, None], pa.float32()),
        "clean": [True, False],
        "day": pa.array([0, 1], pa.date32()),
        "speaker_id": [7, 8],
        "duration": [9.0, 9.5],
        "begin_time": [400.0, 500.0],
        "path": ["/elsewhere/a.wav", "/elsewhere/b.wav"],
    }
    base = table([0, 1])
    index = index_of(
        save(tmp_path / name, columns | dict(zip(base.column_names, base, strict=True)))
    )
    assert_holds(index, samples(0), samples(1))
    assert clips(index) == [("clip0", "7", "Text 0."), ("clip1", "8", "Text 1.")]
    assert {name: list(column) for name, column in index.extras.items()} == {
        "accent": ["us", "uk"],
        "words": ['["a", "b"]', "[]"],
        "notes.score": ["3.5", ""],
        "dnsmos": ["3.1", ""],
        "clean": ["true", "false"],
        "day": ["1970-01-01", "1970-01-02"],
        "duration": ["9", "9.5"],
        "begin_time": ["400", "500"],
        "path": ["/elsewhere/a.wav", "/elsewhere/b.wav"],
    }


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_compressed_audio_in_a_required_column(tmp_path, index_of, compression):
    formats = [("FLAC", None), ("MP3", None), ("OGG", "OPUS"), ("OGG", "VORBIS")]
    files = [encoded(chirp(1 + n / 4), *format) for n, format in enumerate(formats)]
    for n, content in enumerate(files):
        write(tmp_path / "loose" / f"{n}.wav", content)
    schema = pa.schema([pa.field("audio_data", pa.binary(), nullable=False)])
    path = save(tmp_path / "a.parquet", pa.table([files], schema=schema), compression=compression)
    loose = index_of(tmp_path / "loose")
    assert_holds(index_of(path), *map(loose.read, range(4)))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_indexing_reads_little_of_uncompressed_audio(tmp_path, index_of, bytes_read, name):
    options = {"compression": "none"} if name.endswith(".parquet") else {}
    path = save(tmp_path / name, table(range(20), 100_000), **options)
    assert len(index_of(path)) == 20
    assert sum(bytes_read) < 0.05 * path.stat().st_size


def test_snappy_is_read_by_range_unless_the_clips_are_tiny(tmp_path, index_of, bytes_read, cache):
    for frames, count, is_cached in ((100_000, 30, False), (2000, 200, True)):
        cells = [encoded(noise(str(n), frames)) for n in range(count)]
        index = index_of(save(tmp_path / f"{frames}.parquet", {"audio": cells}))
        bytes_read.clear()
        assert_holds(index, *(noise(str(n), frames) for n in range(count)))
        assert sum(bytes_read) < 1.25 * sum(map(len, cells))
        assert (cache / "data-v1").exists() == is_cached


def test_snappy_whose_blocks_depend_on_each_other(tmp_path, index_of):
    """The page is replaced by one of equal length in which the second block copies the first."""
    first, second = noise("a", 40_000), noise("b", 40_000)
    second[100:132] = first[100:132]
    cells = [encoded(first), encoded(second)]
    path = save(tmp_path / "a.parquet", {"audio": cells}, write_statistics=False)
    page = b"".join(len(cell).to_bytes(4, "little") + cell for cell in cells)
    content, old = path.read_bytes(), pa.compress(page, "snappy", asbytes=True)
    at, distance = page.rindex(first[100:132].tobytes()), len(cells[0]) + 4

    def literal(data):
        return b"\xf8" + (len(data) - 1).to_bytes(3, "little") + data

    copy = b"\xff" + distance.to_bytes(4, "little")
    new = old[:3] + literal(page[:at]) + copy
    rest = page[at + 64 :]
    single_bytes = len(old) - len(new) - len(literal(rest))
    new += b"".join(bytes([0, byte]) for byte in rest[:single_bytes]) + literal(rest[single_bytes:])
    path.write_bytes(content.replace(old, new))
    assert len(new) == len(old) and path.read_bytes() != content  # noqa: PT018
    assert pq.read_table(path)["audio"].to_pylist() == cells
    assert_holds(index_of(path), first, second)


def test_snappy_decoder_agrees_with_the_reference_and_stays_in_bounds():
    generator, decode = np.random.default_rng(0), compressed.load_snappy()
    data = samples(3).tobytes() + b"ab" * 300 + bytes(generator.integers(0, 3, 9000, np.uint8))
    stream = np.frombuffer(pa.compress(data, "snappy", asbytes=True)[3:], np.uint8).copy()
    for size in [*generator.integers(0, len(data), 200).tolist(), len(data)]:
        out = np.full(size + 32, 255, np.uint8)
        used, _ = decode(stream, out[:size])
        assert out.tobytes() == data[:size] + b"\xff" * 32
        assert decode(stream[:used], out[:size])[0] == used
        assert decode(stream[: used - 1], out[:size])[0] == -1
        damaged = stream.copy()
        damaged[generator.integers(0, len(stream), 50)] = generator.integers(0, 256, 50)
        decode(damaged, out[:size])
        assert (out[size:] == 255).all()


def test_a_cache_that_is_too_small_gives_the_same_audio_and_a_warning(
    tmp_path, index_of, cache, monkeypatch, caplog
):
    monkeypatch.setattr(disk_cache, "_current", disk_cache.DiskCache(cache, 400_000))
    compressed._warn_cache_is_full.cache_clear()
    path = save(tmp_path / "a.parquet", table(range(24)), compression="zstd", row_group_size=6)
    assert_holds(index_of(path), *map(samples, range(24)))
    assert sum(file.stat().st_size for file in cache.glob("data-v1/*/*")) <= 400_000
    assert "data_cache_mb" in caplog.text


def test_a_rewritten_file_does_not_get_the_cached_pages(tmp_path, index_of):
    for numbers in (range(6), range(7, 13)):
        path = save(tmp_path / "a.parquet", table(numbers), compression="zstd")
        assert_holds(index_of(path, verify=True), *map(samples, numbers))


def test_audio_that_is_only_a_path(tmp_path, index_of):
    write_clips(tmp_path, "wavs/a.wav", "wavs/b.flac")
    cells = [
        {"path": "wavs/a.wav"},
        {"bytes": encoded(noise("c")), "path": "c.wav"},
        {"path": "wavs/b.flac", "bytes": b""},
        {"path": "wavs/gone.wav"},
        encoded(noise("d")),
    ]
    save(tmp_path / "data/train-00000-of-00001.parquet", {"audio": audio_column(cells)})
    index = index_of(tmp_path)
    assert_holds(index, "a", "c", "b", "d")
    assert list(index.ids) == ["a", "c", "b", "data/train-00000-of-00001/4"]
    assert_skips(index, (4, "not found"))


def test_f5_table_with_another_machines_paths(tmp_path, index_of):
    write_clips(tmp_path, "wavs/a.wav", "wavs/b.wav")
    write(tmp_path / "vocab.txt", " \na\nb\n")
    write(tmp_path / "duration.json", '{"duration": [0.1, 0.1]}')
    columns = {"text": ["Go.", "Stop."], "duration": [0.1, 0.1]}
    save(tmp_path / "raw.arrow", {"audio_path": ["/old/wavs/a.wav", "/old/wavs/b.wav"]} | columns)
    index = index_of(tmp_path, audio_root=str(tmp_path))
    assert clips(index) == [("a", "", "Go."), ("b", "", "Stop.")]
    assert_holds(index, "a", "b")


@pytest.mark.parametrize("listed", ["/old/exp/train/parquet/", "train/parquet/", ""])
def test_cosyvoice_lists(tmp_path, index_of, listed):
    folder = tmp_path / "train/parquet"
    for n in range(3):
        row = {"utt": f"u{n}", "wav": "/gone.wav", "audio_data": encoded(samples(n)), "spk": "bo"}
        save(folder / f"parquet_{n:09}.tar", pa.Table.from_pylist([row | {"text": "Go."}]))
    lines = "".join(f"{listed}parquet_{n:09}.tar\r\n" for n in (2, 0))
    paths = [write(folder / "data.list", lines), folder, tmp_path]
    for path in [*paths, write(tmp_path / "train.data.list", lines)] if listed else paths:
        index = index_of(path)
        assert clips(index) == [("u2", "bo", "Go."), ("u0", "bo", "Go.")]
        assert_holds(index, samples(2), samples(0))


SPLITS = {
    "in file names": "data/{}-00000-of-00001.parquet",
    "in folders": "clean/{}/0000.parquet",
    "in folders of files called train": "{}/train-00000-of-00001.parquet",
    "as whole names": "{}.parquet",
    "saved to disk": "{}/data-00000-of-00001.arrow",
}


@pytest.mark.parametrize("layout", SPLITS.values(), ids=list(SPLITS))
def test_only_training_splits_are_used_unless_others_are_named(tmp_path, index_of, layout, caplog):
    for n, split in enumerate(["dev.clean", "test", "train.100", "train.360", "validation"]):
        save(tmp_path / layout.format(split), table([n]))
    with caplog.at_level(logging.WARNING):
        assert list(index_of(tmp_path).ids) == ["clip2", "clip3"]
    assert "not dev.clean, test, validation" in caplog.text
    assert list(index_of(tmp_path, split="test").ids) == ["clip1"]
    both = index_of(tmp_path, split=("dev*", "validation"))
    assert list(both.extras["split"]) == ["dev.clean", "validation"]
    assert list(index_of(tmp_path / layout.format("test")).ids) == ["clip1"]
    with pytest.raises(SettingsError, match=r'no split "dev". It has: dev.clean, test, train'):
        index_of(tmp_path, split="dev")


def test_the_docs_example(tmp_path):
    for n, split in enumerate(["dev.clean", "train.clean.100"]):
        save(tmp_path / f"libritts_r/data/{split}/0000.parquet", table([n]))
    (example,) = section("reference/corpora.md", "Parquet and Arrow", "toml")
    for name in ("train", "dev"):
        example += f"[streams.{name}]\nrecipe = 'tts'\ncorpora = ['{name}']\n"
    found = {name: ids(stream) for name, stream in from_toml(example, tmp_path).latest.items()}
    assert found == {"train": ["clip1"], "dev": ["clip0"]}


def test_a_dataset_without_a_training_split_asks_for_one(tmp_path, index_of):
    for n, split in enumerate(["dev", "test"]):
        save(tmp_path / f"{split}.parquet", table([n]))
    with pytest.raises(DataError, match="no split for training, only dev, test"):
        index_of(tmp_path)


def test_save_to_disk_uses_only_the_files_of_its_state(tmp_path, index_of):
    names = ["data-00000-of-00002", "data-00001-of-00002", "data-00000-of-00001", "cache-1f"]
    for n, name in enumerate(names):
        save(tmp_path / f"{name}.arrow", table([n]))
    files = [{"filename": f"{name}.arrow"} for name in [*names[:2], "lost"]]
    write(tmp_path / "state.json", json.dumps({"_data_files": files}, indent=2))
    index = index_of(tmp_path)
    assert list(index.ids) == ["clip0", "clip1"]
    assert [each.file for each in index.skipped] == [str(tmp_path / "lost.arrow")]


def test_a_table_of_notes_does_not_change_a_corpus_format(tmp_path, index_of):
    write_clips(tmp_path, "a.wav", "b.wav")
    save(tmp_path / "scores.parquet", {"path": ["a.wav"], "score": [3.0]})
    assert index_of(tmp_path).format == "folder"
    save(tmp_path / "scores.parquet", {"path": ["a.wav"], "text": ["Go."]})
    assert clips(index_of(tmp_path, verify=True)) == [("a", "", "Go.")]
    write(tmp_path / "metadata.csv", "file_name,text\nb.wav,Stop.\n")
    assert index_of(tmp_path, verify=True).format == "list"


def test_columns_choose_the_audio_and_the_text(tmp_path, index_of):
    columns = {
        "clean": audio_column([encoded(samples(0))]),
        "noisy": audio_column([encoded(samples(1))]),
        "json": [{"words": "Go on, please."}],
    }
    path = save(tmp_path / "a.parquet", columns)
    with pytest.raises(DataError, match='"audio=clean"'):
        index_of(path)
    with pytest.raises(DataError, match=r'"text=json\.words"'):
        index_of(save(tmp_path / "b.parquet", {"audio": columns["clean"], "json": columns["json"]}))
    with pytest.raises(SettingsError, match='"nosy", which is not a column'):
        index_of(path, columns=("audio=nosy",))
    index = index_of(path, columns=("audio=noisy", "text=json.words"))
    assert clips(index) == [("a/0", "", "Go on, please.")]
    assert_holds(index, samples(1))


def test_a_bad_cell_costs_only_its_row(tmp_path, index_of):
    good = encoded(samples(0))
    path = save(tmp_path / "a.parquet", {"audio": [b"hello, world", good[:5000], b"", good]})
    index = index_of(path)
    assert_holds(index, samples(0))
    assert_skips(index, (1, "not audio"), (2, "truncated"), (3, "empty file"))


@pytest.mark.parametrize(
    ("name", "damage", "cause", "kept"),
    [
        ("b.parquet", lambda data: data[: len(data) // 2], "truncated", 0),
        ("b.parquet", lambda data: b"", "neither Parquet nor Arrow", 0),
        ("b.parquet", lambda data: b"version https://git-lfs.github.com/spec", "git lfs pull", 0),
        ("b.parquet", lambda data: data[:-400] + bytes(392) + data[-8:], "damaged", 0),
        ("b.parquet", lambda data: data[:4] + b"\xff" * 20 + data[24:], "cannot be read", 0),
        ("b.arrow", lambda data: data[: len(data) * 3 // 4], "truncated", 5),
    ],
)
def test_a_damaged_file_is_reported(tmp_path, index_of, name, damage, cause, kept):
    save(tmp_path / "a.parquet", table([99]))
    path = save(tmp_path / name, table(range(10)))
    path.write_bytes(damage(path.read_bytes()))
    index = index_of(tmp_path)
    assert_holds(index, samples(99), *map(samples, range(kept)))
    assert_skips(index, (0, cause))
    assert index.skipped[0].file == str(path)


def test_damage_after_indexing_names_the_file(tmp_path, index_of):
    path = save(tmp_path / "a.parquet", table(range(6)), compression="zstd")
    index = index_of(path)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(DataError, match=r"a\.parquet: damaged compressed data"):
        index.read(3)


def test_without_pyarrow_the_error_says_what_to_install(tmp_path, index_of, monkeypatch):
    save(tmp_path / "a.parquet", table([0]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"pip install 'speech-feeder\[parquet\]'"):
        index_of(tmp_path)


def test_reading_an_indexed_corpus_does_not_load_pyarrow(tmp_path, index_of, cache):
    for n, compression in enumerate(["snappy", "zstd"]):
        save(tmp_path / f"{n}.parquet", table([n]), compression=compression)
    index = index_of(tmp_path)
    code = f"""
import sys
from pathlib import Path
import feeder._server.handler
from feeder._corpus.index.cache import CorpusSettings, open_snapshot
settings = CorpusSettings(path={str(tmp_path)!r})
index = open_snapshot(settings, Path({str(cache)!r}), {index.digest!r})
print(len(index.read(0)), len(index.read(1)), "pyarrow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == [str(len(samples(0))), str(len(samples(1))), "False"]


@pytest.mark.parametrize(
    "name",
    [
        "hf-parquet-libritts-r",
        "hf-parquet-mls",
        "hf-save-to-disk",
        "f5-raw-arrow",
        "cosyvoice-parquet",
    ],
)
def test_samples(shared, tmp_path, index_of, name):
    folder = shutil.copytree(shared / "corpora/large-scale" / name, tmp_path / name)
    expected = json.loads((folder / "expected.json").read_text())
    folder.chmod(0o755)
    (folder / "expected.json").unlink()
    index = index_of(folder)
    assert index.format == parquet.FORMAT.name
    assert clips(index) == [(each["id"], each["speaker"] or "", each["text"]) for each in expected]
    seconds = [len(index.read(row)) / index.sample_rates[row] for row in range(len(index))]
    assert seconds == pytest.approx([each["seconds"] for each in expected], abs=1e-4)
    assert not index.skipped
