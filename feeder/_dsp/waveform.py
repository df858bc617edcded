"""Samples as floats: into a batch row, or pre-emphasised."""

import numpy as np

from feeder._dsp import kernel
from feeder._dsp.arrays import Audio, Floats, Packed, alone, check_row, to_bytes


def write_waveform(audio: Audio, out: Floats, pad: float = 0.0) -> None:
    """Write `audio` at full scale 1.0 to the start of the 1-D row `out`, and `pad` after it."""
    check_row(out, (), len(audio))
    write_waveforms(alone(audio), out[None], pad)


def write_waveforms(packed: Packed, out: Floats, pad: float = 0.0) -> None:
    """`write_waveform` for each clip and its row of `out`, in one native call."""
    check_row(out, out.shape[:1], 0)
    packed.write_with(kernel.load().write_waveforms, out, pad)


def preemphasise(audio: Audio, coefficient: float) -> Floats:
    """`x[n] - coefficient * x[n - 1]` at full scale 1.0. The first sample stays as it is."""
    data, is_int16 = to_bytes(audio)
    out = np.empty(len(audio), np.float32)
    kernel.load().write_emphasised(data, is_int16, coefficient, out)
    return out
