"""Small C libraries that LD_PRELOAD puts between a process and libc. They need Linux and `cc`."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np


@contextlib.contextmanager
def shim(name):
    """Compiles NAME.c, and yields the environment that loads it and the counters that it shares."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        flags = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-builtin"]
        subprocess.run(["cc", *flags, "-o", library, source, "-ldl"], check=True)
        counters = np.memmap(f"{folder}/counters", np.int64, "w+", shape=512)
        yield {"LD_PRELOAD": library, "SHIM_COUNTERS": f"{folder}/counters"}, counters
