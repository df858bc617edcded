"""Hugging Face's trainers with Loaders, on one rank in this process and on two under torchrun."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from feeder import Loader, MismatchError, SettingsError
from feeder._config.recipes import tomllib
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.docs import blocks
from tests.support.processes import PATIENCE, ROOT, Daemon, Process, free_address

if sys.version_info < (3, 11):
    pytest.skip("the supported transformers need Python 3.11", allow_module_level=True)

CONFIG, WHISPER_CONFIG, MASK_CONFIG = blocks("guides/transformers.md", "toml")
SCRIPT, WHISPER_SCRIPT, EXTRACTOR = blocks("guides/transformers.md", "python")
LABELS = {"kind": "tokens", "pad_value": -100}


@pytest.fixture(scope="module")
def checks():
    """Imported only here, because every test process would pay for it at collection."""
    from tests.frameworks import transformers_checks

    gc.freeze()  # each `train` collects garbage, which is slow with so many modules
    yield transformers_checks
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _environment_restored():
    """TrainingArguments sets variables that later tests' processes would inherit."""
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="1"):
        yield


@pytest.fixture(scope="module")
def address(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("config")
    (folder / "extractor.py").write_text(EXTRACTOR)
    fields = tomllib.loads(MASK_CONFIG)["streams"]["train"]["fields"]
    ctc = {"fields": fields | {"text": {"kind": "column"}}, "batch_size": 30}
    uneven = ctc | {"batch_size": 3, "where": {"id": [clip_id(n) for n in range(17)]}}
    mel = {"kind": "mel", "preset": "whisper"}
    streams = {
        "ctc": ctc,
        "uneven": uneven,
        "equal": uneven | {"equal_rows": True},
        "single": ctc | {"where": {"id": clip_id(0)}},
        "whisper": {
            "fields": {"input_features": mel, "labels": LABELS},
            "crop_samples": 16_000,
            "short_clips": "pad",
        },
        "mels": {
            "fields": {
                "mel": mel,
                "turned": mel | {"time_first": True},
                "labels": {"kind": "tokens"},
            }
        },
        "recipe": {"recipe": "whisper", "batch_size": 2, "where": {"id": [clip_id(0), clip_id(1)]}},
    }
    with Daemon(write_config(folder, corpus, **streams)) as daemon:
        yield daemon.address


@pytest.mark.parametrize(
    "name",
    [
        "resuming",
        "max_steps_and_the_best_model",
        "batches_read_ahead_and_unknown_positions",
        "against_the_usual_trainer",
        "evaluation",
        "generation",
    ],
)
def test_one_rank(checks, address, tmp_path, name):
    getattr(checks, f"check_{name}")(address, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on a named loopback interface")
def test_two_ranks_and_a_resume_on_one(checks, address, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_address().rpartition(":")[2]]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with Process([*command, checks.__file__, address, tmp_path], env) as process:
        assert process.wait(3 * PATIENCE) == 0, process.log  # one launch does the work of six tests
    before = []
    for rank in range(2):
        with Loader(address, "ctc", batch_size=3, rank=rank, world_size=2) as loader:
            before += [id for batch in list(loader)[:6] for id in batch.ids]
    checkpoint = tmp_path / "check_resuming/unbroken/checkpoint-2"
    checks.check_resized(checks.train(address, tmp_path, checkpoint, logging_steps=1), before)


def test_callbacks_may_peek_and_evaluate_and_training_may_start_again(checks, address, tmp_path):
    class Peek(checks.transformers.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            assert "text" not in next(iter(train_dataloader))
            next(iter(loader))

        on_step_end = on_train_begin

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    args = checks.arguments(tmp_path, **options)
    with Loader(address, "ctc", batch_size=15) as loader:
        trainer = checks.RecordingTrainer(checks.ctc_model(), args, None, loader, loader)
        trainer.add_callback(Peek)
        trainer.train()
        assert trainer.clips(0) == trainer.clips(1) == checks.CLIPS
        first = list(trainer.seen)
        for checkpoint, done in [(None, 0), ("checkpoint-1", 3), ("checkpoint-2", 4)]:
            trainer.seen.clear()
            trainer.train(checkpoint and str(tmp_path / checkpoint))
            assert trainer.seen == first[done:]


def test_a_refresh_is_trained_on_and_saved(checks, tmp_path):
    class Grow(checks.transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if state.epoch == 1:
                make_corpus(tmp_path, 8, first=4)
                loader.refresh()

    fields = {"input_values": {"kind": "waveform", "sample_rate": 16_000}, "labels": LABELS}
    config = write_config(tmp_path, make_corpus(tmp_path, 4), train={"fields": fields})
    args = checks.arguments(tmp_path, max_steps=3, save_strategy="epoch")
    with Loader(config, batch_size=3) as loader:
        for checkpoint, callbacks in [(None, [Grow]), (str(tmp_path / "checkpoint-1"), [])]:
            model = checks.ctc_model()
            trainer = checks.RecordingTrainer(model, args, None, loader, callbacks=callbacks)
            trainer.train(checkpoint)
            assert trainer.clips(1) == checks.CLIPS[:12]


class Echo(torch.nn.Module):
    """Predicts its own input, which has time on the last axis."""

    def forward(self, mel, labels):
        return {"loss": mel.mean(), "mel": mel}


def test_predictions_of_different_widths_on_their_last_axis(checks, address, tmp_path, caplog):
    with Loader(address, "mels", batch_size=8) as loader:
        result = checks.Trainer(Echo(), checks.arguments(tmp_path)).predict(loader)
        whole = loader.fetch(result.ids)
    assert result.predictions.shape == whole["mel"].shape
    assert (result.predictions == -100).any()
    for got, mel, length in zip(
        result.predictions, whole["mel"], whole["mel_lengths"], strict=True
    ):
        assert (got[:, :length] == mel[:, :length].numpy()).all()
    assert caplog.text.count("pad_value = -100") == 1


def test_a_collator_gets_unpadded_clips(checks, address, tmp_path):
    def keep(rows):
        return rows

    args = checks.arguments(tmp_path, remove_unused_columns=False)
    with Loader(address, "mels") as loader:
        trainer = checks.Trainer(Echo(), args, keep)
        rows, batch = next(iter(trainer.get_eval_dataloader(loader))), next(iter(loader))
        for id, row in zip(batch.ids, rows, strict=True):
            alone = loader.fetch([id])
            assert list(row) == list(alone)
            assert all(torch.equal(row[name], alone[name][0]) for name in row)
        args.remove_unused_columns = True
        assert list(next(iter(trainer.get_eval_dataloader(loader)))[0]) == ["mel", "labels"]


def test_a_processor_does_not_become_a_collator(checks, address, tmp_path):
    extractor = checks.transformers.Wav2Vec2FeatureExtractor()
    args = checks.arguments(tmp_path)
    trainer = checks.Trainer(checks.ctc_model(), args, processing_class=extractor)
    with Loader(address, "uneven") as loader:
        assert next(iter(trainer.get_eval_dataloader(loader))).ids


@pytest.mark.parametrize(
    ("budget", "warning"),
    [
        ({"batch_size": 3}, None),
        (
            {"batch_size": 5},
            "size=3 has no effect: the Loader of the stream `ctc` has batch_size=5",
        ),
        ({"batch_seconds": 4}, "has batch_seconds=4"),
    ],
)
def test_a_batch_size_without_effect_is_reported(
    checks, address, tmp_path, caplog, budget, warning
):
    with Loader(address, "ctc", **budget) as loader:
        args = checks.arguments(tmp_path, max_steps=1)
        checks.Trainer(checks.ctc_model(), args, train_dataset=loader).train()
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("loader_options", "options", "message"),
    [
        ({"output": "tuple"}, {}, "Remove `output`"),
        ({"rank": 0, "world_size": 2}, {}, "world_size=2, but the Trainer has 1"),
        ({}, {"auto_find_batch_size": True}, "loader.largest"),
        ({"stream": "recipe"}, {}, r"none of the fields .*mel.*text.*input_values"),
    ],
)
def test_bad_setups_are_explained(checks, address, tmp_path, loader_options, options, message):
    with Loader(address, **{"stream": "ctc"} | loader_options) as loader:
        args = checks.arguments(tmp_path, **options)
        with pytest.raises(SettingsError, match=message):
            checks.Trainer(checks.ctc_model(), args, train_dataset=loader).train()


def test_a_replaced_dataloader_is_refused(checks, address, tmp_path):
    class Replacing(checks.Trainer):
        def get_train_dataloader(self):
            return list(super().get_train_dataloader())

    with Loader(address, "single") as loader, pytest.raises(SettingsError, match="that override"):
        Replacing(checks.ctc_model(), checks.arguments(tmp_path), train_dataset=loader).train()


def test_a_checkpoint_of_other_data_is_refused(checks, address, tmp_path):
    checks.train(address, tmp_path, max_steps=1, save_strategy="steps")
    args = checks.arguments(tmp_path, max_steps=2)
    with Loader(address, "uneven") as loader:
        trainer = checks.Trainer(checks.ctc_model(), args, train_dataset=loader)
        with pytest.raises(MismatchError, match=r"loader_state.json.*ignore_data_skip=True"):
            trainer.train(resume_from_checkpoint=True)
        args.ignore_data_skip = True
        assert trainer.train(resume_from_checkpoint=True).global_step == 2


def test_the_import_error_says_what_to_install():
    script = "import sys; sys.modules['accelerate'] = None; import feeder.transformers"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=ROOT)
    assert 'needs accelerate. Run `pip install "speech-feeder[transformers]"`' in result.stderr


def test_the_page_s_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.toml").write_text(CONFIG)
    exec(SCRIPT, names := {})
    with names["train"], names["dev"] as dev:
        assert len(names["best_tokens"]) == dev.info["clips"]
    assert Path("run/checkpoint-3/loader_state.json").exists()


def save_tiny_whisper(checks, folder):
    """A random model and a tokenizer of bytes, with special tokens in Whisper's order."""
    from tokenizers.pre_tokenizers import ByteLevel

    names = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    vocab = {token: id for id, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    tokenizer = checks.transformers.WhisperTokenizer(vocab, [], pad_token=special[0])
    tokenizer.add_special_tokens({"extra_special_tokens": special[1:]})
    tokenizer.save_pretrained(folder)
    end, start, english, _, transcribe, no_timestamps = map(vocab.get, special)
    ids = {f"{name}_token_id": end for name in ("pad", "bos", "eos")}
    ids["decoder_start_token_id"] = start
    model = checks.whisper_model(frames=3000, symbols=len(vocab))
    model.config.update(ids)
    model.generation_config = checks.transformers.GenerationConfig(
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        **ids,
    )
    model.save_pretrained(folder)


def test_the_page_s_whisper_script(checks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("whisper.toml").write_text(WHISPER_CONFIG)
    save_tiny_whisper(checks, "openai/whisper-tiny")  # a folder of that name prevents the download
    exec(WHISPER_SCRIPT, names := {})
    with names["train"], names["dev"] as dev:
        ids = [id for batch in dev for id in batch.ids]
    printed = capsys.readouterr().out
    assert ids
    assert all(f"{id} " in printed for id in ids)
    assert Path("run/checkpoint-2/loader_state.json").exists()
    assert names["model"].generation_config.language == "en"
    inputs = names["collate"]([{"mel": torch.zeros(1), "text": text} for text in ("ab", "a")])
    longer, shorter = inputs["labels"].tolist()
    prefix = "<|en|><|transcribe|><|notimestamps|>"
    assert names["tokenizer"].decode(longer) == f"{prefix}ab<|endoftext|>"
    assert shorter[-2:] == [longer[-1], -100]
