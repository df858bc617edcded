"""The body of a Ray test, which runs in a network namespace: python inside_ray.py FOLDER TEMP"""

import sys
from functools import partial
from pathlib import Path

from feeder._cluster.index import run_on_ray
from feeder._corpus.index import shards
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from tests.support.corpora import make_shards, write_config
from tests.support.processes import feeder
from tests.support.ray_cluster import ADDRESS, head_node

folder, temp = Path(sys.argv[1]), sys.argv[2]
corpus = make_shards(folder / "corpus", 6)
settings = CorpusSettings(path=str(corpus))
expected = open_index(settings, folder / "local", workers=1).digest

with head_node(temp) as ray:
    ray.expect("Ray runtime started")
    shards._index_shard = None  # so this process cannot do the work
    on_ray = partial(run_on_ray, ADDRESS)
    assert open_index(settings, folder / "cache", workers=1, run_shards=on_ray).digest == expected
    result = feeder("index", write_config(folder, corpus), "--ray", ADDRESS)
    assert "`main`: 48 clips" in result.stdout, result.stderr
print("passed")
