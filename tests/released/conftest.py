import json
from pathlib import Path

import pytest

from tests.released import corpora


@pytest.fixture(scope="session")
def expected():
    return json.loads(Path(__file__).with_name("expected.json").read_text("utf-8"))


@pytest.fixture(scope="session")
def golden_corpora(tmp_path_factory):
    root = tmp_path_factory.mktemp("released").resolve()
    corpora.write_all(root)
    return root
