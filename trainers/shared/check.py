"""What a trainer's module describes, and the runs that are made from it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainers.shared import comparison
from trainers.shared.comparison import LOADER_TOLERANCE, Records
from trainers.shared.errors import CheckError
from trainers.shared.pages import ROOT, Page

TIMEOUT = 900  # seconds for one run


@dataclass(frozen=True)
class Run:
    """One start of a trainer."""

    folder: Path  # the copy of the checkout, which is the current folder
    output: Path  # for checkpoints. A resumed run has that of the stopped run
    ranks: int
    resumes: bool = False


class Check(ABC):
    """How to train one project in one mode. Every `folder` is a temporary copy of its checkout."""

    name: str
    checkout: str  # the name of the checkout's folder
    page: str  # in docs/trainers
    other_headings: tuple[str, ...] = ()  # sections of the page that another check applies
    programs: tuple[str, ...] = ()  # which must be on the PATH
    python_path: tuple[str, ...] = ()  # folders of the checkout that the trainer imports from
    # A text in the page's blocks, and a replacement that changes the losses but not the clips.
    wrong_setting: tuple[str, str]
    same_steps = True  # whether an epoch must have as many steps as with the trainer's own loader

    @abstractmethod
    def follow_docs(self, folder: Path, page: Page) -> None:
        """Apply the page's steps, and nothing else."""

    @abstractmethod
    def write_corpus(self, folder: Path) -> None:
        """Write a corpus that fills every batch on one and on two ranks, so no clip is dropped."""

    @abstractmethod
    def adapt(self, folder: Path) -> None:
        """Add the shims, and the calls of `recording.begin_step` and `recording.record`.

        Both loaders' copies get this. In Feeder's, it comes after `follow_docs`.
        """

    @abstractmethod
    def replay(self, folder: Path) -> None:
        """Add the calls of `recording.replay` to the copy that keeps the trainer's own loader."""

    @abstractmethod
    def command(self, run: Run) -> list[str]:
        """Configure a tiny model, and return Python's arguments for two or more epochs."""

    @abstractmethod
    def stop_and_resume_steps(self, ranks: int) -> tuple[int, int]:
        """The step before which a run is killed, and the first step after its last checkpoint."""

    def more_checks(self, train: Callable[..., Records], folder: Path, work: Path) -> Iterable[str]:
        """Yield a line for each further check. `train(run, stop_at=None)` makes a run."""
        return ()


def run_check(check: Check, checkout: Path, work: Path, rank_counts: list[int]) -> Iterator[str]:
    """Yield a line for each comparison that passes. Raise `CheckError` at the first that fails."""
    if missing := [name for name in check.programs if not shutil.which(name)]:
        raise CheckError(f"The trainer needs {' and '.join(missing)} on the PATH.")
    ours = _make_copy(check, checkout, work / "feeder", Page(check.page))
    theirs = _make_copy(check, checkout, work / "own", None)
    for ranks in rank_counts:
        runs = work / f"ranks-{ranks}"
        label = "1 rank" if ranks == 1 else f"{ranks} ranks"

        unbroken = _train(check, Run(ours, runs / "unbroken", ranks))
        comparison.require_new_order(unbroken)
        own = _train(check, Run(theirs, runs / "own", ranks), replay=runs / "unbroken-records")
        comparison.compare_loops(own, check.same_steps)
        largest = comparison.compare(unbroken, own, LOADER_TOLERANCE, "Beside its own loader")
        kinds = [each.kind for each in unbroken[0]]
        yield (
            f"{label}: {kinds.count('train')} steps and {kinds.count('validation')} validation "
            f"batches are within {largest:.1e} of its own loader's"
        )

        stop, resume = check.stop_and_resume_steps(ranks)
        stopped = _train(check, Run(ours, runs / "broken", ranks), stop_at=stop)
        resumed = _train(check, Run(ours, runs / "broken", ranks, resumes=True))
        comparison.compare_resumed(stopped, resumed, unbroken, resume)
        yield f"{label}: killed before step {stop}, resumed at step {resume}, with equal losses"

        if ranks == rank_counts[0]:
            copy = _make_copy(
                check, checkout, work / "wrong", Page(check.page, check.wrong_setting)
            )
            wrong = _train(check, Run(copy, runs / "wrong", ranks))
            try:
                comparison.compare(wrong, own, LOADER_TOLERANCE, "A wrong setting is noticed")
            except comparison.ValuesDifferError as error:
                yield str(error)
            else:
                raise CheckError(f"The wrong setting {check.wrong_setting} was not noticed.")
    yield from check.more_checks(partial(_train, check), ours, work)


def _make_copy(check: Check, checkout: Path, folder: Path, page: Page | None) -> Path:
    """Copy the checkout. With a page it uses Feeder, and without one its own loader."""
    # Links are followed, so that no change can reach the checkout through one.
    ignore = shutil.ignore_patterns(".*venv", ".git", "__pycache__", "logs", "*.wav", "*.pth")
    shutil.copytree(checkout, folder, ignore=ignore, ignore_dangling_symlinks=True)
    check.write_corpus(folder)
    if page:
        check.follow_docs(folder, page)
        page.require_all_taken(check.other_headings)
    else:
        check.replay(folder)
    check.adapt(folder)
    return folder


def _train(
    check: Check, run: Run, replay: Path | None = None, stop_at: int | None = None
) -> Records:
    records = run.output.with_name(f"{run.output.name}{'-resumed' * run.resumes}-records")
    records.mkdir(parents=True)
    run.output.mkdir(exist_ok=True)
    paths = [*(run.folder / each for each in check.python_path), ROOT]
    environment = os.environ | {
        "CHECK_RANKS": str(run.ranks),
        "CHECK_RECORDS": str(records),
        "CHECK_REPLAY": str(replay or ""),
        "CHECK_STOP_AT": str(stop_at),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "FEEDER_CACHE": str(run.folder / "feeder-cache"),
        "OMP_NUM_THREADS": "1",
        # TorchScript rewrites a function after its first calls, which changes how gradients round.
        # A resumed run makes those first calls at another step than an unbroken run.
        "PYTORCH_JIT": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
    }
    log = records / "log.txt"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *check.command(run)],
            cwd=run.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    ending = _wait_and_kill(process, records, run.ranks)
    if ending != ("ended with status 0" if stop_at is None else "reached its stop"):
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
        raise CheckError(f"The run `{run.output.name}` {ending}. Its output ends with:\n{tail}")
    return [comparison.read_records(records, rank) for rank in range(run.ranks)]


def _wait_and_kill(process: subprocess.Popen, records: Path, ranks: int) -> str:
    """Return how the run ended. None of its processes is left afterwards."""
    deadline = time.monotonic() + TIMEOUT
    try:
        while process.poll() is None:
            if len(list(records.glob("stopped-*"))) == ranks:
                return "reached its stop"
            if time.monotonic() > deadline:
                return f"did not end in {TIMEOUT} s"
            time.sleep(0.2)
        return f"ended with status {process.returncode}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
