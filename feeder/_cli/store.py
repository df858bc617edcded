from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from feeder._cli.configs import open_config
from feeder._cli.options import CONFIG
from feeder._cli.terminal import progress_bar, say, say_table, working
from feeder._core.errors import SettingsError

if TYPE_CHECKING:
    from feeder._store.rows import Keys
    from feeder._store.store import FeatureStore
    from feeder._stream.catalog import StreamCatalog


def store(
    configs: Annotated[
        list[Path] | None,
        Argument(help="Files of settings that share a store.  [default: config.toml]"),
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove all that these configs do not use.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Prune even if other configs have used this store.")
    ] = False,
) -> None:
    """Show the store's size by field, and how much of it these configs use."""
    from feeder._prepare.job import size

    if force and not prune:
        raise SettingsError("--force is for --prune. Add that, or leave it out.")
    catalogs = _open(configs or [CONFIG])
    shared, used = catalogs[0].store, _used_keys(catalogs)
    # Settings without a file are known by their folder, and taken for part of the project there.
    ours = {path for catalog in catalogs for path in (catalog.user, catalog.config.folder)}
    others = [user for user in shared.users() if user not in ours]
    if prune and others and not force:
        raise SettingsError(
            f"Nothing was pruned: {shared.folder} has also been used by "
            f"{', '.join(map(str, others))}. Name those configs too, or add --force to delete "
            "what only they use."
        )
    if prune:
        say(f"Freed {size(shared.prune(used))}")
        for user in others:
            shared.forget_user(user)
    _say_usage(shared, used)
    if not prune and (unused := shared.prune(used, dry_run=True)):
        say(f"{size(unused)} is not used by these settings; --prune would remove it.")
    for user in () if prune else others:
        say(f"Also used by {user}")


def _open(files: list[Path]) -> "list[StreamCatalog]":
    from feeder._stream.catalog import StreamCatalog

    configs = [open_config(file) for file in files]
    for file, config in zip(files, configs, strict=True):
        if config.store.resolve() != configs[0].store.resolve():
            raise SettingsError(
                f"{files[0]} has its store in {configs[0].store}, and {file} in {config.store}. "
                "Run the command once for each store."
            )
    with working():
        return [StreamCatalog(config, progress_bar, preparing=True) for config in configs]


def _used_keys(catalogs: "list[StreamCatalog]") -> "dict[str, Keys]":
    """Of clips that are left out too: a stored value may be what leaves one out."""
    import numpy as np

    keys = defaultdict(list)
    for stream in (stream for catalog in catalogs for stream in catalog.latest.values()):
        for stored in stream.builder.stored:
            keys[stored.key].append(stored.clip_keys)
    return {key: np.concatenate(parts) for key, parts in keys.items()}


def _say_usage(shared: "FeatureStore", used: "dict[str, Keys]") -> None:
    from feeder._prepare.job import size

    usages = sorted(shared.usage(used), key=lambda usage: (not usage.used, usage.description))
    say(f"{shared.folder} holds {size(sum(usage.bytes for usage in usages))}")
    rows = [["Field", "Size", "Entries", "Failed", "In use", "Folder"]]
    for usage in usages:
        counts = (f"{count:,}" for count in (usage.entries, usage.failures, usage.used))
        rows.append([usage.description, size(usage.bytes), *counts, usage.key])
    if usages:
        say_table(rows)
