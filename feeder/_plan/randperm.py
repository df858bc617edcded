"""`torch.randperm` on the CPU, without torch."""

import numpy as np

from feeder._plan.selection import Integers


class TorchGenerator:
    def __init__(self, seed: int) -> None:
        # The same MT19937, seeded the same way. NumPy has frozen this class's output.
        self._twister = np.random.RandomState(seed % 2**32)

    def randperm(self, count: int) -> Integers:
        """Step i swaps the places i and i + word % (count - i). Here all steps go at once."""
        steps = np.arange(count)
        targets = steps.copy()
        words = self._twister.randint(2**32, size=max(count - 1, 0), dtype=np.uint32)
        targets[:-1] += words % (count - steps[:-1])

        # Ordered by target, each step takes what the one before it left there.
        targets, steps = np.divmod(np.sort(targets * count + steps), max(count, 1))
        follows = np.diff(targets, prepend=-1) == 0
        is_last = np.diff(targets, append=-1) != 0

        # A step leaves what stood at its own place, which the last step to aim there brought.
        left = np.arange(count)
        left[targets[is_last]] = steps[is_last]
        while not np.array_equal(further := left[left], left):
            left = further

        result = np.empty(count, dtype=np.int64)
        result[steps] = np.where(follows, left[np.roll(steps, 1)], targets)
        return result
