import random

import numpy as np
import pytest

from feeder._server.arena import Arena, BlockAllocator


@pytest.mark.parametrize("seed", range(10))
def test_blocks_never_overlap_and_all_come_back(seed):
    rng, arena, held = random.Random(seed), Arena(2**16), {}
    for mark in range(1, 2000):
        while (block := arena.take(rng.randint(1, 9000))) is None:
            del held[rng.choice(list(held))]
        assert block.ctypes.data % 64 == 0
        # Only a view of a view is kept, as ZeroMQ keeps one while it sends.
        held[mark] = BlockAllocator(block)((len(block) // 4,), np.dtype(np.int32))[:]
        held[mark][:] = mark
        del block
        assert all((array == value).all() for value, array in held.items())
    held.clear()
    assert len(arena.take(2**16)) == 2**16


def test_a_allocator_that_runs_out_allocates():
    block = Arena(256).take(256)
    carve = BlockAllocator(block)
    arrays = [carve((3, 8), np.dtype(np.float32)) for _ in range(3)]
    assert [np.shares_memory(array, block) for array in arrays] == [True, True, False]
    assert not np.shares_memory(*arrays[:2])
