"""The guide to making tokens, and docs/examples/token_lm, with a tiny Mimi of random weights."""

import json
import shutil
import sys
from collections import Counter

import pytest
import torch

from tests.support.docs import blocks, section, shell, write
from tests.support.processes import PATIENCE, ROOT, Process, feeder, free_address
from tests.support.streams import fetch, from_toml

EXAMPLE, PAGE = ROOT / "docs/examples/token_lm", "guides/making-tokens.md"

# Runs the example's script, and notes the examples that each step trains on.
RECORDER = """
import json, os, runpy
from feeder.transformers import Trainer

def training_step(self, model, inputs, *rest, step=Trainer.training_step):
    with open(f"rank-{os.environ['RANK']}", "a") as file:
        ids = [id for id, repeated in zip(inputs.ids, inputs.repeated) if not repeated]
        print(json.dumps([inputs.epoch, ids]), file=file)
    return step(self, model, inputs, *rest)

Trainer.training_step = training_step
runpy.run_path("train.py", run_name="__main__")
"""


def save_tiny_mimi(folder):
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(0)
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "upsample_groups", "head_dim"], 8)
    sizes |= dict.fromkeys(["codebook_dim", "vector_quantization_hidden_dimension"], 8)
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1)
    model = MimiModel(MimiConfig(num_filters=2, num_quantizers=2, **sizes))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # they start at zero, which would make every code 0
            buffer.normal_(std=0.1)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    """Both examples name this folder, so the second finds its codes in the feature store."""
    if sys.version_info < (3, 11):
        pytest.skip("transformers needs Python 3.11")
    folder = tmp_path_factory.mktemp("mimi")
    save_tiny_mimi(folder)
    return folder.as_posix()


@pytest.fixture(autouse=True)
def _offline_on_one_thread(monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)


def test_the_guide_shows_the_example_s_own_lines():
    assert blocks(PAGE, "python")[0] == (EXAMPLE / "codec.py").read_text()
    (commands,) = section(PAGE, "Train on the tokens", "sh")
    config = (EXAMPLE / "config.toml").read_text()
    assert [line for line in commands.splitlines() if line not in config] == []


def test_the_guide_s_first_example(mimi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config,), (codec, script) = blocks(PAGE, "toml"), blocks(PAGE, "python")
    write("config.toml", config.replace("kyutai/mimi", mimi))
    write("codec.py", codec)
    shell(*section(PAGE, "A complete example", "sh"))
    exec(script, variables := {})
    batch = variables["batch"]
    assert list(batch) == ["codes", "codes_lengths"]
    assert batch["codes"].shape == (len(batch.ids), 2, batch["codes_lengths"].max())


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on a named loopback interface")
def test_from_the_demo_corpus_to_a_model_trained_on_two_ranks(mimi, tmp_path, monkeypatch):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    monkeypatch.chdir(folder)
    config = (folder / "config.toml").read_text().replace("kyutai/mimi", mimi)
    (folder / "config.toml").write_text(config)
    prepared = feeder("prepare", "config.toml")
    assert prepared.returncode == 0, prepared.stderr

    stream = from_toml(config, folder).latest["train"]
    labels = fetch(stream, "wavs/000.wav")["labels"][0]
    *codes, end = labels[labels != -100].tolist()
    assert (len(codes), end) == (2 * int(12.5 * stream.table.seconds()[0]), 999)
    assert len(set(codes)) > 2

    (folder / "recorder.py").write_text(RECORDER)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_address().rpartition(":")[2]]
    env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with Process([*command, "recorder.py"], env) as process:
        assert process.wait(2 * PATIENCE) == 0, process.log

    ranks = [(folder / f"rank-{rank}").read_text().splitlines() for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    steps = map(json.loads, ranks[0] + ranks[1])
    seen = Counter((epoch, id) for epoch, ids in steps for id in ids)
    assert seen == {(epoch, f"wavs/{n:03}.wav"): 1 for epoch in range(2) for n in range(256)}
    (state,) = folder.glob("run/checkpoint-*/trainer_state.json")
    first, second = (log["loss"] for log in json.loads(state.read_text())["log_history"])
    assert second < first - 0.5
