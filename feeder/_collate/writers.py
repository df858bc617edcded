"""Writes features into the padded arrays of a batch. A stream chooses its writers once."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper
from feeder._collate.fields import PaddedField
from feeder._collate.packing import ignore_index
from feeder._collate.planner import BatchPlan, BatchPlanGroup
from feeder._core.arrays import Floats, Ints
from feeder._dsp.arrays import PackedClips
from feeder._dsp.waveform import copy_frames, copy_rows
from feeder._features.base import Feature
from feeder._features.examples import Chunk, CropSpans, Example
from feeder._features.kinds.noise import NoiseFeature
from feeder._features.kinds.spectrogram import SpectrogramFeature
from feeder._features.kinds.tokens import TokensFeature
from feeder._io.source import Prefetched

# Each padded field's array, as [rows, ..., time]. It starts uninitialised.
Rows = Mapping[str, NDArray[Any]]


class Writer:
    """The base of the classes that fill the arrays of one or more padded fields."""

    def scratch_bytes(self, group: BatchPlanGroup) -> Ints | int:
        """About how much memory `write_chunk` takes for each example."""
        return 0

    def preload(self, example: Example, plan: BatchPlan) -> None:
        """Read, but do not compute, what `write_chunk` will need."""

    def prefetch(self, plan: BatchPlan) -> Iterable[Prefetched | None]:
        """Start to fetch from an object store what a later batch will need."""
        return ()

    def write_chunk(self, chunk: Chunk, plan: BatchPlan, rows: Rows) -> None:
        """Write the rows of one chunk."""

    def finish(self, plan: BatchPlan, rows: Rows) -> None:
        """Write what is done for the whole batch at once, after its last chunk."""


def make_writers(
    fields: Mapping[str, PaddedField], cropper: Cropper | None, packed: Container[str]
) -> list[Writer]:
    writers: list[Writer] = []
    by_source: dict[tuple[Feature, Cropper | None], list[PaddedField]] = {}
    for field in fields.values():
        feature, own_cropper = field.feature, cropper if field.cropped else None
        if field.name in packed:
            writers.append(PackedWriter(field))
        elif field.computed:
            by_source.setdefault((field.crop_source, own_cropper), []).append(field)
        elif isinstance(feature, NoiseFeature):
            writers.append(NoiseWriter(field.name, feature))
        elif isinstance(feature, TokensFeature) and feature.is_text and field.keeps_length:
            writers.append(TextWriter(field, feature))
        elif feature.is_vectorised and field.keeps_length and not own_cropper:
            writers.append(JoinedWriter(field))
        else:
            writers.append(CopyWriter(field, own_cropper))
    return [*(SignalWriter(own, *key) for key, own in by_source.items()), *writers]


class SignalWriter(Writer):
    """Computes the waveforms and spectrograms that come from one source of samples.

    The kernels write straight into the batch. For a field with another type, other axes or another
    length, they write into scratch memory, from which the chunk is copied.
    """

    def __init__(self, fields: list[PaddedField], source: Feature, cropper: Cropper | None) -> None:
        self._source = source
        self._cropper = cropper
        self._name = fields[0].name  # All the fields take the same span of the source.
        self._passes = list(_passes(fields))
        self._staged = {
            field.name: field
            for field in fields
            if field.dtype != np.float32
            or not field.keeps_length
            or (field.output.time_first and field.feature.inner_shape)
        }

    def scratch_bytes(self, group: BatchPlanGroup) -> Ints:
        nbytes = self._source.scratch_bytes(group.examples, self._crop(group))
        for name, field in self._staged.items():
            nbytes = (
                nbytes + 4 * math.prod(field.feature.inner_shape or ()) * group.spans[name].lengths
            )
        return nbytes

    def preload(self, example: Example, plan: BatchPlan) -> None:
        if crop := self._crop(plan.group):
            self._source.preload_crop(example, crop)
        else:
            self._source.preload(example)

    def prefetch(self, plan: BatchPlan) -> Iterable[Prefetched | None]:
        # The crops of a clip whose length is not known are chosen only after it has been read.
        crop = self._crop(plan.group) if self._source.has_known_length else None
        return self._source.prefetch(plan.examples, crop)

    def write_chunk(self, chunk: Chunk, plan: BatchPlan, rows: Rows) -> None:
        parts = self._source.get_clips(chunk, self._crop(plan.group))
        for fill, fields in self._passes:
            if self._staged and any(field.name in self._staged for field in fields):
                self._write_staged(fill, fields, parts, chunk, plan, rows)
                continue
            outputs = [(rows[field.name], field.pad) for field in fields]
            for clips in parts:
                if plan.group.is_sorted:
                    clips = clips.with_rows(plan.positions[clips.rows])
                fill(clips, *outputs, chunk.scratch)

    def finish(self, plan: BatchPlan, rows: Rows) -> None:
        for name, field in self._staged.items():
            # A row may have been cut, and float32 may not hold the padding of a wider type.
            if not field.keeps_length or float(np.float32(field.pad)) != field.pad:
                out, context = rows[name], field.padding.context
                lengths = plan.lengths(name)[plan.order].reshape(-1, *[1] * (out.ndim - 1))
                columns = np.arange(out.shape[-1]) - context
                np.copyto(out, field.pad, "unsafe", where=(columns < 0) | (columns >= lengths))

    def _write_staged(
        self,
        fill: Callable[..., None],
        fields: list[PaddedField],
        parts: list[PackedClips],
        chunk: Chunk,
        plan: BatchPlan,
        rows: Rows,
    ) -> None:
        staging = [_staging_array(field, chunk, plan) for field in fields]
        outputs = [(array, field.pad) for array, field in zip(staging, fields, strict=True)]
        for clips in parts:
            fill(clips.with_rows(clips.rows - chunk.rows.start), *outputs, chunk.scratch)
        for array, field in zip(staging, fields, strict=True):
            context, width = field.padding.context, plan.widths[field.name]
            out = rows[field.name][..., context : context + width]
            copy_rows(array[..., :width], out, plan.positions[chunk.rows])

    def _crop(self, group: BatchPlanGroup) -> CropSpans | None:
        if self._cropper is None:
            return None
        crop: CropSpans | None = group.cache.get(self)
        if crop is None:
            full_sizes, starts, sizes, _ = group.spans[self._name]
            reflects = self._cropper.short_clips == "reflect"
            new = CropSpans(group.examples, starts, starts + sizes, full_sizes, reflects)
            crop = group.cache.setdefault(self, new)
        return crop


class CopyWriter(Writer):
    """Copies values that come one clip at a time: from a corpus, the store or a function."""

    def __init__(self, field: PaddedField, cropper: Cropper | None) -> None:
        self._field = field
        self._is_cropped = cropper is not None
        self._fill = None if cropper and cropper.short_clips == "reflect" else field.pad

    def preload(self, example: Example, plan: BatchPlan) -> None:
        (start, stop), full_size = self._span(example, plan)
        is_inside = self._is_cropped and start >= 0 and stop <= full_size
        self._field.feature.preload(example, (start, stop) if is_inside else None)

    def prefetch(self, plan: BatchPlan) -> Iterable[Prefetched | None]:
        return () if self._is_cropped else self._field.feature.prefetch(plan.examples)

    def write_chunk(self, chunk: Chunk, plan: BatchPlan, rows: Rows) -> None:
        field, out = self._field, rows[self._field.name]
        positions, lengths = plan.positions.tolist(), plan.lengths(field.name).tolist()
        # Integers are narrowed only after their range is checked.
        dtype = np.dtype(np.int64) if field.output.dtype and out.dtype.kind in "iu" else out.dtype

        def write(example: Example) -> None:
            if self._is_cropped:
                span, full_size = self._span(example, plan)
                values = field.feature.get_padded_slice(example, span, full_size, self._fill, dtype)
                first = 0
            else:
                values = field.feature.get(example)[..., : lengths[example.row]]
                first = field.padding.context
            field.check_range(values)
            row = out[positions[example.row]]
            row[..., :first] = field.pad
            copy_frames(values, row, first)
            row[..., first + values.shape[-1] :] = field.pad

        chunk.map(write)

    def _span(self, example: Example, plan: BatchPlan) -> tuple[tuple[int, int], int]:
        """The example's crop with its context, and its full size."""
        spans, row = plan.group.spans[self._field.name], plan.rows.start + example.row
        start, context = spans.starts.item(row), self._field.padding.context
        stop = start + spans.lengths.item(row) + context
        return (start - context, stop), spans.full_sizes.item(row)


class JoinedWriter(Writer):
    """Copies values that a feature gives for a whole chunk at once, such as token ids."""

    def __init__(self, field: PaddedField) -> None:
        self._field = field

    def preload(self, example: Example, plan: BatchPlan) -> None:
        self._field.feature.preload(example)

    def prefetch(self, plan: BatchPlan) -> Iterable[Prefetched | None]:
        return self._field.feature.prefetch(plan.examples)

    def write_chunk(self, chunk: Chunk, plan: BatchPlan, rows: Rows) -> None:
        field = self._field
        values, out, start = field.feature.get_joined(chunk), rows[field.name], 0
        field.check_range(values)
        if not chunk.rows.start:
            out[...] = field.pad
        lengths = plan.lengths(field.name)[chunk.rows].tolist()
        for row, length in zip(plan.positions[chunk.rows].tolist(), lengths, strict=True):
            out[row, ..., :length] = values[..., start : start + length]
            start += length


class PackedWriter(JoinedWriter):
    """Copies examples into packed rows, one after another."""

    def write_chunk(self, chunk: Chunk, plan: BatchPlan, rows: Rows) -> None:
        assert plan.packed
        field = self._field
        values, out, start = field.feature.get_joined(chunk), rows[field.name], 0
        field.check_range(values)
        pad = field.pad or ignore_index(field, out.dtype) or 0
        own_rows, columns, lengths = (each[chunk.rows] for each in plan.packed)
        # The chunk's examples in one row are neighbours in `values` too.
        first, column = own_rows.item(0), columns.item(0)
        for row, length in enumerate(np.bincount(own_rows - first, lengths).tolist(), first):
            end = column + int(length)
            out[row, ..., column:end] = values[..., start : start + end - column]
            out[row, ..., end:] = pad
            start, column = start + end - column, 0

    def finish(self, plan: BatchPlan, rows: Rows) -> None:
        assert plan.packed
        out = rows[self._field.name]
        if (ignored := ignore_index(self._field, out.dtype)) is not None:
            # A causal model would predict this label from the end of another example.
            out[plan.packed.rows, ..., plan.packed.columns] = ignored


class TextWriter(Writer):
    """Writes the tokens of the clips' texts, which the index holds."""

    def __init__(self, field: PaddedField, feature: TokensFeature) -> None:
        self._field = field
        self._feature = feature

    def finish(self, plan: BatchPlan, rows: Rows) -> None:
        field, examples = self._field, plan.examples
        self._feature.fill_all(
            examples.table, examples.clips[plan.order], rows[field.name], field.pad
        )


class NoiseWriter(Writer):
    """Fills a `noise` field with Gaussian noise."""

    def __init__(self, name: str, feature: NoiseFeature) -> None:
        self._name = name
        self._feature = feature

    def finish(self, plan: BatchPlan, rows: Rows) -> None:
        out = rows[self._name]
        out[plan.positions] = self._feature.sample(plan.examples, out.shape[1:])


def _staging_array(field: PaddedField, chunk: Chunk, plan: BatchPlan) -> Floats:
    """An array for a chunk's values before they are cut to the batch's width."""
    assert field.computed is not None
    width = plan.widths[field.name]
    if not field.keeps_length:
        sizes = plan.spans(field.name).sizes[chunk.rows]
        width = max(width, int(field.computed.frames(sizes).max()))
    shape = (len(chunk), *field.computed.inner_shape, width)
    return chunk.scratch.floats(math.prod(shape)).reshape(shape)


def _passes(fields: list[PaddedField]) -> Iterator[tuple[Callable[..., None], list[PaddedField]]]:
    """Each pass over the samples, with the fields that it writes: two, if they share an FFT."""
    fields = list(fields)
    while fields:
        field = fields.pop(0)
        feature = field.computed
        assert feature is not None
        for other in fields:
            both = isinstance(feature, SpectrogramFeature) and feature.paired_with(other.feature)
            if both:
                fields.remove(other)
                yield both, [field, other]
                break
        else:
            yield feature.fill_rows, [field]
