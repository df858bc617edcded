"""Finds the lengths by which clips are bucketed (`bucket_by`) and batched (`budget_field`)."""

import hashlib
import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Arrays, Ints, Mask
from feeder._core.cores import usable_cores
from feeder._core.errors import SettingsError
from feeder._core.parallel import parallel_map
from feeder._core.settings import digest, suggest
from feeder._core.stopwatch import Stopwatch
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Chunk, Examples, UnreadableClipError, naming_clip_in_errors
from feeder._features.related import RelatedFeature
from feeder._features.stored import KeyedClipTable, StoredFeature, computation_key
from feeder._io.cache_files import cached_arrays
from feeder._stream.clips import StreamClipTable
from feeder._stream.mounts import check_still_mounted

log = logging.getLogger("feeder")

_CACHE_VERSION = 1
_WAV_HEADER_BYTES, _WAV_SAMPLE_BYTES = 44, 2


class FieldLengths(NamedTuple):
    """The length of one field for each clip of a table. It is MISSING where the field failed."""

    name: str
    values: Ints
    is_known: Mask  # False for a guess, which must not leave a clip out
    is_measured: bool  # whether a user's function had to be called for them


def bucket_lengths(
    config: StreamConfig, table: StreamClipTable, builder: BatchBuilder, among: Mask
) -> FieldLengths | None:
    """Return each clip's frames in the field `bucket_by`, before any crop."""
    name = config.sampling.bucket_by
    if name is None or not (config.sampling.buckets or config.sampling.sampler == "sorted"):
        return None
    if name not in builder.padded:
        raise SettingsError(
            f"{config.place}: `bucket_by` must name a field that has lengths, and `{name}` is not "
            f"such a field. {suggest(name, builder.padded)}"
        )
    if config.sampling.sampler != "vits":
        return _field_lengths(config, table, builder, name, among)
    field = builder.padded[name]
    if not field.sample_rate:
        raise SettingsError(
            f'{config.place}: `sampler = "vits"` measures audio, and `{name}` has no sample rate. '
            "Set `bucket_by` to a spectrogram."
        )
    # VITS estimates the frames from the size of a 16-bit WAV file, including its header.
    samples: Ints = -(-table.frames * field.sample_rate // table.sample_rates)
    file_sizes = _WAV_HEADER_BYTES + _WAV_SAMPLE_BYTES * samples
    frames = file_sizes // (_WAV_SAMPLE_BYTES * field.hop_length)
    return FieldLengths(name, frames, np.ones(len(table), bool), is_measured=False)


def budget_lengths(
    config: StreamConfig, table: StreamClipTable, builder: BatchBuilder, among: Mask
) -> FieldLengths | None:
    """Return the most positions that each clip takes in the field `budget_field` of a batch."""
    if (name := config.sampling.budget_field) is None:
        return None
    lengths, field = _field_lengths(config, table, builder, name, among), builder.padded[name]
    values = lengths.values
    if builder.crop and field.cropped:
        crop = field.lengths(np.array([builder.crop.longest(name)]))
        values = (
            np.minimum(values, crop) if builder.crop.short_clips == "keep" else 0 * values + crop
        )
    if config.sampling.count_padding and not field.padding.width_of:
        values = field.padding.width(values) + 2 * field.padding.context
    return lengths._replace(values=np.where(lengths.values == MISSING, MISSING, values))


def has_known_length(table: StreamClipTable, *features: Feature) -> Mask:
    """Mark the clips whose length in these features is certain.

    Until a model's output is prepared, its length is a guess, which must not leave a clip out. So
    is that of a related clip, until the clips to draw from are known.
    """
    is_known = np.ones(len(table), dtype=bool)
    for feature in (source for top in features for source in top.walk()):
        if (
            isinstance(feature, StoredFeature)
            and feature.is_model
            and not feature.feature.has_known_length
        ):
            is_known &= feature.lookup.present
        elif isinstance(feature, RelatedFeature):
            is_known &= feature.is_ready
    return is_known


def _field_lengths(
    config: StreamConfig, table: StreamClipTable, builder: BatchBuilder, name: str, among: Mask
) -> FieldLengths:
    """A function that is not stored is called once for each of the clips `among`."""
    feature, specs = builder.features[name], config.batch_spec.specs
    values, is_known = builder.full_lengths(name, table), has_known_length(table, feature)
    if not specs[name].has_estimated_length(specs):
        return FieldLengths(name, values, is_known, is_measured=False)
    if "related" in feature.dependencies:
        raise SettingsError(
            f"{config.place}: the length of `{name}` depends on a function and a related clip, so "
            "it cannot be known before an epoch. Set `store = true` on the function's field, or "
            "use the length of another field."
        )
    assert isinstance(table, KeyedClipTable)
    is_known &= among
    clips = np.flatnonzero(is_known)
    clip_keys = hashlib.blake2b(table.keys(feature.dependencies)[clips].tobytes()).digest()
    key = digest(computation_key(feature), table.symbols, clip_keys)
    folder = table.corpora[0].index.folder / f"lengths-{_CACHE_VERSION}-{key}"
    values = values.copy()
    measure = partial(_measure, name, feature, table, clips)
    values[clips] = cached_arrays(folder, measure, disposable=True)["lengths"]
    return FieldLengths(name, values, is_known, is_measured=True)


def _measure(name: str, feature: Feature, table: StreamClipTable, clips: Ints) -> Arrays:
    def length_of(clip: int) -> int:
        examples = Examples(table, np.array([clip]))
        try:
            with naming_clip_in_errors(examples):
                return Chunk(examples, slice(0, 1), Stopwatch()).map(feature.exact_length)[0]
        except UnreadableClipError as error:
            check_still_mounted(table, clip, error)
            log.warning("The length of `%s` is not known. %s", name, error)
            return MISSING

    log.info("Computing `%s` for %s clips, to find its lengths", name, f"{len(clips):,}")
    lengths = parallel_map(length_of, clips.data, usable_cores(), None)
    return {"lengths": np.fromiter(lengths, np.int64, len(clips))}
