"""Columns of strings."""

import numpy as np
import pytest

from feeder._corpus.columns import StringColumn
from feeder._corpus.numbers import parse_numbers


@pytest.mark.parametrize("values", [[], [""], ["é", "", "好 a"]])
def test_strings_behave_as_a_sequence(values):
    strings = StringColumn.of(iter(values))
    assert list(strings) == strings[:] == values
    assert [strings[row] for row in np.arange(-len(strings), len(strings))] == 2 * values
    assert strings.data.tobytes() == "".join(values).encode()
    with pytest.raises(IndexError):
        strings[len(values)]


def test_numbers_are_those_that_python_reads_in_every_chunk():
    generator = np.random.default_rng(0)
    values = generator.normal(size=40_000) * 10.0 ** generator.integers(-30, 30, 40_000)
    cells = list(map(repr, values.tolist()))
    for row in (0, 16_383, 16_384, 39_999):
        cells[row], values[row] = "", np.nan
    cells[20_000], values[20_000] = "n/a", np.nan
    numbers, invalid = parse_numbers(StringColumn.of(cells))
    np.testing.assert_array_equal(numbers, values)
    assert np.flatnonzero(invalid).tolist() == [20_000]
