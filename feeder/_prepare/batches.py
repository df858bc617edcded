"""Runs a batched function on one batch of clips, and finds the clips that make it fail."""

import time
from collections.abc import Sequence

from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._features.batched_call import BatchedCall
from feeder._features.examples import Example
from feeder._features.stored import StoredFeature
from feeder._prepare.devices import DevicePool
from feeder._prepare.failures import fatal_error, is_clip_error


class BatchRunner:
    """Puts the results of one stored feature's batched function into the examples' caches."""

    def __init__(self, feature: StoredFeature, call: BatchedCall, devices: DevicePool) -> None:
        self._feature = feature
        self._call = call
        self._devices = devices

    def run(self, examples: Sequence[Example]) -> None:
        """A bad clip gets its error as its result. Any other error is raised."""
        if readable := [example for example in examples if self._read(example)]:
            self._run_or_halve(readable)

    def _read(self, example: Example) -> bool:
        restart_stopwatch(example)
        try:
            for feature in self._call.inputs.values():
                feature.get(example)
        except Exception as error:
            self._fail(example, error)
            return False
        example.stopwatch.lap("features")
        return True

    def _run_or_halve(self, examples: Sequence[Example]) -> bool:
        """Returns whether the function has worked for all of them."""
        error = self._try(examples)
        if error is None:
            return True
        if len(examples) == 1:
            self._fail(examples[0], error)
            return False
        middle = len(examples) // 2
        # A list, so that the second half runs whatever the first one gives.
        if all([self._run_or_halve(examples[:middle]), self._run_or_halve(examples[middle:])]):
            raise self._stopped(
                f"{error} This happened for a batch of {len(examples):,} clips, but each half of "
                "the batch worked alone. If memory ran out, lower the field's "
                f"{self._call.settings.names}."
            )
        return False

    def _try(self, examples: Sequence[Example]) -> Exception | None:
        """Returns an error that one of the clips may have caused, and raises any other."""
        call = self._call
        batch = call.collate(examples)
        with self._devices.lend() as device:
            began = time.perf_counter()
            try:
                results = call.run(device.function(call), batch)
            except MemoryError as error:
                raise self._stopped(
                    f"{device.name} ran out of memory. {self._memory_advice(examples)} The values "
                    "computed so far are saved.\n"
                    f"{error}"
                ) from None
            except SettingsError as error:
                raise self._stopped(f"On {device.name}: {error}") from None
            except Exception as error:
                return error
        seconds = (time.perf_counter() - began) / len(examples)
        for example, outputs in zip(examples, results, strict=True):
            example.cache[call] = outputs
            example.stopwatch.seconds["features"] += seconds
        return None

    def _fail(self, example: Example, error: Exception) -> None:
        if not is_clip_error(error):
            raise fatal_error(error, self._feature, example) from error
        example.cache[self._call] = dict.fromkeys(self._call.outputs, DataError(str(error)))

    def _memory_advice(self, examples: Sequence[Example]) -> str:
        first, names = examples[0], self._call.settings.names
        if len(examples) > 1:
            return f"The batch had {len(examples):,} clips: lower the field's {names}."
        return (
            f"The batch had only the clip {first.table.id(first.clip)!r}, so a lower {names} will "
            "not help. Free some memory, or leave out such clips with the stream's `max_seconds`."
        )

    def _stopped(self, cause: str) -> FeederError:
        return FeederError(f"Preparing `{self._feature.name}` stopped. {cause}")


def restart_stopwatch(example: Example) -> None:
    """Goes on from the times so far, without the time that other clips have taken since."""
    seconds, example.chunk.stopwatch = example.stopwatch.seconds, Stopwatch()
    example.stopwatch.seconds = seconds
