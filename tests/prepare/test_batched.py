"""Functions that `feeder prepare` calls on padded batches."""

import ctypes
import json
import shutil
import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from feeder import DataError, FeederError, SettingsError
from feeder._config.config import load_config
from feeder._functions.batched import call_batched_function
from feeder._prepare.devices import DevicePool, default_devices
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display
from tests.support.batches import numpy_loader
from tests.support.corpora import RATE, clip_id, write_config
from tests.support.models import Project, contents
from tests.support.streams import epoch, fetch, ids


def samples(project, number):
    return soundfile.read(project.corpus.parent / clip_id(number), dtype="float32")[0]


def codes(audio):
    return (audio[None, ::8] * 1000).astype(np.int32)


def batches(calls):
    return [list(map(int, call.split()[1:])) for call in calls if call.startswith("batch ")]


def assert_right_codes(project, numbers):
    stream = project.stream()
    assert ids(stream) == list(map(clip_id, numbers))
    for number in numbers:
        found = fetch(stream, clip_id(number))["batched"][0]
        np.testing.assert_array_equal(found, codes(samples(project, number)))


def test_batches_fill_their_budget_with_clips_of_similar_length(tmp_path):
    project = Project(tmp_path, 200)
    project.configure(workers=1, train=project.batched(batch_seconds=5))
    assert project.prepare() == {"batched": (200, 0, 0)}
    made = batches(project.calls())
    padded = [len(lengths) * max(lengths) for lengths in made]
    assert sum(map(len, made)) == 200
    assert max(padded) <= 5 * RATE
    assert sorted(padded)[1] > 4 * RATE
    assert sum(map(sum, made)) > 0.96 * sum(padded)
    assert max(made[0]) == max(map(max, made))
    assert_right_codes(project, range(200))


def test_only_a_change_of_its_inputs_makes_an_entry_again(project):
    project.configure(train=project.batched(batch_size=5))
    project.prepare()
    version = project.stream().stream_version
    project.configure(train=project.batched(batch_seconds=0.1))
    assert project.prepare(devices=["meta"]) == {"batched": (0, 12, 0)}
    assert project.stream().stream_version == version
    project.set_text(3, "abc")
    soundfile.write(project.corpus.parent / clip_id(5), samples(project, 6), RATE)
    assert project.prepare() == {"batched": (1, 11, 0)}
    assert_right_codes(project, range(12))


def test_each_device_has_one_process_that_loads_the_model_once_for_all_streams(project):
    project.define("""
        import time, types

        class OnGpu(BatchedCodec):
            def __init__(self, device):
                sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
                super().__init__(device)
                self.device = device

            def __call__(self, batch):
                (HERE / self.device[-1]).touch()
                # After its first call, each waits until the other device is at work too.
                while self.calls and not ((HERE / "0").exists() and (HERE / "1").exists()):
                    time.sleep(0.01)
                return super().__call__(batch)
    """)
    fields = project.batched("OnGpu", batch_size=2)
    dev = {"recipe": "tts", "split": "dev", "fields": fields}
    project.configure(workers=4, train=dev | {"split": "train"}, dev=dev)
    assert project.prepare(devices=["cuda:0", "cuda:1"]) == {"batched": (12, 0, 0)}
    loads = sorted(call.split() for call in project.calls() if call.startswith("batched on"))
    assert [words[2] for words in loads] == ["cuda:0", "cuda:1"]
    assert loads[0][-1] != loads[1][-1]


@pytest.mark.parametrize(
    ("status", "devices"), [(0, ["cuda:0", "cuda:1", "cuda:2"]), (100, ["cpu"]), (None, ["cpu"])]
)
def test_the_default_is_every_gpu_that_the_driver_shows(monkeypatch, status, devices):
    def load(name):
        if status is None:
            raise OSError(name)
        return SimpleNamespace(
            cuInit=lambda _: status, cuDeviceGetCount=lambda count: count.__setitem__(0, 3)
        )

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert default_devices() == devices


def test_a_stopped_run_starts_no_more_batches():
    pool = DevicePool(["cpu"], stopping := threading.Event())
    stopping.set()
    for _ in range(2):  # the first gives the device back
        with pytest.raises(CancelledError), pool.lend():
            pass


def test_outputs_share_a_call_and_may_feed_another_batched_function(project):
    project.define("""
        def both(batch, device):
            note("both")
            rows = [row[:n] for row, n in zip(batch["wave"], batch["wave_lengths"])]
            ends = np.stack([row[[0, -1]] for row in rows])
            return {"thin": [row[::8] for row in rows], "ends": ends}

        def scale(batch, device, by):
            note(f"batch {' '.join(map(str, batch['thin_lengths']))}")
            return (batch["thin"][:, None] * by).astype(np.int32), batch["thin_lengths"]
    """)
    fields = project.batched("both", "thin", output="thin", batch_size=6)
    fields |= project.batched("both", "ends", output="ends", batch_size=6, padded=False)
    fields |= project.batched("scale", inputs=["thin"], arguments={"by": 1000}, batch_size=3)
    project.configure(train=fields)
    assert project.prepare() == dict.fromkeys(["thin", "ends", "batched"], (12, 0, 0))
    calls = project.calls()
    assert (calls.count("both"), list(map(len, batches(calls)))) == (2, [3] * 4)
    assert_right_codes(project, range(12))
    ends = fetch(project.stream(), clip_id(7))["ends"]
    np.testing.assert_array_equal(ends, [samples(project, 7)[[0, -1]]])


def test_bad_clips_fail_alone(project):
    project.configure(train=project.batched(batch_size=12))
    (project.folder / "ValueError").write_text(str(len(samples(project, 2))))
    job = PrepareJob(StreamCatalog(load_config(project.config), preparing=True))
    gone = project.corpus.parent / clip_id(9)
    gone.rename(project.folder / "away")
    job.run(lambda job: ThreadWorkers(job.streams, 2, ["cpu"]), no_display)
    (project.folder / "away").rename(gone)
    failures = dict(job.totals.features[0].failures)
    assert sorted(failures) == [clip_id(2), clip_id(9)]
    assert "not this one" in failures[clip_id(2)]
    assert "009.wav" in failures[clip_id(9)]
    assert_right_codes(project, [number for number in range(12) if number not in (2, 9)])
    (project.folder / "ValueError").unlink()
    assert project.prepare() == {"batched": (2, 10, 0)}


def test_another_error_names_its_clip_and_keeps_what_was_made(project):
    project.configure(train=project.batched(batch_size=12))
    length, shortest = min((len(samples(project, number)), number) for number in range(12))
    (project.folder / "RuntimeError").write_text(str(length))
    with pytest.raises(FeederError, match=f"stopped at the clip '{clip_id(shortest)}'.*not this"):
        project.prepare()
    (project.folder / "RuntimeError").unlink()
    assert project.prepare() == {"batched": (1, 11, 0)}


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (1, "MemoryError()", r"cpu ran out of memory.* 4 clips: lower the field's `batch_size`"),
        (0, "ValueError('RESOURCE_EXHAUSTED')", r"only the clip 'wavs/.*`max_seconds`"),
        (1, "ValueError('no room')", r"no room.*each half of the batch worked.*`batch_size`"),
    ],
)
def test_a_lack_of_memory_is_no_failure_of_a_clip(project, rows, error, message):
    project.define(f"""
        def greedy(batch, device):
            if len(batch["wave"]) > {rows}:
                raise {error}
            return list(batch["wave"])
    """)
    project.configure(train=project.batched("greedy", batch_size=4 if rows else 1))
    with pytest.raises(FeederError, match=message):
        project.prepare()
    (stored,) = (
        StreamCatalog(load_config(project.config), preparing=True).latest["train"].builder.stored
    )
    assert not stored.lookup.failed.any()


def call(function, is_padded=True, output=None):
    code = SimpleNamespace(call=function, target=lambda batch, device: None, reference="mine:codec")
    rows = call_batched_function(code, {"wave": np.zeros((2, 9))}, {output: is_padded})
    return [row[output] for row in rows]


def test_a_lack_of_memory_is_found_behind_the_function_s_own_error():
    def careful(batch):
        try:
            raise torch.cuda.OutOfMemoryError("Tried to get 20 GiB")
        except RuntimeError:
            raise DataError("a bad clip") from None

    with pytest.raises(MemoryError):
        call(careful)
    with pytest.raises(MemoryError):
        call(lambda batch: torch.empty(2**60, dtype=torch.int8))


def test_tensors_become_arrays_and_only_a_row_s_own_values_must_be_finite():
    values = torch.tensor([[1, 2, torch.nan], [3, torch.inf, 5]], dtype=torch.bfloat16)
    for result in ((values.requires_grad_(), torch.tensor([2, 3])), [values[0, :2], values[1]]):
        good, bad = call(lambda batch, result=result: {"x": result}, output="x")
        assert (good.dtype, good.tolist()) == (np.float32, [1, 2])
        assert isinstance(bad, DataError)
    assert call(lambda batch: torch.tensor([4, 5])) == [4, 5]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, 2, 3], "a list of 3 for a batch of 2"),
        ((1, 2, 3), "a tuple of 3"),
        ((np.ones((8, 2, 5)), [5, 5]), r"values \[8, 2, 5\] and lengths \[2\]"),
        ((np.ones((2, 5)), 5), r"values \[2, 5\] and lengths \[\]"),
        ((np.ones((2, 5)), [1.0, 0.5]), "lengths of type float32"),
        ((np.ones((2, 5)), [9, 4]), "lengths of 4 to 9"),
        ((np.ones((2, 5)), [5, -1]), "lengths of -1 to 5"),
        (np.ones((2, 5)), r"without lengths.*`padded = false`"),
        (np.ones((1, 5)), r"values \[1, 5\] for a batch of 2"),
        ({"codes": [1, 2]}, "a dict for a batch of 2.*`output` picks one"),
        (None, "a NoneType"),
    ],
)
def test_a_wrong_result_is_refused(result, message):
    with pytest.raises(SettingsError, match=f"mine:codec returned .*{message}"):
        call(lambda batch: result)


def test_wrong_settings_are_explained(project):
    other = {"more": project.function("BatchedCodec", inputs=["wave"])}
    for fields, message in [
        (project.batched(inputs=[]), "a batch of its `inputs`, but `inputs` is empty"),
        (project.batched(arguments={"device": "cuda"}), "feeder prepare --device"),
        (project.batched() | other, "shares its function's call with `more`"),
        (project.batched("wordy"), r"must take a `device`.*`function\(batch, device=...\)`"),
    ]:
        project.configure(train=fields)
        with pytest.raises(FeederError, match=message):
            project.prepare()


def test_without_a_store_and_in_infer_it_gets_one_clip_at_a_time_on_the_cpu(project):
    project.configure(train=project.batched())
    project.prepare(devices=["meta"])
    expected = contents(epoch(project.stream()))
    project.calls()
    with numpy_loader(project.config) as loader:
        batch = loader.infer([{"audio": project.corpus.parent / clip_id(1)}])
    np.testing.assert_array_equal(batch["batched"][0], codes(samples(project, 1)))
    shutil.rmtree(project.store)
    project.configure(train=project.batched(store=False))
    assert contents(epoch(project.stream())) == expected
    calls = project.calls()
    assert list(map(len, batches(calls))) == [1] * 13
    assert {call.split()[2] for call in calls if call.startswith("batched on")} == {"cpu"}


def test_examples_without_audio_are_batched_by_rows(project):
    project.corpus = project.folder / "tokens.jsonl"
    rows = [{"id": f"row{n}", "tokens_in": [n] * (1 + 7 * n % 12)} for n in range(12)]
    project.corpus.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    project.define("""
        def double(batch, device):
            note(f"batch {' '.join(map(str, batch['tokens_in_lengths']))}")
            return 2 * batch["tokens_in"], batch["tokens_in_lengths"]
    """)
    double = project.function("double", inputs=["tokens_in"], batch_size=4)
    train = {"fields": {"tokens_in": {"kind": "array"}, "double": double}}
    server = {"store": str(project.store)}
    project.config = write_config(project.folder, project.corpus, server=server, train=train)
    assert project.prepare() == {"double": (12, 0, 0)}
    assert sorted(batches(project.calls())) == [[4, 3, 2, 1], [8, 7, 6, 5], [12, 11, 10, 9]]
    assert fetch(project.stream(), "row5")["double"].tolist() == [[10] * 12]
