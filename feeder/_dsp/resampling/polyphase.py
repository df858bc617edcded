"""Resamples with a polyphase filter, whose weights repeat periodically.

swresample.py and hann_sinc.py supply the weights, and polyphase_kernel.py applies them.
"""

from collections.abc import Callable

from feeder._core.arrays import Ints
from feeder._core.once import once
from feeder._dsp.arrays import PackedClips, Scratch, to_bytes
from feeder._dsp.resampling.polyphase_tables import MAX_PERIODS, PolyphaseFilter


def apply_filter(
    table: PolyphaseFilter, clips: PackedClips, counts: Ints, scratch: Scratch
) -> PackedClips:
    """Return the first `counts` outputs of each clip."""
    segment = scratch.floats(MAX_PERIODS * table.inputs + table.span)
    out = clips.empty_like(counts, scratch, slack=MAX_PERIODS * table.outputs)
    _load_kernel()(*to_bytes(clips.samples), clips.spans, table, segment, *out)
    return out


@once
def _load_kernel() -> Callable[..., None]:
    from feeder._dsp.resampling import polyphase_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(polyphase_kernel.filter_clips)
