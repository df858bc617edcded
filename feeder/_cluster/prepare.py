"""Runs the workers of `feeder prepare` as Ray actors, which all write to the same feature store."""

import logging
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from feeder._cluster.connection import connected, node_resources, with_server_settings
from feeder._config.config import parse_config
from feeder._core.errors import FeederError, SettingsError
from feeder._prepare.job import PrepareJob
from feeder._prepare.tasks import Task, keys_digest
from feeder._prepare.workers import EntryResult, ThreadWorkers
from feeder._stream.catalog import StreamCatalog

log = logging.getLogger("feeder")

# Small actors fit beside a cluster's other jobs, and their threads wait less for the GIL.
_DEFAULT_THREADS = 4
_WAITING_NOTICE_SECONDS = 60
_ADVICE = (
    "Every node needs the corpora, the config's folder and the feature store at the same paths."
)


class RayWorkers:
    """Runs the tasks of `feeder prepare` on actors across a Ray cluster."""

    max_task_clips = 64

    def __init__(
        self, cluster: str, values: dict[str, Any], job: PrepareJob, devices: Sequence[str] = ()
    ) -> None:
        """`values` are the settings that the job's catalog was made from.

        Each actor runs batched functions on `devices`. The default is the GPU that Ray gave it.
        """
        config = job.catalog.config
        values = with_server_settings(values, cache=str(config.cache), store=str(config.store))
        self._keys_digest = keys_digest(job.streams)
        self._started_actors: list[Any] = []
        with ExitStack() as stack:
            self._ray = stack.enter_context(connected(cluster))
            config.store.mkdir(parents=True, exist_ok=True)
            marker = Path(
                stack.enter_context(tempfile.TemporaryDirectory(".ray", ".", config.store))
            )
            resources = actor_resources(
                node_resources(self._ray), config.server.workers, job.runs_models
            )
            names = [stream.config.name for stream in job.streams]
            self._starting = {}  # the actor and its number of threads, for each call of `start`
            for threads, gpus in resources:
                actor = self._ray.remote(
                    num_cpus=threads, num_gpus=gpus, max_concurrency=threads + 1
                )(PrepareActor).remote()
                started = actor.start.remote(
                    values,
                    config.folder,
                    names,
                    marker,
                    threads,
                    devices or ["cuda:0" if gpus else "cpu"],
                )
                self._starting[started] = (actor, threads)
            self.workers = sum(threads for threads, _ in resources)
            self._stack = stack.pop_all()

    def run(self, tasks: Iterable[Task]) -> Iterator[list[EntryResult]]:
        """Each actor gets tasks once it has started. If one dies, the others redo its tasks."""
        remaining = iter(tasks)
        queue = deque([next(remaining)])
        idle: deque[Any] = deque()  # an actor is listed once for each of its free threads
        running: dict[Any, tuple[Any, Task]] = {}
        while queue or running:
            while queue and idle:
                actor, task = idle.popleft(), queue.popleft()
                running[actor.run_task.remote(task)] = (actor, task)
                queue.extend(filter(None, [next(remaining, None)]))
            call = self._next_result([*running, *self._starting])
            try:
                result = self._get(call)
            except self._ray.exceptions.RayActorError:
                log.warning("A Ray worker has died; the others take over its work")
                if self._starting.pop(call, None) is None:
                    queue.append(running.pop(call)[1])
                continue
            if call in running:
                idle.append(running.pop(call)[0])
                yield result
            elif result == self._keys_digest:
                actor, threads = self._starting.pop(call)
                self._started_actors.append(actor)
                idle.extend([actor] * threads)
            else:
                raise SettingsError(
                    "A Ray node sees different files, functions or models than this host. "
                    f"{_ADVICE}"
                )

    def close(self) -> None:
        with self._stack:
            for call in [actor.close.remote() for actor in self._started_actors]:
                with suppress(self._ray.exceptions.RayActorError):
                    self._get(call)

    def _next_result(self, calls: list[Any]) -> Any:
        if not calls:
            raise FeederError(
                "All the Ray workers have died, perhaps because memory ran out. The values that "
                "they computed are saved. See Ray's logs, and run the command again."
            )
        while not (done := self._ray.wait(calls, timeout=_WAITING_NOTICE_SECONDS)[0]):
            if not self._started_actors:
                log.info(
                    "Waiting for Ray to start a worker. Check whether other jobs are using the "
                    "cluster's CPUs or GPUs."
                )
        return done[0]

    def _get(self, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            cause = error.cause
            raise FeederError(
                str(cause) if isinstance(cause, FeederError) else repr(cause)
            ) from None


class PrepareActor:
    """A Ray actor that computes features and writes them to the feature store.

    It has threads of its own, because Ray's threads lose their thread-local models between calls.
    """

    def start(
        self,
        values: dict[str, Any],
        folder: Path,
        names: list[str],
        marker: Path,
        threads: int,
        devices: Sequence[str],
    ) -> str:
        """Opens the named streams, and returns a digest of their store keys for comparison.

        `marker` is a folder that the command made in the store, to test that the node shares it.
        """
        if not marker.exists():
            raise SettingsError(
                f"A Ray node does not share the feature store, {marker.parent}. {_ADVICE}"
            )
        config = parse_config(values, folder, "The config on a Ray node")
        catalog = StreamCatalog(config, lenient=True, preparing=True, already_scanned=True)
        streams = [catalog.stream(name) for name in names]
        self._threads = ThreadWorkers(streams, threads, devices)
        return keys_digest(streams)

    def run_task(self, task: Task) -> list[EntryResult]:
        results = self._threads.submit(task).result()
        # Flush before returning, so that an actor's death loses only tasks that will be run again.
        self._threads.flush()
        return results

    def close(self) -> None:
        self._threads.close()


def actor_resources(
    nodes: list[dict[str, float]], workers: int | None, runs_models: bool
) -> list[tuple[int, int]]:
    """Returns each actor's threads and GPUs. Models run on GPUs, if any, with one actor on each."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    on_gpus = runs_models and any(cpus and gpus for cpus, gpus in sizes)
    wanted = workers or _DEFAULT_THREADS
    resources = []
    for cpus, gpus in sizes:
        count = min(cpus, gpus) if on_gpus else -(-cpus // wanted)
        resources += [
            (min(wanted, (cpus + number) // count), int(on_gpus)) for number in range(count)
        ]
    if not resources:
        raise SettingsError("The Ray cluster has no CPUs available. Add a node, and try again.")
    return resources
