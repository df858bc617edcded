"""For training with Lightning."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from feeder._client.loader import Loader


def _package() -> str:
    """Lightning ships under two names, whose classes do not mix. The one in use goes first."""
    new, old = "lightning.pytorch", "pytorch_lightning"
    if loaded := [name for name in (new, old) if name in sys.modules]:
        return loaded[0]
    return old if find_spec(old) and not find_spec("lightning") else new


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = import_module(_package()).Callback

__all__ = ["ElasticResume"]


class ElasticResume(Callback):
    """Lets a checkpoint resume under another number of devices, or another batch budget.

    Lightning restores its count of the epoch's batches, which holds only for the old layout: it
    would end the epoch early, or lose track of its last batch. This sets the count from the
    steps that the Loader has left.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        given = trainer.fit_loop._combined_loader.flattened
        loaders = [loader for loader in given if isinstance(loader, Loader)]
        if not loaders or not trainer.fit_loop.restarting:
            return
        loader = max(loaders, key=len)  # the one that ends Lightning's epoch
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if batches.is_last_batch:
            done = trainer.num_training_batches
        else:
            done = len(loader) - loader._run.steps_left()
        batches.current.increment_by(done - batches.current.ready)
