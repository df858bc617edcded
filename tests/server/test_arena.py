"""The arena's blocks, and the arrays that are allocated in them."""

import random

import numpy as np
import pytest

from feeder._server.arena import Arena


@pytest.mark.parametrize("seed", range(10))
def test_blocks_never_overlap_and_are_all_freed(seed):
    rng, arena, held = random.Random(seed), Arena(2**16), {}
    for number in range(1, 2000):
        while (block := arena.allocate(rng.randint(1, 9000))) is None:
            del held[rng.choice(list(held))]
        assert block.memory.ctypes.data % 64 == 0
        # Only a view of a view is kept, as ZeroMQ keeps one while it sends.
        held[number] = block.allocator()((len(block.memory) // 4,), np.dtype(np.int32))[:]
        held[number][:] = number
        del block
        assert all((array == value).all() for value, array in held.items())
    held.clear()
    assert len(arena.allocate(2**16).memory) == 2**16


def test_an_allocator_whose_block_is_full_uses_ordinary_memory():
    block = Arena(256).allocate(256)
    allocate = block.allocator()
    arrays = [allocate((3, 8), np.dtype(np.float32)) for _ in range(3)]
    assert [np.shares_memory(array, block.memory) for array in arrays] == [True, True, False]
    assert not np.shares_memory(*arrays[:2])
