"""`feeder check --write-exclude`: from findings to the lines of an `exclude` file."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from feeder._corpus import name_hashes
from feeder._errors import SettingsError
from feeder._review.findings import Finding
from feeder._review.survey import Survey
from feeder._stream.exclusion import add_to_exclude_file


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
