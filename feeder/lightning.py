"""For training with Lightning."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from feeder._trainer.loader import Loader

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning ships under two names, whose classes do not mix.
    _older = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    Callback = importlib.import_module(
        "pytorch_lightning" if _older else "lightning.pytorch"
    ).Callback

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
