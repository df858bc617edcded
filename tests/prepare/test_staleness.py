"""The store notices changes to files and settings, even badly timed or subtle ones."""

import os
import shutil

import numpy as np
import pytest
import soundfile

from feeder import MismatchError
from feeder._config.config import load_config
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display
from tests.support.corpora import RATE, clip_id, make_corpus
from tests.support.models import contents
from tests.support.streams import epoch, fetch


def halve(project, number):
    """Halve a clip's samples, keeping its size. Returns a function that restores file and time."""
    path = project.corpus.parent / clip_id(number)
    backup = shutil.copy2(path, project.folder / "backup")
    soundfile.write(path, soundfile.read(path, dtype="int16")[0] // 2, RATE)
    return lambda: shutil.copy2(backup, path)


def test_a_file_rewritten_while_a_stream_runs_is_not_stored_as_the_original(project):
    project.configure(train={"mel": {}})
    expected = contents(epoch(project.stream()))
    project.configure(train={"mel": {"store": True}})
    stream = project.stream()
    put_back = halve(project, 3)
    assert contents(epoch(stream)) != expected
    stream.builder.stored[0].collection.flush()
    put_back()
    assert contents(epoch(project.stream())) == expected


def test_a_file_rewritten_during_a_run_is_left_for_the_next_run(project):
    project.configure(train={"codes": project.function()})
    job = PrepareJob(StreamCatalog(load_config(project.config), preparing=True))
    put_back = halve(project, 3)
    job.run(lambda job: ThreadWorkers(job.streams, 1), no_display)
    put_back()
    assert project.prepare() == {"codes": (1, 11, 0)}
    ((id, cause),) = job.totals.features[0].failures
    assert (id, "has changed" in cause) == (clip_id(3), True)


def test_an_older_snapshot_gets_the_values_of_the_files_as_they_are(project):
    project.configure(train={"mel": {"store": True}})
    project.prepare()
    stream_version = project.stream().stream_version
    make_corpus(project.corpus.parent, 2, first=12)
    project.stream()
    halve(project, 3)

    def resumed(store):
        config = load_config(project.configure(train={"mel": {"store": store}}))
        return contents(epoch(StreamCatalog(config).restore(stream_version)))

    assert resumed(True) == resumed(False)


def test_an_older_snapshot_is_told_to_prepare_and_then_finds_its_outputs(project):
    project.configure(train={"codes": project.function()})
    project.prepare()
    stream_version = project.stream().stream_version
    make_corpus(project.corpus.parent, 2, first=12)
    project.prepare()
    # As on a new disk: other file times, and no store.
    os.utime(project.corpus.parent / clip_id(3), (1, 1))
    shutil.rmtree(project.store)
    project.prepare()
    restored = StreamCatalog(load_config(project.config)).restore(stream_version)
    assert restored.stream_version == stream_version

    lines = project.corpus.read_text().splitlines(keepends=True)
    project.corpus.write_text("".join(lines[1:]))
    shutil.rmtree(project.store)
    project.prepare()
    with pytest.raises(MismatchError, match=r"`codes` is not prepared for 1 of its 12 clips"):
        StreamCatalog(load_config(project.config)).restore(stream_version)


def with_arrays(project):
    project.corpus = project.folder / "arrays"
    project.corpus.mkdir()
    samples = np.random.default_rng(0).uniform(-1, 1, 8000).astype(np.float32)
    np.savez(project.corpus / "a.npz", samples=samples, ids=np.array([1, 2, 1]))
    (project.folder / "bare.toml").write_text("")
    return {"recipe": "bare.toml", "batch_size": 1}


def test_the_rate_given_to_an_array_shapes_what_is_made_from_it(project):
    train = with_arrays(project)

    def mel(rate, store):
        samples = {"kind": "array", "sample_rate": rate}
        fields = {"samples": samples, "mel": {"kind": "mel", "of": "samples", "store": store}}
        project.configure(train=train | {"fields": fields})
        project.prepare()
        return fetch(project.stream(), "a")["mel"]

    mel(16000, True)
    np.testing.assert_array_equal(mel(16001, True), mel(16001, False))


def test_the_symbols_behind_a_corpus_s_own_ids_shape_the_outputs(project):
    train = with_arrays(project) | {"symbols": "symbols.txt"}
    with (project.folder / f"{project.module}.py").open("a") as module:
        module.write("def spelt(clip, _): return [ord(s) for s in clip.symbols('tokens')]\n")
    spelt = project.function("spelt", inputs=["tokens"])
    fields = {"tokens": {"kind": "tokens", "array": "ids"}, "spelt": spelt}
    project.configure(train=train | {"fields": fields})
    for table, expected in {"_ab": b"aba", "_ba": b"bab"}.items():
        (project.folder / "symbols.txt").write_text("\n".join(table))
        project.prepare()
        assert fetch(project.stream(), "a")["spelt"][0].tolist() == list(expected)


def test_a_corpus_swapped_for_a_copy_with_equal_sizes_and_times_is_noticed(project):
    project.configure(train={"mel": {"store": True}})
    project.prepare()
    for number in range(12):
        halve(project, number)
        shutil.copystat(project.folder / "backup", project.corpus.parent / clip_id(number))
    assert project.prepare() == {"mel": (12, 0, 0)}
    assert project.prepare() == {"mel": (0, 12, 0)}
