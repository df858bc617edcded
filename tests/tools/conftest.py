"""Fixtures that run `feeder` commands in the test's own process."""

import json
from typing import NamedTuple

import pytest

from feeder._cli import main


class CommandResult(NamedTuple):
    """The exit status and the output of one command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed_with(self, *words):
        return (
            self.code == 1 and self.err.count("Error: ") == 1 and all(w in self.err for w in words)
        )


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder, beside which a test may put its corpus."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def feeder(here, capsys, monkeypatch):
    """Runs a command in this process. An error that would show a traceback fails the test."""
    # The handler would outlive the captured stream that it writes to.
    monkeypatch.setattr("feeder._cli.log_to_terminal", lambda: None)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return CommandResult(exit.value.code, *capsys.readouterr())

    return run
