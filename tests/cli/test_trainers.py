"""The parts of `make trainers` that need no checkout: each of its comparisons can fail."""

import ast

import pytest

from trainers.__main__ import main
from trainers.shared import CheckError, Page, comparison, edit
from trainers.shared.comparison import Record


def run(*batches, loss=1.0, own=None):
    """One rank's records, with two steps in an epoch."""
    return [
        Record("train", step // 2, step, list(clips), None, {"loss": loss}, own)
        for step, clips in enumerate(batches)
    ]


def test_a_run_without_any_checkout_fails(tmp_path, capsys):
    with pytest.raises(SystemExit, match="Nothing was checked"):
        main([str(tmp_path)])
    assert "hifi-gan: skipped" in capsys.readouterr().out


def test_a_block_that_is_not_applied_is_an_error():
    page = Page("gpt-sovits.md")
    page.blocks("toml")
    with pytest.raises(CheckError, match="not applied"):
        page.require_all_taken(())
    page.blocks("python")
    page.require_all_taken(())


def test_a_place_must_be_found_exactly_once(tmp_path):
    (file := tmp_path / "a.py").write_text(
        "def f():\n    a = b = 1\n    if a:\n        a = o.g()\n"
    )
    with edit(file) as source:
        for name, count in (("a", 2), ("c", 0)):
            with pytest.raises(CheckError, match=f"{count} results for the assignment to `{name}`"):
                source.assignment(name)
        source.definition("f").call("g").enclosing(ast.If).replace("return b")
    assert file.read_text() == "def f():\n    a = b = 1\n    return b\n"


@pytest.mark.parametrize(
    "found",
    [
        [],
        run("ab"),
        run("ab", "dc"),
        run("ab", "cd", loss=1.001),
        run("ab", "cd", loss=float("nan")),
    ],
)
def test_runs_that_differ_are_refused(found):
    expected = [run("ab", "cd")]
    assert comparison.compare([run("ab", "cd", loss=1.00001)], expected, 1e-4, "") > 0
    with pytest.raises(CheckError):
        comparison.compare([found], expected, 1e-4, "")


@pytest.mark.parametrize("start", [0, 2, 4])
def test_a_run_must_resume_at_the_step_after_its_checkpoint(start):
    whole = run("ab", "cd", "ca", "db", "bc")
    comparison.compare_resumed([whole[:4]], [whole[3:]], [whole], 3)
    with pytest.raises(CheckError, match="After resuming"):
        comparison.compare_resumed([whole[:4]], [whole[start:]], [whole], 3)


@pytest.mark.parametrize("batches", [("ab", "c"), ("ab", "ce"), ("ab", "ca"), ("abcd",)])
def test_an_epoch_must_have_the_clips_and_steps_of_the_own_loader(batches):
    own = [["d", "a"], ["b", "c"]]
    comparison.compare_loops([run("ab", "cd", own=own)], same_steps=True)
    with pytest.raises(CheckError, match="own loader"):
        comparison.compare_loops([run(*batches, own=own)], same_steps=True)


@pytest.mark.parametrize("batches", [("ab", "cd"), ("ab", "cd", "ab", "cd")])
def test_epochs_must_differ_in_order(batches):
    comparison.require_new_order([run("ab", "cd", "ca", "db")])
    with pytest.raises(CheckError, match="different orders"):
        comparison.require_new_order([run(*batches)])
