"""Packed batches with a real causal model, and the examples of the page on token models."""

import json
import os
import re
import sys
from unittest import mock

import pytest
import torch

from feeder import Loader, SettingsError
from tests.support.corpora import write_config
from tests.support.docs import blocks
from tests.support.processes import Daemon
from tests.support.streams import epoch, fetch, from_toml
from tests.support.tokens import VOCABULARY, log_normal_lengths, make_tokens

if sys.version_info < (3, 11):
    pytest.skip("the supported transformers need Python 3.11", allow_module_level=True)

IDS = {"kind": "array", "array": "input_ids"}
PACKED = {"fields": {"input_ids": IDS, "labels": IDS}, "budget_field": "input_ids"}
PACKED |= {"pack_length": 64, "batch_size": 3}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A daemon's address, and the tokens of each id."""
    folder = tmp_path_factory.mktemp("packing")
    rows = make_tokens(folder / "tokens", log_normal_lengths(40, 14, longest=64))
    streams = {"train": PACKED, "equal": PACKED | {"equal_rows": True, "batch_size": 99}}
    with Daemon(write_config(folder, folder / "tokens", **streams)) as daemon:
        yield daemon.address, rows


@pytest.fixture(autouse=True)
def _environment_restored():
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="1"):
        yield


def make_model(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    # With large weights, the loss depends clearly on what each token attends to.
    options = {"initializer_range": 0.5, "attn_implementation": attention}
    config = LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes, **options)
    return LlamaForCausalLM(config).eval()


def unpacked_loss(model, examples):
    """The mean over all predicted tokens, with each example in a call of its own."""
    tensors = [torch.as_tensor(tokens)[None] for tokens in examples]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in tensors)
    return total.item() / sum(ids.numel() - 1 for ids in tensors)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_packed_loss_equals_the_unpacked_loss(served, attention):
    (address, rows), model = served, make_model(attention)
    with Loader(address) as loader, torch.no_grad():
        for batch in loader:
            expected = unpacked_loss(model, map(rows.get, batch.ids))
            assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, rel=1e-5)
            assert type(batch.to("cpu")["max_length_q"]) is int
        batch = loader.fetch(list(rows)[:9])
        attending_across = model(batch["input_ids"], labels=batch["labels"]).loss.item()
        assert abs(attending_across - unpacked_loss(model, map(rows.get, batch.ids))) > 1e-3


def make_trainer(model, folder, **options):
    from transformers import TrainingArguments

    from feeder.transformers import Trainer

    args = TrainingArguments(folder, use_cpu=True, report_to=[], use_cache=True, disable_tqdm=True)
    return Trainer(model, args, **options)


def test_the_trainer_keeps_the_examples_apart(served, tmp_path):
    (address, rows), model = served, make_model()
    given = []
    model.register_forward_pre_hook(lambda _, __, inputs: given.append(inputs), with_kwargs=True)
    with Loader(address, "equal") as loader:
        loss = make_trainer(model, tmp_path).evaluate(loader)["eval_loss"]
        assert {"position_ids", "cu_seq_lens_q", "max_length_k"} < given[0].keys()
        assert loss == pytest.approx(unpacked_loss(model, rows.values()), rel=1e-5)
        with pytest.raises(SettingsError, match="Remove the `data_collator`"):
            make_trainer(model, tmp_path, data_collator=list).evaluate(loader)
        with pytest.raises(SettingsError, match="takes no `position_ids`"):
            make_trainer(torch.nn.Linear(1, 1), tmp_path).evaluate(loader)


def test_filler_rows_have_no_part_in_the_evaluation_loss(served):
    from feeder._transformers.inputs import without_repeated_labels

    (address, rows), model, with_filler = served, make_model(), []
    for rank in range(4):
        with Loader(address, "equal", rank=rank, world_size=4) as loader:
            with_filler += [batch for batch in loader if batch.repeated.any()]
    batch = without_repeated_labels(with_filler[0])
    assert len(batch.ids) < len(with_filler[0].ids)
    expected = unpacked_loss(model, map(rows.get, batch.ids))
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, rel=1e-5)


def test_the_page_on_token_models(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    packed, budget = blocks("guides/token-models.md", "toml")
    (tmp_path / "config.toml").write_text(packed)
    torch.manual_seed(0)
    for script in blocks("guides/token-models.md", "python"):
        exec(script, {})
    first, *_, last = map(float, re.findall(r"loss (.*)", capsys.readouterr().out))
    assert last < first / 2

    batches = epoch(from_toml(f'corpora.main.path = "tokens"\n{budget}', tmp_path).stream("train"))
    shapes = [batch.values["input_ids"].shape for batch in batches]
    assert all(rows * width <= 16384 and width % 8 == 0 for rows, width in shapes)


def test_the_packed_batch_that_the_page_shows(tmp_path):
    make_tokens(tmp_path / "tokens", [5, 3, 6], input_ids=[[1] * 5, [2] * 3, [3] * 6])
    config = blocks("guides/token-models.md", "toml")[0].replace("= 256", "= 8")
    batch = fetch(from_toml(config, tmp_path).stream("train"), "t0", "t1", "t2")
    (shown,) = blocks("guides/token-models.md", "text")
    for name, values in (line.split(maxsplit=1) for line in shown.splitlines()):
        assert batch[name].tolist() == json.loads(values)
