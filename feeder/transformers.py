"""Subclasses of Hugging Face's trainers that accept a `Loader` wherever they accept a dataset."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

# This comes first, because it says what to install if the imports below would fail.
import feeder._transformers  # noqa: F401

# isort: split
import transformers
from accelerate.utils import gather_object
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, PredictionOutput

from feeder._client.loader import Loader
from feeder._core.errors import SettingsError
from feeder._transformers import evaluation
from feeder._transformers.inputs import LoaderInputs
from feeder._transformers.training import TrainingRun

__all__ = ["Seq2SeqTrainer", "Trainer"]

_log = logging.getLogger("feeder")


class _Predictions(PredictionOutput):
    """The usual result of `predict`, with the id of the clip in each row."""

    ids: list[str]


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that also takes a `Loader` for training, evaluation and prediction.

    The Loader decides the batch size and the order of clips, and checkpoints hold its position.
    Other datasets are handled as usual.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        self._feeder_run: TrainingRun | None = None
        self._feeder_checkpoint: str | None = None  # the one that `train` resumes from
        self._feeder_counts: dict[str, dict[str, int]] = {}  # for speeds that are not logged yet
        self._feeder_ids: list[str] = []  # of the last evaluation's rows
        self._feeder_warnings: set[str] = set()
        super().__init__(model, args, data_collator, *others, **options)
        # The Trainer's own choice would only stack or pad, which the Loader has done already.
        self._feeder_default_collator = self.data_collator if data_collator is None else None

    # Loaders in place of DataLoaders

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        return self._wrap_loader(self.train_dataset, "train")

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, dict):
            dataset = self.eval_dataset[dataset]
        if not isinstance(dataset, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._wrap_loader(dataset, "eval")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._wrap_loader(test_dataset, "eval")

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, LoaderInputs):
            return super().num_examples(dataloader)
        return int(dataloader.loader._brief_info()["clips"])

    def _wrap_loader(self, loader: Loader, purpose: str) -> LoaderInputs:
        self._check_loader(loader, purpose)
        self._warn_of_batch_size(loader, purpose)
        self._set_signature_columns_if_needed()
        columns = self._signature_columns if self.args.remove_unused_columns else None
        defaults = (self._feeder_default_collator, transformers.default_data_collator)
        collator = None if self.data_collator in defaults else self.data_collator
        return LoaderInputs(loader, columns, collator, self._base_model().forward)

    def _base_model(self) -> Any:
        """The model without DDP, torch.compile or PEFT, whose wrappers hide its arguments."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    def _check_loader(self, loader: Loader, purpose: str) -> None:
        name = f"The Loader of the stream `{loader._arguments.stream}`"
        if (output := loader._arguments.output) != "torch":
            raise SettingsError(
                f'{name} has output="{output}", but a Trainer needs named tensors. Remove `output`.'
            )
        if purpose == "train" and self.args.auto_find_batch_size:
            raise SettingsError(
                "auto_find_batch_size cannot change a Loader's batch size. Turn it off, and try "
                "your model on the batches of `loader.largest()`."
            )
        if self.get_sp_size() > 1:
            raise SettingsError(
                "DeepSpeed's sequence parallelism needs a DataLoader, not a Loader. Use context "
                "parallelism, or an ordinary dataset."
            )
        ranks, expected = loader._layout_and_rank()[0].world_size, self._count_data_ranks()
        if ranks != expected and (purpose, ranks) != ("eval", 1):
            raise SettingsError(
                f"{name} has world_size={ranks}, but the Trainer has {expected} data-parallel "
                "ranks. Give the Loader that `world_size` and this process's `rank` among those "
                "ranks. To run several ranks without GPUs, set use_cpu=True."
            )

    def _warn_of_batch_size(self, loader: Loader, purpose: str) -> None:
        layout, _ = loader._layout_and_rank()
        setting = f"per_device_{purpose}_batch_size"
        given = getattr(self.args, setting)
        if layout.batch_size == getattr(self.args, f"{purpose}_batch_size"):
            return
        # The size of evaluation batches matters little, so a default that differs is no surprise.
        if purpose == "eval" and given == transformers.TrainingArguments.per_device_eval_batch_size:
            return
        message = (
            f"{setting}={given} has no effect: the Loader of the stream "
            f"`{loader._arguments.stream}` has {loader._describe_budget(layout)}. To use the "
            f"Trainer's value, give the Loader batch_size=args.{purpose}_batch_size."
        )
        if message not in self._feeder_warnings and self.is_world_process_zero():
            self._feeder_warnings.add(message)
            _log.warning(message)

    def _count_data_ranks(self) -> int:
        return int(self.args.world_size) // (self.get_tp_size() * self.get_cp_size())

    # Training

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        self._feeder_run, self._feeder_checkpoint = None, resume_from_checkpoint
        return super()._inner_training_loop(
            batch_size, args, resume_from_checkpoint, *others, **options
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, LoaderInputs):
            if isinstance(self.train_dataset, Loader):
                raise SettingsError(
                    f"`get_train_dataloader` has replaced the Loader by a {type(dataloader)}, so "
                    "its epochs and position cannot be followed. Remove that override, and change "
                    "batches in a `data_collator` or in `compute_loss`."
                )
            return values
        self._feeder_run = run = TrainingRun(
            dataloader, args, self._feeder_checkpoint, self._get_global_step
        )
        _, per_epoch, clips, samples, *_ = values
        batches = len(dataloader)
        epochs, max_steps = run.count_total()
        layout, _ = dataloader.loader._layout_and_rank()
        size = None if dataloader.is_packed else layout.batch_size
        rows = size * layout.world_size if size else clips / batches
        total_rows = round(rows * args.gradient_accumulation_steps)
        return epochs, per_epoch, clips, samples, total_rows, batches, max_steps

    def _get_global_step(self) -> int:
        return self.state.global_step

    def _init_training_state(self, *others: Any, **options: Any) -> tuple[int, int]:
        start = super()._init_training_state(*others, **options)
        return (self._feeder_run.first_epoch, 0) if self._feeder_run else start

    def _run_epoch(self, **options: Any) -> None:  # type: ignore[override]
        if run := self._feeder_run:
            if self.state.global_step >= self.state.max_steps:  # a finished run was resumed
                self.control.should_training_stop = True
                return
            done, left = run.begin_epoch(options["epoch"])
            options |= {
                "train_dataloader": run,
                "steps_in_epoch": done + left,
                "num_update_steps_per_epoch": run.count_updates(done + left),
                "steps_trained_in_current_epoch": done,
            }
        super()._run_epoch(**options)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingRun):
            return dataloader  # its Loader is at the saved position already
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # This is written first, so that a checkpoint with the Trainer's state has the Loader's too.
        if self._feeder_run and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            self._feeder_run.save(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    def _finalize_training(self, *others: Any, **options: Any) -> Any:
        if self._feeder_run:
            copies = self.args.world_size // self._count_data_ranks()
            rows = sum(gather_object([self._feeder_run.rows])) // copies
            self._feeder_counts["train"] = {"samples": rows}
        return super()._finalize_training(*others, **options)  # type: ignore[no-untyped-call]

    # Evaluation

    def _evaluate(self, *others: Any, **options: Any) -> dict[str, float]:
        # Some models draw random numbers in evaluation too. A run that resumes at the end of an
        # epoch skips that epoch's evaluation, and must still get the same dropout afterwards.
        with evaluation.forked_rng(self.args.device) if self._feeder_run else nullcontext():
            return super()._evaluate(*others, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loop: Callable[..., EvalLoopOutput] = super().evaluation_loop
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, LoaderInputs):
            return loop(dataloader, *options)
        # With no batches, the usual loop only prepares the model: device, precision and sharding.
        preparation = loop(iter(()), *options).metrics or {}
        self.callback_handler.eval_dataloader = dataloader
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        # Each rank's loss must be that of its own rows, because the ranks are weighted by rows.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices &= self._count_data_ranks() < self.args.world_size
        try:
            output, self._feeder_ids = evaluation.evaluate(
                self,
                self._wrap_model(self.model, training=False),  # type: ignore[arg-type]
                dataloader,
                prediction_loss_only,
                ignore_keys,
                metric_key_prefix,
                keep_predictions=description == "Prediction",
            )
        finally:
            self.args.average_tokens_across_devices = averages
        self._feeder_counts[metric_key_prefix] = {"steps": len(dataloader)}
        return output._replace(metrics=(output.metrics or {}) | preparation)

    def predict(self, test_dataset: Any, *others: Any, **options: Any) -> Any:
        """Predict as usual. For a Loader, the result's `ids` names the clip in each row."""
        output = super().predict(test_dataset, *others, **options)
        if not isinstance(test_dataset, Loader):
            return output
        self._correct_speeds(output.metrics or {})
        predictions = _Predictions(*output)
        predictions.ids = self._feeder_ids
        return predictions

    # Logging

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        self._correct_speeds(logs)
        super().log(logs, *others, **options)

    def _correct_speeds(self, metrics: dict[str, float]) -> None:
        """Replace the speeds that the Trainer has derived from its own batch size, in place."""
        for prefix in list(self._feeder_counts):
            if seconds := metrics.get(f"{prefix}_runtime"):
                for unit, count in self._feeder_counts.pop(prefix).items():
                    metrics[f"{prefix}_{unit}_per_second"] = round(count / seconds, 3)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` that takes a `Loader` just as `Trainer` does."""
