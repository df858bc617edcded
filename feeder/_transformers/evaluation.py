"""Evaluates a model on a Loader, so that each clip counts once on any number of ranks.

The Trainer's own loop needs the same number of rows on every rank, and gives every batch the same
weight. It also cannot leave out filler rows.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from feeder._client.batch import Batch
from feeder._transformers.inputs import LoaderInputs, select_rows, without_repeated_labels
from feeder._wire.messages import IGNORE_INDEX


class _Results(NamedTuple):
    """What the model gave for some clips. Each value is None, a tensor or a nest of tensors."""

    losses: Any  # for each clip, the loss of its batch
    predictions: Any
    label_ids: Any
    inputs: Any


def evaluate(
    trainer: Any,
    model: Any,
    source: LoaderInputs,
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
    keep_predictions: bool,
) -> tuple[EvalLoopOutput, list[str]]:
    """Run the model over one epoch. Return the Trainer's output, and the clip in each row."""
    args = trainer.args
    _, data_rank = source.loader._layout_and_rank()
    ids: list[str] = []
    steps: list[_Results] = []
    metrics: dict[str, Any] = {}
    # With `batch_eval_metrics`, a step waits here until it is known whether it is the last.
    unscored: _Results | None = None

    for batch in source.batches():
        own = _predict(trainer, model, source, batch, loss_only, ignore_keys)
        # Processes that share a data rank have the same rows, so one of them is kept.
        by_rank = dict(gather_object([(data_rank, own)]))
        parts = [part for _, part in sorted(by_rank.items()) if part]
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )
        if not parts:
            continue
        ids += [id for part_ids, _ in parts for id in part_ids]
        step = _Results(*_concatenate([tuple(results) for _, results in parts]))
        if args.batch_eval_metrics:
            _score(trainer, send_to_device(unscored, args.device), compute_result=False)
            unscored = step
            if not keep_predictions:
                step = _Results(step.losses, None, None, None)
        steps.append(step)

    whole = _Results(*(_to_arrays([step[column] for step in steps], args) for column in range(4)))
    if args.batch_eval_metrics:
        metrics = _score(trainer, send_to_device(unscored, args.device), compute_result=True)
    else:
        metrics = _score(trainer, whole)
    if whole.losses is not None:
        losses = torch.cat([step.losses for step in steps]).double()
        if args.logging_nan_inf_filter and losses.isfinite().any():
            losses = losses[losses.isfinite()]
        metrics[f"{prefix}_loss"] = losses.mean().item()
    metrics = {
        name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value
        for name, value in metrics.items()
    }
    return EvalLoopOutput(whole.predictions, whole.label_ids, metrics, len(ids)), ids


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Put all random generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    has_rng = device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
    devices, kind = ([device], device.type) if has_rng else ([], "cuda")
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _predict(
    trainer: Any,
    model: Any,
    source: LoaderInputs,
    batch: Batch,
    loss_only: bool,
    ignore_keys: list[str] | None,
) -> tuple[list[str], _Results] | None:
    """Return the ids and results of a batch's rows that are not repeats, or None if all are."""
    rows = [row for row, repeated in enumerate(batch.repeated.tolist()) if not repeated]
    if 0 < len(rows) < len(batch.ids):
        # This comes before the model runs, so that the loss has no repeats.
        batch = without_repeated_labels(batch) if source.is_packed else select_rows(batch, rows)
    inputs = source.convert(batch)
    main_input = None
    if "inputs" in trainer.args.include_for_metrics:
        main_input = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
    # A batch of nothing but filler runs too, since a sharded model needs all ranks.
    loss, logits, labels = trainer.prediction_step(
        model, inputs, loss_only, ignore_keys=ignore_keys
    )
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    if not rows:
        return None
    losses = None if loss is None else loss.repeat(len(rows))
    return batch.ids, _Results(*send_to_device((losses, logits, labels, main_input), "cpu"))


def _score(trainer: Any, results: _Results | None, **options: bool) -> dict[str, Any]:
    """Call the user's `compute_metrics`, if there is one and the results allow it."""
    if trainer.compute_metrics is None or results is None:
        return {}
    if results.predictions is None or results.label_ids is None:
        return {}
    losses = results.losses if "loss" in trainer.args.include_for_metrics else None
    prediction = EvalPrediction(results.predictions, results.label_ids, results.inputs, losses)
    metrics = trainer.compute_metrics(prediction, **options)
    return dict(denumpify_detensorize(metrics) or {})  # type: ignore[no-untyped-call]


def _to_arrays(steps: list[Any], args: Any) -> Any:
    if not steps or steps[0] is None:
        return None
    tensors = _concatenate(steps) if args.eval_do_concat_batches else steps
    return nested_numpify(tensors)  # type: ignore[no-untyped-call]


def _concatenate(parts: Sequence[Any]) -> Any:
    """Join nests of tensors along their rows, and pad every other axis on the right with -100."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map(_concatenate, zip(*parts, strict=True)))
    if not isinstance(first, torch.Tensor):
        raise TypeError(
            f"The model returned a {type(first).__name__}, which cannot be gathered. Name that "
            "output in `ignore_keys`, or remove it in `preprocess_logits_for_metrics`."
        )
    tensors = [part if part.ndim else part[None] for part in parts]
    widths = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    fill = IGNORE_INDEX if first.dtype.is_signed else 0
    joined = first.new_full((sum(map(len, tensors)), *widths), fill)
    for rows, tensor in zip(torch.split(joined, list(map(len, tensors))), tensors, strict=True):
        rows[tuple(map(slice, tensor.shape))] = tensor
    return joined
