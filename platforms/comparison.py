"""Compares the arrays that the job saved on two platforms."""

from collections.abc import Mapping

import numpy as np

TOLERANCE = 1e-4  # absolute, for samples with full scale 1 and for log mels


def compare(
    expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Return each float field's largest difference. Raise if anything else differs at all."""
    np.testing.assert_equal(sorted(actual), sorted(expected))
    differences: dict[str, float] = {}
    for name, ours in expected.items():
        theirs = actual[name]
        np.testing.assert_equal((theirs.dtype, theirs.shape), (ours.dtype, ours.shape), name)
        if ours.dtype.kind == "f":
            field = name.partition(" at ")[0]
            # Unlike Python's `max`, NumPy's keeps a NaN.
            differences[field] = np.abs(theirs - ours).max(initial=differences.get(field, 0))
        else:
            np.testing.assert_array_equal(theirs, ours, name)
    return differences
