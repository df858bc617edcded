from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("real test data is not present in ../shared")
    return SHARED
