"""Connects to a Ray cluster, and has the helpers that all uses of Ray share."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feeder._core.errors import DaemonError, SettingsError


@contextmanager
def connected(cluster: str) -> Iterator[Any]:
    """Joins the cluster at the given address unless that is done, and gives the `ray` module."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise SettingsError(
            '--ray needs Ray. Install Feeder with its `ray` extra: pip install "speech-feeder[ray]"'
        ) from None
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(cluster, logging_level=logging.ERROR)
    except Exception as error:
        raise DaemonError(
            f"Cannot join the Ray cluster at {cluster}: {error} Start one with `ray start --head`, "
            "and give its address or `auto`."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def node_resources(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def with_server_settings(values: dict[str, Any], **changes: object) -> dict[str, Any]:
    """Returns a config's values with some of the settings under [server] replaced."""
    return values | {"server": values.get("server", {}) | changes}
