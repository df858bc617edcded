"""Connects a stream's clips and settings to the samplers in `_sampling`."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._core.settings import suggest
from feeder._sampling.plan import EpochPlan
from feeder._sampling.sampler import plan_epoch, plan_utterance_epoch
from feeder._sampling.selection import ClipSelector, Seconds, divide_draws
from feeder._sampling.utterances import UtteranceSampler
from feeder._stream.clips import StreamClipTable
from feeder._wire.address import EpochAddress, EpochLayout

MAX_DRAWS = 2**30
# Some samplers repeat clips until a step is full. This limits the rows that a layout can ask for.
MAX_WRAPPED_ROWS = 2**16

_WAV_HEADER_BYTES, _WAV_SAMPLE_BYTES = 44, 2


class StreamSampler:
    """Plans the epochs of one stream, with the sampler and the mix that its settings choose.

    `clips` are the table's clips that the stream serves, and a plan refers to them by their
    position in that array. `seconds` is how much each of them adds to a batch, after any crop.
    """

    def __init__(
        self,
        config: StreamConfig,
        table: StreamClipTable,
        builder: BatchBuilder,
        clips: Ints,
        seconds: Seconds,
    ) -> None:
        self._config = config
        self._table = table
        self._clips = clips
        self._seconds = seconds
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
            self._selector = self._clip_selector(builder, self._total_draws(len(clips), repeat))

    def too_long(self, layout: EpochLayout) -> Ints:
        """Return the clips that exceed the batch budget even alone."""
        return self._clips[self._seconds > (layout.batch_seconds or np.inf)]

    def plan(self, epoch: EpochAddress) -> EpochPlan:
        for layout in (epoch.layout, *(past for past, _ in epoch.earlier)):
            self._check_layout(layout)
        if len(self.too_long(epoch.layout)) == len(self._clips):
            raise SettingsError(
                f"{self._config.place}: every clip is longer than `batch_seconds = "
                f"{epoch.layout.batch_seconds:g}`. Raise it to at least {self._seconds.max():.1f}."
            )
        address = epoch.seed, self.shuffle_epoch(epoch), epoch.layout, epoch.earlier
        if self._utterances:
            return plan_utterance_epoch(self._selector, self._utterances, self._settings, *address)
        return plan_epoch(self._selector, self._settings, *address)

    def shuffle_epoch(self, epoch: EpochAddress) -> int:
        """Return the epoch number that seeds the shuffle. Dev and unshuffled streams stay on 0."""
        return epoch.number if self._reshuffles else 0

    def _check_layout(self, layout: EpochLayout) -> None:
        settings, place = self._config.sampling, self._config.place
        if layout.batch_seconds and (settings.utterances or settings.sampler != "length"):
            cause = "utterances" if settings.utterances else f'sampler = "{settings.sampler}"'
            remedy = "" if settings.utterances else ', or set `sampler = "length"`'
            raise SettingsError(
                f"{place}: `{cause}` makes batches of a fixed number of rows. Give `batch_size` "
                f"in place of `batch_seconds`{remedy}."
            )
        rows = settings.batch_size(layout)
        if settings.utterances and rows % settings.utterances:
            raise SettingsError(
                f"{place}: batches of {rows} rows cannot hold whole speakers of `utterances = "
                f"{settings.utterances}`. Set `batch_size` to speakers x utterances."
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

    def _clip_selector(self, builder: BatchBuilder, total_draws: int) -> ClipSelector:
        settings = self._settings
        groups, weights = self._groups_and_weights()
        keys = buckets = None
        if settings.sampler == "even":
            total_draws += -total_draws % len(weights)
        elif settings.sampler == "speaker":
            keys = self._speakers()
        elif settings.sampler == "sorted" or settings.buckets:
            keys = sampler_lengths(self._config, self._table, builder)[self._clips]
            if bounds := settings.buckets:
                # Each group is split by bucket, and its weight is divided by the parts' sizes.
                buckets = np.searchsorted(bounds, keys) - 1
                weight_per_clip = weights / np.bincount(groups)
                parts, groups = np.unique(groups * len(bounds) + buckets, return_inverse=True)
                weights = weight_per_clip[parts // len(bounds)] * np.bincount(groups)
        draw_counts = divide_draws(total_draws, weights)
        return ClipSelector(self._seconds, groups, draw_counts, keys, buckets)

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


def sampler_lengths(config: StreamConfig, table: StreamClipTable, builder: BatchBuilder) -> Ints:
    """Return the length by which each clip is bucketed or sorted.

    That is its number of frames in the field `bucket_by`, before any crop. Without `bucket_by`, it
    is the clip's rank by duration.
    """
    name = config.sampling.bucket_by
    if name is None:
        return np.unique(table.seconds(), return_inverse=True)[1]
    if name not in builder.padded:
        raise SettingsError(
            f"{config.place}: `bucket_by` must name a field that has lengths, and `{name}` is "
            f"none. {suggest(name, builder.padded)}"
        )
    if config.sampling.sampler != "vits":
        return builder.full_lengths(name, table)
    field = builder.padded[name]
    if not field.sample_rate:
        raise SettingsError(
            f'{config.place}: `sampler = "vits"` measures audio, and `{name}` has no sample rate. '
            "Set `bucket_by` to a spectrogram."
        )
    # VITS estimates the frames from the size of a 16-bit WAV file, including its header.
    samples: Ints = -(-table.frames * field.sample_rate // table.sample_rates)
    file_sizes = _WAV_HEADER_BYTES + _WAV_SAMPLE_BYTES * samples
    return file_sizes // (_WAV_SAMPLE_BYTES * field.hop_length)
