import pytest

from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def index_of(cache):
    def index_of(path, *, verify=False, progress=None, **settings):
        corpus = CorpusSettings(path=str(path), **settings)
        return open_index(corpus, cache, workers=2, verify=verify, progress=progress)

    return index_of
