"""`feeder check --deep`."""

import itertools
import json

import numpy as np
import pytest
import soundfile

from feeder._corpus.index.index import CorpusIndex
from feeder._tools.chunks import map_in_threads
from tests.support import processes
from tests.support.batches import numpy_loader
from tests.support.corpora import shard_members, write_config, write_tar
from tests.support.models import Project
from tests.tools.audio_files import RATE, damage, make_list, noise, quiet, save

TEXT = "ann|twelve chars"


def flagged(result):
    return [(finding["kind"], finding["line"]) for finding in result.json["findings"]]


@pytest.mark.parametrize(
    ("samples", "kinds"),
    [
        (np.zeros(RATE), ["silence"]),
        (np.full(RATE, 0.3), ["silence"]),
        (quiet(1), ["silence"]),
        (noise(1, level=0.01), []),
        (np.r_[noise(1), quiet(3)], ["silence"]),
        (np.r_[noise(0.3), quiet(1)], []),
        (np.r_[noise(3), quiet(2.5)], []),
        (np.clip(noise(1, level=1.5), -1, 1), ["clipping"]),
        (np.r_[noise(1), 1.0, -1.0], []),
    ],
)
def test_silence_and_clipping(feeder, tmp_path, samples, kinds):
    manifest = make_list(tmp_path, (1, TEXT), (samples, TEXT))
    result = feeder("check", manifest, "--deep", "--json", "--strict")
    assert flagged(result) == [(kind, 2) for kind in kinds]
    assert result.code == len(kinds)


def test_duplicates_are_found_across_containers_but_not_among_silent_clips(feeder, tmp_path):
    silent = np.zeros(RATE), TEXT
    manifest = make_list(tmp_path, (1, TEXT), (1, TEXT), silent, silent)
    save(tmp_path / "copy.flac", soundfile.read(tmp_path / "2.wav", dtype="int16")[0])
    manifest.write_text(f"{manifest.read_text()}copy.flac|{TEXT}\n")
    result = feeder("check", manifest, "--deep", "--json")
    assert flagged(result) == [("silence", 3), ("silence", 4), ("duplicate", 5)]
    assert "'2.wav'" in result.json["findings"][-1]["cause"]
    assert result.code == 0


def test_text_length_is_compared_with_the_speaking_rate_of_its_corpus(feeder, tmp_path):
    odd = [(2, "a" * 90), (6, "a" * 8), (0.2, "a" * 8)]
    few = make_list(tmp_path / "few", *odd, (1, "a" * 200), (8, "a"))
    assert flagged(feeder("check", few, "--deep", "--json")) == [
        ("long_text", 4),
        ("short_text", 5),
    ]
    many = make_list(tmp_path / "many", *odd, *[(1, "a" * 10)] * 10)
    assert flagged(feeder("check", many, "--deep", "--json")) == [
        ("long_text", 1),
        ("short_text", 2),
    ]


def test_a_clip_that_fails_to_decode_is_a_finding(feeder, tmp_path):
    damage(save(tmp_path / "audio/bad.flac", noise(4)))
    assert feeder("check", tmp_path / "audio", "--deep").failed_with("No clip", "bad.flac")
    save(tmp_path / "audio/good.flac", noise(1))
    result = feeder("check", tmp_path / "audio", "--deep", "--json")
    assert [(f["kind"], f["id"]) for f in result.json["findings"]] == [("unreadable", "bad.flac")]
    assert result.code == 0


def test_a_finding_names_its_clip_once(feeder, tmp_path):
    manifest = make_list(tmp_path, (np.zeros(RATE), TEXT))
    cause = "all of its 1.0 s is silent"
    assert f"{manifest}:1: 1.wav: {cause}" in feeder("check", manifest, "--deep").out
    as_folder = feeder("check", tmp_path, "--deep", "--format", "folder")
    assert f"{tmp_path / '1.wav'}: {cause}" in as_folder.out


def test_nan_is_reported(feeder, tmp_path):
    manifest = make_list(tmp_path, (1, TEXT), (1, TEXT))
    soundfile.write(tmp_path / "2.wav", np.r_[noise(1), np.nan], RATE, "FLOAT")
    (line,) = [x for x in feeder("check", manifest, "--deep").out.splitlines() if ":2: " in x]
    assert "NaN" in line


def test_overlap_of_train_and_dev(feeder, here, tmp_path):
    sentence = "a sentence that is long enough"
    train = [(noise(1, seed=50), "ann|one"), (2, f"ann|{sentence}"), (1, "ann|two")]
    dev = [(1.1, "ann|two"), (noise(1, seed=50), "bob|three")]
    dev += [(2.1, f"bob|{sentence}"), (2.2, f"ann|{sentence.upper()}")]
    corpora = {"a": make_list(tmp_path / "a", *train), "b": make_list(tmp_path / "b", *dev)}
    streams = {"train": {"corpora": ["a"]}, "val": {"corpora": ["b"]}}
    config = write_config(here, corpora, **{k: v | {"recipe": "tts"} for k, v in streams.items()})
    result = feeder("check", config, "--deep", "--json")
    assert flagged(result) == [("duplicate", 2), ("overlap", 2), ("overlap", 4)]
    assert "`train` has the same audio in '1.wav' of `a`" in result.json["findings"][1]["cause"]


@pytest.mark.parametrize(("train", "overlaps"), [({}, True), ({"split": "train"}, False)])
def test_a_train_stream_without_the_split_overlaps_dev(feeder, here, corpus, train, overlaps):
    tts = {"recipe": "tts"}
    config = write_config(here, corpus, train=tts | train, dev=tts | {"split": "dev"})
    report = feeder("check", config, "--deep", "--json").json
    kinds = [finding["kind"] for finding in report["findings"]]
    assert kinds == ["overlap"] * report["streams"]["dev"]["clips"] * overlaps


@pytest.mark.parametrize(("stream", "field"), [("dev", "mel"), ("vits", "spec"), ("vits", "wav")])
def test_mean_and_std_are_of_the_served_values_less_padding(feeder, config, daemon, stream, field):
    reported = feeder("check", config, "--deep", "--json").json["streams"][stream]["features"]
    with numpy_loader(daemon.address, stream) as loader:
        rows = [
            row[..., :length].ravel()
            for batch in loader
            for row, length in zip(batch[field], batch[f"{field}_lengths"], strict=True)
        ]
    values = np.concatenate(rows, dtype=np.float64)
    assert reported[field] == pytest.approx({"mean": values.mean(), "std": values.std()})


def test_statistics_follow_each_fields_resampler_and_transforms(feeder, here, tmp_path):
    for number in range(3):
        folder = save(
            tmp_path / f"clips/{number}.wav", np.r_[np.zeros(RATE), noise(1 + number)]
        ).parent
    wav = {"kind": "waveform", "sample_rate": 11025}
    fields = {name: wav | {"resampler": name} for name in ("soxr", "torchaudio", "ffmpeg")}
    fields["trimmed"] = wav | {"transforms": [{"kind": "trim"}, {"kind": "gain", "peak": 0.9}]}
    noisy = wav | {"transforms": [{"kind": "noise", "snr_db": 3}]}
    config = write_config(here, folder, train={"fields": fields | {"noisy": noisy}})
    reported = feeder("check", config, "--deep", "--json").json["streams"]["train"]["features"]
    assert reported.keys() == fields.keys()
    assert len({round(each["std"], 4) for each in reported.values()}) == len(fields)
    with numpy_loader(config) as loader:
        batches = list(loader)
    for name in fields:
        rows = [r[:n] for b in batches for r, n in zip(b[name], b[f"{name}_lengths"], strict=True)]
        assert reported[name]["std"] == pytest.approx(np.concatenate(rows).std(), rel=1e-5)


def test_a_long_recording_is_read_in_chunks_and_to_its_end(feeder, here, tmp_path, monkeypatch):
    samples = np.r_[noise(129), np.sign(noise(1))]
    folder = save(tmp_path / "long/talk.wav", samples).parent
    sizes, read = [], CorpusIndex.read

    def counting(*arguments):
        sizes.append(len(chunk := read(*arguments)))
        return chunk

    monkeypatch.setattr(CorpusIndex, "read", counting)
    wav = {"wav": {"kind": "waveform", "sample_rate": RATE}}
    config = write_config(here, folder, train={"fields": wav, "crop_samples": 800})
    result = feeder("check", config, "--deep", "--json")
    assert sizes == [60 * RATE, 60 * RATE, 10 * RATE]
    assert flagged(result) == [("clipping", 0)]
    std = result.json["streams"]["train"]["features"]["wav"]["std"]
    assert std == pytest.approx(samples.std(), rel=1e-3)


def test_clips_are_checked_before_they_are_prepared(tmp_path):
    project = Project(tmp_path, 5)
    config = project.configure(train=project.fastspeech())
    result = processes.feeder("check", config, "--deep", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["clips"]) == (1, 5)
    assert "feeder prepare" in report["error"]


def test_threads_take_tasks_only_a_little_ahead():
    tasks = itertools.count()
    results = map_in_threads(str, tasks, workers=2)
    assert list(itertools.islice(results, 100)) == list(map(str, range(100)))
    results.close()
    assert next(tasks) < 200


def with_wrong_md5(flac):
    return flac[:26] + b"\1" * 16 + flac[42:]


def test_the_md5_of_flac_is_verified_in_archives(feeder, tmp_path):
    members = shard_members(0, format="FLAC")
    members["clip003.flac"] = with_wrong_md5(members["clip003.flac"])
    result = feeder("check", write_tar(tmp_path / "0.tar", members), "--deep", "--json")
    (finding,) = (each for each in result.json["findings"] if each["kind"] == "unreadable")
    assert "clip003" in finding["id"]
    assert "do not match the MD5" in finding["cause"]


def test_a_wrong_md5_marks_every_clip_of_its_recording(feeder, tmp_path):
    lines = []
    for name in ("good.flac", "bad.flac"):
        save(tmp_path / name, noise(3))
        clip = {"audio_filepath": name, "duration": 1, "text": "twelve chars"}
        lines += [json.dumps(clip | {"offset": offset}) for offset in range(3)]
    (tmp_path / name).write_bytes(with_wrong_md5((tmp_path / name).read_bytes()))
    (tmp_path / "list.json").write_text("\n".join(lines))
    found = flagged(feeder("check", tmp_path / "list.json", "--deep", "--json"))
    assert [line for kind, line in found if kind == "unreadable"] == [4, 5, 6]
