import pytest

from tests.support.models import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
