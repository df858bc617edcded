"""Adds the ids of flagged clips to an `exclude` file, for `feeder check --write-exclude`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from feeder._core.errors import SettingsError
from feeder._corpus.columns import name_hashes
from feeder._stream.subset import add_to_exclude_file
from feeder._tools.check.findings import Finding
from feeder._tools.check.scan import ConfigScan


def write_exclude(file: Path, checked: Path, scan: ConfigScan, findings: Iterable[Finding]) -> int:
    """Returns how many clips are new to `file`. `checked` is the path that the user checked."""
    sources = [checked]
    for corpus in scan.corpora.values():
        sources += [Path(corpus.path), Path(corpus.index.manifest or corpus.path)]
    if any(source.exists() and file.samefile(source) for source in sources):
        raise SettingsError(
            f"{file} is the config or a corpus's manifest, which are never rewritten. Give "
            "--write-exclude a separate file, such as exclude.txt."
        )
    # An overlap is an error in the split. Excluding the clip from train and dev would hide that.
    to_exclude = [finding for finding in findings if finding.kind != "overlap"]
    causes: dict[str, str] = {}
    for id, finding in zip(_unambiguous_ids(scan, to_exclude), to_exclude, strict=True):
        causes.setdefault(id, f"{finding.kind}: {finding.cause}")
    return add_to_exclude_file(file, causes)


def _unambiguous_ids(scan: ConfigScan, findings: list[Finding]) -> list[str]:
    """Uses "corpus:id" if several corpora have the id, since streams list corpora in any order."""
    hashes = name_hashes(finding.id for finding in findings)
    owners: dict[str, dict[tuple[str, int], str]] = {}  # id -> (file, line) -> name of the corpus
    for name, corpus in scan.corpora.items():
        for row in np.flatnonzero(np.isin(corpus.index.id_hashes, hashes)).tolist():
            owners.setdefault(corpus.index.ids[row], {})[corpus.index.origin(row)] = name
    return [
        f"{owners[each.id][each.file, each.line]}:{each.id}"
        if len(owners[each.id]) > 1
        else each.id
        for each in findings
    ]
