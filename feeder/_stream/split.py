"""Divides clips into a training set and a dev set."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Mask, UInt64s
from feeder._sampling.settings import SplitSettings
from feeder._stream.saved_lists import extend_list


class DevSet(NamedTuple):
    """The clips that are on the dev side of the train/dev split."""

    clips: Mask
    held_out: list[str]  # the saved held-out hashes that belong to some clip
    held_out_count: int  # the length of the shortest prefix of the saved list that has them all


@dataclass(frozen=True)
class Split:
    """Assigns each clip to the training set or the dev set, by a hash of its id or speaker.

    If the dev set would be empty, the lowest hash is *held out*: it is moved to dev, and is saved
    in the cache so that it stays there as the corpus grows.
    """

    settings: SplitSettings
    held_out_file: Path
    held_out_count: int | None = None  # for an earlier snapshot, how many saved hashes it had

    def dev_set(self, hashes: UInt64s, candidates: Mask | None) -> DevSet:
        """Return the dev set. If it has none of `candidates`, one of them is held out."""
        dev = self._with_held_out(extend_list(self.held_out_file)[: self.held_out_count], hashes)
        if candidates is None or not candidates.any() or (dev.clips & candidates).any():
            return dev
        saved = extend_list(self.held_out_file, [f"{hashes[candidates].min():x}"])
        return self._with_held_out(saved, hashes)

    def _with_held_out(self, saved: list[str], hashes: UInt64s) -> DevSet:
        held_out = np.array([int(hash, 16) for hash in saved], dtype=np.uint64)
        is_held_out = np.isin(hashes, held_out)
        # Against all of `hashes`, NumPy would first find their distinct values, which is slow.
        present = np.flatnonzero(np.isin(held_out, hashes[is_held_out])).tolist()
        clips = self.settings.in_dev(hashes) | is_held_out
        return DevSet(clips, [saved[index] for index in present], max(present, default=-1) + 1)
