"""Compiling and caching, as fresh processes see them."""

import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from feeder._dsp.spectrogram import Spectrogram
from tests.dsp.helpers import mel_settings, noise

ROOT = Path(__file__).parents[2]

CHECK_VALUES = """
from dataclasses import replace
import soxr
from feeder._dsp import soxr_hq
from feeder._dsp.resampling import resample
from feeder._dsp.settings import SpectrumSettings
from tests.dsp import reference
from tests.dsp.helpers import *

audio = fading(45_001)
for name in ("hifigan", "whisper", "styletts2", "gpt-sovits-v4", "tacotron"):
    expected = reference.mel(audio, reference.RECIPES[name])
    assert_close(compute(mel_settings(name), audio, 3), expected, 2e-3)
for n_fft in (30, 96, 1024):
    audio, recipe = noise(9001), replace(reference.HIFIGAN, n_fft=n_fft, win=n_fft, hop=25)
    actual = compute(SpectrumSettings(n_fft=n_fft, hop_length=25, power_offset=1e-9), audio, 1)
    assert_same_spectrum(actual, reference.spectrum(audio, recipe))
tone = resample(np.sin(np.arange(4000) / 40).astype(np.float32), 32000, 24000, "ffmpeg")
assert_close(tone[50:-50], np.sin(np.arange(3000) / 30)[50:-50], 1e-4)
audio = fading(44_100) / 8
assert soxr_hq._filter(44100, 24000)
assert_close(resample(audio, 44100, 24000, exact=False), soxr.resample(audio, 44100, 24000), 1e-6)
"""

# The smallest program stands for all where only the cache matters, since it compiles soonest.
PRINT_A_SAMPLE = """
import numpy as np
from feeder._dsp.kernel import programs
from feeder._jit import compiler

out = np.empty(1, np.float32)
pcm = np.array([16384], np.int16).view(np.uint8)
compiler.compile_program(programs.write_waveforms)(pcm, True, np.array([[0, 1, 0]]), out[None], 0)
print(out[0])
"""


def start(code, folder=ROOT, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment.update({name: str(value) for name, value in variables.items()})
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    text, _ = process.communicate()
    assert process.returncode == 0
    return text.strip()


def cache_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.nb[ic]")}


@pytest.fixture
def copy(tmp_path):
    """A folder with a copy of the package that has never been compiled."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "feeder", tmp_path / "feeder", ignore=ignore)
    return tmp_path


def has_avx2():
    from numba.core.codegen import get_host_cpu_features

    return "+avx2" in get_host_cpu_features().split(",")


@pytest.mark.parametrize(("lanes", "features"), [(4, ""), (8, "+avx,+avx2,+fma")])
def test_narrower_processors_give_the_same_values(lanes, features):
    if features and not has_avx2():
        pytest.skip(f"this {platform.machine()} processor has no AVX2")
    code = CHECK_VALUES + "from feeder._jit.vectors import LANES; print(LANES)"
    assert output(start(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)) == str(lanes)


def test_processes_that_start_together_leave_a_cache_that_follows_edits(copy):
    processes = [start(PRINT_A_SAMPLE, copy) for _ in range(2)]
    assert [output(process) for process in processes] == ["0.5", "0.5"]
    written = cache_files(copy)
    assert written

    assert output(start(PRINT_A_SAMPLE, copy)) == "0.5"
    assert cache_files(copy) == written

    helper = copy / "feeder" / "_dsp" / "kernel" / "samples.py"
    helper.write_bytes(helper.read_bytes().replace(b"* INT16_SCALE", b"* INT16_SCALE * 3"))
    assert output(start(PRINT_A_SAMPLE, copy)) == "1.5"


def test_a_damaged_cache_is_survived(tmp_path):
    output(start(PRINT_A_SAMPLE, NUMBA_CACHE_DIR=tmp_path))
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert output(start(PRINT_A_SAMPLE, NUMBA_CACHE_DIR=tmp_path)) == "0.5"


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache folder cannot be redirected")
def test_no_writable_folder(copy):
    # A file in a folder's place stops even root, which permissions do not.
    blocked = copy / "feeder" / "_dsp" / "kernel" / "__pycache__"
    blocked.touch()
    code = "import logging, sys; logging.basicConfig(level='INFO', stream=sys.stdout)"
    text = output(start(code + PRINT_A_SAMPLE, copy, HOME=blocked, XDG_CACHE_HOME=blocked))
    assert "without a cache" in text
    assert text.endswith("0.5")


def test_heavy_libraries_wait_until_they_are_needed():
    code = """
import sys
from feeder._dsp.settings import MelSettings
from feeder._dsp.spectrogram import Spectrogram

def loaded():
    return sorted({"numba", "librosa", "scipy.fft", "scipy.signal"} & set(sys.modules))

spectrogram = Spectrogram(MelSettings())
print(loaded())
spectrogram.warm()
print(loaded())
"""
    assert output(start(code)).splitlines() == ["[]", "['numba']"]


def test_the_kernel_releases_the_gil():
    """With switching off, another thread gets its turn only if a call gives up the GIL."""
    spectrogram, audio = Spectrogram(mel_settings("hifigan")), noise(500_000)
    out = np.empty((80, spectrogram.frames(len(audio))), np.float32)
    spectrogram.write(audio, out)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(spectrogram.write(audio, out) or ran.is_set() for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
