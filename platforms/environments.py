"""Installs each platform's Python from conda-forge, and its packages with uv, into one folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from feeder._config.recipes import tomllib

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = ROOT / "pyproject.toml"
CONSTRAINTS = ROOT / "constraints.txt"
PROJECT = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
EMULATED_PYTHON = "3.11"  # the version that constraints.txt is for


@dataclass
class Environment:
    """The command that starts a Python, and the variables that it needs."""

    folder: Path
    python: list[str | Path]
    variables: dict[str, str] = field(default_factory=dict)

    def run(self, *arguments: str | Path, cwd: Path = ROOT) -> None:
        """Run Python on the checkout. Bytecode and compiled kernels are kept for the next run."""
        variables = os.environ | {
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONUNBUFFERED": "1",
            "NUMBA_CACHE_DIR": str(self.folder / "numba"),
            "FEEDER_CACHE": str(self.folder / "job/cache"),
        }
        command = [*map(str, self.python), *map(str, arguments)]
        # Under Wine, Python cannot start if one of its standard streams is a file.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=cwd, env=variables | self.variables, **pipes) as process:
            for line in process.stdout:
                print(line.decode(errors="replace").rstrip(), flush=True)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, shlex.join(command))


def native(folder: Path) -> Environment:
    return Environment(folder, [sys.executable])


def arm(folder: Path) -> Environment:
    qemu = _find_program("qemu-aarch64-static", "Debian's qemu-user-static")
    if not ARM_LIBRARIES.is_dir():
        sys.exit(f"{ARM_LIBRARIES} is missing. Install Debian's libc6-arm64-cross.")
    prefix = _install_python(folder, "linux-aarch64", EMULATED_PYTHON)
    packages = prefix / f"lib/python{EMULATED_PYTHON}/site-packages"
    _install_foreign_packages(packages, "aarch64-manylinux_2_28")
    # Python takes this script for `sys.executable`, so its children are emulated too.
    script = prefix / "bin/emulated-python"
    emulator = shlex.join([qemu, "-L", str(ARM_LIBRARIES), "-cpu", "neoverse-n1"])
    python = shlex.quote(str(prefix / "bin/python"))
    script.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" {python} "$@"\n')
    script.chmod(0o755)
    return Environment(folder, [script])


def windows(folder: Path) -> Environment:
    wine = _find_program("wine", "Debian's wine and wine64")
    prefix = _install_python(folder, "win-64", EMULATED_PYTHON)
    # Later releases load pydantic, which needs bcryptprimitives.dll, and Wine 8 lacks that.
    overrides = ["typer==0.15.4", "click==8.1.8"]
    packages = prefix / "Lib/site-packages"
    _install_foreign_packages(packages, "x86_64-pc-windows-msvc", overrides)
    # Wine lacks Windows's TCP_MAXRT, and ZeroMQ drops each connection on which it cannot set that.
    # With a class attribute of the option's name, pyzmq no longer passes the option on.
    (packages / "sitecustomize.py").write_text("import zmq\nzmq.Socket.tcp_maxrt = None\n")
    variables = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # No .NET and no browser. Wine's own C runtime lacks functions that NumPy calls.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        "WINEPATH": str(prefix / "Library/bin"),
        "LC_ALL": "C.UTF-8",  # the encoding of file names on this side
    }
    subprocess.run([wine, "winecfg", "-v", "win10"], env=os.environ | variables, check=True)
    return Environment(folder, [wine, prefix / "python.exe"], variables)


def oldest(folder: Path, extras: Sequence[str], others: Sequence[str]) -> Environment:
    """Install exactly the lowest declared versions, for the core and `extras`, with `others`."""
    prefix = _install_python(folder, "linux-64", OLDEST_PYTHON)
    optional = (each for extra in extras for each in PROJECT["optional-dependencies"][extra])
    declared = [*PROJECT["dependencies"], *optional]
    pins = [re.sub(r">=([\d.]+)", r"==\1", each, count=1) for each in declared if ">=" in each]
    python = prefix / "bin/python"
    # The lowest tokenizers and Typer exclude the lowest huggingface-hub, but only over parts that
    # Feeder does not use. So the hub overrides the first, and Typer's click overrides the hub's.
    overrides = [*(each for each in pins if each.startswith("huggingface-hub")), "click<8.2"]
    options = ["--python", python, "--overrides", "-", "--editable", ROOT]
    _uv_install(*options, *pins, *others, lines=overrides)
    return Environment(folder, [python])


def check_development_requirements() -> None:
    """Check that `make test` could install its packages on the lowest Python."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", PYPROJECT, "--extra", "dev"]
    options = ["--python-version", OLDEST_PYTHON, "--constraints", CONSTRAINTS]
    subprocess.run([*command, *options], stdout=subprocess.DEVNULL, check=True)


def _install_python(folder: Path, platform: str, version: str) -> Path:
    prefix = folder / f"python{version}"
    if not any(prefix.glob("conda-meta/python-*.json")):
        command = [_find_program("micromamba", "micromamba"), "create", "--quiet", "--yes"]
        options = ["--override-channels", "--channel", "conda-forge", "--platform", platform]
        subprocess.run([*command, *options, "--prefix", prefix, f"python={version}"], check=True)
    return prefix


def _install_foreign_packages(target: Path, platform: str, overrides: Sequence[str] = ()) -> None:
    # uv has no way to lift a constraint, so the overridden ones are left out.
    names = tuple(each.partition("==")[0] + "==" for each in overrides)
    lines = CONSTRAINTS.read_text("utf-8").splitlines()
    _uv_install(
        *("--target", target, "--python-platform", platform, "--python-version", EMULATED_PYTHON),
        *("--only-binary", ":all:", "--constraints", "-"),
        *("--requirements", PYPROJECT, "--extra", "codecs", "--extra", "parquet"),
        lines=[*overrides, *(line for line in lines if not line.startswith(names))],
    )


def _uv_install(*arguments: str | Path, lines: Sequence[str]) -> None:
    """`lines` are the contents of the file that an argument names as `-`."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", *arguments]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def _find_program(name: str, package: str) -> str:
    return shutil.which(name) or sys.exit(f"`{name}` is not on PATH. Install {package}.")
