"""Fingerprints, and restoring the stream version that a run began with."""

import re
import shutil

import pytest

from feeder import MismatchError
from feeder._wire.address import Fingerprint
from tests.support.corpora import make_corpus
from tests.support.streams import catalog, ids, stream

TRAIN = {"recipe": "tts", "batch_size": 4}


def test_the_fingerprint_leaves_out_seed_budget_mount_point_and_server(tmp_path, corpus):
    shutil.copytree(corpus.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    train = {"recipe": "tts", "batch_seconds": 9, "seed": 5, "unreadable": "raise", "repeat": 1}
    server = {"workers": 1, "cache": str(tmp_path / "cache")}
    moved = catalog(tmp_path / "copy/list.txt", server=server, train=train).latest["train"]
    assert moved.stream_version == stream(corpus).stream_version


def test_the_fingerprint_is_pinned(corpus):
    """Saved states hold the fingerprint, so a change here stops every checkpoint from loading."""
    assert stream(corpus).stream_version.fingerprint == Fingerprint(
        data="22787fdb6a1f5e678ef91fe3",
        tables="8f916ef6f089b81bec54bfd1",
        sampling="50a35c004e7062f082246324",
        fields="bb7bff0f80068afac0e98165",
    )


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"max_seconds": 0.9}, ["sampling"]),
        ({"drop_last": True}, ["sampling"]),
        ({"split": "train"}, ["sampling"]),
        ({"fields": {"mel": {"fmax": 7000}}}, ["fields"]),
        ({"crop_samples": 512, "repeat": 2}, ["sampling", "fields"]),
        ({"text_function": "builtins:str.upper"}, ["tables"]),
    ],
)
def test_a_mismatch_error_names_the_parts_that_differ(corpus, change, parts):
    with pytest.raises(MismatchError) as raised:
        catalog(corpus, train=TRAIN | change).restore(stream(corpus).stream_version)
    assert re.findall(r"(\w+) \(", str(raised.value)) == parts


def test_other_data_is_refused_though_the_cache_holds_it(tmp_path, corpus):
    with pytest.raises(MismatchError, match=r"differ in data \([^)]*\)\. Start the daemon"):
        catalog(make_corpus(tmp_path, 30)).restore(stream(corpus).stream_version)


def test_an_old_stream_version_is_restored_after_growth_and_a_new_one_is_found(tmp_path):
    manifest = make_corpus(tmp_path, 9)
    early = catalog(manifest)
    old = early.latest["train"]
    make_corpus(tmp_path, 5, first=9, letters="xyz", speakers=["new"])
    late = catalog(manifest)

    restored = late.restore(old.stream_version)
    assert (ids(restored), restored.info()) == (ids(old), old.info())
    assert len(ids(early.restore(late.latest["train"].stream_version))) == 14


def test_an_old_stream_version_is_restored_after_the_only_dev_clip_is_removed(tmp_path):
    manifest = make_corpus(tmp_path, 7, letters="uvw")
    tables = {side: TRAIN | {"split": side} for side in ("train", "dev")}
    tables["split"] = {"dev_fraction": 1e-9}
    old = catalog(manifest, **tables).latest
    kept = [line for line in manifest.read_text().splitlines() if ids(old["dev"])[0] not in line]
    manifest.write_text("\n".join(kept))
    now = catalog(manifest, **tables)
    assert len(ids(now.latest["train"])) == 5
    assert ids(now.restore(old["train"].stream_version)) == ids(old["train"])
