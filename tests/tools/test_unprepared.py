import json

from tests.support.models import Project
from tests.support.processes import feeder


def test_clips_are_checked_before_they_are_prepared(tmp_path):
    project = Project(tmp_path, 5)
    result = feeder("check", project.configure(train=project.fastspeech()), "--deep", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["clips"]) == (1, 5)
    assert "feeder prepare" in report["error"]
