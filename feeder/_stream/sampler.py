"""Connects a stream's clips and settings to the samplers in `_sampling`."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._sampling.packing import plan_packed_epoch
from feeder._sampling.plan import EpochPlan
from feeder._sampling.sampler import plan_epoch, plan_utterance_epoch
from feeder._sampling.selection import ClipSelector, Lengths, divide_draws
from feeder._sampling.utterances import UtteranceSampler
from feeder._stream.clips import StreamClipTable
from feeder._stream.filtering import FilterResult
from feeder._wire.address import EpochAddress, EpochLayout

MAX_DRAWS = 2**30
# Some samplers repeat clips until a step is full. This limits the rows that a layout can ask for.
MAX_WRAPPED_ROWS = 2**16


class StreamSampler:
    """Plans the epochs of one stream, with the sampler and the mix that its settings choose.

    A plan refers to clips by their position in `served.clips`. `lengths` is how much each of them
    adds to a batch, after any crop, in the unit of the stream's budget.
    """

    def __init__(
        self,
        config: StreamConfig,
        table: StreamClipTable,
        builder: BatchBuilder,
        served: FilterResult,
        lengths: Lengths,
    ) -> None:
        self._config = config
        self._table = table
        self._clips = clips = served.clips
        self._lengths = lengths
        self._pads_to_crop = builder.crop is not None and builder.crop.short_clips != "keep"
        self._settings = settings = config.sampling
        self._reshuffles = settings.shuffle and config.settings.split != "dev"
        if settings.sampler == "endless" and not self._reshuffles:
            self._settings = replace(settings, sampler="random")  # evaluation takes one pass

        repeat = settings.repeat
        if settings.repeat_below:
            unfiltered = max(1, len(table) - int(np.count_nonzero(builder.missing_inputs(table))))
            if unfiltered < settings.repeat_below:
                repeat *= max(2, settings.repeat_below // unfiltered)

        self._utterances = None
        if settings.utterances:
            speakers = self._speakers()
            self._utterances = UtteranceSampler(speakers, settings.utterances)
            # This selector draws speakers instead of clips, all in one group.
            count = int(speakers.max()) + 1
            draws = divide_draws(self._total_draws(count, repeat), np.ones(1))
            self._selector = ClipSelector(np.ones(count), np.zeros(count, dtype=np.int64), draws)
        else:
            self._selector = self._clip_selector(served, self._total_draws(len(clips), repeat))

    def too_long(self, layout: EpochLayout) -> Ints:
        """Return the clips that exceed the batch budget even alone."""
        return self._clips[self._lengths > (self._in_rows(layout).budget or np.inf)]

    def plan(self, epoch: EpochAddress) -> EpochPlan:
        for layout in (epoch.layout, *(past for past, _ in epoch.earlier)):
            self._check_layout(layout)
        if len(self.too_long(epoch.layout)) == len(self._clips):
            message = (
                f"{self._config.place}: every clip is longer than `{self._config.budget_setting} "
                f"= {epoch.layout.budget:.10g}`"
            )
            longest = f"{np.ceil(10 * self._lengths.max()) / 10:.10g}"
            if self._pads_to_crop:
                raise SettingsError(
                    f"{message}, because the stream pads or crops each clip to one length. Set "
                    f"`batch_size` instead, or raise it to {longest} for each row of a batch."
                )
            raise SettingsError(f"{message}. Raise it to at least {longest}.")
        earlier = [(self._in_rows(layout), steps) for layout, steps in epoch.earlier]
        address = epoch.seed, self.shuffle_epoch(epoch), self._in_rows(epoch.layout), earlier
        if pack_length := self._settings.pack_length:
            return plan_packed_epoch(self._selector, pack_length, self._settings, *address)
        if self._utterances:
            return plan_utterance_epoch(self._selector, self._utterances, self._settings, *address)
        return plan_epoch(self._selector, self._settings, *address)

    def shuffle_epoch(self, epoch: EpochAddress) -> int:
        """Return the epoch number that seeds the shuffle. Dev and unshuffled streams stay on 0."""
        return epoch.number if self._reshuffles else 0

    def _in_rows(self, layout: EpochLayout) -> EpochLayout:
        """Packed rows are all equally wide, so for them a budget is a number of rows."""
        if not (layout.budget and (pack_length := self._settings.pack_length)):
            return layout
        return EpochLayout(layout.world_size, int(layout.budget) // pack_length)

    def _check_layout(self, layout: EpochLayout) -> None:
        settings, place = self._config.sampling, self._config.place
        if layout.budget and layout.budget < (settings.pack_length or 0):
            raise SettingsError(
                f"{place}: `batch_tokens = {layout.budget:.10g}` is less than one packed row. "
                f"Raise it to a multiple of `pack_length`, {settings.pack_length}."
            )
        layout = self._in_rows(layout)
        if layout.budget and (settings.utterances or settings.sampler != "length"):
            cause = "utterances" if settings.utterances else f'sampler = "{settings.sampler}"'
            remedy = "" if settings.utterances else ', or set `sampler = "length"`'
            raise SettingsError(
                f"{place}: `{cause}` makes batches of a fixed number of rows. Give `batch_size` "
                f"in place of `{self._config.budget_setting}`{remedy}."
            )
        rows = settings.batch_size(layout)
        if settings.utterances and rows % settings.utterances:
            raise SettingsError(
                f"{place}: batches of {rows} rows cannot be divided into groups of `utterances = "
                f"{settings.utterances}` clips per speaker. Set `batch_size` to the number of "
                "speakers times `utterances`."
            )
        rows *= layout.world_size * settings.step_multiple
        wraps = settings.utterances or settings.sampler in ("endless", "vits")
        if wraps and rows > max(MAX_WRAPPED_ROWS, len(self._clips)):
            raise SettingsError(
                f"{place}: `batch_size` x ranks x `step_multiple` is {rows:,} rows, and the stream "
                f"has only {len(self._clips):,} clips. Lower one of them."
            )

    def _total_draws(self, count: int, repeat: float) -> int:
        total = round(count * repeat)
        if (rows := total * (self._settings.utterances or 1)) > MAX_DRAWS:
            raise SettingsError(
                f"{self._config.place}: an epoch would hold {rows:,} clips, and the limit is "
                f"{MAX_DRAWS:,}. Lower `repeat`."
            )
        return total

    def _clip_selector(self, served: FilterResult, total_draws: int) -> ClipSelector:
        settings = self._settings
        groups, weights = self._groups_and_weights()
        keys = buckets = None
        if settings.sampler == "even":
            total_draws += -total_draws % len(weights)
        elif settings.sampler == "speaker":
            keys = self._speakers()
        elif settings.sampler == "sorted" or settings.buckets:
            keys = self._sort_keys(served)
            if bounds := settings.buckets:
                # Each group is split by bucket, and its weight is divided by the parts' sizes.
                # Only a guess at a length that is not prepared yet can lie outside the bounds.
                buckets = np.searchsorted(bounds[1:-1], keys)
                weight_per_clip = weights / np.bincount(groups)
                parts, groups = np.unique(groups * len(bounds) + buckets, return_inverse=True)
                weights = weight_per_clip[parts // len(bounds)] * np.bincount(groups)
        draw_counts = divide_draws(total_draws, weights)
        return ClipSelector(self._lengths, groups, draw_counts, keys, buckets)

    def _sort_keys(self, served: FilterResult) -> Ints:
        """Return each clip's length in `bucket_by` or `budget_field`, or its rank by duration."""
        if lengths := served.bucket_lengths or served.budget_lengths:
            return lengths.values[self._clips]
        return np.unique(self._table.seconds(self._clips), return_inverse=True)[1]

    def _groups_and_weights(self) -> tuple[Ints, NDArray[np.float64]]:
        """Return each clip's group in the mix, and each group's weight."""
        settings, names = self._settings, self._config.settings.corpora
        if settings.weights:
            corpora = self._table.corpus_numbers(self._clips)
            present, groups = np.unique(corpora, return_inverse=True)
            return groups, np.array([settings.weights[names[corpus]] for corpus in present])
        if settings.balance:
            hashes = self._table.hashes(settings.balance)[self._clips]
            groups = np.unique(hashes, return_inverse=True)[1]
            weights = np.bincount(groups) ** (1 / (settings.temperature or np.inf))
            return groups, weights.astype(np.float64)
        return np.zeros_like(self._clips), np.ones(1)

    def _speakers(self) -> Ints:
        """Return each clip's speaker, numbered from 0 in order of first appearance."""
        hashes = self._table.hashes("speaker")[self._clips]
        _, first, speakers = np.unique(hashes, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[speakers]
