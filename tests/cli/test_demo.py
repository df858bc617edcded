import re
import subprocess
import sys

from tests.support.processes import PATIENCE, ROOT, error_of, feeder, free_address


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def test_the_demo_trains_and_shows_its_waiting(tmp_path):
    printed = feeder("demo", cwd=tmp_path).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+), [\d.]+ s spent waiting", printed)]
    assert len(losses) == 8
    assert losses[-1] < losses[0] / 4
    assert list(tmp_path.iterdir()) == []


def test_without_torch_it_streams_arrays_and_says_so():
    script = "import sys; sys.modules['torch'] = None; from feeder._cli import main; main(['demo'])"
    printed = python("-c", script).stdout
    assert "PyTorch is not installed" in printed
    assert re.search(r"step=9, tokens=\[\d+, \d+\].* mel=\[\d+, 80, \d+\]", printed)


def test_client_py_without_a_daemon():
    message = error_of(python("client.py", free_address(), "--timeout", "0.5", cwd=ROOT))
    assert "Error: No daemon answered within 0.5 s" in message
    assert "Start one with `feeder serve CONFIG`" in message


def test_client_py_says_when_a_checkpoint_has_nothing_left_to_train(tmp_path, daemon):
    command = ROOT / "client.py", daemon.address, "--epochs", "1", "--checkpoint", tmp_path / "run"
    assert "Epoch 1: loss" in python(*command).stdout
    assert "Raise --epochs" in python(*command).stdout
