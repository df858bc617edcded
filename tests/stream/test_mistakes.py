"""Settings and functions that would give wrong values are refused, with a remedy."""

import re

import pytest

from feeder import FeederError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._wire.messages import InferItem
from tests.corpus.files import json_lines, write, write_clips
from tests.support.streams import catalog, epoch, fetch, from_toml, jobs, stream

ARRAY = {"kind": "array"}
TEXT = {"kind": "column"}
TOKENS = {"kind": "tokens"}
WAV = {"kind": "waveform", "sample_rate": 16_000}
MEL = {"kind": "mel", "sample_rate": 16_000, "hop_length": 200}
MINE = {"kind": "function", "function": "mine:f"}
SPEED = [{"kind": "speed"}]


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"w": WAV | {"dtype": "int16"}}, {}, "would all be 0"),
        ({"m": MEL | {"pad_value": "-11.5"}}, {}, "without quotes"),
        ({"mel": ARRAY, "m": MEL | {"of": "mel"}}, {}, "`of` must name samples"),
        ({"w": WAV, "n": {"kind": "noise", "width_of": "w", "padded": False}}, {}, "no length"),
        ({"w": WAV, "mel": ARRAY}, {"crop_frames": 4, "transforms": SPEED}, "same `speed`"),
        ({"m": MEL, "n": MEL | {"hop_length": 300}}, {"crop_frames": 4}, "every 3 frames of `m`"),
    ],
)
def test_settings_that_clash(make, arrays, fields, settings, message):
    with pytest.raises(SettingsError, match=message):
        make(arrays, fields, **settings)


def test_tokens_in_a_type_too_small_for_the_table(make, arrays):
    code = "TABLE = [*map(str, range(127)), 'a', 'b']"
    with pytest.raises(SettingsError, match="int8 cannot hold the ids of 129"):
        make(arrays, {"t": TOKENS | {"dtype": "int8"}}, code, symbols="mine:TABLE")


@pytest.mark.parametrize(
    ("result", "fields", "message"),
    [
        ("np.int8([1]) if clip.id == 'c0' else [1000]", {"x": MINE}, "return the same type"),
        ("np.uint8([1])", {"x": MINE | {"pad_value": -1}}, "fits uint8"),
        ("np.zeros((2, 4000))", {"x": MINE, "m": MEL | {"of": "x"}}, "samples in one dimension"),
        ("np.ones(4000, 'int32')", {"x": MINE, "m": MEL | {"of": "x"}}, "as floats or int16"),
        ("3", {"mel": ARRAY, "x": MINE | {"length_of": "mel"}}, "values along time"),
        ("[1]", {"x": MINE | {"arguments": {"size": 1}}}, "Cannot call mine:f.*'size'"),
        ("np.stack([[1], [1, 2]])", {"x": MINE}, r"ValueError.* at .*mine\.py:3"),
        ("[]", {"x": MINE | {"hidden": True}, "w": {"kind": "windows", "of": "x"}}, "too short"),
    ],
)
def test_functions_that_give_what_cannot_be_used(make, arrays, result, fields, message):
    stream = make(arrays, fields, f"def f(clip, generator): return {result}")
    with pytest.raises(FeederError, match=message):
        fetch(stream, "c0", "c1")


def test_crop_frames_are_those_of_the_first_framed_field(make, arrays):
    fields = {"w": WAV | {"sample_rate": 22_050}, "m": MEL}
    batch = fetch(make(arrays, fields, crop_frames=16), "c0")
    assert (batch["m"].shape[-1], batch["w"].shape[-1]) == (16, 4410)


def test_a_hidden_field_that_sets_a_width_is_cropped(make, arrays):
    fields = {"mel": ARRAY | {"hidden": True}, "pitch": ARRAY | {"width_of": "mel"}}
    assert fetch(make(arrays, fields, crop_frames=8), "c1")["pitch"].shape == (1, 8)


def test_calls_with_other_arguments_draw_other_numbers(make, arrays):
    fields = {f"v{view}": MINE | {"arguments": {"view": view}} for view in (1, 2)}
    (batch,) = epoch(make(arrays, fields, "def f(clip, g, view): return g.random(4)"))
    assert not (batch.values["v1"] == batch.values["v2"]).any()


def test_an_unpadded_field_is_laid_out_and_counted(make, arrays):
    audio = ARRAY | {"padded": False, "channel_axis": True, "time_first": True}
    job = jobs(make(arrays, {"audio": audio}, batch_size=1))[0]
    values = job.build(Stopwatch()).values["audio"]
    assert (values.ndim, values.shape[-1]) == (3, 1)
    assert job.nbytes >= values.nbytes


def test_infer_drops_a_chain_of_widths_that_it_cannot_fill(make, arrays):
    chain = {"a": TOKENS | {"width_of": "b"}, "b": TOKENS | {"width_of": "m"}, "m": MEL}
    job = make(arrays, {"t": TOKENS} | chain).infer([InferItem(id="x", text="ab")], [])
    assert list(job.build(Stopwatch()).values) == ["t", "t_lengths"]


def test_audio_under_an_unknown_key_beside_lists(tmp_path):
    write_clips(tmp_path, "a.wav")
    write(tmp_path / "m.jsonl", json_lines({"feat": "a.wav", "feat_shape": [0.1]}))
    config = """
        [streams.train]
        batch_size = 1
        fields.wav = { kind = "waveform", sample_rate = 16000 }
        [corpora.own]
        path = "m.jsonl"
    """
    with pytest.raises(FeederError, match="without audio") as error:
        from_toml(config, tmp_path)
    pasted = re.search(r"columns = \[.*?\]", str(error.value))[0]
    (batch,) = epoch(from_toml(config + pasted, tmp_path).latest["train"])
    assert batch.values["wav"].shape == (1, 1600)


def test_a_stream_of_texts_from_a_corpus_without_any(tmp_path):
    write_clips(tmp_path, "a.wav")
    path = write(tmp_path / "m.csv", "audio,Said\na.wav,zero")
    message = r'has no transcripts.*"Said" is the transcript'
    (warning,) = stream(path, recipe="whisper").filter_result.warnings
    assert re.search(message, warning)
    with pytest.raises(FeederError, match=message):
        stream(path, recipe="tts")


@pytest.mark.parametrize(
    ("fields", "settings", "is_cut"),
    [
        ({"w": WAV, "text": TEXT}, {}, True),
        ({"m": MEL, "t": TOKENS}, {}, True),
        ({"w": WAV, "text": TEXT}, {"max_seconds": 0.5}, False),
        ({"w": WAV, "m": MEL | {"crop": "none"}, "t": TOKENS}, {}, False),
        ({"w": WAV}, {}, False),
    ],
)
def test_a_crop_that_parts_the_audio_from_its_text(tmp_path, make, fields, settings, is_cut):
    write_clips(tmp_path, "short.wav", frames=8000)
    write_clips(tmp_path, "long.wav", frames=16_000)
    path = write(tmp_path / "m.csv", "audio,text\nshort.wav,Go.\nlong.wav,Go on.")
    warnings = make(path, fields, crop_samples=8000, **settings).filter_result.warnings
    assert [bool(re.search(r"1 of 2 clips.*= 0\.5`", x)) for x in warnings] == [True] * is_cut


def test_a_budget_below_the_length_to_which_clips_are_padded(tmp_path):
    write_clips(tmp_path, "a.wav")
    path = write(tmp_path / "m.csv", "audio,text\na.wav,Go.")
    train = {"recipe": "whisper", "batch_seconds": 20}
    with pytest.raises(SettingsError, match=r"pads .* `batch_size` instead, or raise it to 30 "):
        epoch(catalog(path, train=train).latest["train"])
