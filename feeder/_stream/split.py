"""Which clips are for dev, and which for training."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._sampling.settings import SplitSettings
from feeder._stream.saved_lists import remember


class Dev(NamedTuple):
    clips: NDArray[np.bool_]
    held_out: list[str]  # the remembered hashes that are among the clips'
    remembered: int  # how much of the remembered list that takes


@dataclass(frozen=True)
class Split:
    settings: SplitSettings
    held_out_file: Path  # hashes that are in dev only so that it is not empty
    remembered: int | None = None  # for an earlier snapshot, how many of those it had

    def dev(self, hashes: NDArray[np.uint64], candidates: NDArray[np.bool_] | None) -> Dev:
        """If none of `candidates` falls to dev, one is moved there for good."""
        dev = self._with(remember(self.held_out_file)[: self.remembered], hashes)
        if candidates is None or not candidates.any() or (dev.clips & candidates).any():
            return dev
        return self._with(remember(self.held_out_file, [f"{hashes[candidates].min():x}"]), hashes)

    def _with(self, remembered: list[str], hashes: NDArray[np.uint64]) -> Dev:
        moved = np.array([int(hash, 16) for hash in remembered], dtype=np.uint64)
        present = np.flatnonzero(np.isin(moved, hashes)).tolist()
        clips = self.settings.in_dev(hashes) | np.isin(hashes, moved)
        return Dev(clips, [remembered[place] for place in present], max(present, default=-1) + 1)
