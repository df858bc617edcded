"""A callback for training with PyTorch Lightning."""

import logging
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from feeder._client.loader import Loader

log = logging.getLogger("feeder")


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
    """Lets Lightning resume a checkpoint with another number of devices or batch size.

    Lightning restores its count of the epoch's batches, which is wrong after such a change.
    Lightning would then end the epoch early, or fail to recognise the last batch. This callback
    corrects the count from the number of steps that the Loader has left.

    If you read a batch before `fit` from a Loader whose device has no GPU index, this callback also
    switches that Loader to the GPU that Lightning has chosen for the rank.
    """

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _follow_gpu(trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _follow_gpu(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _follow_gpu(trainer.predict_dataloaders)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = _train_loaders(trainer)
        _follow_gpu(loaders)
        if trainer.strategy.root_device.type == "cuda" and any(map(_is_on_cpu, loaders)):
            log.warning(
                "The Loader is on the CPU, so each step waits while Lightning copies its batch. "
                'Give the Loader device="auto" to copy batches to the GPU in the background.'
            )
        if not loaders or not trainer.fit_loop.restarting:
            return
        loader = max(loaders, key=len)  # the one that ends Lightning's epoch
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            done = trainer.num_training_batches
            self.on_train_epoch_end(trainer, pl_module)  # Lightning may not call it again
        else:
            done = len(loader) - loader._steps_left()
        progress.current.increment_by(done - progress.current.ready)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Under `limit_train_batches`, the Loader is still in the middle of its epoch.
        for loader in _train_loaders(trainer):
            loader._get_tracker().end_epoch_early()


def _train_loaders(trainer: Any) -> list[Loader]:
    return list(_find_loaders(trainer.fit_loop._combined_loader.flattened))


def _find_loaders(iterables: Any) -> Iterator[Loader]:
    """Yield the Loaders among what Lightning takes as data: one iterable, or a nest of them."""
    if isinstance(iterables, Loader):
        yield iterables
    elif isinstance(iterables, Mapping | list | tuple):
        for each in iterables.values() if isinstance(iterables, Mapping) else iterables:
            yield from _find_loaders(each)


def _follow_gpu(iterables: Any) -> None:
    """Lightning has made this rank's GPU the current one before it calls any of these hooks."""
    for loader in _find_loaders(iterables):
        loader._get_session().follow_current_gpu()


def _is_on_cpu(loader: Loader) -> bool:
    device = loader._get_session().device
    return device is None or device.type == "cpu"
