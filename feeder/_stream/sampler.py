"""From a stream's members and settings to the plan of each epoch."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._sampling.plan import EpochPlan
from feeder._sampling.sampler import plan_epoch, plan_visits
from feeder._sampling.selection import ClipSelector, share_out
from feeder._sampling.utterances import UtteranceSampler
from feeder._stream.clips import StreamClipTable
from feeder._stream.filtering import FilterResult, sampler_lengths
from feeder._wire.address import EpochAddress, EpochLayout

MAX_DRAWS = 2**30
# Some samplers fill a step by going round the clips again. This bounds what a layout can ask.
MAX_WRAPPED_ROWS = 2**16


class StreamSampler:
    """A plan's clips are places among the members. `seconds` is what each adds to a batch."""

    def __init__(
        self,
        config: StreamConfig,
        table: StreamClipTable,
        builder: BatchBuilder,
        filter_result: FilterResult,
        seconds: NDArray[np.float64],
    ) -> None:
        self.config = config
        self.table = table
        self.seconds = seconds
        self._members = filter_result.clips
        self._settings = settings = config.sampling
        self._reshuffles = settings.shuffle and config.settings.split != "dev"
        if settings.sampler == "endless" and not self._reshuffles:
            self._settings = replace(settings, sampler="random")  # evaluation takes one pass

        repeat = settings.repeat
        if settings.repeat_below:
            listed = max(1, len(table) - int(np.count_nonzero(builder.missing_inputs(table))))
            if listed < settings.repeat_below:
                repeat *= max(2, settings.repeat_below // listed)

        self._utterances = None
        if settings.utterances:
            speakers = self._speakers()
            self._utterances = UtteranceSampler(seconds, speakers, settings.utterances)
            count = int(speakers.max()) + 1
            visits = share_out(self._total(count, repeat), np.ones(1))
            self._selection = ClipSelector(np.ones(count), np.zeros(count, dtype=np.int64), visits)
        else:
            self._selection = self._select(builder, self._total(len(self._members), repeat))

    def too_long(self, layout: EpochLayout) -> Ints:
        """The clips that do not fit a batch budget even alone."""
        return self._members[self.seconds > (layout.batch_seconds or np.inf)]

    def plan(self, epoch: EpochAddress) -> EpochPlan:
        for layout in (epoch.layout, *(past for past, _ in epoch.earlier)):
            self._check(layout)
        if len(self.too_long(epoch.layout)) == len(self._members):
            raise SettingsError(
                f"{self.config.place}: every clip is longer than `batch_seconds = "
                f"{epoch.layout.batch_seconds:g}`. Raise it to at least {self.seconds.max():.1f}."
            )
        address = epoch.seed, self.shuffle_number(epoch), epoch.layout, epoch.earlier
        if self._utterances:
            return plan_visits(self._selection, self._utterances, self._settings, *address)
        return plan_epoch(self._selection, self._settings, *address)

    def shuffle_number(self, epoch: EpochAddress) -> int:
        """A stream that is not shuffled, or is for dev, gives the same epoch again and again."""
        return epoch.number if self._reshuffles else 0

    def _check(self, layout: EpochLayout) -> None:
        settings, place = self.config.sampling, self.config.place
        if layout.batch_seconds and (settings.utterances or settings.sampler != "length"):
            cause = "utterances" if settings.utterances else f'sampler = "{settings.sampler}"'
            remedy = "" if settings.utterances else ', or set `sampler = "length"`'
            raise SettingsError(
                f"{place}: `{cause}` makes batches of a fixed number of rows. Give `batch_size` "
                f"in place of `batch_seconds`{remedy}."
            )
        rows = settings.rows(layout)
        if settings.utterances and rows % settings.utterances:
            raise SettingsError(
                f"{place}: batches of {rows} rows cannot hold whole speakers of `utterances = "
                f"{settings.utterances}`. Set `batch_size` to speakers x utterances."
            )
        rows *= layout.world_size * settings.step_multiple
        wraps = settings.utterances or settings.sampler in ("endless", "vits")
        if wraps and rows > max(MAX_WRAPPED_ROWS, len(self._members)):
            raise SettingsError(
                f"{place}: `batch_size` x ranks x `step_multiple` is {rows:,} rows, and the stream "
                f"has only {len(self._members):,} clips. Lower one of them."
            )

    def _total(self, count: int, repeat: float) -> int:
        total = round(count * repeat)
        if (rows := total * (self._settings.utterances or 1)) > MAX_DRAWS:
            raise SettingsError(
                f"{self.config.place}: an epoch would hold {rows:,} clips, and the limit is "
                f"{MAX_DRAWS:,}. Lower `repeat`."
            )
        return total

    def _select(self, builder: BatchBuilder, total: int) -> ClipSelector:
        settings = self._settings
        groups, weights = self._mix()
        keys = buckets = None
        if settings.sampler == "even":
            total += -total % len(weights)
        elif settings.sampler == "speaker":
            keys = self._speakers()
        elif settings.sampler == "sorted" or settings.buckets:
            keys = sampler_lengths(self.config, self.table, builder)[self._members]
            if bounds := settings.buckets:
                # Each group's share is divided among its buckets by their sizes.
                buckets = np.searchsorted(bounds, keys) - 1
                per_clip = weights / np.bincount(groups)
                parts, groups = np.unique(groups * len(bounds) + buckets, return_inverse=True)
                weights = per_clip[parts // len(bounds)] * np.bincount(groups)
        return ClipSelector(self.seconds, groups, share_out(total, weights), keys, buckets)

    def _mix(self) -> tuple[Ints, NDArray[np.float64]]:
        """Each member's group, and each group's weight."""
        settings, names = self._settings, self.config.settings.corpora
        if settings.weights:
            corpora = self.table.corpus_numbers(self._members)
            present, groups = np.unique(corpora, return_inverse=True)
            return groups, np.array([settings.weights[names[corpus]] for corpus in present])
        if settings.balance:
            hashes = self.table.hashes(settings.balance)[self._members]
            groups = np.unique(hashes, return_inverse=True)[1]
            weights = np.bincount(groups) ** (1 / (settings.temperature or np.inf))
            return groups, weights.astype(np.float64)
        return np.zeros_like(self._members), np.ones(1)

    def _speakers(self) -> Ints:
        """Each member's speaker, numbered from 0 as they first appear."""
        hashes = self.table.hashes("speaker")[self._members]
        _, first, speakers = np.unique(hashes, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[speakers]
