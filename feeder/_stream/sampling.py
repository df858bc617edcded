"""From a stream's members and settings to the plan of each epoch."""

import numpy as np
from numpy.typing import NDArray

from feeder._batch.builder import Builder
from feeder._batch.items import Integers
from feeder._errors import SettingsError
from feeder._plan import Plan, Selection, plan_epoch, share_out
from feeder._stream.clips import StreamClips
from feeder._stream.config import StreamConfig
from feeder._stream.membership import Membership
from feeder._wire.address import Epoch, Layout

MAX_DRAWS = 2**30


class Sampling:
    """A plan's clips are places among the members. `seconds` is what each adds to a batch."""

    def __init__(
        self,
        config: StreamConfig,
        table: StreamClips,
        builder: Builder,
        membership: Membership,
        seconds: NDArray[np.float64],
    ) -> None:
        self.config = config
        self.table = table
        self.seconds = seconds
        self._members = membership.clips
        self._selection = self._select()

    def too_long(self, layout: Layout) -> Integers:
        """The clips that do not fit a batch budget even alone."""
        return self._members[self.seconds > (layout.batch_seconds or np.inf)]

    def plan(self, epoch: Epoch) -> Plan:
        if len(self.too_long(epoch.layout)) == len(self._members):
            raise SettingsError(
                f"{self.config.place}: every clip is longer than `batch_seconds = "
                f"{epoch.layout.batch_seconds:g}`. Raise it to at least {self.seconds.max():.1f}."
            )
        number = self.shuffle_number(epoch)
        settings = self.config.plan
        return plan_epoch(
            self._selection, settings, epoch.seed, number, epoch.layout, epoch.earlier
        )

    def shuffle_number(self, epoch: Epoch) -> int:
        """A stream that is not shuffled, or is for dev, gives the same epoch again and again."""
        return (
            epoch.number if self.config.plan.shuffle and self.config.settings.split != "dev" else 0
        )

    def _select(self) -> Selection:
        settings, names = self.config.plan, self.config.settings.corpora
        total = round(len(self._members) * settings.repeat)
        if total > MAX_DRAWS:
            raise SettingsError(
                f"{self.config.place}: an epoch would hold {total:,} clips, and the limit is "
                f"{MAX_DRAWS:,}. Lower `repeat`."
            )
        if settings.weights:
            corpora = self.table.corpus_numbers(self._members)
            present, groups = np.unique(corpora, return_inverse=True)
            weights = np.array([settings.weights[names[corpus]] for corpus in present])
        elif settings.balance:
            hashes = self.table.hashes(settings.balance)[self._members]
            groups = np.unique(hashes, return_inverse=True)[1]
            weights = np.bincount(groups) ** (1 / (settings.temperature or np.inf))
        else:
            groups, weights = np.zeros_like(self._members), np.ones(1)
        return Selection(self.seconds, groups, share_out(total, weights))
