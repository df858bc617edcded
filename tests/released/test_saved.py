"""The states, the cache and the store that the release wrote are used, and not made again."""

import shutil
from pathlib import Path

import pytest

from feeder import MismatchError
from tests.released import corpora, saved
from tests.released.observe import assert_same_batches, prepare, serve

pytestmark = pytest.mark.skipif(
    not Path(saved.WORKING_FOLDER).is_dir(), reason="the saved cache's paths need Linux"
)


def versions(files):
    """Writing to a file, or replacing it, changes its entry."""
    found = {
        file: (file.stat().st_ino, file.stat().st_mtime_ns, file.read_bytes()) for file in files
    }
    assert found
    return found


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A daemon whose corpus has grown, so that only the saved cache has the states' snapshot."""
    root = tmp_path_factory.mktemp("grown")
    saved.write_corpus(root, saved.GROWN)
    snapshots = list(saved.restore(root, "saved-cache").glob("corpus-v1-*/*/"))

    def files():
        return versions(file for folder in snapshots for file in folder.rglob("*.arrays"))

    before = files()
    with serve(root, "plain.toml") as address:
        yield address, lambda: files() == before


@pytest.mark.parametrize("name", saved.STATES)
def test_a_state_resumes_on_the_saved_index_and_tokens(name, grown, expected):
    (address, is_untouched), run = grown, expected["saved"][name]
    rest = saved.rest_of_epoch(address, run["state"], saved.STATES[name][1])
    assert_same_batches(rest, run["rest"])
    assert is_untouched()


def test_the_saved_tables_keep_their_order_and_the_clip_held_out_for_dev(grown, expected):
    found, released = saved.tables(grown[0]), expected["saved"]["tables"]
    assert found["symbols"][: len(released["symbols"])] == released["symbols"]
    assert (found["speakers"], found["dev"]) == (released["speakers"], released["dev"])


def test_without_the_saved_cache_neither_tables_nor_snapshot_are_the_same(tmp_path, expected):
    """Shows that the tests above cannot pass with a cache that is built again."""
    saved.write_corpus(tmp_path, saved.GROWN)
    with serve(tmp_path, "plain.toml") as address:
        found = saved.tables(address)
        for name, released in expected["saved"]["tables"].items():
            assert found[name][: len(released)] != released
        with pytest.raises(MismatchError, match="data"):
            saved.rest_of_epoch(address, expected["saved"]["mid-epoch"]["state"])


def test_the_saved_tables_follow_a_corpus_that_has_moved(tmp_path, expected):
    saved.write_corpus(tmp_path, saved.SAVED)
    saved.restore(tmp_path, "saved-cache")
    shutil.move(tmp_path / "main", tmp_path / "moved")
    config = tmp_path / "plain.toml"
    config.write_text(config.read_text().replace(f"{saved.WORKING_FOLDER}/main", "moved"))
    with serve(tmp_path, config.name) as address:
        assert saved.tables(address) == expected["saved"]["tables"]


def test_the_saved_store_is_served_and_nothing_is_computed(tmp_path, expected):
    saved.write_corpus(tmp_path, saved.SAVED)
    cache, store = (saved.restore(tmp_path, name) for name in ("saved-cache", "saved-store"))
    # Keys sample a file only after its first quarter. So silence before that changes no key, but
    # would show in any value that is computed again.
    for file in tmp_path.glob("main/*.wav"):
        content = file.read_bytes()
        file.write_bytes(content[:44] + bytes(1400) + content[1444:])
    corpora.fix_times(tmp_path / "main")

    def files():
        patterns = [(store, "*/*.table"), (store, "*/*.data"), (cache, "*/marks-1.arrays")]
        return [versions(folder.glob(pattern)) for folder, pattern in patterns]

    before, run = files(), expected["saved"]["stored"]
    # The daemon refuses to start if a model's output is missing.
    with serve(tmp_path, "stored.toml") as address:
        assert_same_batches(saved.rest_of_epoch(address, run["state"]), run["rest"])
    prepare(tmp_path, "stored.toml")
    assert files() == before
