import pickle

import numpy as np
import pytest
import soundfile

from feeder import SettingsError
from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings
from tests.support.prepared import make_patterns
from tests.support.streams import epoch
from tests.support.vocoders import HOP, as_tuple, centred, open_stream, rows, start_frame

AT_24K = {"mel": {"preset": "glow-tts"}}


def mel_of(audio):
    transform = Spectrogram(MelSettings(**PRESETS["pwgan"]))
    mel = np.empty((80, transform.frames(len(audio))), np.float32)
    transform.write(audio, mel)
    return mel


def test_golden_segments(shared):
    golden = shared / "golden/patterns"
    expected = np.load(golden / "expected/vocoder_batch.npz")
    stream = open_stream(
        golden / "multispeaker", "pwgan", crop_samples=6144, fields=AT_24K, repeat=200
    )
    drawn = rows(*epoch(stream))
    for row, file in enumerate(expected["files"].tolist()):
        # Upstream's offset is among so many draws.
        mel = expected["mels"][row]
        wav = next(w for id, w, m, _ in drawn if id == file and np.array_equal(m, mel))
        pattern = pickle.loads((golden / "multispeaker" / file).read_bytes())
        if (frames := len(pattern["Mel"])) >= 28:
            np.testing.assert_array_equal(wav, expected["audios"][row])
            continue
        # Upstream pads a short clip's audio apart from its mel, and so shifts it by under a hop.
        audio = pattern["Audio"]
        shift = (28 * HOP - len(audio)) // 2 - (28 - frames) // 2 * HOP
        assert 0 < shift <= HOP
        np.testing.assert_array_equal(wav[:-shift], expected["audios"][row, shift:])


def test_golden_folder_of_mels(shared, tmp_path):
    golden = shared / "golden/patterns"
    expected = np.load(golden / "expected/vocoder_inference_batch.npz")
    for number, file in enumerate(expected["files"]):
        pattern = pickle.loads((golden / "multispeaker" / file).read_bytes())
        np.save(tmp_path / f"{number}.npy", pattern["Mel"])
    (batch,) = epoch(open_stream(tmp_path, "pwgan-mels"))
    _, mels, noises = as_tuple(batch)
    np.testing.assert_array_equal(mels, expected["mels"], strict=True)
    assert list(noises.shape) == expected["noise_shape"].tolist()


@pytest.mark.parametrize("context", [2, 0])
def test_segments_are_aligned_and_reach_the_last_offset(tmp_path, context):
    stored = make_patterns(tmp_path, "vocoder", 8, frames=(5, 22))
    fields = {"mel": {"context": context}}
    stream = open_stream(tmp_path, "pwgan", crop_samples=10 * HOP, fields=fields, repeat=80)
    starts, short = {}, set()
    for id, wav, mel, noise in rows(*epoch(stream)):
        audio, whole = stored[id]["Audio"], stored[id]["Mel"].T
        assert wav.shape == noise.shape == (10 * HOP,)
        # Without context the audio, which is a frame shorter than the mel, sets the limits.
        length = whole.shape[1] if context else len(audio) // HOP
        if length < 10 + 2 * context:
            short.add(id)
            np.testing.assert_array_equal(mel, centred(whole, 10, context, 1, length))
            padded = centred(audio, 10, context, HOP, length)
            np.testing.assert_array_equal(wav, padded[context * HOP :][: 10 * HOP])
            continue
        starts.setdefault(id, set()).add(start := start_frame(wav, audio))
        np.testing.assert_array_equal(mel, whole[:, start - context : start + 10 + context])
    assert short
    assert starts
    for id, seen in starts.items():
        assert seen == set(range(context, len(stored[id]["Mel"]) - 10 - max(context, 1) + 1))


def test_noise_is_normal_and_new_for_each_row_and_epoch(tmp_path):
    make_patterns(tmp_path, "vocoder", 4)
    stream = open_stream(tmp_path, "pwgan")
    noises = np.concatenate([as_tuple(epoch(stream, number)[0])[2] for number in (0, 1)])
    assert (noises.shape, noises.dtype) == ((8, 25600), np.float32)
    np.testing.assert_allclose(np.cov(noises), np.eye(8), atol=0.05)


def test_raw_audio_gets_frames_of_the_whole_clip(tmp_path):
    audio = np.random.default_rng(0).uniform(-1, 1, 40_000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", audio, 16000, "FLOAT")
    ((_, wav, mel, _),) = rows(*epoch(open_stream(tmp_path, "pwgan")))
    start = start_frame(wav, audio)
    np.testing.assert_array_equal(mel, mel_of(audio)[:, start - 2 : start + 102])


def test_other_patterns_and_broken_frames_are_refused(tmp_path):
    make_patterns(tmp_path, "multispeaker", 2)
    with pytest.raises(SettingsError, match="sample_rate = 24000"):
        open_stream(tmp_path, "pwgan")
    with pytest.raises(SettingsError, match="multiple of the hop length, 256"):
        open_stream(tmp_path, "pwgan", fields=AT_24K, crop_samples=1000)


@pytest.mark.parametrize("context", [2, 0])
@pytest.mark.parametrize(("longest", "frames"), [(5000, 20), (5120, 20), (250_000, 937)])
def test_whole_clips_from_a_list(tmp_path, longest, frames, context):
    rng = np.random.default_rng(0)
    clips = [rng.uniform(-0.5, 0.5, n).astype(np.float32) for n in (3072, longest)]
    soundfile.write(tmp_path / "a.wav", np.pad(clips[0], (0, 4096)), 16000, "FLOAT")
    soundfile.write(tmp_path / "b.wav", clips[1], 16000, "FLOAT")
    clips[0] = np.pad(clips[0], (0, HOP))  # The trim keeps the frame that is half loud.
    (tmp_path / "list.txt").write_text("Label\tPath\nOne\ta.wav\nTwo\tb.wav\n")
    fields = {"mel": {"context": context}}
    corpus = {"path": tmp_path / "list.txt", "columns": ["label", "audio"]}
    (batch,) = epoch(open_stream(corpus, "pwgan-whole", fields=fields))

    wavs, mels, noises, lengths, labels = as_tuple(batch)
    assert wavs.shape == noises.shape == (2, frames * HOP)
    assert (lengths.tolist(), labels) == ([3328, min(longest, frames * HOP)], ["One", "Two"])
    for clip, wav, mel in zip(clips, wavs, mels, strict=True):
        audio = clip / np.abs(clip).max()
        np.testing.assert_array_equal(wav, np.pad(audio, (0, len(wav)))[: len(wav)])
        own = mel_of(audio)[:, :frames]
        pads = ((0, 0), (context, frames - own.shape[1] + context))
        np.testing.assert_array_equal(mel, np.pad(own, pads, constant_values=-4))


def test_a_folder_of_mels(tmp_path):
    (tmp_path / "more").mkdir()
    rng = np.random.default_rng(0)
    saved = {"a.npy": rng.random((7, 80)), "more/b.1.npy": rng.random((12, 80))}
    for name, mel in saved.items():
        np.save(tmp_path / name, mel)
    (batch,) = epoch(open_stream(tmp_path, "pwgan-mels"))
    names, mels, noises = as_tuple(batch)
    assert (names, noises.shape) == (["a.npy", "b.1.npy"], (2, 12 * HOP))
    for mel, own in zip(mels, saved.values(), strict=True):
        padded = np.pad(own.T, ((0, 0), (2, 14 - len(own))), constant_values=-4)
        np.testing.assert_array_equal(mel, padded.astype(np.float32), strict=True)
