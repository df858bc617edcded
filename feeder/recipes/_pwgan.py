"""The file names and the length limit of Parallel WaveGAN's loaders."""

from typing import Any

from numpy.random import Generator
from numpy.typing import NDArray

from feeder._features.clip import Clip


def npy_name(clip: Clip, generator: Generator) -> str:
    """An id is the file's path without its suffix."""
    return f"{clip.id.rpartition('/')[2]}.npy"


def opening(clip: Clip, generator: Generator, samples: int | None = None) -> NDArray[Any]:
    return clip["uncut"][:samples]
