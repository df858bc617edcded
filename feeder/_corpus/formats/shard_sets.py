"""Which TFRecord files make up a corpus. Their names say so, and whether one is missing."""

import re
from collections import defaultdict
from itertools import count
from pathlib import Path

from feeder._corpus.formats.source import Source
from feeder._corpus.formats.tree import walk
from feeder._errors import DataError

SUFFIXES = (".tfrecord", ".tfrecords")

_NAME = re.compile(
    r"(?P<prefix>.+)_(?P<mode>train|eval)_(?P<index>[0-9]{4,9})_of_(?P<count>[0-9]{4,9})\.tfrecord"
)


def is_shard(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def find_shards(source: Source) -> tuple[dict[Path, str], list[Path]]:
    """The corpus's shards in order, each with its mode; and those that belong to no set."""
    is_folder = source.path.is_dir()
    named = None if is_folder else _NAME.fullmatch(source.path.name)
    if not is_folder and not named:
        return {source.path: "train"}, []
    folder = next(walk(source.path if is_folder else source.path.parent, source.watch))
    sets: dict[str, list[re.Match[str]]] = defaultdict(list)
    strays = []
    for name in filter(is_shard, folder.files):
        if match := _NAME.fullmatch(name):
            sets[match["prefix"]].append(match)
        elif is_folder:
            strays.append(folder.path / name)
    if not named and len(sets) > 1:
        raise DataError(
            f"{folder.path} holds the shards of several sets: {', '.join(sets)}. "
            "Let the corpus's `path` name one shard, which stands for all with its prefix."
        )
    shards = sets[named["prefix"] if named else min(sets, default="")]
    for mode in sorted({each["mode"] for each in shards}):
        _check_complete([each for each in shards if each["mode"] == mode], folder.path)
    return {folder.path / each.string: each["mode"] for each in shards}, strays


def _check_complete(shards: list[re.Match[str]], folder: Path) -> None:
    first = shards[0]
    total = int(first["count"])
    present = set()
    for each in shards:
        index = int(each["index"])
        if int(each["count"]) != total or index >= total or index in present:
            raise DataError(
                f"{folder / each.string} does not fit a set of {total} shards, numbered from 0. "
                "Remove the shards of other runs, or write the set again."
            )
        present.add(index)
    if len(present) < total:
        missing = next(index for index in count() if index not in present)
        raise DataError(
            f"{folder} has only {len(present)} of {total} shards, and lacks {first['prefix']}_"
            f"{first['mode']}_{missing:04}_of_{total:04}.tfrecord. Copy all, also empty ones."
        )
