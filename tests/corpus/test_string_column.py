"""Columns of strings."""

import numpy as np
import pytest

from feeder._corpus.columns import StringColumn


@pytest.mark.parametrize("values", [[], [""], ["é", "", "好 a"]])
def test_strings_behave_as_a_sequence(values):
    strings = StringColumn.of(iter(values))
    assert list(strings) == strings[:] == values
    assert [strings[row] for row in np.arange(-len(strings), len(strings))] == 2 * values
    assert strings.data.tobytes() == "".join(values).encode()
    with pytest.raises(IndexError):
        strings[len(values)]
