"""What prepared model outputs decide: the clips that failed, and those that align badly."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from feeder._batch.builder import Builder
from feeder._batch.items import Mask
from feeder._batch.tracks.durations import OutlierSettings
from feeder._batch.tracks.kept import Kept
from feeder._errors import DataError
from feeder._stream.config import StreamConfig
from feeder._stream.field_rules import Rule


class NotPreparedError(DataError):
    """A stream needs a model's output that the store does not hold."""

    lack = ""  # the cause, without place or remedy


def model_rules(builder: Builder, config: StreamConfig, wanted: Mask) -> Iterator[Rule]:
    """`wanted` are the clips that all other rules let through."""
    models = [kept for kept in builder.kept if kept.is_closed]
    # Where one output failed, those made from it were not tried.
    tried = wanted & ~np.any([kept.found.failed for kept in models], axis=0)
    for kept in models:
        if missing := np.count_nonzero(kept.missing & tried):
            clips = np.count_nonzero(wanted)
            lack = f"`{kept.name}` is not prepared for {missing:,} of its {clips:,} clips"
            error = NotPreparedError(
                f"{config.place}: {lack}, with these files and settings. {_remedy(config)}"
            )
            error.lack = lack
            raise error
    yield from map(_failed, models)
    for name, losses in builder.losses.items():
        if losses.is_closed:
            yield _outliers(name, losses, config.blueprint.specs[name][OutlierSettings], tried)


def outlier_cause(name: str) -> str:
    return f"with an outlying CTC loss in `{name}`"


def _remedy(config: StreamConfig) -> str:
    if Path(config.source).is_file():
        return f"Run `feeder prepare {shlex.quote(config.source)}`."
    return "Write the settings to a config file, and run `feeder prepare` on that."


def _failed(kept: Kept) -> Rule:
    found = kept.found
    return f"for which `{kept.name}` failed", found.failed, lambda clip: found.failure(clip) or ""


def _outliers(name: str, kept: Kept, settings: OutlierSettings, among: Mask) -> Rule:
    losses = kept.found.scalars()
    threshold = settings.threshold(losses[among])
    return (
        outlier_cause(name),
        ~np.isfinite(losses) | (losses > threshold),
        lambda clip: f"{losses[clip]:.3g}, above {threshold:.3g}; does the transcript match?",
    )
