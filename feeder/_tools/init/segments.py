"""A NeMo manifest of a corpus, in which long recordings are cut at silences."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeder._config.config import usable_cores
from feeder._core.errors import DataError
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.parsing.schema import role_of
from feeder._stream.catalog import Display
from feeder._tools.audio_levels import frame_samples, in_parallel, levels, pieces
from feeder._tools.init.config_template import keeps_transcripts, too_long
from feeder._tools.init.silences import MAX_SPAN_SECONDS, Span, find_spans

MANIFEST = "segments.jsonl"


@dataclass(frozen=True)
class Segments:
    index: CorpusIndex
    spans: dict[int, list[Span]]
    """For each row that is cut."""
    faults: list[str]
    """Why some of those have no spans."""

    def lines(self, spell_path: Callable[[str], str]) -> Iterator[str]:
        index, with_text = self.index, keeps_transcripts(self.index)
        for row in range(len(index)):
            rate, offset = index.sample_rates.item(row), index.place_in_file(row)[0]
            for id, start, stop in self._parts(row):
                record = {
                    "audio_filepath": spell_path(index.path(row)),
                    "offset": round((offset + start) / rate, 6),
                    "duration": round((stop - start) / rate, 6),
                    "text": index.texts[row] if with_text and row not in self.spans else "",
                    "id": id,
                }
                yield json.dumps(record | _labels(index, row), ensure_ascii=False) + "\n"

    def notes(self) -> Iterator[str]:
        spans = [span for found in self.spans.values() for span in found]
        yield (
            f"Long recordings: {len(self.spans):,}, cut into {len(spans):,} spans of at most "
            f"{MAX_SPAN_SECONDS} s. Edit {MANIFEST} to move or remove any; no audio was changed."
        )
        if forced := sum(span.ends_in_sound for span in spans):
            yield f"Cuts that found no silence, and are at the quietest moment: {forced:,}."
        yield from (f"Left out of {MANIFEST}: {fault}" for fault in self.faults)
        if keeps_transcripts(self.index):
            yield (
                "A transcript cannot be cut with its recording, so the spans have an empty `text`, "
                "and are left out until you fill it in. Uncut clips keep their transcripts."
            )
        elif len(self.index.texts.data):
            yield (
                f"A transcript cannot be cut with its recording, so {MANIFEST} has none and the "
                "streams serve audio only. The transcripts stay in the corpus. To train on text, "
                f"fill in each `text`, and run `feeder init` on {MANIFEST} from another folder."
            )
        else:
            yield "The corpus has no transcripts, so the streams serve audio only."

    def _parts(self, row: int) -> Iterator[tuple[str, int, int]]:
        """Id, first sample and end of each of a clip's lines."""
        id, samples = self.index.ids[row], self.index.frames.item(row)
        if row not in self.spans:
            yield id, 0, samples
        size = frame_samples(self.index.sample_rates.item(row))
        for number, span in enumerate(self.spans.get(row, ()), 1):
            yield f"{id}#{number}", span.start * size, min(span.stop * size, samples)


def cut_at_silences(index: CorpusIndex, display: Display) -> Segments:
    _check_that_a_manifest_can_list(index)
    rows = np.flatnonzero(too_long(index)).tolist()
    spans: dict[int, list[Span]] = {}
    faults = []
    with display("Finding silences") as progress:
        results = in_parallel(partial(_spans_or_fault, index), rows, usable_cores())
        for row, found in zip(rows, results, strict=True):
            if isinstance(found, str):
                faults.append(found)
            spans[row] = [] if isinstance(found, str) else found
            if progress:
                progress(len(spans), len(rows))
    if len(faults) == len(index):
        raise DataError(f"No recording gives a span. {faults[0]} Check the audio files.")
    return Segments(index, spans, faults)


def _spans_or_fault(index: CorpusIndex, row: int) -> list[Span] | str:
    rate = index.sample_rates.item(row)
    try:
        loudness = np.concatenate([levels(piece, rate) for piece in pieces(index, row)])
    except DataError as error:
        return str(error)
    return list(find_spans(loudness)) or f"{index.path(row)} is silent."


def _check_that_a_manifest_can_list(index: CorpusIndex) -> None:
    for row in range(len(index)):
        if index.audio_info(row).offset:
            raise DataError(
                f"--segment cannot list clips inside the archive {index.path(row)}. "
                "Unpack it, and run `feeder init` on that folder."
            )
        if index.place_in_file(row)[1] >= 0:
            raise DataError(
                f"--segment cannot list one channel of {index.path(row)}. "
                "Save the channels as files of their own, and run `feeder init` on those."
            )


def _labels(index: CorpusIndex, row: int) -> dict[str, str]:
    labels = {"speaker": index.speakers.name_of(row), "language": index.languages.name_of(row)}
    # A spare column with a name like "transcript" would be taken for the real one.
    labels |= {name: cells[row] for name, cells in index.extras.items() if not role_of(name)}
    return {name: value for name, value in labels.items() if value}
