"""Reads NeMo's tarred sets: tars that hold only audio, and manifests that list their members."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.nemo import convert_records
from feeder._corpus.parsing import manifests
from feeder._corpus.parsing.files import CorpusFiles, Shard, sharded_format
from feeder._corpus.parsing.folders import CorpusFolder, stem
from feeder._corpus.parsing.json_records import JsonObject, Records, json_to_text, read_records
from feeder._corpus.parsing.tar import TarMember, scan_tar
from feeder._io.source import open_source

_TAR = re.compile(r".*_(\d{1,9})\.tar")
_SHARD_MANIFEST = re.compile(r"manifest_(\d{1,9})\.jsonl?(\.gz)?")
_MANIFEST = re.compile(r".*\.jsonl?(\.gz)?")
_USUAL_MANIFEST = re.compile(r"tarred_audio_manifest(?:_version_(\d{1,9}))?\.jsonl?(\.gz)?")
_SHARDED_FOLDER = "sharded_manifests"
_REPEAT = re.compile(r"-sub\d+$")
_LISTS_MEMBERS = re.compile(r'"shard_id"\s*:')
_DURATION_TOLERANCE = 0.01


class _TarredSet:
    """The tars in one folder, and the manifests that describe them."""

    def __init__(self, corpus: CorpusFiles, folder: Path) -> None:
        self._corpus = corpus
        root = folder.parent if folder.name == _SHARDED_FOLDER else folder
        self.folder = corpus.folder(root)
        self.tars = _numbered(self.folder, _TAR)
        self.sharded = _numbered(self.folder, _SHARD_MANIFEST)
        if self.tars and (root / _SHARDED_FOLDER).is_dir():
            self.sharded |= _numbered(corpus.folder(root / _SHARDED_FOLDER), _SHARD_MANIFEST)

    def is_manifest(self, file: Path) -> bool:
        if not _MANIFEST.fullmatch(file.name):
            return False
        opening = manifests.try_read_opening(file, self._corpus.settings.encoding)
        is_named = _USUAL_MANIFEST.fullmatch(file.name) or _SHARD_MANIFEST.fullmatch(file.name)
        return '"audio_file' in opening and bool(is_named or _LISTS_MEMBERS.search(opening))

    def whole_manifests(self) -> list[Path]:
        """Returns the manifests for all shards. Of NeMo's own versions, only the last counts."""
        folder = self.folder
        if usual := _numbered(folder, _USUAL_MANIFEST):
            return [usual[max(usual)]]
        others = (
            file for file in manifests.text_files(folder) if file not in self.sharded.values()
        )
        return list(filter(self.is_manifest, others))

    def has_manifest(self) -> bool:
        first = list(self.sharded.values())[:1]
        return any(map(self.is_manifest, first or self.whole_manifests()))

    def shards(self, numbers: set[int], with_all: bool) -> Iterator[Shard]:
        """Yields the shards with these numbers, each from its own manifest if it has one."""
        from_whole = {}
        if numbers - self.sharded.keys():
            whole = manifests.only_manifest(self.whole_manifests(), self.folder)
            from_whole = self.split(whole) if whole else {}
        if with_all:  # also those whose tar is missing
            numbers = {*numbers, *self.sharded, *from_whole}
        for number in sorted(numbers):
            if manifest := self.sharded.get(number):
                yield self._shard(number, manifest, None)
            else:
                yield from_whole.get(number) or _report(self.tars[number], "no manifest lists it")

    def split(self, manifest: Path) -> dict[int, Shard]:
        """Gives each shard its lines of the manifest, so that none has to read it all again."""
        lines = defaultdict[int, list[str]](list)
        number = min(self.tars, default=0)
        for record in read_records(self._corpus, manifest):
            # A line that cannot be parsed is reported with the shard of the line before it.
            if not isinstance(record, SkippedClip):
                number = _shard_number(manifest, *record, self.tars)
            lines[number].append(json.dumps(record))
        return {
            number: self._shard(number, manifest, "\n".join(lines.pop(number)))
            for number in sorted(lines)
        }

    def _shard(self, number: int, manifest: Path, lines: str | None) -> Shard:
        if not (tar := self.tars.get(number)):
            return _report(manifest, f"audio_{number}.tar is missing")
        if lines is None:
            return Shard((str(tar), str(manifest)), read_shard)
        return Shard((str(tar),), read_shard, (str(manifest), lines))


def recognises(corpus: CorpusFiles) -> bool:
    for named in corpus.named_files():
        numbers, files = _choice(named)
        if not (numbers or files) or not (tarred := _TarredSet(corpus, named.path)).tars:
            continue
        if tarred.has_manifest() if numbers else any(map(tarred.is_manifest, files)):
            return True
    return False


def shards(corpus: CorpusFiles) -> Iterator[Shard]:
    corpus.metadata.repeats_audio = True  # such as for a transcript and a translation
    done = set()
    for named in corpus.named_files():
        numbers, files = _choice(named)
        is_done = named.path.name == _SHARDED_FOLDER and named.path.parent in done
        if is_done or not (numbers or files):
            continue
        tarred = _TarredSet(corpus, named.path)
        corpus.watcher.add(tarred.folder.path)  # a missing tar may arrive
        if not numbers:
            for file in filter(tarred.is_manifest, files):
                yield from tarred.split(file).values()
            continue
        done.add(named.path)
        yield from tarred.shards(numbers, with_all=named.files == tarred.folder.files)


def read_shard(corpus: CorpusFiles, tar: str, manifest: str, lines: str | None = None) -> Entries:
    members, damage = scan_tar(tar)
    by_name, by_stem = (defaultdict[str, list[TarMember]](list) for _ in range(2))
    for each in members:
        by_name[name := each.name.removeprefix("./")].append(each)
        by_stem[stem(name)].append(each)
    records = read_records(corpus, manifest) if lines is None else _parse_lines(lines)
    entries = list(convert_records(corpus, manifest, _without_shard_ids(records, manifest)))
    totals = Counter(each.audio for each in entries if isinstance(each, ClipEntry))
    seen = Counter[str]()
    for entry in entries:
        if isinstance(entry, ClipEntry):
            found = _members_named(name := entry.audio, by_name, by_stem)
            seen[name] += 1
            if len(found) > 1:
                found = _tell_apart(found, entry, tar, seen[name] - 1, totals[name])
            if len(found) == 1:
                _locate(entry, tar, found[0])
            elif found:
                names = ", ".join(each.name for each in found[:8])
                cause = f"{name} fits several members of {tar} ({names}); rename them"
                entry = SkippedClip(manifest, entry.line, cause)
            else:
                entry = SkippedClip(manifest, entry.line, f"{tar} has no member {name}")
        yield entry
    yield from filter(None, [damage])


def report_shard(corpus: CorpusFiles, file: str, cause: str) -> Entries:
    yield SkippedClip(file, 0, f"a whole shard: {cause}")


def _report(file: Path, cause: str) -> Shard:
    return Shard((str(file),), report_shard, (cause,))


def _choice(named: CorpusFolder) -> tuple[set[int], list[Path]]:
    """Returns the numbers of the shards that `path` names here, and the files if all are JSON."""
    numbers = _numbered(named, _TAR).keys() | _numbered(named, _SHARD_MANIFEST).keys()
    are_json = all(map(_MANIFEST.fullmatch, named.files))
    return numbers, [named.path / name for name in named.files] if are_json else []


def _numbered(folder: CorpusFolder, pattern: re.Pattern[str]) -> dict[int, Path]:
    names = filter(None, map(pattern.fullmatch, folder.files))
    return {int(name[1] or 0): folder.path / name[0] for name in names}


def _shard_number(manifest: Path, line: int, record: JsonObject, tars: dict[int, Path]) -> int:
    number = json_to_text(record.get("shard_id", next(iter(tars)) if len(tars) == 1 else None))
    if not (number.isdecimal() and len(number) < 10):
        raise DataError(
            f"{manifest}, line {line} has no `shard_id`. Add the number of the tar that holds it."
        )
    return int(number)


def _parse_lines(lines: str) -> Records:
    for values in map(json.loads, lines.split("\n")):
        yield SkippedClip(*values) if len(values) == len(SkippedClip._fields) else tuple(values)


def _without_shard_ids(records: Records, manifest: str) -> Records:
    for record in records:
        if not isinstance(record, SkippedClip):
            line, values = record
            values.pop("shard_id", None)
            if values.pop("_skipme", None):
                record = SkippedClip(manifest, line, "marked with `_skipme`")
        yield record


def _members_named(
    listed: str, by_name: dict[str, list[TarMember]], by_stem: dict[str, list[TarMember]]
) -> list[TarMember]:
    """With NeMo's `force_codec`, a member has another suffix than its line."""
    # In "take 2.0", the last part is no suffix.
    has_suffix = is_audio_name(listed) or listed.rpartition(".")[2].isalpha()
    name = stem(listed) or listed if has_suffix else listed
    for each in (name, _REPEAT.sub("", name)):
        if found := by_name.get(each + listed[len(name) :]) or by_name.get(each):
            return found
        if found := by_stem.get(each):
            return [member for member in found if is_audio_name(member.name)] or found
    return []


def _tell_apart(
    members: list[TarMember], entry: ClipEntry, tar: str, turn: int, total: int
) -> list[TarMember]:
    """Narrows down the members that fit a line. It is number `turn` of `total` with its name."""
    if len({each.name for each in members}) > 1:
        return members
    if len({each.size for each in members}) == 1:
        with closing(open_source(tar)) as source:
            first, *others = (partial(source.read, each.offset, each.size) for each in members)
            if all(other() == first() for other in others):
                return members[:1]
    fitting = [
        each
        for each in members
        if not (each.header and entry.duration and entry.start is None)
        or abs(each.header.frames / each.header.sample_rate - entry.duration) < _DURATION_TOLERANCE
    ]
    if len(fitting) == 1:
        return fitting
    # NeMo writes the lines in the order of the members.
    is_in_order = total == len(members) and (not fitting or members[turn] in fitting)
    return [members[turn]] if is_in_order else members


def _locate(entry: ClipEntry, tar: str, member: TarMember) -> None:
    if not entry.id:
        entry.id = entry.audio
        # NeMo counts `-sub1` anew in each shard, so the parts of one file need their times.
        if entry.start:
            entry.id += "@" + f"{entry.start:.4f}".rstrip("0").rstrip(".")
    entry.audio, entry.member, entry.header = tar, (member.offset, member.size), member.header


FORMAT = sharded_format("nemo-tarred", recognises, shards, ("columns",))
