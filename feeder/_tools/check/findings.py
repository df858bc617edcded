"""Flags served clips that look wrong. docs/reference/commands.md lists the thresholds."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from feeder._tools.check.deep import DeepScan
from feeder._tools.check.scan import CheckedCorpus, CheckedStream, ConfigScan
from feeder._tools.chunks import SILENCE_DB

QUIET_SHARE, QUIET_SECONDS = 0.5, 2.0
CLIPPED_SHARE, CLIPPED_SAMPLES = 0.001, 10
# Speaking rates are in characters a second. They differ severalfold between writing systems, so a
# clip must also be within a factor of the median rate of its language.
MIN_SPEAKING_RATE, MAX_SPEAKING_RATE, SPEAKING_RATE_FACTOR = 1.0, 50.0, 3.0
MIN_CLIPS_FOR_MEDIAN = 10
SPEAKING_RATE_SLACK_SECONDS = 0.5  # the rate of a single word says little
# Shorter texts, such as digits and commands, are repeated on purpose.
REPEATED_TEXT_CHARACTERS = 20
DEV_NAMES = frozenset({"dev", "eval", "test", "val", "valid", "validation"})

_CorpusRow = tuple[CheckedCorpus, int]


class Finding(Struct, frozen=True):
    """A problem that `feeder check --deep` found in one clip, such as silence or clipping.

    The field names are keys of `feeder check --json`.
    """

    kind: str
    id: str
    file: str
    line: int
    cause: str


def find_problems(scan: ConfigScan, deep_scans: dict[str, DeepScan]) -> list[Finding]:
    findings: list[Finding] = []
    for deep in deep_scans.values():
        for row, error in sorted(deep.errors.items()):
            findings.append(_finding("unreadable", (deep.corpus, row), error))
        findings += [*_find_silence(deep), *_find_clipping(deep), *_find_odd_texts(deep.corpus)]
    originals = _find_duplicates(deep_scans)
    for copy, original in originals.items():
        what = "audio" if copy[0].index.has_audio else "arrays"
        findings.append(_finding("duplicate", copy, f"the same {what} as {_clip_name(original)}"))
    return [*findings, *_find_overlap(scan, originals)]


def _find_silence(deep: DeepScan) -> Iterator[Finding]:
    corpus = deep.corpus
    silent = deep.stats["peak_db"] < SILENCE_DB
    share = deep.stats["quiet_share"]
    mostly_silent = (share > QUIET_SHARE) & (share * corpus.seconds >= QUIET_SECONDS)
    for row in np.flatnonzero(deep.decoded & (silent | mostly_silent)).tolist():
        extent = "all" if silent[row] else f"{share[row]:.0%}"
        cause = f"{extent} of its {corpus.seconds[row]:.1f} s is silent"
        yield _finding("silence", (corpus, row), cause)


def _find_clipping(deep: DeepScan) -> Iterator[Finding]:
    samples = deep.stats["full_scale_samples"]
    share = samples / deep.corpus.index.frames
    for row in np.flatnonzero((samples >= CLIPPED_SAMPLES) & (share >= CLIPPED_SHARE)).tolist():
        cause = f"{share[row]:.1%} of its samples are at full scale"
        yield _finding("clipping", (deep.corpus, row), cause)


def _find_odd_texts(corpus: CheckedCorpus) -> Iterator[Finding]:
    """Flags transcripts that are too long or too short for their audio."""
    index, seconds = corpus.index, corpus.seconds
    if index.has_nominal_lengths:
        return
    characters = np.fromiter(map(len, index.texts), np.int64, len(index))
    has_text = corpus.served & (characters > 0)
    for language in np.unique(index.languages.codes[has_text]):
        in_language = has_text & (index.languages.codes == language)
        slowest, fastest, usual = MIN_SPEAKING_RATE, MAX_SPEAKING_RATE, ""
        if np.count_nonzero(in_language) >= MIN_CLIPS_FOR_MEDIAN:
            median = float(np.median(characters[in_language] / seconds[in_language]))
            slowest = max(slowest, median / SPEAKING_RATE_FACTOR)
            fastest = min(fastest, median * SPEAKING_RATE_FACTOR)
            usual = f", where {median:.1f} per second is usual"
        too_long = characters > fastest * (seconds + SPEAKING_RATE_SLACK_SECONDS)
        too_short = characters < slowest * (seconds - SPEAKING_RATE_SLACK_SECONDS)
        for row in np.flatnonzero(in_language & (too_long | too_short)).tolist():
            kind = "long_text" if too_long[row] else "short_text"
            cause = f"{characters[row]:,} characters for {seconds[row]:.1f} s{usual}"
            yield _finding(kind, (corpus, row), cause)


def _find_duplicates(deep_scans: dict[str, DeepScan]) -> dict[_CorpusRow, _CorpusRow]:
    """Maps each copy to the first clip that has the same samples. Silent clips are ignored."""
    audible = {
        deep: np.flatnonzero(deep.decoded & (deep.stats["peak_db"] >= SILENCE_DB))
        for deep in deep_scans.values()
    }
    all_digests = np.concatenate([deep.stats["digest"][rows] for deep, rows in audible.items()])
    unique, counts = np.unique(all_digests, return_counts=True)
    first_with_digest: dict[int, _CorpusRow] = {}
    originals = {}
    for deep, rows in audible.items():
        digests = deep.stats["digest"]
        for row in rows[np.isin(digests[rows], unique[counts > 1])].tolist():
            clip = deep.corpus, row
            if (original := first_with_digest.setdefault(digests.item(row), clip)) != clip:
                originals[clip] = original
    return originals


def _find_overlap(scan: ConfigScan, originals: dict[_CorpusRow, _CorpusRow]) -> Iterator[Finding]:
    """Flags dev clips that are also in training. Only the smaller dev set is held in memory."""

    def served_clips(dev: bool) -> Iterator[tuple[str, _CorpusRow]]:
        for stream, checked in scan.served_streams.items():
            for name, rows in checked.rows.items() if _is_dev(checked) == dev else ():
                yield from ((stream, (scan.corpora[name], row)) for row in rows.tolist())

    def keys_of(clip: _CorpusRow) -> Iterator[tuple[str, object]]:
        """Two clips overlap if they have one of these keys in common."""
        yield "the same clip", clip
        yield "the same audio", originals.get(clip, clip)
        corpus, row = clip
        if len(text := corpus.index.texts[row]) >= REPEATED_TEXT_CHARACTERS:
            speaker = corpus.index.speakers.name_of(row) or corpus.name
            yield "the same speaker and text", (speaker, text.casefold())

    dev = {clip: stream for stream, clip in served_clips(dev=True)}
    if not dev:
        return
    dev_keys = {key for clip in dev for key in keys_of(clip)}
    in_training: dict[tuple[str, object], tuple[str, _CorpusRow]] = {}
    for stream, clip in served_clips(dev=False):
        for key in dev_keys.intersection(keys_of(clip)):
            in_training.setdefault(key, (stream, clip))
    for clip, dev_stream in dev.items():
        if shared := [key for key in keys_of(clip) if key in in_training]:
            stream, train_clip = in_training[shared[0]]
            which = "" if train_clip == clip else f" in {_clip_name(train_clip)}"
            cause = f"it is in `{dev_stream}`, and `{stream}` has {shared[0][0]}{which}"
            yield _finding("overlap", clip, cause)


def _is_dev(checked: CheckedStream) -> bool:
    config = checked.stream.config
    split = config.settings.split
    return split == "dev" if split else config.name.lower() in DEV_NAMES


def _clip_name(clip: _CorpusRow) -> str:
    corpus, row = clip
    return f"{corpus.index.ids[row]!r} of `{corpus.name}`"


def _finding(kind: str, clip: _CorpusRow, cause: str) -> Finding:
    corpus, row = clip
    return Finding(kind, corpus.index.ids[row], *corpus.index.origin(row), cause)
