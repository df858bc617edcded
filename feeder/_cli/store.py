"""`feeder store` shows the size of the feature store, and prunes it."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from feeder._cli.configs import open_config
from feeder._cli.options import DEFAULT_CONFIG
from feeder._cli.terminal import print_line, print_table, progress_bar, reserving_stdout
from feeder._core.errors import SettingsError

if TYPE_CHECKING:
    from feeder._store.rows import Keys
    from feeder._store.store import FeatureStore
    from feeder._stream.catalog import StreamCatalog


def store(
    configs: Annotated[
        list[Path] | None,
        Argument(help="All config files that use this feature store.  [default: config.toml]"),
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Delete the stored values that these configs do not use.")
    ] = False,
    force: Annotated[
        bool,
        Option("--force", help="With --prune, also delete the values that only other configs use."),
    ] = False,
    prune_cache: Annotated[
        int | None,
        Option(
            "--prune-cache",
            metavar="DAYS",
            min=1,
            help=(
                "Delete index snapshots and cached tokens that have not been used for DAYS days "
                "from the cache folder. The feature store is not changed. A checkpoint that needs "
                "a deleted snapshot may no longer resume."
            ),
        ),
    ] = None,
) -> None:
    """Show the disk usage of the feature store, or delete unused values.

    The feature store holds the values that `feeder prepare` computed. Old values stay there after
    you change a field's settings or remove clips. Use this command to see how much space they take,
    and add --prune to delete them.
    """
    from feeder._prepare.job import format_bytes

    if force and not prune:
        raise SettingsError("--force needs --prune. Add --prune, or remove --force.")
    if prune_cache is not None:
        if prune:
            raise SettingsError(
                "--prune and --prune-cache cannot be combined. Run the command once for each."
            )
        from feeder._corpus.index import pruning

        for cache in dict.fromkeys(open_config(file).cache for file in configs or [DEFAULT_CONFIG]):
            print_line(f"Freed {format_bytes(pruning.prune(cache, prune_cache))} in {cache}")
        return
    catalogs = _open_catalogs(configs or [DEFAULT_CONFIG])
    feature_store, used_keys = catalogs[0].store, _find_used_keys(catalogs)
    # The store knows settings without a file by their folder. They count as part of that project.
    own_users = {path for catalog in catalogs for path in (catalog.user, catalog.config.folder)}
    other_users = [user for user in feature_store.users() if user not in own_users]
    if prune and other_users and not force:
        raise SettingsError(
            f"Nothing was pruned: {feature_store.folder} has also been used by "
            f"{', '.join(map(str, other_users))}. Name those configs too, or add --force to "
            "delete the values that only they use."
        )
    if prune:
        print_line(f"Freed {format_bytes(feature_store.prune(used_keys))}")
        for user in other_users:
            feature_store.forget_user(user)
    _print_usage(feature_store, used_keys)
    if not prune and (unused := feature_store.prune(used_keys, dry_run=True)):
        print_line(
            f"{format_bytes(unused)} is not used by these settings; --prune would remove it."
        )
    for user in () if prune else other_users:
        print_line(f"Also used by {user}")


def _open_catalogs(files: list[Path]) -> "list[StreamCatalog]":
    from feeder._stream.catalog import StreamCatalog

    configs = [open_config(file) for file in files]
    for file, config in zip(files, configs, strict=True):
        if config.store.resolve() != configs[0].store.resolve():
            raise SettingsError(
                f"{files[0]} has its feature store in {configs[0].store}, and {file} in "
                f"{config.store}. Run the command once for each feature store."
            )
    with reserving_stdout():
        return [StreamCatalog(config, progress_bar, preparing=True) for config in configs]


def _find_used_keys(catalogs: "list[StreamCatalog]") -> "dict[str, Keys]":
    """Includes clips that are left out, since a stored value may be the reason for that."""
    import numpy as np

    keys = defaultdict(list)
    for stream in (stream for catalog in catalogs for stream in catalog.latest.values()):
        for stored in stream.builder.stored:
            keys[stored.key].append(stored.clip_keys)
    return {key: np.concatenate(parts) for key, parts in keys.items()}


def _print_usage(feature_store: "FeatureStore", used_keys: "dict[str, Keys]") -> None:
    from feeder._prepare.job import format_bytes

    usages = sorted(
        feature_store.usage(used_keys), key=lambda usage: (not usage.used, usage.description)
    )
    print_line(f"{feature_store.folder} holds {format_bytes(sum(usage.bytes for usage in usages))}")
    rows = [["Field", "Size", "Entries", "Failed", "In use", "Folder"]]
    for usage in usages:
        counts = (f"{count:,}" for count in (usage.entries, usage.failures, usage.used))
        rows.append([usage.description, format_bytes(usage.bytes), *counts, usage.key])
    if usages:
        print_table(rows)
