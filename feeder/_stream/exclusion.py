"""The `exclude` file: an id on each line."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from feeder._batch.items import Mask
from feeder._corpus import name_hashes, read_text, write_atomically
from feeder._errors import DataError, SettingsError
from feeder._stream.clips import Source


def excluded_clips(file: str, sources: Sequence[Source], place: str) -> tuple[Mask, list[str]]:
    """The clips that the file lists, and a warning if some of its lines name none.

    An id may hold or begin with `#`, so a line is a comment only if it is no clip's id.
    """
    try:
        lines = read_text(file).split("\n")
    except DataError as error:
        raise SettingsError(
            f"{place}: `exclude` must name a text file of ids, which may be empty. {error}"
        ) from None
    clips, found = _find(lines, sources)
    unfound = np.flatnonzero(~found).tolist()
    # Joined files have byte order marks in the middle.
    tidied = {n: id for n in unfound if (id := lines[n].strip().strip("\ufeff"))}
    more, found = _find(list(tidied.values()), sources)
    strays = [
        (number + 1, id)
        for (number, id), is_found in zip(tidied.items(), found.tolist(), strict=True)
        if not is_found and not id.startswith("#")
    ]
    if not strays:
        return clips | more, []
    number, id = strays[0]
    example = next(source.index.ids[0] for source in sources if len(source.index))
    others = f", nor do {len(strays) - 1:,} more lines" if len(strays) > 1 else ""
    warning = f"{file}:{number}: {id!r} names no clip{others}. Ids look like {example!r}"
    return clips | more, [warning]


def add_to_exclude_file(file: Path, causes: Mapping[str, str]) -> int:
    """Append the ids that the file lacks, each under its cause. Returns how many."""
    text = read_text(file) if file.exists() else ""
    listed = {form for line in text.split("\n") for form in (line, line.strip())}
    new = {id: " ".join(cause.split()) for id, cause in causes.items() if id not in listed}
    for id in new:
        if "\n" in id or "\r" in id:
            raise DataError(f"{file} cannot list {id!r}, which has a line break. Rename the clip.")
    if new:
        text += "\n" if text and not text.endswith("\n") else ""
        text += "".join(f"# {cause}\n{id}\n" for id, cause in new.items())
        write_atomically(file.resolve(), text.encode(errors="backslashreplace"))
    return len(new)


def _find(ids: Sequence[str], sources: Iterable[Source]) -> tuple[Mask, Mask]:
    """The clips that `ids` name, and the ids that name one.

    A plain id is the first corpus's that has it, as in batches; "corpus:id" always works.
    """
    plain = name_hashes(ids)
    found = np.zeros(len(ids), dtype=bool)
    clips = []
    for source in sources:
        prefix, known = f"{source.name}:", source.index.id_hashes
        prefixed = np.flatnonzero([id.startswith(prefix) for id in ids])
        prefixed = prefixed[~np.isin(plain[prefixed], known)]
        hashes = plain.copy()
        hashes[prefixed] = name_hashes(ids[n].removeprefix(prefix) for n in prefixed.tolist())
        clips.append(np.isin(known, hashes[~found]))
        found |= np.isin(hashes, known)
    return np.concatenate(clips), found
