"""The text function and the field functions of the GPT-SoVITS recipes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._features.clip import Clip

_HOP = 640


def phones(text: str) -> list[str]:
    """A doubled space gives an empty phone, which no table has: such a line is damaged."""
    return text.split(" ")


def slice_clip(clip: Clip, generator: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Splits a clip in its middle third. One side is the reference, and the other the target."""
    spec, ssl, wav = clip["whole_spec"], clip["whole_ssl"], clip["whole_wav"]
    third = spec.shape[-1] // 3
    split = int(generator.integers(third, 2 * third, endpoint=True))
    reference: slice
    target: slice
    samples: slice
    if generator.integers(2):
        reference, target, samples = slice(split, None), slice(0, split), slice(0, split * _HOP)
    else:
        reference, target, samples = slice(0, split), slice(split, None), slice(split * _HOP, None)
    return {
        "reference": spec[:, reference],
        "spec": spec[:, target],
        "ssl": ssl[:, target],
        "wav": wav[samples],
    }


def first_third(clip: Clip, generator: np.random.Generator) -> NDArray[Any]:
    spec = clip["spec"]
    return spec[:, : spec.shape[-1] // 3]
