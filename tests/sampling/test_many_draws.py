"""What lets an epoch have tens of millions of draws: fast sorts, and few bytes for each draw."""

import tracemalloc

import numpy as np
import pytest

from feeder._sampling import selection
from feeder._sampling.sampler import plan_epoch
from feeder._sampling.selection import ClipSelector, divide_draws
from feeder._sampling.settings import SamplerSettings
from feeder._sampling.sorting import longest_first, stable_order
from feeder._wire.address import EpochLayout

ROWS, SECONDS = EpochLayout(8, batch_size=32), EpochLayout(8, budget=200.0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("count", [0, 1, 2, 1024, 1025])
def test_the_order_is_that_of_a_stable_sort(dtype, count):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    # Some keys are equal, and some differ only in the bits that packing loses.
    values = np.array([low, low + 1, low + 2, 0, 1, high // 2, high - 1, high], dtype)
    for choices in (values, values[:3], values[-2:]):
        keys = np.random.RandomState(0).choice(choices, count)
        assert np.array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


def test_lengths_are_sorted_exactly():
    lengths = np.random.RandomState(0).choice([0, 1e-9, 1, np.nextafter(1, 2), 86_400], 500)
    assert np.array_equal(longest_first(lengths), np.argsort(-lengths, kind="stable"))


def test_the_size_of_blocks_changes_no_draw(monkeypatch):
    rng = np.random.RandomState(0)
    selector = ClipSelector(rng.uniform(1, 9, 300), np.arange(300) % 3, np.array([40, 100, 333]))
    whole = selector.draw(0, 1, longest=7)
    monkeypatch.setattr(selection, "_BLOCK_DRAWS", 7)
    assert 0 < len(whole) < len(selector)
    np.testing.assert_equal(vars(selector.draw(0, 1, longest=7)), vars(whole))


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (SECONDS, {}),
        (SECONDS, {"equal_rows": True, "drop_last": True}),
        (SECONDS, {"count_padding": False}),
        (SECONDS, {"balance": "speaker"}),
        (ROWS, {"sampler": "random"}),
        (ROWS, {"sampler": "sorted"}),
        (ROWS, {"sampler": "endless"}),
        (ROWS, {"sampler": "even", "balance": "speaker"}),
        (ROWS, {"sampler": "vits", "buckets": (0, 1), "bucket_by": "mel"}),
    ],
)
def test_planning_takes_few_bytes_for_each_draw(monkeypatch, layout, settings):
    monkeypatch.setattr(selection, "_BLOCK_DRAWS", 1000)
    count, group_count = 100_000, 100 if "balance" in settings else 1
    rng = np.random.RandomState(0)
    draw_counts = divide_draws(count, np.ones(group_count))
    selector = ClipSelector(rng.uniform(1, 20, count), rng.choice(group_count, count), draw_counts)
    tracemalloc.start()
    try:
        plan = plan_epoch(selector, SamplerSettings(**settings), 0, 0, layout)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert plan.nbytes <= kept < 14 * count
    assert peak < 100 * count
