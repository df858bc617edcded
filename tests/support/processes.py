"""Real processes, waited for by what they print."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 90


def feeder(*arguments, **options):
    """Run a command to its end."""
    command = [sys.executable, "-m", "feeder", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def error_of(result):
    """The one message of a command that failed."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class Process:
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
        self._news = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def expect(self, pattern, count=1):
        """Wait until the output has matched `count` times, and return the matches."""
        with self._news:
            self._news.wait_for(
                lambda: self._ended or len(re.findall(pattern, self.log)) >= count, PATIENCE
            )
        found = re.findall(pattern, self.log)
        assert len(found) >= count, f"no {pattern!r} in:\n{self.log}"
        return found

    def wait(self, patience=PATIENCE):
        """The exit status, once all output is in."""
        with self._news:
            assert self._news.wait_for(lambda: self._ended, patience), self.log
        return self.popen.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                with self._news:
                    self.log += line
                    self._news.notify_all()
        with self._news:
            self._ended = True
            self._news.notify_all()


class Daemon(Process):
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
    """A daemon in which `patch` has slowed or stopped something."""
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
