"""The lengths that buckets and sorted batches go by."""

import numpy as np

from feeder._batch.builder import Builder
from feeder._batch.items import Integers
from feeder._errors import SettingsError
from feeder._settings import suggest
from feeder._stream.clips import StreamClips
from feeder._stream.config import StreamConfig

_WAV_HEADER_BYTES, _SAMPLE_BYTES = 44, 2


def sampler_lengths(config: StreamConfig, table: StreamClips, builder: Builder) -> Integers:
    """Each whole clip's length in frames of `bucket_by`; without that, its rank by duration."""
    name = config.plan.bucket_by
    if name is None:
        return np.unique(table.seconds(), return_inverse=True)[1]
    if name not in builder.padded:
        raise SettingsError(
            f"{config.place}: `bucket_by` must name a field that has lengths, and `{name}` is "
            f"none. {suggest(name, builder.padded)}"
        )
    if config.plan.sampler != "vits":
        return builder.whole_lengths(name, table)
    field = builder.padded[name]
    if not field.sample_rate:
        raise SettingsError(
            f'{config.place}: `sampler = "vits"` measures audio, and `{name}` has no sample rate. '
            "Set `bucket_by` to a spectrogram."
        )
    # That sampler guesses the frames from the size of a 16-bit WAV file, header included.
    samples: Integers = -(-table.frames * field.sample_rate // table.sample_rates)
    return (_WAV_HEADER_BYTES + _SAMPLE_BYTES * samples) // (_SAMPLE_BYTES * field.hop_length)
