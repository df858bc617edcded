"""Connects to a Ray cluster, and has the helpers that replicas and prepare workers share."""

import logging
import os
from typing import Any

from feeder._core.errors import DaemonError, SettingsError


def connect(cluster: str) -> Any:
    """Joins the cluster at the given address, and returns the `ray` module."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise SettingsError("--ray needs Ray. Install Feeder with its `ray` extra.") from None
    try:
        ray.init(cluster, logging_level=logging.ERROR)
    except Exception as error:
        raise DaemonError(
            f"Cannot join the Ray cluster at {cluster}: {error} Start one with `ray start --head`, "
            "and give its address or `auto`."
        ) from None
    return ray


def node_resources(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def with_server_settings(values: dict[str, Any], **changes: object) -> dict[str, Any]:
    """Returns a config's values with some of the settings under [server] replaced."""
    return values | {"server": values.get("server", {}) | changes}
