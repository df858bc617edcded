"""The batch function of the recipe for GPT-SoVITS's first stage."""

from typing import Any

import numpy as np


def rename_lengths(batch: dict[str, Any], generator: np.random.Generator) -> None:
    """Give the lengths the trainer's keys. It has none for BERT features, one for each phoneme."""
    batch.pop("bert_feature_lengths", None)
    for name in ("phoneme_ids", "semantic_ids"):
        if f"{name}_lengths" in batch:  # a stream may remove a field, and `infer` may lack one
            batch[f"{name}_len"] = batch.pop(f"{name}_lengths")
