"""Serves the numbers of `feeder status` over HTTP, for Prometheus."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from feeder._core.errors import SettingsError
from feeder._wire.messages import DaemonStatus

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger("feeder")

_Samples = list[tuple[dict[str, str], float]]  # the labels and the value of each sample


def metrics_address(setting: int | str) -> tuple[str, int]:
    """Parses the `metrics` setting into a host and a port. A port alone means loopback."""
    if not (parts := re.fullmatch(r"(?:(.+):)?([0-9]+)", str(setting))):
        raise SettingsError(f'`metrics = {setting!r}` is not valid. Give a port, or "HOST:PORT".')
    return parts[1] or "127.0.0.1", int(parts[2])


@contextmanager
def serve_metrics(address: int | str, status: Callable[[], DaemonStatus]) -> Iterator[None]:
    """Serves metrics from a background thread. `status` is called on the running event loop."""
    from wsgiref.simple_server import WSGIRequestHandler, make_server

    from prometheus_client import CollectorRegistry, make_wsgi_app
    from prometheus_client.exposition import ThreadingWSGIServer

    loop = asyncio.get_running_loop()

    async def status_on_loop() -> DaemonStatus:
        return status()

    class StatusCollector:
        """Gives Prometheus the daemon's current status as metrics."""

        def collect(self) -> Iterator["Metric"]:
            return _metrics(asyncio.run_coroutine_threadsafe(status_on_loop(), loop).result())

    class QuietHttpHandler(WSGIRequestHandler):
        """Handles an HTTP request without logging it."""

        timeout = 10

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    registry = CollectorRegistry()
    registry.register(StatusCollector())
    host, port = metrics_address(address)
    try:
        server = make_server(
            host, port, make_wsgi_app(registry), ThreadingWSGIServer, QuietHttpHandler
        )
    except (OSError, OverflowError) as error:
        raise SettingsError(
            f"Cannot serve metrics at {address}: {error}. Set `metrics` to a free port, like 9100."
        ) from None
    with server:
        # The library's own start_http_server would wake twice a second to look for a shutdown.
        threading.Thread(target=server.serve_forever, args=[None], daemon=True).start()
        log.info("Metrics at http://%s:%d/metrics", host, server.server_port)
        yield


def _metrics(status: DaemonStatus) -> Iterator["Metric"]:
    from prometheus_client import Metric

    for name, help_text, samples in _metric_table(status):
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(f"feeder_{name.removesuffix('_total')}", help_text, kind)
        for labels, value in samples if isinstance(samples, list) else [({}, samples)]:
            metric.add_sample(f"feeder_{name}", labels, value)
        yield metric


def _metric_table(status: DaemonStatus) -> list[tuple[str, str, float | _Samples]]:
    """Returns each metric's name, its help text, and its value or its labelled samples."""

    def by_stream(attribute: str) -> _Samples:
        return [({"stream": stream.name}, getattr(stream, attribute)) for stream in status.streams]

    def by_trainer(attribute: str) -> _Samples:
        return [
            ({"trainer": t.name, "stream": t.stream, "rank": str(t.rank)}, getattr(t, attribute))
            for t in status.trainers
        ]

    stages = [({"stage": stage}, seconds) for stage, seconds in status.stage_seconds.items()]
    causes = [
        (labels | {"cause": trainer.cause or "none"}, waiting)
        for trainer, (labels, waiting) in zip(status.trainers, by_trainer("waiting"), strict=True)
    ]
    return [
        ("uptime_seconds", "Time since the daemon began to serve", status.uptime_seconds),
        ("workers", "Worker threads", status.workers),
        ("workers_busy", "Workers that are building now", status.workers_busy),
        ("worker_load", "Share of the workers' time spent building", status.worker_load),
        ("stage_seconds_total", "Worker time by stage", stages),
        ("queue_capacity_bytes", "The size of the queue, in bytes", status.queue_capacity_bytes),
        (
            "queue_reserved_bytes",
            "Bytes of batches that are being built or sent",
            status.queue_reserved_bytes,
        ),
        (
            "queue_kept_bytes",
            "Bytes of sent batches that are cached for other trainers",
            status.queue_kept_bytes,
        ),
        ("batches_sent_total", "Batches sent", status.batches_sent),
        ("batches_lent_total", "Batches sent through shared memory", status.batches_lent),
        ("batches_built_total", "Batches built", by_stream("batches_built")),
        ("stream_clips", "Clips in use", by_stream("clips")),
        ("stream_left_out", "Clips left out", by_stream("left_out")),
        ("stream_hours", "Hours of audio in use", by_stream("hours")),
        ("bad_clips", "Clips that have become unreadable", len(status.bad_clips)),
        (
            "waiting_for_storage",
            "1 while a read from storage hangs or fails",
            int(bool(status.storage_errors)),
        ),
        ("trainer_epoch", "The epoch last asked for", by_trainer("epoch")),
        ("trainer_step", "The step last asked for", by_trainer("step")),
        (
            "trainer_batches_per_second",
            "Recent batches per second",
            by_trainer("batches_per_second"),
        ),
        ("trainer_waiting", "Recent share of time spent waiting, and its main cause", causes),
    ]
