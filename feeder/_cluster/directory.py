"""The one stable address of a group of replicas. It lists them, and carries no batches."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Any

from feeder._cluster.joining import connect, node_resources, with_server
from feeder._cluster.replica import Replica
from feeder._config.config import Config
from feeder._config.recipes import read_toml
from feeder._core.errors import DaemonError, FeederError, SettingsError
from feeder._server.metrics import metrics_address
from feeder._server.router import Router, is_local
from feeder._server.signals import run_loop
from feeder._stream.catalog import Display, StreamCatalog
from feeder._stream.stream import log_summary
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, error_reply

log = logging.getLogger("feeder")

_RETRY_SECONDS = 5


def run_on_ray(
    file: Path, config: Config, cluster: str, count: int, insecure: bool, display: Display
) -> None:
    keys = Path(config.server.keys) if config.server.keys else None
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(contextlib.closing(Router(config.server.bind, keys, insecure)))
        ray = connect(cluster)
        stack.callback(ray.shutdown)
        # Indexed here first, so that a fault in the settings shows once and at once.
        for stream in StreamCatalog(config, display).latest.values():
            log_summary(stream)
        run_loop(_Directory(ray, router, file, config, count, insecure).run())


class _Directory:
    def __init__(
        self, ray: Any, router: Router, file: Path, config: Config, count: int, insecure: bool
    ) -> None:
        self._ray = ray
        self._router = router
        self._values = read_toml(file)  # once, so that an edit cannot reach only some replicas
        self._config = config
        self._count = count
        self._insecure = insecure
        self._is_public = not is_local(router.address)
        self._addresses: dict[int, str] = {}
        self._workers = self._workers_each()

    async def run(self) -> None:
        self._router.listen(self._answer)
        log.info("Listening on %s, for %d replicas on Ray", self._router.address, self._count)
        await asyncio.gather(*(self._keep_running(number) for number in range(self._count)))

    def _answer(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        if isinstance(request, wire.HelloRequest):
            replicas = list(self._addresses.values())
            self._router.reply(client, wire.HelloReply(id=request.id, replicas=replicas))
        elif not isinstance(request, wire.CancelRequest | wire.GoodbyeRequest):
            error = DaemonError("This address only lists replicas. Send it `hello`, and ask those.")
            self._router.reply(client, error_reply(request.id, error))

    async def _keep_running(self, number: int) -> None:
        has_served = False
        while True:
            replica = self._place(number)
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

    def _place(self, number: int) -> Any:
        server: dict[str, object] = {"workers": self._workers, "cache": str(self._config.cache)}
        if self._config.server.metrics is not None:
            host, port = metrics_address(self._config.server.metrics)
            server["metrics"] = f"{host}:{port and port + number}"
        actor = self._ray.remote(num_cpus=self._workers, scheduling_strategy="SPREAD")(Replica)
        values = with_server(self._values, **server)
        return actor.remote(values, self._config.folder, self._is_public, self._insecure)

    def _workers_each(self) -> int:
        """As set, or else the most with which all the replicas fit the cluster as it is."""
        cores = [int(node.get("CPU", 0)) for node in node_resources(self._ray)]
        if len(cores) > 1 and not self._is_public:
            raise SettingsError(
                f"The Ray cluster has {len(cores)} nodes, and {self._router.address} reaches only "
                "this one. Bind to an address that trainers can reach, with `keys` or --insecure."
            )

        def fit(workers: int) -> bool:
            return sum(node // workers for node in cores) >= self._count

        workers = self._config.server.workers or max(
            filter(fit, range(1, max(cores) + 1)), default=1
        )
        if not fit(workers):
            log.warning(
                "The Ray cluster has %d CPUs; some of %d replicas with %d workers each must wait",
                *(sum(cores), self._count, workers),
            )
        return workers
