"""Runs replicas of the daemon as Ray actors, and lists them at one stable address.

Trainers ask that address for the list, and get their batches straight from the replicas.
"""

import asyncio
import contextlib
import logging
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from feeder._cluster.connection import connected, node_resources, with_server_settings
from feeder._cluster.index import run_on_ray
from feeder._config.config import Config, parse_config
from feeder._config.recipes import read_toml
from feeder._core.errors import DaemonError, FeederError, SettingsError
from feeder._server.daemon import run_daemon
from feeder._server.metrics import metrics_address
from feeder._server.router import Router, is_local
from feeder._server.signals import run_loop
from feeder._stream.catalog import ProgressDisplay, StreamCatalog
from feeder._stream.stream import log_summary
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, error_reply

log = logging.getLogger("feeder")

_RETRY_SECONDS = 5


def run_replicas(
    file: Path, config: Config, cluster: str, count: int, insecure: bool, display: ProgressDisplay
) -> None:
    """Keeps `count` replicas running until a signal stops the command."""
    keys = Path(config.server.keys) if config.server.keys else None
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(contextlib.closing(Router(config.server.bind, keys, insecure)))
        ray = stack.enter_context(connected(cluster))
        # Index here first, so that an error in the settings is reported early, and only once.
        run_shards = partial(run_on_ray, cluster)
        log_summary(*StreamCatalog(config, display, run_shards=run_shards).latest.values())
        run_loop(_ReplicaSupervisor(ray, router, file, config, count, insecure).run())


class _ReplicaSupervisor:
    """Starts daemon replicas on Ray, replaces any that die, and gives clients their addresses."""

    def __init__(
        self, ray: Any, router: Router, file: Path, config: Config, count: int, insecure: bool
    ) -> None:
        self._ray = ray
        self._router = router
        self._values = read_toml(file)  # read once, so that all replicas get the same settings
        self._config = config
        self._count = count
        self._insecure = insecure
        self._is_public = not is_local(router.address)
        self._addresses: dict[int, str] = {}  # by replica number
        self._workers = self._workers_per_replica()

    async def run(self) -> None:
        self._router.listen(self._handle)
        log.info("Listening on %s, for %d replicas on Ray", self._router.address, self._count)
        await asyncio.gather(*(self._keep_running(number) for number in range(self._count)))

    def _handle(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        if isinstance(request, wire.HelloRequest):
            replicas = list(self._addresses.values())
            self._router.reply(client, wire.HelloReply(id=request.id, replicas=replicas))
        elif not isinstance(request, wire.CancelRequest | wire.GoodbyeRequest):
            error = DaemonError(
                "This address only lists replicas. Send it `hello`, and send other requests to "
                "the replicas that it lists."
            )
            self._router.reply(client, error_reply(request.id, error))

    async def _keep_running(self, number: int) -> None:
        has_served = False
        while True:
            replica = self._start_replica(number)
            try:
                address = self._addresses[number] = await replica.address.remote()
                has_served = True
                log.info("Replica %d serves on %s", number, address)
                await replica.wait.remote()
            except self._ray.exceptions.RayTaskError as error:
                if not has_served:
                    raise FeederError(f"Replica {number} cannot start: {error.cause}") from None
                log.warning("Replica %d cannot start: %s", number, error.cause)
            except self._ray.exceptions.RayError:
                pass
            self._ray.kill(replica)
            log.warning("Replica %d has ended; starting another", number)
            if self._addresses.pop(number, None) is None:
                await asyncio.sleep(_RETRY_SECONDS)

    def _start_replica(self, number: int) -> Any:
        server: dict[str, object] = {"workers": self._workers, "cache": str(self._config.cache)}
        if self._config.server.metrics is not None:
            host, port = metrics_address(self._config.server.metrics)
            server["metrics"] = f"{host}:{port and port + number}"
        actor = self._ray.remote(num_cpus=self._workers, scheduling_strategy="SPREAD")(Replica)
        values = with_server_settings(self._values, **server)
        return actor.remote(values, self._config.folder, self._is_public, self._insecure)

    def _workers_per_replica(self) -> int:
        """Returns the `workers` setting, or else the most that lets every replica fit."""
        cores = [int(node.get("CPU", 0)) for node in node_resources(self._ray)]
        if len(cores) > 1 and not self._is_public:
            raise SettingsError(
                f"The Ray cluster has {len(cores)} nodes, but {self._router.address} can be "
                "reached only from this node. Bind to an address that trainers can reach, with "
                "`keys` or --insecure."
            )

        def fits(workers: int) -> bool:
            return sum(node // workers for node in cores) >= self._count

        workers = self._config.server.workers or max(
            filter(fits, range(1, max(cores) + 1)), default=1
        )
        if not fits(workers):
            log.warning(
                "The Ray cluster has %d CPUs; some of %d replicas with %d workers each must wait",
                *(sum(cores), self._count, workers),
            )
        return workers


class Replica:
    """A Ray actor that runs one daemon on a background thread."""

    def __init__(self, values: dict[str, Any], folder: Path, is_public: bool, insecure: bool):
        self._address: Future[str] = Future()
        self._thread = threading.Thread(
            target=self._run, args=[values, folder, is_public, insecure], daemon=True
        )
        self._thread.start()

    def address(self) -> str:
        """Waits until the daemon serves and returns its address, or raises its start-up error."""
        return self._address.result()

    def wait(self) -> None:
        """Blocks until the daemon ends."""
        self._thread.join()

    def _run(self, values: dict[str, Any], folder: Path, is_public: bool, insecure: bool) -> None:
        import ray

        logging.basicConfig(format="%(message)s", level=logging.WARNING)
        host = ray.util.get_node_ip_address() if is_public else "127.0.0.1"
        try:
            config = parse_config(values, folder, "The config").with_server(bind=f"tcp://{host}:*")
            run_daemon(config, insecure=insecure, on_ready=self._address.set_result)
        except Exception as error:
            if self._address.done():
                raise
            self._address.set_exception(error)
