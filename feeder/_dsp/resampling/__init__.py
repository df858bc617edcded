"""Converts sample rates. The length of a result is known in advance, so batches can be planned.

There are three resamplers. Each has a module that builds its kernel's tables, and a kernel:

    soxr_hq.py     soxr's HQ filter, with overlap_save.py and overlap_save_kernel.py
    swresample.py  ffmpeg's default filter, with polyphase.py and polyphase_kernel.py
    hann_sinc.py   torchaudio's default filter, with the same two
"""

from fractions import Fraction
from typing import Literal, cast, get_args, overload

from feeder._core.arrays import Audio, Floats, Ints
from feeder._dsp.arrays import NO_SCRATCH, PackedClips, Scratch, pack_clip, to_float
from feeder._dsp.resampling import hann_sinc, polyphase, soxr_hq, swresample

Resampler = Literal["soxr", "ffmpeg", "torchaudio"]

_RESAMPLERS = get_args(Resampler)
_POLYPHASE = {"ffmpeg": swresample, "torchaudio": hann_sinc}
_SPEED_STEPS = 1000


@overload
def resampled_length(
    samples: int, from_rate: int, to_rate: int, method: Resampler = ...
) -> int: ...
@overload
def resampled_length(
    samples: Ints, from_rate: int | Ints, to_rate: int | Ints, method: Resampler = ...
) -> Ints: ...
@overload
def resampled_length(
    samples: int, from_rate: Ints, to_rate: int | Ints, method: Resampler = ...
) -> Ints: ...
@overload
def resampled_length(
    samples: int, from_rate: int, to_rate: Ints, method: Resampler = ...
) -> Ints: ...
def resampled_length(
    samples: int | Ints, from_rate: int | Ints, to_rate: int | Ints, method: Resampler = "soxr"
) -> int | Ints:
    """Return the length that `resample` gives.

    For soxr it is rounded up, as in librosa.
    """
    _check_method(method)
    if method in _POLYPHASE:
        lengths: Ints = _POLYPHASE[method].length(samples, from_rate, to_rate)
        return lengths if lengths.ndim else int(lengths)
    return cast("int | Ints", soxr_hq.length(samples, from_rate, to_rate))


def resample(
    audio: Audio, from_rate: int, to_rate: int, method: Resampler = "soxr", exact: bool = True
) -> Floats:
    """Resample with soxr's HQ filter, or with the default one of ffmpeg or torchaudio.

    Unless `exact`, the result may differ from soxr's in its rounding, and comes several times as
    fast. Float32 that needs no change is returned without a copy.
    """
    _check_method(method)
    if from_rate <= 0 or to_rate <= 0:
        raise ValueError(f"from_rate={from_rate}, to_rate={to_rate}: both must be positive")
    if from_rate == to_rate or not audio.size:
        return to_float(audio)
    (resampled,) = resample_all(pack_clip(audio), from_rate, to_rate, method, exact, NO_SCRATCH)
    return next(resampled.clips())[0]


def resample_all(
    clips: PackedClips,
    from_rate: int,
    to_rate: int,
    method: Resampler,
    exact: bool,
    scratch: Scratch,
) -> list[PackedClips]:
    """Resample every clip. This is one native call, except in soxr itself."""
    if from_rate == to_rate:
        return [clips]
    if method in _POLYPHASE:
        module = _POLYPHASE[method]
        counts = module.length(clips.lengths, from_rate, to_rate)
        return [
            polyphase.apply_filter(module.get_filter(from_rate, to_rate), clips, counts, scratch)
        ]
    if not exact and (
        resampled := soxr_hq.resample_with_kernel(clips, from_rate, to_rate, scratch)
    ):
        return [resampled]
    return [
        pack_clip(soxr_hq.resample_with_soxr(clip, from_rate, to_rate), row)
        for clip, row in clips.clips()
    ]


def change_speed(audio: Audio, factor: float) -> Floats:
    """Play the clip `factor` times as fast, which also multiplies its pitch.

    The result has `len(audio) / factor` samples, rounded up, for a factor of up to three decimals.
    Any other is first moved to the nearest fraction whose denominator is at most 1000.
    """
    if not 1 / _SPEED_STEPS <= factor <= _SPEED_STEPS:
        raise ValueError(f"factor={factor}: must be from {1 / _SPEED_STEPS} to {_SPEED_STEPS}")
    ratio = Fraction(float(factor)).limit_denominator(_SPEED_STEPS)
    return resample(audio, ratio.numerator, ratio.denominator)


def _check_method(method: str) -> None:
    if method not in _RESAMPLERS:
        raise ValueError(f"method={method!r}: must be one of {', '.join(_RESAMPLERS)}")
