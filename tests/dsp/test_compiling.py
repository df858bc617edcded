"""Tests how fresh processes compile kernels and cache them."""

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
from feeder._jit.sources import imported_sources
from tests.dsp.helpers import mel_settings, noise

ROOT = Path(__file__).parents[2]

CHECK_VALUES = """
from dataclasses import replace
import soxr
from feeder._dsp.resampling import resample, soxr_hq
from feeder._dsp.spectrogram import SpectrumSettings
from tests.dsp import reference
from tests.dsp.helpers import *

audio = fading_tone(45_001)
for name in ("hifigan", "whisper", "styletts2", "gpt-sovits-v4", "tacotron"):
    expected = reference.mel(audio, reference.DEFINITIONS[name])
    assert_close(compute_spectrogram(mel_settings(name), audio, 3), expected, 2e-3)
for n_fft in (30, 96, 1024):
    audio, definition = noise(9001), replace(reference.HIFIGAN, n_fft=n_fft, win=n_fft, hop=25)
    settings = SpectrumSettings(n_fft=n_fft, hop_length=25, power_offset=1e-9)
    actual = compute_spectrogram(settings, audio, 1)
    assert_same_spectrum(actual, reference.spectrum(audio, definition))
tone = resample(np.sin(np.arange(4000) / 40).astype(np.float32), 32000, 24000, "ffmpeg")
assert_close(tone[50:-50], np.sin(np.arange(3000) / 30)[50:-50], 1e-4)
audio = fading_tone(44_100) / 8
assert soxr_hq._find_filter(44100, 24000)
assert_close(resample(audio, 44100, 24000, exact=False), soxr.resample(audio, 44100, 24000), 1e-6)
"""

# Tests of the cache use the smallest kernel, since it compiles fastest.
PRINT_A_SAMPLE = """
import numpy as np
from feeder._dsp import waveform_kernel
from feeder._jit.compiler import compile_kernel

out = np.empty(1, np.float32)
pcm = np.array([16384], np.int16).view(np.uint8)
compile_kernel(waveform_kernel.write_waveforms)(pcm, True, np.array([[0, 1, 0]]), out[None], 0)
print(out[0])
"""


def start_python(code, folder=ROOT, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment.update({name: str(value) for name, value in variables.items()})
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def read_output(process):
    text, _ = process.communicate()
    assert process.returncode == 0
    return text.strip()


def cache_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.nb[ic]")}


@pytest.fixture
def package_copy(tmp_path):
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
    assert read_output(
        start_python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
    ) == str(lanes)


def test_processes_that_start_together_leave_a_cache_that_follows_edits(package_copy):
    processes = [start_python(PRINT_A_SAMPLE, package_copy) for _ in range(2)]
    assert [read_output(process) for process in processes] == ["0.5", "0.5"]
    written = cache_files(package_copy)
    assert written

    assert read_output(start_python(PRINT_A_SAMPLE, package_copy)) == "0.5"
    assert cache_files(package_copy) == written

    # Numba itself would notice only an edit to the kernel's own file.
    imported = package_copy / "feeder" / "_dsp" / "arrays.py"
    imported.write_bytes(imported.read_bytes().replace(b"SCALE = 1 /", b"SCALE = 3.0 /"))
    assert read_output(start_python(PRINT_A_SAMPLE, package_copy)) == "1.5"


@pytest.mark.parametrize(
    ("kernel", "dependencies"),
    [
        ("_codecs.flac_kernel", ["_codecs.audio_info", "_jit.bits", "_jit.vectors"]),
        ("_io.batched_source_kernel", ["_jit.libc"]),
        ("_dsp.spectrogram.kernel", ["_dsp.spectrogram.mel_kernel", "_dsp.arrays"]),
        (
            "_dsp.resampling.polyphase_kernel",
            ["_dsp.resampling.polyphase_tables", "_jit.transpose"],
        ),
    ],
)
def test_the_cache_key_covers_direct_and_indirect_imports(kernel, dependencies):
    found = imported_sources(f"feeder.{kernel}")
    assert {f"feeder.{name}" for name in (kernel, *dependencies)} <= set(found)
    assert "feeder._dsp.pitch.fast_kernel" not in found


def test_a_damaged_kernel_is_compiled_again_and_unused_ones_are_removed(tmp_path):
    read_output(start_python(PRINT_A_SAMPLE, NUMBA_CACHE_DIR=tmp_path))
    (code,) = tmp_path.rglob("*.nbc")
    content = code.read_bytes()
    code.write_bytes(damaged := content[:1024] + bytes(1024) + content[2048:])
    old, recent = code.with_name("old.nbc"), code.with_name("recent.nbc")
    old.touch(), recent.touch()
    os.utime(old, (0, 0))
    assert read_output(start_python(PRINT_A_SAMPLE, NUMBA_CACHE_DIR=tmp_path)) == "0.5"
    assert code.read_bytes() != damaged
    assert set(cache_files(tmp_path)) == {code, recent}


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache folder cannot be redirected")
def test_no_writable_folder(package_copy):
    # A file in a folder's place stops even root, which permissions do not.
    blocked = package_copy / "feeder" / "_dsp" / "__pycache__"
    blocked.touch()
    code = "import logging, sys; logging.basicConfig(level='INFO', stream=sys.stdout)"
    text = read_output(
        start_python(code + PRINT_A_SAMPLE, package_copy, HOME=blocked, XDG_CACHE_HOME=blocked)
    )
    assert "without a cache" in text
    assert text.endswith("0.5")


def test_heavy_libraries_wait_until_they_are_needed():
    code = """
import sys
from feeder._dsp import alignment, pitch, prosody, resampling, waveform
from feeder._dsp.spectrogram import MelSettings, Spectrogram

def loaded():
    return sorted({"numba", "librosa", "scipy.fft", "scipy.signal"} & set(sys.modules))

spectrogram = Spectrogram(MelSettings())
print(loaded())
spectrogram.warm_up()
print(loaded())
"""
    assert read_output(start_python(code)).splitlines() == ["[]", "['numba']"]


def test_the_kernel_releases_the_gil():
    """With thread switching off, another thread runs only if a call releases the GIL."""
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
