"""Lets a `Batch` that was saved with `torch.save` or pickle under commit 344ea35 be loaded."""

from feeder._client.batch import Batch
from feeder._client.batch import BatchMetadata as Origin

__all__ = ["Batch", "Origin"]
