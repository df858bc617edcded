"""Trains other projects' models with Feeder and with their own loaders, and compares the losses."""

import argparse
import importlib
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import trainers
from trainers.shared.check import Check, CheckError, run_check


def find_checks() -> dict[str, Check]:
    modules = [
        importlib.import_module(f"trainers.{each.name}")
        for each in pkgutil.iter_modules(trainers.__path__)
        if not each.ispkg and not each.name.startswith("_")
    ]
    return {check.name: check for module in modules for check in module.CHECKS}


def commit_of(checkout: Path) -> str:
    command = ["git", "--git-dir", checkout / ".git", "rev-parse", "--short=7", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def report(check: Check, checkouts: Path, work: Path, rank_counts: list[int]) -> str:
    """Run a check, print what it finds, and return "passed", "failed" or "skipped"."""
    checkout = checkouts / check.checkout
    if not checkout.is_dir():
        print(f"{check.name}: skipped, as there is no {checkout}")
        return "skipped"
    print(f"{check.name}, at commit {commit_of(checkout)}", flush=True)
    try:
        for line in run_check(check, checkout, work / check.name, rank_counts):
            print(f"  {line}", flush=True)
    except CheckError as error:
        print(f"  FAILED. {error}", flush=True)
        return "failed"
    return "passed"


def main(arguments: list[str] | None = None) -> None:
    checks = find_checks()
    parser = argparse.ArgumentParser(prog="python -m trainers", description=__doc__)
    parser.add_argument("checkouts", type=Path, help="the folder that holds the checkouts")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep copies and logs")
    options = parser.parse_args(arguments)
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists. Give --keep a new folder.")

    with tempfile.TemporaryDirectory(prefix="feeder-trainers-") as temporary:
        work = Path(options.keep or temporary).resolve()
        results = Counter(
            report(checks[name], options.checkouts, work, options.ranks) for name in options.only
        )
    print(", ".join(f"{results[each]} {each}" for each in ("passed", "failed", "skipped")))
    if results["failed"]:
        sys.exit(1)
    if not results["passed"]:
        sys.exit(f"Nothing was checked. Put a checkout in {options.checkouts}, or set CHECKOUTS.")


if __name__ == "__main__":
    # End by an exception, so that the current run is killed and the copies are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    main()
