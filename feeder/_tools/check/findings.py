"""What is suspect about clips that are served. docs/checking.md lists the thresholds."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec import Struct

from feeder._core.errors import SettingsError
from feeder._corpus.columns import name_hashes
from feeder._stream.subset import add_to_exclude_file
from feeder._tools.audio_levels import SILENCE_DB
from feeder._tools.check.deep import Hearing
from feeder._tools.check.usage import Corpus, Survey, Use

QUIET_SHARE, QUIET_SECONDS = 0.5, 2.0
CLIPPED_SHARE, CLIPPED_SAMPLES = 0.001, 10
# Characters a second. Scripts differ severalfold, so a language is also held to its own median.
SLOWEST_PACE, FASTEST_PACE, PACE_FACTOR = 1.0, 50.0, 3.0
CLIPS_FOR_A_MEDIAN = 10
PACE_SLACK_SECONDS = 0.5  # the pace of a single word says little
# Shorter texts, such as digits and commands, recur by design.
REPEATED_TEXT_CHARACTERS = 20
DEV_NAMES = frozenset({"dev", "eval", "test", "val", "valid", "validation"})

Clip = tuple[Corpus, int]


class Finding(Struct, frozen=True):
    kind: str
    id: str
    file: str
    line: int
    cause: str


def find_all(survey: Survey, hearings: dict[str, Hearing]) -> list[Finding]:
    findings: list[Finding] = []
    for hearing in hearings.values():
        for row, fault in sorted(hearing.faults.items()):
            findings.append(_finding("unreadable", (hearing.corpus, row), fault))
        findings += [*_silence(hearing), *_clipping(hearing), *_text_length(hearing.corpus)]
    originals = _originals(hearings)
    for copy, original in originals.items():
        what = "audio" if copy[0].index.has_audio else "arrays"
        findings.append(_finding("duplicate", copy, f"the same {what} as {_name(original)}"))
    return [*findings, *_overlap(survey, originals)]


def _silence(hearing: Hearing) -> Iterator[Finding]:
    corpus, sounds = hearing.corpus, hearing.sounds
    silent = sounds["peak_db"] < SILENCE_DB
    share = sounds["quiet_share"]
    mostly = (share > QUIET_SHARE) & (share * corpus.seconds >= QUIET_SECONDS)
    for row in np.flatnonzero(hearing.heard & (silent | mostly)).tolist():
        extent = "all" if silent[row] else f"{share[row]:.0%}"
        cause = f"{extent} of its {corpus.seconds[row]:.1f} s is silent"
        yield _finding("silence", (corpus, row), cause)


def _clipping(hearing: Hearing) -> Iterator[Finding]:
    samples = hearing.sounds["full_scale_samples"]
    share = samples / hearing.corpus.index.frames
    for row in np.flatnonzero((samples >= CLIPPED_SAMPLES) & (share >= CLIPPED_SHARE)).tolist():
        cause = f"{share[row]:.1%} of its samples are at full scale"
        yield _finding("clipping", (hearing.corpus, row), cause)


def _text_length(corpus: Corpus) -> Iterator[Finding]:
    index, seconds = corpus.index, corpus.seconds
    if index.has_nominal_lengths:
        return
    characters = np.fromiter(map(len, index.texts), np.int64, len(index))
    judged = corpus.served & (characters > 0)
    for language in np.unique(index.languages.codes[judged]):
        peers = judged & (index.languages.codes == language)
        slowest, fastest, usual = SLOWEST_PACE, FASTEST_PACE, ""
        if np.count_nonzero(peers) >= CLIPS_FOR_A_MEDIAN:
            median = float(np.median(characters[peers] / seconds[peers]))
            slowest = max(slowest, median / PACE_FACTOR)
            fastest = min(fastest, median * PACE_FACTOR)
            usual = f", where {median:.1f} a second is usual"
        too_long = characters > fastest * (seconds + PACE_SLACK_SECONDS)
        too_short = characters < slowest * (seconds - PACE_SLACK_SECONDS)
        for row in np.flatnonzero(peers & (too_long | too_short)).tolist():
            kind = "long_text" if too_long[row] else "short_text"
            cause = f"{characters[row]:,} characters for {seconds[row]:.1f} s{usual}"
            yield _finding(kind, (corpus, row), cause)


def _originals(hearings: dict[str, Hearing]) -> dict[Clip, Clip]:
    """For each clip whose samples an earlier one has, the first such. Silence is no copy."""
    audible = {
        hearing: np.flatnonzero(hearing.heard & (hearing.sounds["peak_db"] >= SILENCE_DB))
        for hearing in hearings.values()
    }
    everything = np.concatenate([each.sounds["digest"][rows] for each, rows in audible.items()])
    digests, counts = np.unique(everything, return_counts=True)
    first: dict[int, Clip] = {}
    originals = {}
    for hearing, rows in audible.items():
        own = hearing.sounds["digest"]
        for row in rows[np.isin(own[rows], digests[counts > 1])].tolist():
            clip = hearing.corpus, row
            if (original := first.setdefault(own.item(row), clip)) != clip:
                originals[clip] = original
    return originals


def _overlap(survey: Survey, originals: dict[Clip, Clip]) -> Iterator[Finding]:
    """Dev clips that training has too. Only dev is held in memory, as it is the small side."""

    def clips_of(dev: bool) -> Iterator[tuple[str, Clip]]:
        for stream, use in survey.uses.items():
            for name, rows in use.rows.items() if _is_dev(use) == dev else ():
                yield from ((stream, (survey.corpora[name], row)) for row in rows.tolist())

    def traits(clip: Clip) -> Iterator[tuple[str, object]]:
        yield "the same clip", clip
        yield "the same audio", originals.get(clip, clip)
        corpus, row = clip
        if len(text := corpus.index.texts[row]) >= REPEATED_TEXT_CHARACTERS:
            speaker = corpus.index.speakers.name_of(row) or corpus.name
            yield "the same speaker and text", (speaker, text.casefold())

    dev = {clip: stream for stream, clip in clips_of(dev=True)}
    if not dev:
        return
    dev_traits = {trait for clip in dev for trait in traits(clip)}
    in_training: dict[tuple[str, object], tuple[str, Clip]] = {}
    for stream, clip in clips_of(dev=False):
        for trait in dev_traits.intersection(traits(clip)):
            in_training.setdefault(trait, (stream, clip))
    for clip, dev_stream in dev.items():
        if shared := [trait for trait in traits(clip) if trait in in_training]:
            stream, twin = in_training[shared[0]]
            which = "" if twin == clip else f" in {_name(twin)}"
            cause = f"it is in `{dev_stream}`, and `{stream}` has {shared[0][0]}{which}"
            yield _finding("overlap", clip, cause)


def _is_dev(use: Use) -> bool:
    config = use.stream.config
    split = config.settings.split
    return split == "dev" if split else config.name.lower() in DEV_NAMES


def _name(clip: Clip) -> str:
    corpus, row = clip
    return f"{corpus.index.ids[row]!r} of `{corpus.name}`"


def _finding(kind: str, clip: Clip, cause: str) -> Finding:
    corpus, row = clip
    return Finding(kind, corpus.index.ids[row], *corpus.index.origin(row), cause)


# MERGED: `feeder check --write-exclude`: from findings to the lines of an `exclude` file.


def write_exclude(file: Path, checked: Path, survey: Survey, findings: Iterable[Finding]) -> int:
    """Returns how many clips are new to the file."""
    sources = [checked]
    for corpus in survey.corpora.values():
        sources += [Path(corpus.path), Path(corpus.index.manifest or corpus.path)]
    if any(source.exists() and file.samefile(source) for source in sources):
        raise SettingsError(
            f"{file} is the config or a corpus's manifest, which are never rewritten. Give "
            "--write-exclude a file of its own, such as exclude.txt."
        )
    # An overlap is a fault of the split, and leaving the clip out of both sides would hide it.
    bad = [finding for finding in findings if finding.kind != "overlap"]
    causes: dict[str, str] = {}
    for id, finding in zip(_ids(survey, bad), bad, strict=True):
        causes.setdefault(id, f"{finding.kind}: {finding.cause}")
    return add_to_exclude_file(file, causes)


def _ids(survey: Survey, findings: list[Finding]) -> list[str]:
    """As "corpus:id" where several corpora have the id, as streams may list them in any order."""
    hashes = name_hashes(finding.id for finding in findings)
    owners: dict[str, dict[tuple[str, int], str]] = {}
    for name, corpus in survey.corpora.items():
        for row in np.flatnonzero(np.isin(corpus.index.id_hashes, hashes)).tolist():
            owners.setdefault(corpus.index.ids[row], {})[corpus.index.origin(row)] = name
    return [
        f"{owners[each.id][each.file, each.line]}:{each.id}"
        if len(owners[each.id]) > 1
        else each.id
        for each in findings
    ]
