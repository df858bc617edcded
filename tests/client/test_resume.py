"""Saving and loading a Loader's state, and refreshing its corpus."""

import io
import json
import random

import pytest
import soundfile
import torch

from feeder import MismatchError
from tests.support.batches import numpy_loader, real_ids, run, summary, unbroken
from tests.support.corpora import STREAMS, clip_id, make_corpus, write_config
from tests.support.processes import free_address
from tests.support.wire import await_status


def take(loader, count):
    batches = []
    while len(batches) < count:
        batches += (batch for _, batch in zip(range(count - len(batches)), loader, strict=False))
    return batches


def state_after(source, count, stream="train", **options):
    with numpy_loader(source, stream, **options) as loader:
        take(loader, count)
        return loader.state_dict()


@pytest.mark.parametrize("count", [0, 1, 14, 15, 22])
def test_a_loaded_state_gives_the_batches_and_crops_of_an_unbroken_run(daemon, count):
    expected = unbroken(daemon.address, "crops", epochs=3)
    with numpy_loader(daemon.address, "crops") as loader:
        take(loader, 3)
        loader.load_state_dict(state_after(daemon.address, count, "crops", prefetch=9))
        loader.set_epoch(count // 15)
        if count != 14:  # there, the peek would take the epoch's last batch
            next(iter(loader))
        assert run(loader, 3 - count // 15) == expected[count:]


def test_resuming_by_name_an_epoch_that_had_just_ended_repeats_nothing(daemon):
    with numpy_loader(daemon.address) as loader:
        loader.load_state_dict(state_after(daemon.address, 15))
        seen = []
        for epoch in range(2):
            loader.set_epoch(epoch)
            seen += run(loader)
    assert seen == unbroken(daemon.address, epochs=2)[15:]


def test_the_state_is_small_plain_and_the_same_on_every_rank(daemon):
    states = [state_after(daemon.address, 2, rank=rank, world_size=3) for rank in range(3)]
    assert states == [states[0]] * 3
    assert json.loads(json.dumps(states[0])) == states[0]
    assert len(json.dumps(states[0])) < 600
    torch.save(states[0], file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == states[0]


def test_skipped_batches_are_not_built(config, daemon, start):
    served = start(config)
    with numpy_loader(served.address, prefetch=1) as loader:
        loader.load_state_dict(state_after(daemon.address, 12))
        assert [batch.step for batch in loader] == [12, 13, 14]
    found = await_status(served.address, lambda status: not status["workers_busy"])
    assert found["streams"][0]["batches_built"] <= 3 + 1


@pytest.mark.parametrize("seed", range(6))
def test_after_changes_of_layout_each_clip_comes_once_with_its_own_crop(daemon, seed):
    def crops(batches):
        rows = ((b, row) for b in batches for row in range(len(b.ids)) if not b.repeated[row])
        return sorted((batch.ids[row], batch["wav"][row].tobytes()) for batch, row in rows)

    rng, seen = random.Random(seed), []
    state = state_after(daemon.address, 0, "crops")
    while state["epoch"] == 0:
        world_size, steps = rng.randint(1, 3), rng.randint(1, 2)
        budget = rng.choice([{"batch_size": rng.randint(1, 5)}, {"batch_seconds": 0.3}])
        states = []
        for rank in range(world_size):
            rank_info = {"rank": rank, "world_size": world_size}
            with numpy_loader(daemon.address, "crops", **rank_info, **budget) as loader:
                loader.load_state_dict(state)
                seen += (batch for _, batch in zip(range(steps), loader, strict=False))
                states.append(loader.state_dict())
        state = states[0]
        assert states == [state] * world_size
    with numpy_loader(daemon.address, "crops") as loader:
        assert crops(seen) == crops(list(loader))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": "vits", "seed": 1}, "differ in fields"),
        ({"stream": "dev", "seed": 1}, "differ in sampling"),
        ({"seed": 2}, "seed is 1, and the Loader's is 2"),
    ],
)
def test_a_state_from_other_settings_is_refused_with_a_remedy(daemon, caplog, options, message):
    state = state_after(daemon.address, 17)
    remedy = f'{message}.*on_mismatch="restart_epoch"'
    with (
        numpy_loader(daemon.address, **options) as loader,
        pytest.raises(MismatchError, match=remedy),
    ):
        loader.load_state_dict(state)
    with numpy_loader(daemon.address, on_mismatch="restart_epoch", **options) as loader:
        loader.load_state_dict(state)
        assert message in caplog.text
        assert run(loader) == unbroken(daemon.address, epochs=2, **options)[len(loader) :]


def test_a_foreign_newer_or_damaged_state_is_refused(daemon):
    state = state_after(daemon.address, 1)
    cases = [({}, "not a Loader's state"), (state | {"version": 3}, "upgrade Feeder")]
    damage = [{"epoch": -1}, {"done": [[[1, 4], 1]]}, {"done": 3}, {"next_edition": "{"}]
    with numpy_loader(daemon.address) as loader:
        for broken, message in [*cases, *((state | each, "damaged") for each in damage)]:
            with pytest.raises(MismatchError, match=message):
                loader.load_state_dict(broken)


def test_a_growing_corpus_ends_no_run_and_comes_in_with_refresh(tmp_path, start, caplog):
    config = write_config(tmp_path, make_corpus(tmp_path, 20), train=STREAMS["train"])
    served = start(config, bind=free_address())
    expected = unbroken(served.address, epochs=3)
    with numpy_loader(served.address) as loader:
        old_info, old_clip = loader.info, summary(loader.fetch([clip_id(0)]))
        assert run(loader) == expected[:5]
        make_corpus(tmp_path, 8, first=20, letters="ABC", speakers=["aaron"])
        served.kill()
        start(config, bind=served.address)
        assert run(loader) == expected[5:10]

        take(loader, 2)
        loader.refresh()
        state = loader.state_dict()
    assert "3 new symbols" in caplog.text
    assert "1 new speakers" in caplog.text

    with numpy_loader(served.address) as loader:
        loader.load_state_dict(state)
        assert run(loader) == expected[12:]
        assert sorted(real_ids(list(loader))) == [clip_id(number) for number in range(28)]
        assert loader.info["symbols"] == [*old_info["symbols"], *"ABC"]
        assert loader.info["speakers"] == [*old_info["speakers"], "aaron"]
        assert summary(loader.fetch([clip_id(0)])) == old_clip


def test_resuming_on_a_corpus_that_has_changed_warns(tmp_path, start, caplog):
    config = write_config(tmp_path, make_corpus(tmp_path, 8), train=STREAMS["train"])
    with numpy_loader(start(config).address) as loader:
        loader.load_state_dict(state := loader.state_dict())
    assert "has changed" not in caplog.text
    make_corpus(tmp_path, 4, first=8)
    with numpy_loader(start(config).address) as loader:
        loader.load_state_dict(state)
        assert "call loader.refresh()" in caplog.text
        assert loader.info["clips"] == 8


def test_ranks_get_one_snapshot_though_the_corpus_grows_between_them(tmp_path, start):
    config = write_config(tmp_path, make_corpus(tmp_path, 8), train=STREAMS["train"])
    ranks = [numpy_loader(start(config).address, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        run(loader)
    total = 8
    for _ in range(2):
        expected = [clip_id(number) for number in range(total + 3)]
        for loader in ranks:
            make_corpus(tmp_path, 3, first=total)
            total += 3
            loader.refresh()
        assert sorted(real_ids([batch for loader in ranks for batch in loader])) == expected
    for loader in ranks:
        loader.close()


def test_a_peek_does_not_delay_a_refresh(tmp_path):
    with numpy_loader(write_config(tmp_path, make_corpus(tmp_path, 8))) as loader:
        next(iter(loader))
        make_corpus(tmp_path, 8, first=8)
        loader.refresh()
        assert len(loader) == len(run(loader)) == 4


def test_a_refresh_that_would_renumber_is_refused(tmp_path):
    (table := tmp_path / "speakers.txt").write_text("ann\nbob\ncy\n")
    train = STREAMS["train"] | {"speakers": "speakers.txt"}
    with numpy_loader(write_config(tmp_path, make_corpus(tmp_path, 8), train=train)) as loader:
        before = run(loader)
        table.write_text("al\nann\nbob\ncy\n")
        with pytest.raises(MismatchError, match="table of speakers changes ids"):
            loader.refresh()
        loader.set_epoch(0)
        assert run(loader) == before


def test_no_batch_that_was_sized_before_a_refresh_is_served_after_it(tmp_path):
    def list_files(folder, level):
        (tmp_path / folder).mkdir()
        for number in range(8):
            soundfile.write(tmp_path / folder / f"{number}.wav", [level] * 999, 22_050)
        rows = "".join(f"{number},{folder}/{number}.wav,ab\n" for number in range(8))
        (tmp_path / "list.csv").write_text(f"id,audio,text\n{rows}")

    list_files("raw", 0.25)
    stream = {"recipe": "vits", "batch_size": 1}
    config = write_config(tmp_path, {"listed": tmp_path / "list.csv"}, train=stream)
    with numpy_loader(config, "train", prefetch=1) as loader:
        start = loader.state_dict()
        assert next(iter(loader))["wav"].max() == 0.25
        list_files("clean", 0.5)
        loader.refresh()
        loader.load_state_dict(start)
        assert [batch["wav"].max() for batch in loader] == [0.5] * 8


def test_a_refresh_sees_new_paths_and_transcripts_edited_in_place(tmp_path):
    for folder, level in (("raw", 0.25), ("clean", 0.5)):
        (tmp_path / folder).mkdir()
        soundfile.write(tmp_path / folder / "a.wav", [level] * 999, 22_050)
        (tmp_path / folder / "a.txt").write_text("ab")
    (manifest := tmp_path / "list.csv").write_text("id,audio,text\na,raw/a.wav,ab\n")
    corpora = {"listed": manifest, "sidecars": tmp_path / "raw"}
    streams = {name: {"recipe": "vits", "corpora": [name]} for name in corpora}
    config = write_config(tmp_path, corpora, **streams)
    with numpy_loader(config, "listed") as listed, numpy_loader(config, "sidecars") as sidecars:
        assert listed.fetch("a")["wav"].max() == 0.25
        assert sidecars.fetch("a.wav")["tokens"].tolist() == [[1, 2]]
        manifest.write_text("id,audio,text\na,clean/a.wav,ab\n")
        (tmp_path / "raw/a.txt").write_text("bba")
        listed.refresh()
        sidecars.refresh()
        assert listed.fetch("a")["wav"].max() == 0.5
        assert sidecars.fetch("a.wav")["tokens"].tolist() == [[2, 2, 1]]
