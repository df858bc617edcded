"""Starts real processes for tests, and waits for what they print."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 90  # how many seconds a test waits for anything


def feeder(*arguments, **options):
    """Runs a `feeder` command to its end."""
    command = [sys.executable, "-m", "feeder", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def error_of(result):
    """Checks that a command failed without a traceback, and returns its message."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Process:
    """A subprocess whose output is collected in `log`. Leaving its `with` block kills it."""

    def __init__(self, command, env=None, **options):
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {}),
            **options,
        )
        self.pid = self.popen.pid
        self.log = ""
        self._ended = False
        self._output_changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def expect(self, pattern, count=1):
        """Waits until the output has matched `count` times, and returns the matches."""
        with self._output_changed:
            self._output_changed.wait_for(
                lambda: self._ended or len(re.findall(pattern, self.log)) >= count, PATIENCE
            )
        found = re.findall(pattern, self.log)
        assert len(found) >= count, f"no {pattern!r} in:\n{self.log}"
        return found

    def wait(self, patience=PATIENCE):
        """Waits for the end of the output, and returns the exit status."""
        with self._output_changed:
            assert self._output_changed.wait_for(lambda: self._ended, patience), self.log
        return self.popen.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                with self._output_changed:
                    self.log += line
                    self._output_changed.notify_all()
        with self._output_changed:
            self._ended = True
            self._output_changed.notify_all()


class Daemon(Process):
    """A `feeder serve` process that is listening on `address`."""

    def __init__(self, config, *flags, bind="tcp://127.0.0.1:*", prefix=(), **options):
        command = [*prefix, sys.executable, "-m", "feeder", "serve", config, "--bind", bind, *flags]
        super().__init__(command, **options)
        try:
            self.address = self.expect(r"Listening on ([^\s,]+)")[0]
        except BaseException:
            self.kill()
            raise


@contextmanager
def patched_daemon(config, patch):
    """Starts a daemon that first runs the Python source `patch`, to slow or stop something."""
    script = f"""
import os, sys, threading, time
from feeder._collate.builder import BatchBuilder
from feeder._cli import main
from feeder._server import handler
from feeder._dsp.spectrogram import Spectrogram
from feeder._stream.stream import Stream

def slowed(function, seconds=0.02, when=lambda *_: True):
    def call(*arguments, **options):
        time.sleep(seconds * when(*arguments))
        return function(*arguments, **options)
    return call

{patch}
main(["serve", sys.argv[1], "--bind", "tcp://127.0.0.1:*"])
"""
    with Process([sys.executable, "-c", script, config]) as daemon:
        (daemon.address,) = daemon.expect(r"Listening on (\S+)")
        yield daemon
