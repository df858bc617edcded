"""`loader.epoch` and `loader.step`, and what keeps or discards a restored position."""

import pytest

from tests.support.batches import numpy_loader, run, unbroken


@pytest.fixture
def loader(daemon):
    with numpy_loader(daemon.address) as opened:
        yield opened


@pytest.fixture(scope="module")
def states(daemon):
    """The state after each number of steps. An epoch has 15."""
    with numpy_loader(daemon.address) as loader:
        first = loader.state_dict()
        return [first, *(loader.state_dict() for _ in range(3) for _ in loader)]


@pytest.fixture(scope="module")
def expected(daemon):
    return unbroken(daemon.address, epochs=3)


def peek(loader):
    next(iter(loader))


def test_a_new_loader_has_a_position_without_a_daemon(tmp_path):
    with numpy_loader(f"ipc://{tmp_path}/absent", timeout=0.1) as loader:
        assert (loader.epoch, loader.step) == (0, 0)
        loader.set_epoch(4)
        assert (loader.epoch, loader.step) == (4, 0)


@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_epoch_and_step_are_those_of_the_next_batch(daemon, states, world_size):
    with numpy_loader(daemon.address, rank=0, world_size=world_size) as loader:
        loader.load_state_dict(states[19])
        peek(loader)
        told, seen = [(loader.epoch, loader.step)], []
        for _ in range(2):
            for batch in loader:
                told.append((loader.epoch, loader.step))
                seen.append((batch.epoch, batch.step))
    assert told == [*seen, (3, 0)]
    assert seen[0] == (1, 4)


def test_after_a_break_the_step_is_the_one_that_a_state_saves(loader, states):
    for batch in loader:
        if batch.step == 4:
            break
    assert (loader.step, loader.state_dict()) == (5, states[5])


@pytest.mark.parametrize(
    "calls",
    ["", "peek", "refresh", "load", "peek refresh", "refresh peek", "peek load", "len largest"],
)
@pytest.mark.parametrize(("count", "named"), [(20, 1), (29, 1), (30, 1), (30, 2)])
def test_naming_the_restored_epoch_keeps_the_position(
    loader, states, expected, caplog, calls, count, named
):
    """The states are from mid-epoch, before the last step, and after the last step."""
    actions = {
        "peek": lambda: peek(loader),
        "refresh": loader.refresh,
        "load": lambda: loader.load_state_dict(states[count]),
        "len": lambda: len(loader),
        "largest": lambda: list(loader.largest()),
    }
    for name in ["load", *calls.split()]:
        actions[name]()
    seen = []
    for epoch in range(named, 3):
        loader.batch_sampler.set_epoch(epoch)
        seen += run(loader)
    assert seen == expected[count:]
    assert not caplog.records


@pytest.mark.parametrize("call", [len, peek, lambda loader: loader.refresh()])
@pytest.mark.parametrize(
    ("count", "named", "message"),
    [
        (20, 0, "epoch 1, step 5. The Loader continues from epoch 0, step 0, so it may repeat"),
        (20, 2, "epoch 1, step 5. The Loader continues from epoch 2, step 0, so it skips"),
        (30, 0, "epoch 2, step 0. The Loader continues from epoch 0, step 0, so it may repeat"),
    ],
)
def test_naming_another_epoch_warns_once(
    loader, states, expected, caplog, call, count, named, message
):
    loader.load_state_dict(states[count])
    call(loader)
    for _ in range(2):
        loader.set_epoch(named)
    assert run(loader) == expected[15 * named : 15 * named + 15]
    loader.set_epoch(7)
    (warning,) = caplog.messages
    assert warning.startswith(f"set_epoch({named}) discards the restored position, {message}")
    assert "`loader.epoch`" in warning


def test_loading_another_state_warns(loader, states, expected, caplog):
    loader.load_state_dict(states[20])
    loader.load_state_dict(states[3])
    assert run(loader) == expected[3:15]
    (warning,) = caplog.messages
    assert warning.startswith("load_state_dict() discards the restored position, epoch 1, step 5")


@pytest.mark.parametrize("count", [20, 29])
def test_a_position_that_was_trained_on_is_left_without_a_warning(
    loader, states, expected, caplog, count
):
    loader.load_state_dict(states[count])
    for batch in loader:
        if batch.step == 7:
            break
    loader.set_epoch(2)
    loader.set_epoch(1)
    assert run(loader) == expected[15:30]
    assert not caplog.records


def test_a_restarted_epoch_is_a_restored_position_too(daemon, states, caplog):
    with numpy_loader(daemon.address, seed=2, on_mismatch="restart_epoch") as loader:
        loader.load_state_dict(states[35])
        assert (loader.epoch, loader.step) == (2, 0)
        loader.set_epoch(0)
    assert "set_epoch(0) discards the restored position, epoch 2, step 0" in caplog.text
