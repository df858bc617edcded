"""The sampler and subset settings of a stream, tested by the ids that it serves."""

import json
import logging
from collections import Counter

import numpy as np
import pytest

from feeder import DataError, MismatchError, SettingsError
from feeder._stream.stream import log_summary
from feeder._wire.address import EpochAddress, EpochLayout
from tests.support.corpora import RATE, clip_id, make_corpus
from tests.support.streams import catalog, ids, left_out_clips, stream

BUCKETS = {"buckets": [25, 40, 60, 80], "bucket_by": "mel"}


def batches(built, number=0, layout=None):
    layout = layout or built.config.settings.layout()
    plan = built.plan(
        EpochAddress(built.stream_version, built.config.settings.seed, number, layout)
    )
    return [built.filter_result.clips[plan.rows(s, 0).clips].tolist() for s in range(plan.steps)]


def served(built, number=0):
    return [clip for batch in batches(built, number) for clip in batch]


def manifest(folder, corpus, rows):
    lines = (
        json.dumps({"audio_filepath": str(corpus.parent / clip_id(n)), "text": "ab"} | row)
        for n, row in enumerate(rows)
    )
    (folder / "clips.jsonl").write_text("\n".join(lines))
    return folder / "clips.jsonl"


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, corpus):
    """Clip n has the speaker n % 7, and the n % 5-th dataset."""
    datasets = ["VCTK", "LJ", "TIMIT", "VCTX", "Übung"]
    rows = [
        {"speaker": str(n % 7), "language": "en" if n > 3 else "zh", "dataset": datasets[n % 5]}
        for n in range(60)
    ]
    return manifest(tmp_path_factory.mktemp("labelled"), corpus, rows)


@pytest.mark.parametrize("mix", [{}, {"balance": "speaker", "repeat": 0.7}])
def test_buckets_are_never_mixed_and_clips_outside_are_reported(corpus, mix):
    built = stream(corpus, **BUCKETS, **mix)
    frames = built.table.frames // 256
    outside = (frames <= 25) | (frames > 80)
    assert built.filter_result.counts(built.table) == {"outside the buckets": outside.sum()}
    assert "frames, not 26 to 80" in next(left_out_clips(built)).cause
    epochs = [batches(built, number) for number in range(6)]
    assert len({len(epoch) for epoch in epochs}) == 1
    everything = [batch for epoch in epochs for batch in epoch]
    assert all(len(set(np.searchsorted([40, 60], frames[batch]))) == 1 for batch in everything)
    assert set(np.concatenate(everything)) == set(np.flatnonzero(~outside))


def test_the_vits_sampler_counts_the_wav_header(tmp_path, corpus):
    spans = [{"offset": 0, "duration": (10 * 256 + extra) / RATE} for extra in (233, 234)]
    short = manifest(tmp_path, corpus, [*spans, {}])
    settings = {"buckets": [10, 100], "bucket_by": "mel"}
    assert stream(short, **settings, sampler="vits").filter_result.clips.tolist() == [1, 2]
    assert stream(short, **settings).filter_result.clips.tolist() == [2]


@pytest.mark.parametrize(("below", "copies"), [(60, 1), (61, 2), (200, 3)])
def test_small_sets_repeat_by_their_size_before_filters(corpus, below, copies):
    built = stream(corpus, repeat_below=below, max_seconds=0.4)
    assert len(built.filter_result.clips) < 20
    assert Counter(served(built)) == dict.fromkeys(built.filter_result.clips.tolist(), copies)


def test_sorting_is_by_the_fields_frames_with_ties_in_corpus_order(corpus):
    built = stream(corpus, sampler="sorted", bucket_by="mel", shuffle=False)
    assert served(built) == np.argsort(built.table.frames // 256, kind="stable").tolist()
    by_duration = served(stream(corpus, sampler="sorted", shuffle=False))
    assert served(built) != by_duration == np.argsort(built.table.frames, kind="stable").tolist()


def test_sorted_batches_match_tacotron(shared, tmp_path, corpus):
    expected = shared / "golden/patterns/expected"
    index = json.loads((expected / "tacotron_metadata.json").read_text())
    names = index["File_List"]
    rows = [  # a clip for each pattern, with one sample for each of its frames
        {"offset": 0, "duration": index["Mel_Length_Dict"][name] / RATE}
        | {"dataset": index["Dataset_Dict"][name]}
        for name in names
    ]
    built = stream(
        manifest(tmp_path, corpus, rows),
        fields={"mel": False},
        where={"dataset": ["VCTK", "TIMIT"]},
        min_seconds=40 / RATE,
        sampler="sorted",
        batch_size=3,
    )
    golden = [np.load(file)["files"].tolist() for file in expected.glob("train_main_*.npz")]
    assert sorted([names[clip] for clip in batch] for batch in batches(built)) == sorted(golden)


def test_speakers_with_too_few_clips_are_reported_and_not_picked(labelled):
    built = stream(labelled, utterances=9, batch_size=18, max_speakers=3)
    assert [len(batch) for batch in batches(built)] == [18, 9]
    speakers = np.reshape(served(built), (3, 9)) % 7
    assert (speakers == speakers[:, :1]).all()
    assert set(speakers[:, 0]) < {0, 1, 2, 3}
    assert Counter(clip.cause for clip in left_out_clips(built)) == {
        f"from a speaker with fewer clips than `utterances`: '{n}' has 8": 8 for n in (4, 5, 6)
    }


def test_a_fixed_subset_follows_the_seed_and_can_come_by_speaker(labelled):
    settings = {"max_speakers": 4, "max_per_speaker": 3, "min_seconds": 0.35}
    built, other = (
        stream(labelled, **settings, sampler="speaker", shuffle=False, seed=seed) for seed in (0, 1)
    )
    clips = np.reshape(served(built), (4, 3))
    assert (clips % 7 == clips[:, :1] % 7).all()
    assert (np.diff(clips) > 0).all()
    assert served(built, 5) == served(built)
    assert set(served(built)) != set(served(other))
    assert built.stream_version.fingerprint.sampling != other.stream_version.fingerprint.sampling


def test_a_rare_language_has_half_of_every_batch(labelled):
    built = stream(labelled, sampler="even", balance="language", batch_size=6)
    assert [sum(clip < 4 for clip in batch) for batch in batches(built)] == [3] * 10


def test_an_endless_stream_is_one_pass_for_evaluation(corpus):
    assert len(served(stream(corpus, sampler="endless", batch_size=7))) == 63
    assert served(stream(corpus, sampler="endless", batch_size=7, shuffle=False)) == [*range(60)]


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ({"dataset": ["VCTK", "Übung", "TIMIT"]}, lambda n: n % 5 in (0, 2, 4)),
        ({"dataset": "LJ", "speaker": [1, "2"]}, lambda n: n % 5 == 1 and n % 7 in (1, 2)),
        ({"language": "zh"}, lambda n: n < 4),
    ],
)
def test_where_keeps_the_named_values_and_reports_no_clip_as_bad(labelled, where, wanted):
    built = stream(labelled, where=where)
    assert sorted(served(built)) == list(filter(wanted, range(60)))
    assert (list(left_out_clips(built)), built.filter_result.warnings) == ([], [])
    assert built.stream_version != stream(labelled).stream_version


def test_values_that_match_nothing_are_named(labelled, caplog):
    with caplog.at_level(logging.WARNING, "feeder"):
        log_summary(stream(labelled, where={"dataset": ["LJ", "vctk"]}))
    assert "no clip's `dataset` is 'vctk'. It has values such as 'VCTK'" in caplog.text
    with pytest.raises(DataError, match=r"60 with a `dataset` that does not match.*such as 'VCTK'"):
        stream(labelled, where={"dataset": ""})


SCORES = [2.9999999999999996, 3, "3.0", "3,5", ".4e1", 4.000000000000001, None, "NaN", -1e-7, 1e300]


@pytest.mark.parametrize(
    ("wanted", "kept"),
    [
        ({"min": 3.0}, [1, 2, 3, 4, 5, 9]),
        ({"min": 3, "max": 4}, [1, 2, 3, 4]),
        ({"max": 0}, [8]),
    ],
)
def test_where_keeps_a_range_with_its_ends(tmp_path, corpus, wanted, kept):
    clips = manifest(tmp_path, corpus, [{"dnsmos": score} for score in SCORES])
    built = stream(clips, where={"dnsmos": wanted})
    assert sorted(served(built)) == kept
    assert (list(left_out_clips(built)), built.filter_result.warnings) == ([], [])
    assert built.filter_result.why_not_served(6) == "without the `dnsmos` that `where` asks for"


def test_a_range_joins_exact_values_and_is_part_of_the_fingerprint(labelled):
    one, same, other = (
        stream(labelled, where={"dataset": "LJ", "speaker": {"min": least}})
        for least in (5, 5.0, 6)
    )
    assert sorted(served(one)) == [n for n in range(60) if n % 5 == 1 and n % 7 >= 5]
    assert one.stream_version == same.stream_version != other.stream_version
    with pytest.raises(DataError, match=r"no clip's `speaker` is in the range.*from 0 to 6"):
        stream(labelled, where={"speaker": {"min": 7}})


@pytest.mark.parametrize("cell", ["good", "1,234", "1,2,3", [3], True])
def test_a_range_names_the_cell_that_is_no_number(tmp_path, corpus, cell):
    clips = manifest(tmp_path, corpus, [{"snr": 9}, {"snr": cell, "id": "odd"}, {"snr": 1}])
    where = {"snr": {"min": 2}}
    with pytest.raises(DataError, match=r"`snr`, but '.+'.* odd \(.*clips.jsonl, line 2\), is not"):
        stream(clips, where=where)
    (tmp_path / "bad.txt").write_text("odd")
    assert served(stream(clips, tmp_path, where=where, exclude="bad.txt")) == [0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exclude_takes_ids_comments_and_any_line_ends(tmp_path, corpus, encoding):
    clips = manifest(tmp_path, corpus, [{"id": id} for id in ("a", "#b", "c # d", "c", "é", "f")])
    text = "a\r\n# f\r\n#b\r\n\r\nc # d\r\n é\t\r\ngone\r\nlost"
    (tmp_path / "bad.txt").write_bytes(text.encode(encoding))
    built = stream(clips, tmp_path, exclude="bad.txt")
    assert ids(built) == ["c", "f"]
    assert built.filter_result.why_not_served(0) == "listed in `exclude`"
    assert "bad.txt:7: 'gone' names no clip, nor do 1 more" in built.filter_result.warnings[0]


def test_exclude_tells_corpora_apart(tmp_path, corpus):
    corpora = {"large": corpus, "small": make_corpus(tmp_path, 4, first=58)}
    listed = [clip_id(58), f"small:{clip_id(59)}", f"small:{clip_id(60)}"]
    (tmp_path / "bad.txt").write_text("\n".join(listed))
    kept = ids(stream(corpora, tmp_path, exclude="bad.txt"))
    assert kept[57:] == [clip_id(57), clip_id(59), f"small:{clip_id(58)}", clip_id(61)]


def test_a_run_resumes_only_while_the_same_clips_are_excluded(tmp_path, corpus):
    file, train = tmp_path / "bad.txt", {"recipe": "tts", "exclude": "bad.txt"}
    file.write_text(clip_id(1))
    served = catalog(corpus, tmp_path, train=train)
    stream_version = served.latest["train"].stream_version
    (tmp_path / "copy.txt").write_text(f"# why\n{clip_id(1)}\nstray\n")
    assert catalog(corpus, tmp_path, train=train | {"exclude": "copy.txt"}).restore(stream_version)

    file.write_text(f"{clip_id(1)}\n{clip_id(2)}")
    served.rescan()
    assert len(ids(served.latest["train"])) == 58
    with pytest.raises(MismatchError, match="sampling"):
        served.restore(stream_version)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buckets": [5, 9]}, "needs `bucket_by`"),
        (BUCKETS | {"buckets": [9, 9]}, "increasing boundaries"),
        (BUCKETS | {"bucket_by": "mels"}, "Did you mean `mel`"),
        (BUCKETS | {"sampler": "endless"}, "not work with buckets"),
        (BUCKETS | {"sampler": "vits", "bucket_by": "tokens"}, "has no sample rate"),
        ({"sampler": "vits"}, "needs `buckets`"),
        ({"sampler": "even"}, "needs `balance"),
        ({"utterances": 2, "balance": "speaker"}, "samples all speakers equally"),
        ({"utterances": 3}, "speakers times `utterances`"),
        ({"utterances": 4, "max_per_speaker": 3}, "below `utterances`"),
        ({"sampler": "endless", "batch_size": 4096, "step_multiple": 32}, "only 60 clips"),
        ({"where": {"datset": "LJ"}}, "Did you mean `dataset`"),
        ({"where": {"dataset": []}}, "`where = .* is not valid"),
        ({"where": {"speaker": {}}}, "needs `min`, `max` or both"),
        ({"where": {"speaker": {"min": 2, "max": 1}}}, "not above `max`"),
        ({"where": {"speaker": {"above": 2}}}, "unknown field `above`"),
        ({"where": {"duration": {"min": 2}}}, "set `min_seconds`"),
        ({"exclude": "missing.txt"}, "`exclude` must name.*missing.txt"),
    ],
)
def test_impossible_settings_are_rejected(labelled, settings, message):
    with pytest.raises(SettingsError, match=f"streams.train.*{message}"):
        batches(stream(labelled, **settings))


@pytest.mark.parametrize("settings", [{"sampler": "random"}, {"utterances": 2}])
def test_samplers_of_fixed_size_refuse_a_budget_in_seconds(corpus, settings):
    with pytest.raises(SettingsError, match="Give `batch_size` in place of `batch_seconds`"):
        batches(stream(corpus, **settings), layout=EpochLayout(1, budget=9))
