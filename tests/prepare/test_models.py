"""Model outputs are prepared in advance, are part of the fingerprint, and can leave clips out."""

import shutil

import numpy as np
import pytest

from feeder import DataError, FeederError, MismatchError, SettingsError
from feeder._config.config import load_config
from feeder._features.ctc_model import model_identity
from feeder._features.kinds.durations import OutlierSettings
from feeder._prepare.losses import rank_losses
from feeder._stream.catalog import StreamCatalog
from feeder._stream.filter_rules import NotPreparedError
from tests.support.batches import numpy_loader, real_ids
from tests.support.corpora import clip_id, make_corpus
from tests.support.models import Project
from tests.support.streams import epoch, fetch, ids, left_out_clips


def assert_fastspeech(values):
    tokens = values["tokens"]
    for name in ("durations", "pitch", "energy"):
        assert values[name].shape == tokens.shape
        assert np.array_equal(values[f"{name}_lengths"], values["tokens_lengths"])
    assert np.array_equal(values["durations"].sum(axis=1), values["mel_lengths"])
    assert np.array_equal(values["durations"] > 0, tokens > 0)
    np.testing.assert_allclose(values["energy"].sum(axis=1), values["tokens_lengths"], rtol=1e-5)
    assert np.isfinite(values["pitch"]).all()
    assert values["speaker"].shape == (len(tokens),)


def test_a_loader_is_told_to_prepare_and_takes_in_new_clips_once_they_are(project):
    config = project.configure(train=project.fastspeech())
    with pytest.raises(DataError, match=r"12 of its 12 clips.*Run `feeder prepare .*config.toml"):
        numpy_loader(config).info  # noqa: B018
    assert project.calls() == []
    assert project.prepare() == dict.fromkeys(["durations", "pitch", "energy"], (12, 0, 0))
    assert project.calls() == ["aligner"] * 12

    with numpy_loader(config) as loader:
        for batch in loader:
            assert_fastspeech(batch)
        make_corpus(project.corpus.parent, 3, first=12)
        with pytest.raises(DataError, match="3 of its 15 clips"):
            loader.refresh()
        assert len(real_ids(loader)) == 12
        assert project.calls() == []
        assert project.prepare()["durations"] == (3, 12, 0)
        loader.refresh()
        assert len(real_ids(loader)) == 15


def test_a_changed_text_or_module_redoes_the_durations_and_not_the_pitch(project):
    project.configure(train=project.fastspeech())
    project.prepare()
    project.set_text(4, "abcabc")
    signals = {"pitch": (0, 12, 0), "energy": (0, 12, 0)}
    with pytest.raises(NotPreparedError, match="1 of its 12 clips"):
        project.stream()
    assert project.prepare() == {"durations": (1, 11, 0)} | signals
    with (project.folder / f"{project.module}.py").open("a") as module:
        module.write("THRESHOLD = 2\n")
    assert project.prepare() == {"durations": (12, 0, 0)} | signals


def test_symbols_can_be_given_no_frames(project):
    project.set_text(0, "ab cd")
    project.configure(train=project.fastspeech(zero=[" "]))
    project.prepare()
    values = fetch(project.stream(), clip_id(0))
    assert (values["durations"][0] > 0).tolist() == [True, True, False, True, True]
    assert values["durations"].sum() == values["mel_lengths"][0]


def test_outliers_are_left_out_and_listed_once_there_are_enough_clips(tmp_path):
    project = Project(tmp_path, 30)
    project.set_text(7, "zazz")
    project.configure(train=project.fastspeech())
    project.prepare()
    (ranking,) = rank_losses(project.stream(), 2)
    assert (ranking.outliers, ranking.worst[0].id) == ([], clip_id(7))

    project.configure(train=project.fastspeech(outlier_min_clips=29))
    stream = project.stream()
    (ranking,) = rank_losses(stream, 0)
    assert [(loss.id, loss.text) for loss in ranking.outliers] == [(clip_id(7), "zazz")]
    assert ids(stream) == [clip_id(number) for number in range(30) if number != 7]
    project.configure(train=project.fastspeech(outlier_min_clips=29, outlier_deviations=6))
    assert len(ids(project.stream())) == 30


def test_an_infinite_loss_does_not_hide_the_other_outliers():
    losses = np.array([1, 2, 3, np.inf, np.nan])
    assert OutlierSettings(outlier_min_clips=2).threshold(losses) == 2 + 3.5


def test_an_output_that_is_not_finite_is_never_stored(project):
    project.configure(train={"codes": project.function("overflowing")})
    assert project.prepare() == {"codes": (11, 0, 1)}
    (clip,) = left_out_clips(project.stream())
    assert "returned NaN or infinity" in clip.cause


def test_an_aligner_of_the_wrong_signature_is_told_what_it_gets(project):
    project.configure(train=project.fastspeech(aligner=f"{project.module}:wordy"))
    with pytest.raises(FeederError, match="It is given 3 values, and then any `arguments`"):
        project.prepare()


def test_a_bad_clip_is_left_out_and_tried_again(project):
    project.set_text(2, "aqa")
    (project.folder / "refused").write_text(clip_id(5))
    train = project.fastspeech()
    train["fields"]["codes"] = project.function()
    project.configure(train=train)
    made = project.prepare()
    assert made["durations"] == made["codes"] == (11, 0, 1)
    assert project.calls().count("aligner") == 12
    causes = [clip.cause for clip in left_out_clips(project.stream())]
    assert len(causes) == 2
    assert "a q cannot be heard" in causes[0]
    assert causes[1] == "for which `codes` failed: not today"

    (project.folder / "refused").unlink()
    made = project.prepare()
    assert (made["durations"], made["codes"]) == ((0, 11, 1), (1, 11, 0))
    assert len(ids(project.stream())) == 11


@pytest.mark.parametrize(
    ("name", "message", "most_calls"),
    [
        ("mistyped", r"Preparing `codes` stopped at the clip 'wavs.*audoi.*\.py:\d+", 4),
        ("misshapen", r"`codes` fails for one clip after another.*broadcast", 48),
        ("wordy", r"`codes`: Cannot store an array of <U", 0),
    ],
)
def test_an_error_that_hits_every_clip_stops_early(tmp_path, name, message, most_calls):
    project = Project(tmp_path, 80)
    project.configure(train={"codes": project.function(name)})
    with pytest.raises(FeederError, match=message):
        project.prepare()
    assert len(project.calls()) <= most_calls


def test_time_on_the_wrong_axis_stops_the_run_early(tmp_path):
    project = Project(tmp_path, 80)
    with (project.folder / f"{project.module}.py").open("a") as module:
        module.write("def by_time(clip, _): note(clip.id); return clip.audio(100)[:, None]\n")
    project.configure(train={"codes": project.function("by_time")})
    with pytest.raises(
        FeederError, match=r"`codes`.* float32 \[\d+, 1\].*Put time on the last axis"
    ):
        project.prepare()
    assert len(project.calls()) <= 20


def test_a_single_number_is_served_unpadded_or_the_error_says_how(project):
    with (project.folder / f"{project.module}.py").open("a") as module:
        module.write("def letters(clip, _): return len(clip.text)\n")
    project.set_text(0, "abc")
    project.configure(train={"count": project.function("letters")})
    project.prepare()
    with pytest.raises(SettingsError, match="Set `padded = false`"):
        epoch(project.stream())
    project.configure(train={"count": project.function("letters", padded=False)})
    assert fetch(project.stream(), clip_id(0))["count"].tolist() == [3]


def test_an_error_that_comes_later_stops_the_run_but_known_bad_clips_do_not(tmp_path):
    project = Project(tmp_path, 1)
    project.configure(workers=16, train={"codes": project.function()})
    project.prepare()
    make_corpus(project.corpus.parent, 100, first=1)
    (project.folder / "refused").write_text(" ".join(map(clip_id, range(1, 101))))
    with pytest.raises(DataError, match=r"fails for one clip after another.*not today"):
        project.prepare()
    assert project.prepare() == {"codes": (0, 1, 100)}


def test_a_missing_model_is_named(project):
    pytest.importorskip("huggingface_hub")
    project.configure(train=project.fastspeech(aligner="./no/such/model"))
    with pytest.raises(SettingsError, match=r'Cannot align with "\./no/such/model"'):
        project.prepare()


def test_a_model_is_loaded_once_per_worker_and_only_for_the_clips_in_use(project):
    fields = {"codes": project.function()}
    project.configure(train={"recipe": "tts", "max_per_speaker": 2, "fields": fields})
    assert project.prepare() == {"codes": (6, 0, 0)}
    loads = [call for call in project.calls() if call.startswith("loaded")]
    assert len(set(loads)) == len(loads) <= 2
    stream = project.stream()
    assert stream.info()["fields"]["codes"] == {"dtype": "int32", "shape": [None, 1, None]}
    assert sum(len(batch.ids) for batch in epoch(stream)) == 6
    assert project.calls() == []


def test_changed_model_outputs_refuse_an_old_state(project):
    project.configure(train={"codes": project.function()})
    project.prepare()
    stream_version = project.stream().stream_version
    shutil.rmtree(project.store)
    project.prepare()
    assert project.stream().stream_version == stream_version

    shutil.rmtree(project.store)
    (project.folder / "bias").write_text("1")
    project.prepare()
    with pytest.raises(MismatchError, match=r"differ in fields .*a model's prepared output"):
        StreamCatalog(load_config(project.config)).restore(stream_version)


def test_a_damaged_model_output_is_not_made_while_serving(project):
    project.configure(train={"codes": project.function()})
    project.prepare()
    project.calls()
    with next(project.store.glob("*/1.data")).open("r+b") as file:
        file.write(b"damage")
    stream = project.stream()
    assert sum(batch.repeated.sum() for batch in epoch(stream)) == 1
    assert "feeder prepare --verify" in str(stream.unreadable_clips.causes())
    assert project.calls() == []
    assert project.prepare(verify=True) == {"codes": (1, 11, 0)}
    assert not any(batch.has_substitutes for batch in epoch(project.stream()))


def test_fastspeech_on_real_speech_with_the_default_aligner(project, shared):
    torch = pytest.importorskip("torch")
    try:
        model_identity("facebook/wav2vec2-base-960h")
    except SettingsError as error:
        pytest.skip(str(error))
    project.corpus = shared / "corpora/ljspeech"
    project.configure(workers=1, train={"recipe": "fastspeech", "max_seconds": 2})
    threads = torch.get_num_threads()
    assert project.prepare()["durations"] == (2, 0, 0)
    torch.set_num_threads(threads)
    stream = project.stream()
    assert_fastspeech(epoch(stream)[0].values)
    assert next(rank_losses(stream, 1)).worst[0].loss < 0.1
