"""Checks of `feeder.transformers` that must hold on any number of ranks.

Usage under torchrun: transformers_checks.py ADDRESS FOLDER
Starting ranks is slow, so that one launch runs all of `CHECKS`.
"""

import gc
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import gather_object

from feeder import Loader
from feeder._client.session import Session
from feeder.transformers import Seq2SeqTrainer, Trainer

CLIPS = sorted(f"wavs/{number:03}.wav" for number in range(60))
SYMBOLS = 12


def ctc_model(dropout=0.1):
    """A model whose output for a clip does not depend on the rest of its batch."""
    torch.manual_seed(0)
    kinds = ("hidden", "activation", "attention", "final")
    config = transformers.Wav2Vec2Config(
        vocab_size=SYMBOLS,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        conv_dim=[4, 4],
        conv_kernel=[20, 8],
        conv_stride=[20, 8],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1,
        feat_extract_norm="layer",
        ctc_loss_reduction="mean",
        mask_time_length=2,
        mask_time_prob=dropout,
        layerdrop=0,
        **{f"{kind}_dropout": dropout for kind in kinds},
    )
    return transformers.Wav2Vec2ForCTC(config)


def whisper_model(frames=100, symbols=SYMBOLS):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        vocab_size=symbols,
        d_model=8,
        max_source_positions=frames // 2,
        dropout=0.1,
        init_std=1.0,  # so that the generated tokens depend on the audio
        pad_token_id=0,
        bos_token_id=10,
        decoder_start_token_id=10,
        eos_token_id=11,
        begin_suppress_tokens=None,
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return transformers.WhisperForConditionalGeneration(config)


def arguments(folder, **options):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "learning_rate": 0.01,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 3,  # the 20 or 10 batches of an epoch leave a short group
    }
    return transformers.Seq2SeqTrainingArguments(str(folder), **defaults | options)


class Recording:
    """Notes each batch that is trained on, as its epoch, its step and its clips."""

    def training_step(self, model, inputs, *others):
        vars(self).setdefault("seen", []).append((inputs.epoch, inputs.step, inputs.ids))
        return super().training_step(model, inputs, *others)

    def clips(self, epoch, steps=range(1000)):
        batches = gather_object(vars(self).get("seen", []))
        return sorted(id for e, step, ids in batches if e == epoch and step in steps for id in ids)


class RecordingTrainer(Recording, Trainer):
    """A Trainer that notes its batches."""


class RecordingSeq2SeqTrainer(Recording, Seq2SeqTrainer):
    """A Seq2SeqTrainer that notes its batches."""


def train(address, folder, resume=None, *, stream="ctc", size=3, callbacks=None, **options):
    kind, model = (
        (RecordingTrainer, ctc_model())
        if stream == "ctc"
        else (RecordingSeq2SeqTrainer, whisper_model())
    )
    args = arguments(folder, per_device_train_batch_size=size, **options)
    with Loader(address, stream, batch_size=size) as loader, Loader(address, stream) as dev:
        trainer = kind(model, args, train_dataset=loader, eval_dataset=dev, callbacks=callbacks)
        trainer.output = trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer


def same_weights(one, other):
    pairs = zip(one.model.parameters(), other.model.parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def logged_steps(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def check_resuming(address, folder):
    # This model draws random numbers in evaluation, which comes after an epoch's last checkpoint.
    options = {"eval_strategy": "epoch", "logging_steps": 1}
    unbroken = train(address, folder / "unbroken", save_strategy="steps", save_steps=1, **options)
    batches = 20 // unbroken.args.world_size
    ends = [*range(3, batches, 3), batches]
    assert unbroken.clips(0) == unbroken.clips(1) == CLIPS
    epochs = [entry["epoch"] for entry in logged_steps(unbroken)]
    assert epochs == [epoch + end / batches for epoch in range(2) for end in ends]

    for step, done in [(len(ends), batches), (len(ends) + 2, batches + 6)]:
        submit = Session._submit_address
        with mock.patch.object(Session, "_submit_address", autospec=True) as requests:
            requests.side_effect = submit
            checkpoint = folder / f"unbroken/checkpoint-{step}"
            resumed = train(address, folder / "resumed", checkpoint, **options)
        assert resumed.seen == unbroken.seen[done:]
        assert same_weights(resumed, unbroken)
        assert logged_steps(resumed) == logged_steps(unbroken)
        assert logged(resumed, "eval_loss")[-1] == logged(unbroken, "eval_loss")[-1]
        asked = [call.args[1] for call in requests.call_args_list]
        asked = [(a.epoch.number, a.step) for a in asked if a.epoch.layout.batch_size == 3]
        assert min(asked) == divmod(done, batches)
        metrics, rows = resumed.output.metrics, 120 - done * 3 * resumed.args.world_size
        assert metrics["train_samples_per_second"] == round(rows / metrics["train_runtime"], 3)

    finished = train(address, folder / "resumed", folder / f"unbroken/checkpoint-{2 * len(ends)}")
    assert same_weights(finished, unbroken)

    resized = train(
        address, folder / "resized", folder / "unbroken/checkpoint-2", size=7, **options
    )
    check_resized(resized, unbroken.clips(0, range(6)))


def check_resized(trainer, clips_before):
    assert sorted(clips_before + trainer.clips(0)) == trainer.clips(1) == CLIPS
    assert trainer.state.global_step == trainer.state.max_steps
    assert trainer.lr_scheduler.get_last_lr()[0] == 0 < logged(trainer, "learning_rate")[-1]
    epochs = [entry["epoch"] for entry in logged_steps(trainer)]
    assert (epochs, 1 in epochs, epochs[-1]) == (sorted(set(epochs)), True, 2)


def check_max_steps_and_the_best_model(address, folder):
    options = {"stream": "whisper", "max_steps": 9, "eval_strategy": "steps", "eval_steps": 3}
    options |= {"save_strategy": "steps", "save_steps": 3}
    unbroken = train(address, folder / "unbroken", **options)
    resumed = train(address, folder / "resumed", folder / "unbroken/checkpoint-3", **options)
    assert (unbroken.state.global_step, resumed.seen) == (9, unbroken.seen[9:])
    assert same_weights(resumed, unbroken)

    # With larger batches the same number of steps takes more epochs.
    options |= {"save_strategy": "no", "eval_strategy": "no"}
    resized = train(
        address, folder / "resized", folder / "unbroken/checkpoint-3", size=12, **options
    )
    assert resized.state.global_step == 9

    options |= {"save_strategy": "steps", "eval_strategy": "steps", "save_only_model": True}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    best = train(address, folder / "best", metric_for_best_model="loss", **options)
    with Loader(address, "whisper") as dev:
        losses = logged(best, "eval_loss")
        assert best.evaluate(dev)["eval_loss"] == max(losses) > losses[-1]
    light = train(
        address, folder / "light", folder / "best/checkpoint-3", stream="whisper", max_steps=4
    )
    assert light.seen[0] == unbroken.seen[9]


class StopWithinAGroup(transformers.TrainerCallback):
    """Ends training after the first batch of the third optimizer step."""

    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


def check_batches_read_ahead_and_unknown_positions(address, folder):
    stopped = train(address, folder, callbacks=[StopWithinAGroup], save_strategy="epoch")
    checkpoint = folder / "checkpoint-2"
    assert len(stopped.seen) == 7
    assert train(address, folder, checkpoint, max_steps=3).seen[0] == stopped.seen[6]

    again = train(address, folder, checkpoint, ignore_data_skip=True, num_train_epochs=1)
    assert (again.seen[0], again.clips(0)) == (stopped.seen[0], CLIPS)
    if stopped.is_world_process_zero():
        (checkpoint / "loader_state.json").unlink()
    stopped.accelerator.wait_for_everyone()
    with mock.patch("feeder._transformers.training.log") as log:
        assert train(address, folder, checkpoint, max_steps=3).seen == stopped.seen[:3]
    assert "start of epoch" in log.warning.call_args.args[0]


def token_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, : labels.shape[1]].mT
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def check_against_the_usual_trainer(address, folder):
    """The same batches, as an ordinary dataset, must give the same weights in both Trainers."""
    args = arguments(folder, num_train_epochs=1)
    by_rank = []
    for rank in range(args.world_size):
        with Loader(address, "ctc", batch_size=3, rank=rank, world_size=args.world_size) as loader:
            by_rank.append([dict(batch) for batch in loader])
    batches = [batch for step in zip(*by_rank, strict=True) for batch in step]

    with Loader(address, "ctc", batch_size=3) as loader:
        ours = Trainer(ctc_model(0), args, train_dataset=loader, compute_loss_func=token_loss)
        ours.train()
    args.per_device_train_batch_size, args.train_sampling_strategy = 1, "sequential"
    args.per_device_eval_batch_size, losses = 1, set()
    for kind in (transformers.Trainer, Trainer):
        usual = kind(
            ctc_model(0), args, lambda rows: rows[0], batches, compute_loss_func=token_loss
        )
        usual.train()
        assert same_weights(ours, usual)
        assert logged(ours, "train_loss") == logged(usual, "train_loss")
        losses.add(usual.evaluate(batches[:4])["eval_loss"])
    assert len(losses) == 1


def check_evaluation(address, folder):
    model = ctc_model().eval()
    with Loader(address, "ctc", batch_size=1, world_size=1) as loader, torch.no_grad():
        names = "input_values", "attention_mask", "labels"
        alone = {b.ids[0]: (b, model(**{name: b[name] for name in names})) for b in loader}

    def count(prediction):
        rows = {len(value) for value in prediction}
        return {"rows": rows.pop() if len(rows) == 1 else -1, "mean": prediction.losses.mean()}

    args = arguments(folder, include_for_metrics=["inputs", "loss"])
    loaders = {name: Loader(address, name) for name in ("uneven", "equal", "single")}
    loaders["whole"] = Loader(address, "uneven", world_size=1)
    trainer = Trainer(model, args, eval_dataset=loaders, compute_metrics=count)
    metrics = trainer.evaluate()
    if args.world_size > 1:
        for name in ("equal", "single"):
            assert any(gather_object([bool(batch.repeated.any()) for batch in loaders[name]]))
        rows = gather_object([[len(batch.ids) for batch in loaders["uneven"]]])
        assert rows[0] != rows[1]

    for name, loader in loaders.items():
        with loader:
            result, clips, steps = trainer.predict(loader), loader.info["clips"], len(loader)
        assert len(set(result.ids)) == len(result.ids) == metrics[f"eval_{name}_rows"] == clips
        expected = np.mean([alone[id][1].loss for id in result.ids])
        assert metrics[f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)
        assert metrics[f"eval_{name}_mean"] == pytest.approx(expected, rel=1e-5)
        for prefix, values in [(f"eval_{name}", metrics), ("test", result.metrics)]:
            speed = values[f"{prefix}_steps_per_second"]
            assert speed == round(steps / values[f"{prefix}_runtime"], 3)
        for id, logits, labels in zip(result.ids, *result[:2], strict=True):
            batch, output = alone[id]
            assert labels[labels != -100].tolist() == batch["labels"][0].tolist()
            np.testing.assert_allclose(
                logits[: output.logits.shape[1]], output.logits[0], atol=1e-5
            )

    calls = []

    def count_in_steps(prediction, compute_result):
        calls.append((prediction.predictions.shape, compute_result))
        return {"rows": sum(shape[0] for shape, _ in calls)}

    trainer = Trainer(
        model,
        arguments(folder, batch_eval_metrics=True),
        compute_metrics=count_in_steps,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    with Loader(address, "equal") as loader:
        assert trainer.evaluate(loader)["eval_rows"] == loader.info["clips"]
        expected = [(2, False)] * (len(loader) - 1) + [(2, True)]
    assert [(len(shape), is_last) for shape, is_last in calls] == expected


def check_generation(address, folder):
    model = whisper_model()
    args = arguments(folder, predict_with_generate=True, generation_max_length=6)
    trainer = Seq2SeqTrainer(model, args, compute_metrics=lambda p: {"rows": len(p.predictions)})
    with Loader(address, "whisper", batch_size=7) as loader:
        result = trainer.predict(loader, max_length=5)
        assert trainer.evaluate(loader)["eval_rows"] == result.metrics["test_rows"] == 60
        expected = model.generate(loader.fetch(result.ids)["input_features"], max_length=5)
    assert sorted(result.ids) == CLIPS
    assert len(expected.unique(dim=0)) > 1
    for got, tokens in zip(result.predictions, expected, strict=True):
        assert got[got > 0].tolist() == tokens[tokens > 0].tolist()


CHECKS = [
    check_resuming,
    check_max_steps_and_the_best_model,
    check_batches_read_ahead_and_unknown_positions,
    check_against_the_usual_trainer,
    check_evaluation,
    check_generation,
]

if __name__ == "__main__":
    gc.freeze()  # each `train` collects garbage, which is slow with so many modules
    for check in CHECKS:
        check(sys.argv[1], Path(sys.argv[2], check.__name__))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
