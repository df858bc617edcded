"""The Loader's public methods and arguments, against a real daemon."""

import copy
import gc
import io
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile
import torch

from feeder import Batch, DaemonError, DataError, Loader, SettingsError
from tests.support.batches import numpy_loader, real_ids, run, summary, unbroken
from tests.support.corpora import clip_id

EVERY_ID = [clip_id(number) for number in range(60)]


@pytest.fixture
def loader(daemon):
    with numpy_loader(daemon.address) as opened:
        yield opened


@pytest.fixture(scope="module")
def epochs(daemon):
    with numpy_loader(daemon.address) as loader:
        return [run(loader) for _ in range(4)]


def test_each_loop_is_the_next_epoch_reshuffled(loader):
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == 15
    assert [(batch.epoch, batch.step) for batch in second] == [(1, step) for step in range(15)]
    assert sorted(real_ids(first)) == sorted(real_ids(second)) == EVERY_ID
    assert {frozenset(b.ids) for b in first} != {frozenset(b.ids) for b in second}


@pytest.mark.parametrize("world_size", [2, 7, 64])
def test_ranks_share_an_epoch_in_equal_steps(daemon, world_size):
    ranks = []
    for rank in range(world_size):
        with numpy_loader(daemon.address, "vits", rank=rank, world_size=world_size) as loader:
            ranks.append(list(loader))
    assert len({len(batches) for batches in ranks}) == 1
    batches = [batch for batches in ranks for batch in batches]
    assert sorted(real_ids(batches)) == EVERY_ID
    assert sum(batch.repeated.sum() for batch in batches) == max(world_size - 60, 0)
    assert max(batch["wav"].size for batch in batches) <= 4 * 22_050


def test_seed_and_budget_override_the_stream_s(daemon, epochs):
    assert unbroken(daemon.address, seed=np.int64(1), batch_size=4) == epochs[0]
    assert unbroken(daemon.address, seed=2) != epochs[0]
    assert len(unbroken(daemon.address, batch_size=20)) == 3
    assert len(unbroken(daemon.address, batch_seconds=1000)) == 1


def test_peeking_and_breaking_restart_the_epoch(loader, epochs):
    assert summary(next(iter(loader))) == epochs[0][0]
    for batch in loader:
        if batch.step == 5:
            break
    iter(loader)
    assert run(loader, 2) == epochs[0] + epochs[1]


def test_the_epoch_advances_with_its_last_batch(loader, epochs):
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert run(loader) == epochs[1]


@pytest.mark.parametrize("through", [None, "sampler", "batch_sampler"])
def test_set_epoch(loader, epochs, through):
    target = getattr(loader, through) if through else loader
    for number in (2, 2, 0):
        target.set_epoch(number)
        assert run(loader) == epochs[number]
    seen = []
    for batch in loader:
        target.set_epoch(3)
        seen.append(summary(batch))
    assert seen + run(loader) == epochs[1] + epochs[3]


def test_a_peek_inside_a_loop_and_a_second_loader_disturb_nothing(daemon, loader, epochs):
    seen, passes = [], []
    with numpy_loader(daemon.address, "dev") as dev:
        for batch in loader:
            seen.append(summary(batch))
            if batch.step % 5 == 0:
                state = loader.state_dict()
                next(iter(loader))
                assert loader.state_dict() == state
                passes.append([each[2:] for each in run(dev)])
    assert seen + run(loader) == epochs[0] + epochs[1]
    assert passes == [passes[0]] * 3


def _finish(batches, results):
    results.put([summary(batch) for batch in batches])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("private", [False, True])
def test_a_forked_child_goes_on_from_the_same_position(daemon, config, epochs, private):
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()
    with numpy_loader(config if private else daemon.address) as loader:
        batches = iter(loader)
        next(batches)
        for target in (lambda: _finish(batches, results), loader.close):
            child = forking.Process(target=target)
            child.start()
            child.join()
            assert child.exitcode == 0
        assert results.get() == [summary(batch) for batch in batches] == epochs[0][1:]


def test_a_shallow_copy_shares_the_position_and_does_not_close_the_loader(loader):
    twin = copy.copy(loader)
    steps = [batch.step for batch in twin]
    del twin
    assert (loader.epoch, loader.step) == (1, 0)
    assert [(batch.epoch, batch.step) for batch in loader] == [(1, step) for step in steps]


def test_a_loader_can_be_pickled_for_a_spawned_trainer(loader, epochs):
    run(loader)
    with pickle.loads(pickle.dumps(loader)) as unpickled:
        assert run(unpickled) == epochs[1]


def test_closing_or_dropping_a_loader_ends_its_thread(daemon):
    before = set(threading.enumerate())
    closed, dropped = numpy_loader(daemon.address), numpy_loader(daemon.address)
    next(zip(closed, dropped, strict=True))
    closed.close()
    del dropped
    gc.collect()
    assert set(threading.enumerate()) <= before
    assert closed.state_dict()["done"][0][1] == closed.stats()["batches"] == 1
    with pytest.raises(DaemonError, match="closed"):
        run(closed)


def test_outputs(daemon, loader):
    arrays = next(iter(loader))
    with (
        Loader(daemon.address, device="auto") as tensors,
        Loader(daemon.address, output="tuple") as tuples,
    ):
        batch, plain = next(iter(tensors)).to("cpu"), next(iter(tuples))
    assert list(batch) == ["tokens", "tokens_lengths", "mel", "mel_lengths", "speaker"]
    assert batch.repeated.dtype == torch.bool
    assert summary(batch) == summary(arrays) == summary(arrays.to("cpu"))
    assert type(plain) is tuple
    assert all(map(torch.equal, plain, batch.as_tuple()))
    assert batch.to("meta")["mel"].is_meta


def test_a_batch_owns_its_memory(daemon, epochs):
    with numpy_loader(daemon.address) as loader:
        held = list(loader)
        loader.set_epoch(0)
        for batch in loader:
            batch["mel"][:] = 0
    assert [summary(batch) for batch in held] == unbroken(daemon.address) == epochs[0]


def test_a_batch_survives_being_rebuilt_and_pickled(loader):
    batch = next(iter(loader))
    rebuilt = Batch({name: value.copy() for name, value in batch.items()})
    assert summary(rebuilt) == summary(pickle.loads(pickle.dumps(batch))) == summary(batch)
    assert {type(name) for name, _ in batch.items()} == {str}
    assert Batch({"mel": batch["mel"]}).ids == []
    with pytest.raises(KeyError, match=r"no 'mels'\. Its fields are: tokens"):
        batch["mels"]


def test_info(loader):
    info = loader.info
    mel = {"dtype": "float32", "shape": [None, 80, None], "sample_rate": 22_050, "hop_length": 256}
    assert info["fields"]["mel"] == mel
    assert list(info["fields"]) == list(next(iter(loader)))
    assert info["sample_rates"] == {"mel": 22_050}
    assert (len(info["symbols"]), info["speakers"], info["clips"]) == (9, ["ann", "bob", "cy"], 60)


def test_fetch_gives_what_an_epoch_gives(loader, epochs):
    batch = next(iter(loader))
    assert summary(loader.fetch(batch.ids))[2:] == summary(batch)[2:]
    with pytest.raises(DataError, match=r"no clip 'nope'. Its ids look like 'wavs/000.wav'"):
        loader.fetch(["nope"])
    assert run(loader) == epochs[0]


def test_largest_comes_first_on_every_rank_and_moves_nothing(daemon):
    ranks = [numpy_loader(daemon.address, "vits", rank=rank, world_size=2) for rank in range(2)]
    largest = [list(loader.largest()) for loader in ranks]
    every = [batch for loader in ranks for batch in loader]
    for loader in ranks:
        loader.close()
    assert [*map(summary, largest[0])] == [*map(summary, largest[1])]
    assert largest[0][0]["wav"].size == max(batch["wav"].size for batch in every)
    assert max(b["wav"].shape[2] for b in largest[0]) == max(b["wav"].shape[2] for b in every)
    assert sorted(real_ids(every)) == EVERY_ID


def test_infer_builds_what_the_corpus_would(loader, corpus):
    rows = [line.split("|") for line in corpus.read_text().splitlines()[:3]]
    paths = [corpus.parent / row[0] for row in rows]
    flac = io.BytesIO()
    soundfile.write(flac, *soundfile.read(paths[1], dtype="int16"), format="FLAC")
    audio = [paths[0], flac.getvalue(), soundfile.read(paths[2])]
    items = [
        {"id": id, "speaker": speaker, "text": text, "audio": sound}
        for (id, speaker, text), sound in zip(rows, audio, strict=True)
    ]
    assert summary(loader.infer(items)) == summary(loader.fetch(EVERY_ID[:3]))
    texts = loader.infer(["abc", "h"])
    assert {name: value.tolist() for name, value in texts.items()} == {
        "tokens": [[1, 2, 3], [8, 0, 0]],
        "tokens_lengths": [3, 1],
    }
    assert list(loader.infer([{"audio": paths[0]}])) == ["mel", "mel_lengths"]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (["abz?"], "item '0' has symbols that are not in the stream's symbol table: 'z', '?'"),
        ([""], "too short for `tokens`"),
        ([{"text": "a", "speaker": "bo"}], "Did you mean `bob`"),
        ([{"text": "a"}, {"speaker": "bob"}], "item '1' has no `text`"),
        ([{"audio": b"not audio"}], "Cannot read the audio of the item '0'"),
        ([{"audio": "missing.wav"}], "cannot read missing.wav"),
        ([{"audio": (np.zeros(9, np.int16), 8000)}], "float samples"),
        ([{"speaker": "bob"}], "Add `text` or `audio`"),
        ([], "no items"),
    ],
)
def test_infer_rejects_bad_items(loader, items, message):
    with pytest.raises(DataError) as raised:
        loader.infer(items)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "localhost:5555"}, "neither a config file nor an address"),
        ({"source": "http://127.0.0.1:5555"}, "Write it like tcp://"),
        ({"source": "tcp://*:5555"}, "is an address for listening on"),
        ({"source": []}, "Give an address"),
        ({"source": {"streams": {"a": print}}}, "module:name"),
        ({"prefetch": 0}, "`prefetch = 0` is not valid"),
        ({"output": "jax"}, "one of .*'numpy'"),
        ({"batch_size": 2, "batch_seconds": 3}, "keep only one"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda", "output": "numpy"}, "cannot be used with the device cuda"),
        ({"rank": 2, "world_size": 2}, "outside world_size=2"),
        ({"world_size": 2}, "the rank of this process is unknown"),
    ],
)
def test_wrong_arguments(daemon, arguments, message):
    with pytest.raises(SettingsError, match=message):
        len(Loader(**{"source": daemon.address} | arguments))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_cuda_without_cuda(daemon):
    with pytest.raises(SettingsError, match='device="cuda" needs CUDA'):
        Loader(daemon.address, device="cuda")


@pytest.mark.parametrize(
    ("environment", "rank_info"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3"}, (1, 3)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}, (2, 3)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
        # mpiexec in a Slurm job, and then torchrun under an MPI launcher
        (
            {"PMI_RANK": "3", "PMI_SIZE": "4", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
            (3, 4),
        ),
        ({"RANK": "3", "WORLD_SIZE": "4", "PMI_RANK": "1", "PMI_SIZE": "2"}, (3, 4)),
    ],
)
def test_the_launcher_s_environment_is_read_late(
    daemon, loader, monkeypatch, environment, rank_info
):
    expected = unbroken(daemon.address, rank=rank_info[0], world_size=rank_info[1])
    assert len(loader) == 15
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert run(loader) == expected


def test_a_trainer_loads_no_audio_library_and_numpy_output_no_torch(daemon):
    script = (
        f"import sys, feeder; next(iter(feeder.Loader({daemon.address!r}, output='numpy')));"
        "print(*{'torch', 'numba', 'scipy', 'soundfile', 'soxr', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
