"""Groups the members of a WebDataset shard into clips.

WebDataset ends a key at the first dot of a file's name, as in `0001.speaker.txt`. But people also
pack files such as `take 2.0.wav` and `take 2.0.txt`, whose key goes on to the last dot.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from feeder._codecs.audio import is_audio_name
from feeder._corpus.parsing.folders import stem
from feeder._corpus.parsing.tar import TarMember

# After a dot, a number such as "0" or "25-3" continues a key. "mix", "s1" and "16k" name a field.
_NUMBER = re.compile(r"\d+(?![^\W_])")
_MAX_FIELDS = 16
"""If more names than this share the part before their first dot, they are not one clip's fields."""

_Groups = dict[str, list[int]]
"""The positions of members in the shard, by key."""


class TarClip(NamedTuple):
    """The members of one clip."""

    key: str
    members: list[TarMember]

    def ending(self, member: TarMember) -> str:
        """What follows the key, such as "codes.npy" in `a.codes.npy`."""
        return member.name.removeprefix("./")[len(self.key) + 1 :]

    def field(self, member: TarMember) -> str:
        """What lies between the key and the suffix, such as "codes" in `a.codes.npy`."""
        return stem(self.ending(member))


def holds_columns(name: str) -> bool:
    return name.rpartition(".")[2].lower() in ("txt", "json")


def group_members(
    members: Sequence[TarMember], fields: Container[str], each_audio_is_clip: bool
) -> list[TarClip]:
    """Returns the clips in the order of their first members, which may lie in any order.

    `fields` holds the names, in lower case, that the user's settings refer to as fields.
    """
    names = [each.name.removeprefix("./") for each in members]
    groups: _Groups = defaultdict(list)
    for at, name in enumerate(names):
        folder, slash, file = name.rpartition("/")
        groups[folder + slash + file.partition(".")[0]].append(at)

    has_audio = any(map(is_audio_name, names))
    longer = {}
    for key, group in groups.items():
        if all(names[at].count(".", len(key)) < 2 for at in group):
            continue
        own = {names[at] for at in group}
        keys = set(map(stem, filter(is_audio_name, own))) if has_audio else _token_keys(own)
        if not each_audio_is_clip:
            keys = _clip_keys(key, keys, own, fields)
        if keys:
            longer[key] = keys
    # A lone `0001.audio.flac` has the key 0001, unless the shard's other names rule that out.
    if each_audio_is_clip or any(
        _needs_longer_keys(key, keys, {names[at] for at in groups[key]})
        for key, keys in longer.items()
    ):
        for key, keys in longer.items():
            for at in groups.pop(key):
                groups[_key_among(keys, names[at]) or stem(names[at]) or key].append(at)

    clips = sorted((each, key) for key, at in groups.items() for each in _split_repeats(at, names))
    return [TarClip(key, [members[at] for at in positions]) for positions, key in clips]


def _token_keys(names: set[str]) -> set[str]:
    """The keys that texts or metadata suggest, in a shard without audio."""
    arrays = {each for name in names if name.lower().endswith(".npy") for each in _stems(name)}
    return {
        key
        for key in map(stem, filter(holds_columns, names))
        if _NUMBER.match(last := key.rpartition(".")[2])
        or (
            key in arrays and ("." not in key or not last.isalpha() or len(names) > 2 * _MAX_FIELDS)
        )
    }


def _clip_keys(
    short_key: str, stems: set[str], names: set[str], fields: Container[str]
) -> set[str]:
    """Returns the keys of the clips among `names`, or none if they are fields of `short_key`."""
    start = len(short_key) + 1
    if any(each[start:].lower() in fields for each in stems if each != short_key):
        return set()
    if not stems or not _are_clips(short_key, stems, names):
        return set()
    # Fields may follow a number, as in `take 2.0.mix.wav`.
    keys, deeper = set(), defaultdict[str, set[str]](set)
    for each in stems:
        if _NUMBER.match(each, start):
            deeper[each[:start] + each[start:].partition(".")[0]].add(each)
        else:
            keys.add(each)
    below = defaultdict[str | None, set[str]](set)
    for name in names:
        below[_key_among(deeper, name)].add(name)
    for key, own in deeper.items():
        keys |= (own != {key} and _clip_keys(key, own, below[key], fields)) or {key}
    return keys


def _are_clips(short_key: str, keys: set[str], names: set[str]) -> bool:
    """Whether each of `keys` is a clip, and not a field of the one clip `short_key`."""

    def is_numbered(key: str) -> bool:
        return bool(_NUMBER.match(key, len(short_key) + 1))

    if len(keys) > _MAX_FIELDS:
        return True
    owners = {name: _key_among(keys, name) for name in names if not is_audio_name(name)}
    if any(not key and not is_numbered(stem(name)) for name, key in owners.items()):
        return False  # such as `0001.json` beside `0001.mix.wav` and `0001.s1.wav`
    if not any(map(is_audio_name, names)) and short_key in keys:
        return False
    are_described = short_key not in keys and keys <= set(owners.values())
    return are_described or all(map(is_numbered, keys - {short_key}))


def _needs_longer_keys(short_key: str, keys: set[str], names: set[str]) -> bool:
    """Whether the short key would join several clips, or take a clip's text for another column."""
    key, *others = keys
    field = key[len(short_key) + 1 :]
    if others or not field:
        return bool(others)
    suffixes = {name[len(key) :].lower() for name in names}
    has_more = ".npy" in suffixes or sum(map(is_audio_name, names)) > 1
    return ".txt" in suffixes or (has_more and bool(_NUMBER.match(field)))


def _key_among(keys: Container[str], name: str) -> str | None:
    return next((each for each in _stems(name) if each in keys), None)


def _stems(name: str) -> Iterator[str]:
    """Yields "a.b" and "a" for "a.b.c"."""
    while name := stem(name):
        yield name


def _split_repeats(positions: list[int], names: Sequence[str]) -> list[list[int]]:
    """Divides the members of a key that several clips have, as in shards that were joined."""
    if len({names[at] for at in positions}) == len(positions):
        return [positions]
    counts = Counter(names[at] for at in positions)
    runs = [positions]
    if len(set(counts.values())) > 1:
        # A member is missing, so counting could pair the wrong ones. Only neighbours are paired.
        neighbours = groupby(enumerate(positions), lambda each: each[1] - each[0])
        runs = [[at for _, at in run] for _, run in neighbours]
    clips: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, run in enumerate(runs):
        turn, seen = 0, Counter[str]()
        for at in run:
            # Without equal counts, a name that comes again ends the clip for all names.
            turn = max(seen[names[at]], 0 if run is positions else turn)
            seen[names[at]] = turn + 1
            clips[number, turn].append(at)
    return list(clips.values())
