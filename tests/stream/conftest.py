import sys

import pytest

from tests.support.arrays import make_arrays
from tests.support.streams import catalog


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    return make_arrays(tmp_path_factory.mktemp("arrays"))


@pytest.fixture
def make(tmp_path):
    """A stream of just these fields. `code` is the source of a module `mine` beside the config."""

    def make(corpus, fields, code="", **settings):
        (tmp_path / "mine.py").write_text(f"import numpy as np\nimport feeder\n{code}")
        train = {"fields": fields, "batch_size": 4} | settings
        # A cache of its own, since marks would join the symbols that other tests rely on.
        server = {"cache": str(tmp_path / ".cache")}
        return catalog(corpus, tmp_path, server=server, train=train).latest["train"]

    path = list(sys.path)
    yield make
    sys.modules.pop("mine", None)
    sys.path[:] = path
