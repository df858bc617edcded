"""docs/examples/token_lm, with a tiny Mimi of random weights in place of the hub's."""

import json
import shutil
import sys
from collections import Counter

import pytest
import torch

from tests.support.docs import blocks
from tests.support.processes import PATIENCE, ROOT, Process, feeder, free_address
from tests.support.streams import fetch, from_toml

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


def test_the_page_on_making_tokens_shows_the_example_s_own_lines():
    for language, name in (("toml", "config.toml"), ("python", "codec.py"), ("sh", "config.toml")):
        (block,) = blocks("guides/making-tokens.md", language)
        source = (ROOT / "docs/examples/token_lm" / name).read_text()
        assert [line for line in block.splitlines() if line not in source] == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="transformers needs Python 3.11")
@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on a named loopback interface")
def test_from_the_demo_corpus_to_a_model_trained_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs/examples/token_lm", tmp_path / "example"))
    for name, value in {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "example"
    save_tiny_mimi(tmp_path / "mimi")
    config = (folder / "config.toml").read_text().replace("kyutai/mimi", str(tmp_path / "mimi"))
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
