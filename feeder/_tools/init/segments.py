"""Cuts long recordings at silences, and lists the result as a NeMo manifest."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeder._core.cores import usable_cores
from feeder._core.errors import DataError
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.parsing.schema import role_of
from feeder._stream.catalog import ProgressDisplay
from feeder._tools.chunks import audio_chunks, frame_levels, map_in_threads, samples_per_frame
from feeder._tools.init.config_template import keeps_transcripts, too_long
from feeder._tools.init.silences import MAX_SPAN_SECONDS, SoundSpan, find_spans

MANIFEST_FILE = "segments.jsonl"


@dataclass(frozen=True)
class SegmentManifest:
    """A NeMo manifest of a corpus, in which each long recording is replaced by short spans."""

    index: CorpusIndex
    spans: dict[int, list[SoundSpan]]
    """Maps the row of each long recording to its spans."""
    errors: list[str]
    """A message for each long recording that gave no spans."""

    def lines(self, format_path: Callable[[str], str]) -> Iterator[str]:
        index, with_text = self.index, keeps_transcripts(self.index)
        for row in range(len(index)):
            rate, offset = index.sample_rates.item(row), index.start_and_channel(row)[0]
            for id, start, stop in self._entries(row):
                record = {
                    "audio_filepath": format_path(index.path(row)),
                    "offset": round((offset + start) / rate, 6),
                    "duration": round((stop - start) / rate, 6),
                    "text": index.texts[row] if with_text and row not in self.spans else "",
                    "id": id,
                }
                yield json.dumps(record | _labels(index, row), ensure_ascii=False) + "\n"

    def notes(self) -> Iterator[str]:
        """Yields messages that tell the user what was cut."""
        spans = [span for found in self.spans.values() for span in found]
        yield (
            f"Long recordings: {len(self.spans):,}, cut into {len(spans):,} segments of at most "
            f"{MAX_SPAN_SECONDS} s. Edit {MANIFEST_FILE} to move or remove segments. No audio was "
            "changed."
        )
        if forced_cuts := sum(span.ends_in_sound for span in spans):
            yield (
                f"Cuts made at the quietest moment, because no silence was found: {forced_cuts:,}."
            )
        yield from (f"Left out of {MANIFEST_FILE}: {error}" for error in self.errors)
        if keeps_transcripts(self.index):
            yield (
                "A transcript cannot be cut with its recording, so the segments have an empty "
                "`text`, and are left out until you fill it in. Uncut clips keep their "
                "transcripts."
            )
        elif len(self.index.texts.data):
            yield (
                f"A transcript cannot be cut with its recording, so {MANIFEST_FILE} has no "
                "transcripts, and the streams serve audio only. The transcripts stay in the "
                "corpus. To train on text, fill in each `text`, and run `feeder init` on "
                f"{MANIFEST_FILE} from another folder."
            )
        else:
            yield "The corpus has no transcripts, so the streams serve audio only."

    def _entries(self, row: int) -> Iterator[tuple[str, int, int]]:
        """Yields the id, the start and the end in samples of each manifest line for a clip."""
        id, samples = self.index.ids[row], self.index.frames.item(row)
        if row not in self.spans:
            yield id, 0, samples
        size = samples_per_frame(self.index.sample_rates.item(row))
        for number, span in enumerate(self.spans.get(row, ()), 1):
            yield f"{id}#{number}", span.start * size, min(span.stop * size, samples)


def cut_at_silences(index: CorpusIndex, display: ProgressDisplay) -> SegmentManifest:
    _check_clips_fit_a_manifest(index)
    rows = np.flatnonzero(too_long(index)).tolist()
    spans: dict[int, list[SoundSpan]] = {}
    errors = []
    with display("Finding silences") as progress:
        results = map_in_threads(partial(_spans_or_error, index), rows, usable_cores())
        for row, found in zip(rows, results, strict=True):
            if isinstance(found, str):
                errors.append(found)
            spans[row] = [] if isinstance(found, str) else found
            if progress:
                progress(len(spans), len(rows))
    if len(errors) == len(index):
        raise DataError(
            f"No segment was found in any recording. {errors[0]} Check the audio files."
        )
    return SegmentManifest(index, spans, errors)


def _spans_or_error(index: CorpusIndex, row: int) -> list[SoundSpan] | str:
    rate = index.sample_rates.item(row)
    try:
        levels = np.concatenate([frame_levels(chunk, rate) for chunk in audio_chunks(index, row)])
    except DataError as error:
        return str(error)
    return list(find_spans(levels)) or f"{index.path(row)} is silent."


def _check_clips_fit_a_manifest(index: CorpusIndex) -> None:
    for row in range(len(index)):
        if index.audio_info(row).offset:
            raise DataError(
                f"--segment cannot list clips inside the archive {index.path(row)}. "
                "Unpack it, and run `feeder init` on that folder."
            )
        if index.start_and_channel(row)[1] >= 0:
            raise DataError(
                f"--segment cannot list one channel of {index.path(row)}. "
                "Save the channels as files of their own, and run `feeder init` on those."
            )


def _labels(index: CorpusIndex, row: int) -> dict[str, str]:
    labels = {"speaker": index.speakers.name_of(row), "language": index.languages.name_of(row)}
    # An extra column with a name like "transcript" would be taken for the real one.
    labels |= {name: cells[row] for name, cells in index.extras.items() if not role_of(name)}
    return {name: value for name, value in labels.items() if value}
