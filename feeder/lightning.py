"""A callback for training with PyTorch Lightning."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from feeder._client.loader import Loader


def _lightning_package() -> str:
    """Choose between Lightning's two packages, whose classes do not mix. Prefer an imported one."""
    new, old = "lightning.pytorch", "pytorch_lightning"
    if loaded := [name for name in (new, old) if name in sys.modules]:
        return loaded[0]
    return old if find_spec(old) and not find_spec("lightning") else new


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = import_module(_lightning_package()).Callback

__all__ = ["ElasticResume"]


class ElasticResume(Callback):
    """Lets Lightning resume a checkpoint with another number of devices or batch budget.

    Lightning restores its count of the epoch's batches, which is right only for the old layout.
    It would end the epoch early, or miss which batch is the last. This callback sets the count
    from the steps that the Loader has left.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        iterables = trainer.fit_loop._combined_loader.flattened
        loaders = [loader for loader in iterables if isinstance(loader, Loader)]
        if not loaders or not trainer.fit_loop.restarting:
            return
        loader = max(loaders, key=len)  # the one that ends Lightning's epoch
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            done = trainer.num_training_batches
        else:
            done = len(loader) - loader._steps_left()
        progress.current.increment_by(done - progress.current.ready)
