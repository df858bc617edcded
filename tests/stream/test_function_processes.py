"""Users' functions run in processes of their own, and behave there as they would on a thread."""

import errno
import gc
import os
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from feeder import DataError, FeederError
from feeder._core.errors import StorageUnavailableError
from feeder._core.stopwatch import Stopwatch
from feeder._features.clip import Clip
from feeder._functions import function as functions
from feeder._functions import process, worker
from feeder._functions.calls import call_batch_function
from feeder._functions.function import Call, UserFunction
from tests.support.arrays import RATE, stored_mel
from tests.support.streams import epoch, fetch, jobs

MEL = {"kind": "array"}
WAV = {"kind": "waveform", "sample_rate": RATE}
PID = "import os\ndef f(clip, generator, **_):\n    return [os.getpid()]\n"


def function(name="f", **settings):
    return {"kind": "function", "function": f"mine:{name}", **settings}


def pid_of(stream):
    return fetch(stream, "c0")["made"].item()


def test_the_process_is_light_and_ends_with_its_stream(make, arrays):
    code = """
import os, sys
def f(clip, generator):
    assert not {"numba", "scipy", "zmq", "soundfile", "msgspec"} & sys.modules.keys()
    return [os.getpid()]
"""
    stream = make(arrays, {"made": function()}, code)
    pid = pid_of(stream)
    assert pid_of(stream) == pid != os.getpid()
    del stream
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_calls_run_at_the_same_time(make, arrays, tmp_path):
    code = """
import os
from multiprocessing.connection import Client, Listener
def f(clip, generator, address):
    if clip.id == "c1":
        with Listener(address) as listener:
            listener.accept()
    while clip.id == "c2":
        try:
            Client(address)
            break
        except OSError:
            os.sched_yield()
    return [os.getpid()]
"""
    if sys.platform != "linux":
        pytest.skip("needs an abstract socket")
    stream = make(arrays, {"made": function(arguments={"address": f"\0{os.getpid()}"})}, code)
    pid_of(stream)
    with ThreadPoolExecutor(2) as threads:
        pids = threads.map(lambda id: fetch(stream, id)["made"].item(), ["c1", "c2"])
        assert len(set(pids)) == 2


def test_both_clips_have_the_same_interface():
    def public(kind):
        return {name for name in vars(kind) if name[0] != "_" or name == "__getitem__"}

    assert public(worker.Clip) == public(Clip)


def test_a_process_gives_the_same_batches_as_a_thread(make, arrays, monkeypatch):
    code = """
from concurrent.futures import ThreadPoolExecutor
kept = []
def inner(clip, generator):
    return {"noisy": clip["mel"] + generator.random(), "unused": lambda: "cannot be pickled"}
def outer(clip, generator):
    clip.audio(16000).fill(0)
    kept.append((clip["mel"], clip["mel"].copy()))
    assert all((array == copy).all() for array, copy in kept)
    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(lambda n: clip.part("mel", n, None).sum(), [0, -3, np.int8(5)]))
    try:
        clip.column("none")
    except feeder.SettingsError as error:
        parts.append(len(str(error)))
    sums = clip["inner"].sum(), clip.audio(16000).sum(), clip["mel"].mean(axis=0).sum()
    return [*parts, *sums, clip.length("mel"), clip.is_drawn, generator.random()]
def louder(samples, rate, generator):
    samples *= generator.random()
    return samples[::-1]
def last(batch, generator):
    batch["mel"] += generator.random()
    batch["half"] = batch["mel"][:, :, ::2]
    batch["rows"] = list(batch["wav"])
    batch["names"] = ["a"] * 4
"""
    fields = {
        "mel": MEL,
        "wav": WAV,
        "inner": function("inner", inputs=["mel"], output="noisy", hidden=True),
        "outer": function("outer", inputs=["mel", "inner"]),
    }
    transform = {"kind": "function", "function": "mine:louder", "probability": 0.7}

    def batches():
        stream = make(arrays, fields, code, transforms=[transform], batch_function="mine:last")
        return [batch.values for number in range(4) for batch in epoch(stream, number)]

    in_process = batches()
    assert not sys.modules["mine"].kept
    monkeypatch.setattr(process, "_START_SCRIPT", "raise SystemExit")
    monkeypatch.setattr(functions, "_pools", {})
    np.testing.assert_equal(in_process, batches())
    assert len(sys.modules["mine"].kept) == 16


def test_a_chunk_takes_one_exchange_and_reads_only_what_is_asked_for(make, arrays, monkeypatch):
    code = """
def f(clip, generator):
    return clip["pitch"] if clip.id != "c2" else clip.part("mel", 4, 6)[0]
"""
    fields = {"mel": MEL | {"hidden": True}, "pitch": MEL}
    stream = make(arrays, fields | {"made": function(inputs=["mel", "pitch"])}, code)
    epoch(stream)
    sent, reads = [], []
    send, reader = process.DaemonChannel.send, stream.table.arrays["mel"]
    read = reader.read
    monkeypatch.setattr(process.DaemonChannel, "send", lambda *a: (sent.append(a), send(*a)))
    monkeypatch.setattr(reader, "read", lambda *a: (reads.append(a[:3]), read(*a))[1])
    fetch(stream, "c0", "c1", "c3")
    assert (len(sent), reads) == (1, [])
    assert fetch(stream, "c2")["made"].tolist() == [stored_mel(arrays, "c2")[0, 4:6].tolist()]
    assert reads == [(2, 4, 6)]


def test_a_batch_is_changed_in_place_and_may_exceed_the_shared_memory(make, arrays, tmp_path):
    code = "def last(batch, generator):\n    for values in batch.values(): values[-1] = 7"
    make(arrays, {"mel": MEL}, code)
    batch = {"small": np.zeros(3, np.uint8), "large": np.zeros(2**27 + 1, np.uint8)}
    last = UserFunction("mine:last", None, tmp_path, "batch_function")
    (result,) = last.run(call_batch_function, [Call((batch, 0, ["uint8"]))])
    assert result["small"] is batch["small"]
    assert (result["small"].tolist(), result["large"][-2:].tolist()) == ([0, 0, 7], [0, 7])


CRASHES = {
    "ctypes.string_at(0)": "crashed its process with SIGSEGV",
    "os._exit(3)": "ended its process with status 3",
    "os.kill(os.getpid(), 9)": "SIGKILL, which the system sends when memory runs out",
    "os._exit(4) if os.fork() else signal.pause()": "status 4",
    "sys.exit(5)": r"raised SystemExit\(5\) at .*mine.py:\d",
}


@pytest.mark.skipif(os.name == "nt", reason="needs signals and fork")
@pytest.mark.parametrize(("line", "message"), CRASHES.items())
def test_a_crash_names_the_function_and_the_clip(make, arrays, monkeypatch, line, message):
    monkeypatch.setattr(process, "_CHECK_SECONDS", 0.05)
    code = f"""
import ctypes, os, signal, sys
def f(clip, generator):
    if clip.id == "c2":
        {line}
    return [1]
"""
    stream = make(arrays, {"made": function()}, code)
    with pytest.raises(FeederError, match=f"'c2' failed: mine:f .*{message}"):
        fetch(stream, "c0", "c1", "c2", "c3")
    assert fetch(stream, "c3", "c0")["made"].tolist() == [[1], [1]]


@pytest.mark.parametrize("place", ["input", "transform", "batch"])
def test_a_crash_is_named_wherever_the_function_is_used(make, arrays, place):
    code = """
import os
def bad(value, *_):
    if (value["wav"].size if isinstance(value, dict) else len(value)) == 9 * 200:
        os._exit(1)
    return value
def inner(clip, generator):
    return bad(clip["wav"])
def outer(clip, generator):
    return clip["inner"]
"""
    fields, settings, ids = {"wav": WAV}, {}, ["c0", "c1", "c3"]
    message = "the clip 'c3' failed: mine:bad ended its process"
    if place == "input":
        fields["inner"] = function("inner", inputs=["wav"], hidden=True)
        fields["outer"] = function("outer", inputs=["inner"])
        message = message.replace("bad", "inner")
    elif place == "transform":
        settings["transforms"] = [{"kind": "function", "function": "mine:bad"}]
    else:
        settings["batch_function"], ids = "mine:bad", ["c3"]
        message = "the clips 'c3' failed: mine:bad ended its process"
    stream = make(arrays, fields, code, **settings)
    with pytest.raises(FeederError, match=message):
        fetch(stream, *ids)
    assert fetch(stream, "c1")["wav_lengths"].tolist() == [41 * 200]


def test_a_crash_that_does_not_come_again_costs_no_batch(make, arrays, tmp_path):
    code = """
import os
def f(clip, generator):
    if clip.id == "c2" and os.path.exists(__file__ + ".crash"):
        os.remove(__file__ + ".crash")
        os._exit(1)
    return [int(clip.id[1])]
"""
    stream = make(arrays, {"made": function()}, code)
    (tmp_path / "mine.py.crash").touch()
    assert fetch(stream, "c0", "c1", "c2", "c3")["made"].tolist() == [[0], [1], [2], [3]]
    assert not (tmp_path / "mine.py.crash").exists()


@pytest.mark.parametrize(
    "line", ["threading.Event().wait()", "while True: pass", "while True: clip.part('mel', 0, 1)"]
)
def test_a_hang_names_the_function_and_the_clip(make, arrays, monkeypatch, capfd, line):
    code = f"""
import os, threading
def f(clip, generator):
    if clip.id == "c2":
        {line}
    return [os.getpid()]
"""
    stream = make(arrays, {"mel": MEL, "made": function(inputs=["mel"])}, code)
    pid = pid_of(stream)
    with monkeypatch.context() as patch:
        patch.setattr(process, "_CHECK_SECONDS", 0.02)
        patch.setattr(functions, "_MIN_QUIET_SECONDS", 0.3)
        patch.setattr(functions, "_QUIET_FACTOR", 0)
        with pytest.raises(FeederError, match=r"'c2' failed: mine:f has not returned after \d+ s"):
            fetch(stream, "c2")
    assert not psutil.pid_exists(pid)
    assert pid_of(stream) != pid
    assert os.name == "nt" or 'mine.py", line 7 in f' in capfd.readouterr().err


def test_loading_and_slow_functions_are_not_taken_for_hangs(monkeypatch, tmp_path):
    def seconds_until_stopped(limit, activity, call_numbers=lambda second: 0):
        now = 0
        monkeypatch.setattr(process, "time", types.SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(process, "_activity", lambda pid: activity(now))
        watchdog = process._Watchdog(0, "mine:f", limit)
        for now in range(10_000):
            if watchdog.has_expired(call_numbers(now), is_asking=False):
                return now - 1  # the first look at a process has nothing to compare with
        return None

    code = UserFunction("mine:f", None, tmp_path, "function")
    assert seconds_until_stopped(code._time_limit(is_first=True), lambda now: now) is None
    assert seconds_until_stopped(code._time_limit(is_first=True), lambda now: 0) == 240
    code._longest = {True: 100, False: 0.002}
    assert seconds_until_stopped(code._time_limit(is_first=True), lambda now: 0) == 1000
    later = code._time_limit(is_first=False)
    assert seconds_until_stopped(later, lambda now: 0) == 30
    assert seconds_until_stopped(later, lambda now: min(now, 100)) == 129
    assert seconds_until_stopped(later, lambda now: now) == 239
    assert seconds_until_stopped(later, lambda now: 0, lambda now: now // 20) is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_work_of_a_process_is_seen(make, arrays):
    stream = make(arrays, {"made": function()}, PID)
    before = process._activity(pid := pid_of(stream))
    pid_of(stream)
    assert process._activity(pid) > before


def test_a_new_process_runs_the_code_that_was_loaded(make, arrays, tmp_path):
    code = """
import os, early_helper
def f(clip, generator):
    import late_helper
    return [os.getpid(), 1, early_helper.N, late_helper.N]
"""
    helpers = [tmp_path / "early_helper.py", tmp_path / "late_helper.py"]
    for helper in helpers:
        helper.write_text("N = 1")
    stream = make(arrays, {"made": function()}, code)
    del sys.modules["early_helper"]
    (tmp_path / "mine.py").write_text(code.replace("1,", "22,"))
    helpers[0].unlink()
    pid, *numbers = fetch(stream, "c0")["made"][0].tolist()
    helpers[1].write_text("N = 22")
    psutil.Process(pid).kill()
    new_pid, *new_numbers = fetch(stream, "c0")["made"][0].tolist()
    assert len({pid, new_pid, os.getpid()}) == 3
    assert numbers == new_numbers == [1, 1, 1]


@pytest.mark.parametrize("refusal", ["raise OSError('in use')", "os._exit(1)"])
def test_a_module_that_only_the_daemon_can_import_runs_on_threads(make, arrays, caplog, refusal):
    code = f"{PID}if os.getpid() != {os.getpid()}: {refusal}"
    assert pid_of(make(arrays, {"made": function()}, code)) == os.getpid()
    assert "mine:f cannot run in a process of its own" in caplog.text


def test_running_out_of_descriptors_does_not_move_a_function_to_threads(make, arrays, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    stream = make(arrays, {"made": function()}, PID)
    psutil.Process(first := pid_of(stream)).kill()
    with monkeypatch.context() as patch:
        patch.setattr(process, "SharedMemory", refuse)
        with pytest.raises(StorageUnavailableError, match=r"Too many open files.*ulimit"):
            pid_of(stream)
    assert pid_of(stream) not in (first, os.getpid())


def test_a_lambda_in_a_module_made_at_run_time_runs_on_threads(make, arrays, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))
    module.f = lambda clip, generator: [os.getpid()]
    assert pid_of(make(arrays, {"made": function()}, PID)) == os.getpid()


def test_arguments_that_cannot_be_pickled_stay_on_threads(make, arrays, tmp_path):
    make(arrays, {"mel": MEL}, "def f(batch, generator, add):\n    batch['x'] = add(batch['x'])")
    code = UserFunction("mine:f", {"add": lambda x: x + 1}, tmp_path, "function")
    (result,) = code.run(call_batch_function, [Call(({"x": np.ones(1)}, 0, ["float64"]))])
    assert result["x"].tolist() == [2]


def test_a_function_that_takes_a_gpu_moves_to_the_threads(make, arrays):
    code = f"""
import os, sys, types
def f(clip, generator):
    if os.getpid() != {os.getpid()}:
        sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
    return [os.getpid()]
"""
    first, second = fetch(make(arrays, {"made": function()}, code), "c0", "c1")["made"][:, 0]
    assert (psutil.pid_exists(int(first)), second) == (False, os.getpid())


def test_a_function_may_start_processes_print_and_log(make, arrays, capfd):
    code = """
import logging, multiprocessing
def f(clip, generator):
    print("printed")
    logging.getLogger("feeder").warning("logged")
    with multiprocessing.Pool(1) as pool:
        return pool.map(abs, [-1, -2])
"""
    assert fetch(make(arrays, {"made": function()}, code), "c0")["made"].tolist() == [[1, 2]]
    assert {"printed", "logged"} <= {*"".join(capfd.readouterr()).split()}


def test_an_error_keeps_its_kind_and_leaves_no_cycle_that_holds_the_batch(make, arrays):
    code = """
class Noisy(feeder.DataError):
    def __init__(self, level, limit):
        super().__init__(f"{level} is over {limit}")
def f(clip, generator):
    if clip.id == "c1":
        raise Noisy(3, 2)
    return np.nan if clip.id == "c2" else 1
"""
    stream = make(arrays, {"mel": MEL, "made": function(padded=False)}, code)
    with pytest.raises(DataError, match="'c1': 3 is over 2"):
        fetch(stream, "c0", "c1")
    allocated = []

    def allocate(shape, dtype):
        allocated.append(weakref.ref(array := np.empty(shape, dtype)))
        return array

    gc.disable()
    try:
        assert jobs(stream)[0].build(Stopwatch(), allocate).repeated.sum() == 2
        assert [each() for each in allocated] == [None] * len(allocated) != []
    finally:
        gc.enable()
