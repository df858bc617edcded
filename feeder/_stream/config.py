"""A config file or dict -> checked settings with absolute paths."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
from msgspec import Struct
from msgspec.structs import replace

from feeder._batch.blueprint import BatchSettings, Blueprint
from feeder._batch.user_code import is_reference
from feeder._corpus import CorpusSettings
from feeder._errors import SettingsError
from feeder._plan import PlanSettings, SplitSettings
from feeder._settings import Table, parse, suggest
from feeder._stream.demo import DEMO_PATH, demo_corpus
from feeder._stream.recipes import absolute, read_toml, with_recipe
from feeder._stream.settings import ChoiceSettings, Sections, ServerSettings, StreamSettings


class StreamConfig(Struct, frozen=True):
    name: str
    source: str
    """The file of settings."""
    place: str
    settings: StreamSettings
    plan: PlanSettings
    choice: ChoiceSettings
    blueprint: Blueprint


class Config(Struct, frozen=True):
    folder: Path
    cache: Path
    server: ServerSettings
    split: SplitSettings
    corpora: dict[str, CorpusSettings]
    streams: dict[str, StreamConfig]

    @property
    def workers(self) -> int:
        return self.server.workers or usable_cores()

    @property
    def store(self) -> Path:
        return Path(self.server.store) if self.server.store else self.cache / "store"

    def with_server(self, **changes: object) -> "Config":
        return replace(self, server=replace(self.server, **changes))

    def stream(self, name: str) -> StreamConfig:
        if name not in self.streams:
            raise SettingsError(f"There is no stream `{name}`. {suggest(name, self.streams)}")
        return self.streams[name]


def load_config(path: Path) -> Config:
    return parse_config(read_toml(path), path.parent.resolve(), str(path))


def parse_config(values: Mapping[str, Any], folder: Path, source: str) -> Config:
    """`folder` anchors relative paths, and `source` names the settings in errors."""
    sections = parse(values, source, Sections)
    server = parse(sections.server, f"{source}, [server]", ServerSettings)
    server = replace(
        server, keys=_absolute(folder, server.keys), store=_absolute(folder, server.store)
    )
    cache = Path(_absolute(folder, server.cache) or default_cache())
    if not sections.corpora or not sections.streams:
        raise SettingsError(
            f"{source} needs a [corpora.NAME] table with a `path`, and a [streams.NAME] table with "
            "a `recipe`. `feeder init PATH` writes such a file."
        )
    corpora = {
        name: _corpus(table, f"{source}, [corpora.{name}]", folder, cache)
        for name, table in sections.corpora.items()
    }
    streams = {
        name: _stream(name, table, source, folder, list(corpora))
        for name, table in sections.streams.items()
    }
    split = parse(sections.split, f"{source}, [split]", SplitSettings)
    return Config(folder, cache, server, split, corpora, streams)


def default_cache() -> Path:
    named = os.environ.get("FEEDER_CACHE")
    return Path(named).absolute() if named else platformdirs.user_cache_path("feeder", False)


def usable_cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores or 1
    return min(cores or 1, -(-quota // period))


def _corpus(values: object, place: str, folder: Path, cache: Path) -> CorpusSettings:
    settings = parse(values, place, CorpusSettings)
    path = demo_corpus(cache) if settings.path == DEMO_PATH else _absolute(folder, settings.path)
    if not Path(path or "").exists():
        raise SettingsError(
            f"{place}: there is no corpus at {path}. Set `path` to a folder or a manifest; "
            f"a relative one starts from {folder}."
        )
    return replace(settings, path=str(path), audio_root=_absolute(folder, settings.audio_root))


def _stream(name: str, values: object, source: str, folder: Path, known: list[str]) -> StreamConfig:
    place = f"{source}, [streams.{name}]"
    if isinstance(values, Mapping):
        values = with_recipe(values, folder, place)
    table = Table(values, place, StreamSettings, PlanSettings, ChoiceSettings, BatchSettings)
    settings = table.read(StreamSettings, {"corpora": known})
    plan = table.read(PlanSettings)
    if missing := [key for key in settings.requires if not _is_set(values, key)]:
        raise SettingsError(
            f"{place}: the recipe needs `{missing[0]}`. Add it; `feeder recipes "
            f"{settings.recipe}` says what it is for."
        )
    for corpus in settings.corpora:
        if corpus not in known:
            raise SettingsError(f"{place}: unknown corpus `{corpus}`. {suggest(corpus, known)}")
    if plan.weights is not None and set(plan.weights) != set(settings.corpora):
        names = ", ".join(settings.corpora)
        raise SettingsError(f"{place}: give `weights` one number for each of its corpora: {names}.")

    tables = {field: table for field, table in settings.fields.items() if table is not False}
    if not tables:
        raise SettingsError(f'{place} has no fields. Add `recipe = "tts"`, or a `fields` table.')
    blueprint = Blueprint(tables, table.read(BatchSettings), folder, place)
    symbols, speakers = (
        named if named and is_reference(named) else _absolute(folder, named)
        for named in (settings.symbols, settings.speakers)
    )
    settings = replace(settings, symbols=symbols, speakers=speakers)
    choice = table.read(ChoiceSettings)
    choice = replace(choice, exclude=_absolute(folder, choice.exclude))
    return StreamConfig(name, source, place, settings, plan, choice, blueprint)


def _is_set(values: object, dotted: str) -> bool:
    for key in dotted.split("."):
        if not isinstance(values, Mapping) or key not in values:
            return values is False  # a field that was removed needs nothing
        values = values[key]
    return True


def _absolute(folder: Path, path: str | None) -> str | None:
    return None if path is None else absolute(folder, path)
