"""The tar walker, compared with `tarfile` and with probing loose files."""

import io
import tarfile

import numpy as np
import pytest
import soundfile

from feeder._codecs.audio import probe_audio
from feeder._corpus.parsing import tar
from feeder._io.source import FileSource, MemorySource

ID3 = b"ID3\3\0\0\0\0\0\x20" + bytes(32)


def pack(path, members, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=format, pax_headers={"comment": "global"}) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                info.type, info.linkname = data
                archive.addfile(info)
            else:
                info.size, info.mtime = len(data), 1.5
                archive.addfile(info, io.BytesIO(data))
    return str(path)


def encode(format, subtype=None, seconds=8):
    noise = np.random.default_rng(0).normal(0, 0.05, 24_000 * seconds)
    soundfile.write(file := io.BytesIO(), noise, 24_000, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_those_that_tarfile_finds_wherever_the_archive_ends(tmp_path, format):
    members = {
        "folder": (tarfile.DIRTYPE, ""),
        f"{'long/' * 25}name.txt": b"one",
        "link.txt": (tarfile.SYMTYPE, "x" * (90 if format == tarfile.USTAR_FORMAT else 200)),
        "été 语.txt": bytes(512),
        "empty.txt": b"",
        "last.txt": b"x" * 513,
    }
    path = pack(tmp_path / "a.tar", members, format)
    with tarfile.open(path) as archive:
        files = [(m.name, m.offset_data, m.size, members[m.name]) for m in archive if m.isfile()]
        end = archive.offset + 512
    whole = (tmp_path / "a.tar").read_bytes()
    for size in range(0, end + 1, 128):
        (tmp_path / "a.tar").write_bytes(whole[:size])
        found, damage = tar.scan_tar(path, read=lambda _: True)
        assert [each[:4] for each in found] == [f for f in files if f[1] + f[2] <= size]
        assert (damage is None) == (size == end)


@pytest.mark.parametrize(
    ("kind", "tag"),
    [(kind, b"") for kind in ("WAV", "MP3", "FLAC", "OGG", "OGG OPUS", "AIFF", "WAV ULAW")]
    + [(kind, ID3) for kind in ("WAV", "MP3", "FLAC")],
)
def test_a_member_has_the_header_of_the_same_loose_file(tmp_path, kind, tag):
    (loose := tmp_path / "a.wav").write_bytes(data := tag + encode(*kind.split(), seconds=1))
    path = pack(tmp_path / "a.tar", {"whole.wav": data, "cut.wav": data[: len(data) // 2]})
    (whole, cut), _ = tar.scan_tar(path)
    assert whole.header == probe_audio(str(loose))[:5]
    assert cut.header is None


@pytest.mark.parametrize("format", ["WAV", "MP3", "FLAC"])
def test_most_of_the_audio_is_not_read(tmp_path, monkeypatch, format):
    data, counts, read = encode(format), [], FileSource.read
    path = pack(tmp_path / "a.tar", {f"{n}.wav": data for n in range(3)})
    monkeypatch.setattr(FileSource, "read", lambda *a: counts.append(len(d := read(*a))) or d)
    members, _ = tar.scan_tar(path)
    assert [each.header.frames for each in members] == [8 * 24_000] * 3
    assert sum(counts) < 0.15 * 3 * len(data)


def test_a_read_error_inside_libsndfile_is_not_taken_for_damage(tmp_path, monkeypatch):
    path, read = pack(tmp_path / "a.tar", {"a.flac": encode("FLAC")}), FileSource.read

    def fail_near_the_end(source, offset, count):
        if offset > 100_000 and count != 512:
            raise OSError("outage")
        return read(source, offset, count)

    monkeypatch.setattr(FileSource, "read", fail_near_the_end)
    with pytest.raises(OSError, match="outage"):
        tar.scan_tar(path)


def test_a_source_that_is_not_a_local_file_is_read_in_large_parts(tmp_path, monkeypatch):
    data, requests = encode("MP3"), []
    path = pack(tmp_path / "a.tar", {f"{n}.mp3": data for n in range(200)})
    expected, whole = tar.scan_tar(path), (tmp_path / "a.tar").read_bytes()

    class Remote(MemorySource):
        def read(self, offset, count):
            requests.append(offset)
            return super().read(offset, count)

    monkeypatch.setattr(tar, "open_source", lambda _: Remote(whole))
    assert tar.scan_tar(path) == expected
    assert len(requests) == 3
