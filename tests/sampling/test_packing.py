import numpy as np
import pytest

from feeder._sampling.packing import plan_packed_epoch
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout
from tests.support.tokens import log_normal_lengths


def planner(lengths, width, draws=None, **settings):
    groups, counts = np.zeros(len(lengths), np.int64), np.array([draws or len(lengths)])
    selector = ClipSelector(lengths.astype(float), groups, counts)
    return lambda layout, epoch=0, earlier=(): plan_packed_epoch(
        selector, width, SamplerSettings(**settings), 3, epoch, layout, earlier
    )


def rows_of(plan, steps=None):
    """The packed rows as (step, rank, draws, clips, whether it is filler)."""
    for step in range(plan.steps if steps is None else steps):
        for rank in range(plan.world_size):
            rows = plan.rows(step, rank)
            begins = plan.row_beginnings(np.array([step]), rank)
            assert begins[0]
            for at in np.split(np.arange(len(begins)), np.flatnonzero(begins)[1:]):
                assert len(set(rows.filler[at])) == 1
                yield step, rank, rows.draws[at], rows.clips[at], rows.filler[at[0]]


@pytest.mark.parametrize(
    ("median", "sigma", "width"),
    [(300, 0.7, 2048), (500, 0.5, 2048), (100, 1, 512), (900, 1, 8192)],
)
def test_rows_are_over_99_percent_full(median, sigma, width):
    lengths = log_normal_lengths(20_000, median, sigma, width)
    rows = [clips for *_, clips, _ in rows_of(planner(lengths, width)(EpochLayout(1, 64)))]
    assert max(lengths[row].sum() for row in rows) <= width
    assert lengths.sum() / (len(rows) * width) > 0.99
    assert sorted(np.concatenate(rows)) == list(range(len(lengths)))


def test_each_epoch_has_other_rows_and_as_many_steps():
    plan = planner(log_normal_lengths(5000, 50, longest=256), 256)
    first, second = (plan(EpochLayout(3, 4), epoch) for epoch in (0, 1))
    assert first.steps == second.steps
    before, after = ({frozenset(row[3]) for row in rows_of(each)} for each in (first, second))
    assert sum(len(row) > 1 for row in before & after) < 0.05 * len(before)


def test_an_unshuffled_stream_keeps_the_corpus_order():
    plan = planner(np.array([3, 4, 2, 8, 1, 1, 7]), 8, shuffle=False)(EpochLayout(1, 2))
    assert [list(row[3]) for row in rows_of(plan)] == [[0, 1], [2], [3], [4, 5], [6]]


@pytest.mark.parametrize("seed", range(40))
def test_every_draw_comes_once_through_changes_of_layout(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(1, 60))
    lengths = rng.integers(1, width + 1, rng.integers(1, 200))
    draws = int(len(lengths) * rng.choice([1, 1, 0.6, 2.5])) or 1
    settings = {"shuffle": seed % 4 > 0, "equal_rows": seed % 3 == 0, "step_multiple": 1 + seed % 2}
    plan_for, earlier, served = planner(lengths, width, draws, **settings), [], []
    for change in range(3):
        layout = EpochLayout(int(rng.integers(1, 5)), int(rng.integers(1, 5)))
        plan = plan_for(layout, 2, earlier)
        steps = plan.steps if change == 2 else int(rng.integers(0, plan.steps // 2 + 1))
        counts = np.zeros((steps, layout.world_size), int)
        for step, rank, numbers, clips, is_filler in rows_of(plan, steps):
            assert lengths[clips].sum() <= width
            counts[step, rank] += 1
            served += [] if is_filler else numbers.tolist()
        assert ((counts >= 1) & (counts <= layout.batch_size)).all()
        assert not settings["equal_rows"] or (counts == counts[:, :1]).all()
        assert (counts == plan.shapes(lengths)[0][:steps]).all()
        earlier.append((layout, steps))
    assert sorted(served) == list(range(draws))
