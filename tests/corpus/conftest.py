import pytest

from feeder._corpus import CorpusSettings, open_index


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def index_of(cache):
    def index_of(path, *, verify=False, progress=None, **settings):
        corpus = CorpusSettings(path=str(path), **settings)
        return open_index(corpus, cache, workers=2, verify=verify, progress=progress)

    return index_of
