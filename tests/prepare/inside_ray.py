"""The body of the Ray test, which runs in a network namespace: python inside_ray.py FOLDER TEMP"""

import re
import shutil
import sys

from tests.support.corpora import clip_id
from tests.support.models import Project, contents
from tests.support.processes import Process
from tests.support.ray_cluster import ADDRESS, head_node
from tests.support.streams import epoch

folder, temp = sys.argv[1:]

with head_node(temp) as ray:
    project = Project(folder, 24)
    project.set_text(2, "aqa")
    train = project.fastspeech()
    train["fields"] |= {"codes": project.function(), "mel": {"store": True}} | project.batched()
    project.configure(workers=1, train=train)
    project.prepare()
    local = project.stream()
    expected = contents(epoch(local))
    shutil.rmtree(project.store)
    project.calls()

    ray.expect("Ray runtime started")
    (project.folder / "fatal").write_text(clip_id(11))
    with Process(project.command("--ray", ADDRESS)) as run:
        assert run.wait() == 0, run.log
    assert "A Ray worker has died" in run.log, run.log
    assert re.search(r"durations +\d+ +\d+ +1 ", run.log), run.log
    calls = project.calls()
    batched = [call for call in calls if call.startswith("batched on cpu")]
    assert len(batched) == len(set(batched)) in (1, 2), calls
    assert {len(call.split()) - 1 for call in calls if call.startswith("batch ")} == {4}, calls
    loaders = [call.split()[1] for call in calls if call.startswith("loaded")]
    assert len(loaders) == len(set(loaders)) == 2, loaders
    assert str(run.pid) not in loaders
    assert project.stream().stream_version == local.stream_version
    assert contents(epoch(project.stream())) == expected
    assert not any(made for made, _, _ in project.prepare().values())
print("passed")
