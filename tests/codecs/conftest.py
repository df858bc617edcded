from tests.corpus.conftest import cache, index_of  # noqa: F401
