"""Finds the time axis of arrays that state none, and adds a clip's arrays to its entry."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import astuple
from numpy.typing import ArrayLike

from feeder._codecs.array_refs import ArrayRef, AttachedArrayRef
from feeder._corpus.entry import ClipEntry, SkippedClip

FoundArray = ArrayRef | str | None
"""An array, or what is wrong with it as in "holds a null", or None for a null."""

NOMINAL_HOP = 160
"""The samples that a character of a text counts as, like a frame of an array without timing."""


def is_time_first(first_sizes: ArrayLike, last_sizes: ArrayLike) -> bool:
    """Of two axes, time is the one whose size varies. If neither does, it is the longer one."""
    first, last = (np.setdiff1d(each, [-1, 0]) for each in (first_sizes, last_sizes))
    return bool((len(first), first.sum()) >= (len(last), last.sum()))


def has_time_first(arrays: Iterable[FoundArray]) -> bool:
    shapes = [each.shape for each in arrays if isinstance(each, ArrayRef) and len(each.shape) == 2]
    return is_time_first(*np.reshape(shapes, (-1, 2)).T)


def with_time_last(clips: Sequence[dict[str, FoundArray]]) -> None:
    """Transposes, in place, those of the clips' matrices that were saved as [T, D]."""
    for name in {name for clip in clips for name in clip}:
        if has_time_first(clip.get(name) for clip in clips):
            for clip in clips:
                if isinstance(ref := clip.get(name), ArrayRef) and len(ref.shape) == 2:
                    clip[name] = ref.transposed()


def name_npy_arrays(clips: Sequence[dict[str, FoundArray]]) -> None:
    """Names, in place, the array "" of files like `a.npy` after what most of those hold."""
    refs = [ref for clip in clips if isinstance(ref := clip.get(""), ArrayRef)]
    matrices = [ref for ref in refs if len(ref.shape) > 1]
    name = "values"
    if 2 * len(matrices) > len(refs):
        name = "codes" if 2 * sum(ref.is_integer for ref in matrices) > len(refs) else "features"
    for clip in clips:
        if "" in clip:
            clip.setdefault(name, clip.pop(""))


def with_arrays(entry: ClipEntry, arrays: Mapping[str, FoundArray]) -> ClipEntry | SkippedClip:
    """Gives the entry its arrays. A clip with audio is kept whatever is wrong with them."""
    if not any(isinstance(ref, ArrayRef) and 0 not in ref.shape for ref in arrays.values()):
        arrays = {name: _why_empty(ref) for name, ref in arrays.items()}
    entry.arrays = {}
    for name, ref in arrays.items():
        if isinstance(ref, str):
            if not entry.audio:
                return SkippedClip(entry.file, entry.line, f"its array `{name}` {ref}")
            entry.arrays[name] = AttachedArrayRef("", "", (), problem=ref)
        elif ref is not None:
            entry.arrays[name] = AttachedArrayRef(*astuple(ref)) if entry.audio else ref
    if not entry.audio and not arrays:
        if not entry.text:
            return SkippedClip(entry.file, entry.line, "no audio, text or array")
        entry.samples = NOMINAL_HOP * len(entry.text)
    return entry


def _why_empty(ref: FoundArray) -> str:
    return ref if isinstance(ref, str) else "is null or missing" if ref is None else "is empty"
