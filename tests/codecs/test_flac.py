"""Feeder's own FLAC decoder, checked on files from libsndfile and FFmpeg."""

import io
from contextlib import closing

import av
import numpy as np
import pytest
import soundfile

from feeder._codecs import flac, jobs
from feeder._codecs.audio import probe_audio, read_audio
from feeder._io.source import open_source

RATE = 16_000


def signals():
    rng, time = np.random.RandomState(0), np.arange(9001)
    tones = sum(np.sin(time * step) for step in rng.uniform(0.01, 2, 14)) * 2000
    clicks = np.zeros(len(time))
    clicks[::700] = 32767
    return {
        "tones": tones + rng.normal(0, 3, len(time)),
        "silence": np.full(300, -7),
        "full scale noise": rng.randint(-32768, 32768, len(time)),
        "loud noise": rng.normal(0, 3000, len(time)),
        "wasted bits": tones // 8 * 8,
        "clicks": clicks + rng.randint(-1, 2, len(time)),
        "ramp": time * 3,
        "frames of every kind": np.repeat(rng.choice([0, 1, 8, 300, 8000], 50), 3000)
        * rng.randint(-4, 4, 150_000),
        "one sample": [5],
    }


def by_libsndfile(samples, rate=RATE, subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format="FLAC")
    return file.getvalue()


def by_ffmpeg(samples, **options):
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", rate=RATE, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


ENCODERS = {
    "libsndfile": by_libsndfile,
    "odd rate": lambda samples: by_libsndfile(samples, 11_027),
    "fixed": lambda samples: by_ffmpeg(samples, compression_level="0"),
    "order 12": lambda samples: by_ffmpeg(samples, compression_level="8"),
    "order 32": lambda samples: by_ffmpeg(samples, compression_level="12"),
    "small blocks": lambda samples: by_ffmpeg(samples, frame_size="37"),
    "large blocks": lambda samples: by_ffmpeg(samples, frame_size="16384"),
}


def decode_files(files, info, missing_bytes=0):
    """Returns each file's samples, or None where the decoder leaves it to libsndfile."""
    memory, table = bytearray(4 * info.frames * len(files)), []
    for number, file in enumerate(files):
        place = len(memory), len(file), 4 * info.frames * number
        header = info.frames, info.sample_rate, info.channels, -1, jobs.SOUNDFILE_CODEC
        table.append(jobs.DecodeJob(*place, *header, 0, info.frames))
        memory += file + b"\xff" * jobs.SLACK_BYTES
    flac.decode_all(
        np.frombuffer(memory, np.uint8, len(memory) - missing_bytes), table := np.array(table)
    )
    return [
        np.frombuffer(memory, np.int16, info.frames, out_at) if status else None
        for out_at, status in table[:, [jobs.OUT_AT, jobs.STATUS]]
    ]


def decode(path, info=None):
    return decode_files([path.read_bytes()], info or probe_audio(str(path)))[0]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_samples_are_decoded_exactly(tmp_path, encoder):
    for name, signal in signals().items():
        samples = np.asarray(signal).astype(np.int16)
        (path := tmp_path / "clip.flac").write_bytes(ENCODERS[encoder](samples))
        np.testing.assert_array_equal(decode(path), samples, name, strict=True)


@pytest.mark.parametrize(("channels", "subtype"), [(2, "PCM_16"), (1, "PCM_24"), (1, "PCM_S8")])
def test_other_kinds_are_left_to_libsndfile(tmp_path, channels, subtype):
    data = by_libsndfile(np.full((99, channels), 0.25), subtype=subtype)
    (path := tmp_path / "clip.flac").write_bytes(data)
    assert decode(path) is None


@pytest.mark.parametrize("encoder", ["libsndfile", "order 32", "small blocks"])
def test_damage_gives_no_samples_or_the_right_ones(tmp_path, encoder):
    samples = np.concatenate([np.asarray(each)[:150] for each in signals().values()]).astype("i2")
    (path := tmp_path / "clip.flac").write_bytes(intact := ENCODERS[encoder](samples))
    info, rng, rejected = probe_audio(str(path)), np.random.RandomState(1), 0
    frames_from = intact.index(b"\xff\xf8", 42)
    for _ in range(400):
        data, at = bytearray(intact), rng.randint(frames_from, len(intact))
        match rng.randint(4):
            case 0:
                data[at] ^= 1 << rng.randint(8)
            case 1:
                del data[at:]
            case 2:
                data[at:] = bytes([rng.choice([0, 255])]) * (len(data) - at)
            case 3:
                data[at : at + 9] = rng.bytes(9)
        path.write_bytes(data)
        found = decode(path, info)
        rejected += found is None
        assert found is None or (found == samples).all()
    assert rejected > 380


def crc_by_bits(data, polynomial, bits):
    crc = 0
    for byte in data:
        crc ^= byte << bits - 8
        for _ in range(8):
            crc = crc << 1 ^ (crc >> bits - 1) * (polynomial | 1 << bits)
    return crc.to_bytes(bits // 8, "big")


def two_sample_stream(first, residual, k):
    """A stream of two samples with correct checksums: `first`, and `first` plus `residual`."""
    zeros, rest = divmod(2 * residual, 2**k)
    bits = f"0{9:06b}0{first:016b}01{0:04b}{k:05b}{'0' * zeros}1{rest:0{k}b}"
    bits += "0" * (-len(bits) % 8)
    frame = b"\xff\xf8\x60\x08\x00\x01"
    frame += crc_by_bits(frame, 0x07, 8) + int(bits, 2).to_bytes(len(bits) // 8, "big")
    intact = by_libsndfile(np.zeros(2, np.int16))
    return intact[: intact.index(b"\xff\xf8", 42)] + frame + crc_by_bits(frame, 0x8005, 16)


@pytest.mark.parametrize(
    ("residual", "k", "expected"),
    [(767, 2, [32000, 32767]), (768, 2, None), (2**16, 14, None), (2**31, 30, None)],
)
def test_samples_beyond_16_bits_are_rejected(tmp_path, residual, k, expected):
    (path := tmp_path / "clip.flac").write_bytes(two_sample_stream(32000, 0, 1))
    info = probe_audio(str(path))
    path.write_bytes(two_sample_stream(32000, residual, k))
    found = decode(path, info)
    assert (found if found is None else found.tolist()) == expected


def test_frames_larger_than_the_stream_says_are_left_to_libsndfile(tmp_path):
    data = bytearray(by_libsndfile(np.arange(9000, dtype=np.int16)))
    (path := tmp_path / "clip.flac").write_bytes(data)
    info = probe_audio(str(path))
    data[8:12] = (16).to_bytes(2, "big") * 2
    path.write_bytes(data)
    assert decode(path, info) is None


def test_frames_beyond_the_streamable_subset_are_left_to_libsndfile(tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, 70_000, np.int16)
    (path := tmp_path / "clip.flac").write_bytes(by_ffmpeg(samples, frame_size="65535"))
    assert decode(path) is None
    with closing(open_source(str(path))) as source:
        found = read_audio(source, probe_audio(str(path)), 0, len(samples))
    np.testing.assert_array_equal(found, samples, strict=True)


def test_files_of_several_block_sizes_are_decoded_together_and_only_within_bounds(tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, 70_000, np.int16)
    files = [by_ffmpeg(samples, frame_size=size) for size in ("37", "16384", "4096")]
    (path := tmp_path / "clip.flac").write_bytes(files[0])
    info = probe_audio(str(path))
    cut, *found = decode_files([files[0][:-1], *files], info)
    assert cut is None
    np.testing.assert_array_equal(found, [samples] * 3)
    assert [each is None for each in decode_files(files, info, 1)] == [False, False, True]
