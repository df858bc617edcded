"""The pure-Python function that every loader calls for each clip of the `function` workload."""

import itertools
import timeit


def checksum(text, steps):
    """Does a fixed amount of work with the GIL held. The result depends on every step."""
    state = 0
    for byte in itertools.islice(itertools.cycle(text.encode()), steps):
        state = (state * 31 + byte) % 1_000_003
    return state


def field(clip, generator, steps):
    return checksum(clip.id, steps)


def steps_for(seconds):
    """Returns the number of steps that take this long on an undisturbed core of this machine."""
    trial = 10_000
    fastest = min(timeit.repeat(lambda: checksum("00000", trial), number=1, repeat=300))
    return round(trial * seconds / fastest)
