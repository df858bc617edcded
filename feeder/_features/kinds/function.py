"""The `function` kind of field."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import FeederError, SettingsError
from feeder._core.settings import digest
from feeder._features.base import MISSING, Feature
from feeder._features.batched_call import BatchedCall, BatchedCallSettings
from feeder._features.clip import Clip
from feeder._features.examples import CropSpans, Example, Examples, blaming
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.settings import (
    LengthMatchSettings,
    OutputSettings,
    PaddingSettings,
    StoreSettings,
)
from feeder._features.spec import FieldSpec, FingerprintRule
from feeder._functions.calls import Outputs, call_field_function
from feeder._functions.function import Call, UserFunction
from feeder._io.source import Prefetched


class FunctionSettings(Struct, frozen=True, kw_only=True):
    """The settings that name a user's function, its arguments and its input fields."""

    function: str
    """Your [function or class](fields.md#your-own-functions), as `"module:name"`."""
    arguments: dict[str, Any] | None = None
    """Keyword arguments for the function, or for the constructor of the class."""
    inputs: tuple[str, ...] = ()
    """The names of the fields that the function reads."""
    output: str | None = None
    """If the function returns a dict, this is the key of the field's value. Fields with the same
    `function`, `arguments` and `inputs` share one call."""
    random: bool = True
    """Whether the function gets new random numbers in each epoch. With `false`, its generator is
    seeded only by the clip's id, and stored fields may be computed from its result."""
    sample_rate: Annotated[int, Meta(ge=1)] | None = None
    """The sample rate of the audio that the result is aligned with. If it is set, the field is
    cropped together with the other fields."""
    hop_length: Annotated[int, Meta(ge=1)] = 1
    """The number of audio samples from one frame of the result to the next."""


class FunctionSpec(FeatureSpec):
    """A `function` field holds what your own function or model returns for each clip."""

    kind = "function"
    groups = (
        PaddingSettings,
        FunctionSettings,
        BatchedCallSettings,
        OutputSettings,
        LengthMatchSettings,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Function", (PaddingSettings, FunctionSettings), (OutputSettings, LengthMatchSettings)
    )

    @property
    def input_fields(self) -> tuple[str, ...]:
        return self[FunctionSettings].inputs

    def has_estimated_length(self, specs: Mapping[str, FieldSpec]) -> bool:
        return not (self.is_stored or self[LengthMatchSettings].length_of)

    def validate(self) -> None:
        super().validate()
        settings, names = self[FunctionSettings], self[BatchedCallSettings].names
        if names and not settings.inputs:
            raise SettingsError(
                f"{self.place}: with {names}, the function gets a batch of its `inputs`, but "
                "`inputs` is empty. Add a `waveform` field, and name it as in `inputs = "
                '["audio"]`.'
            )
        if names and "device" in (settings.arguments or {}):
            raise SettingsError(
                f"{self.place}: with {names}, Feeder gives the function its `device`. Remove it "
                "from `arguments`, and choose it with `feeder prepare --device`."
            )

    def make_feature(self, graph: FeatureGraph) -> Feature:
        settings = self[FunctionSettings]
        is_batched = bool(self[BatchedCallSettings].names)
        call = self._batched_call(graph) if is_batched else self._clip_call(graph)
        return graph.with_store(self, FunctionFeature(call, settings), is_model=True)

    @property
    def _call_name(self) -> str:
        """It seeds the function's generator, so its parts must never change."""
        settings = self[FunctionSettings]
        return digest(settings.function, settings.arguments, settings.inputs)

    def _clip_call(self, graph: FeatureGraph) -> "FunctionCall":
        settings, name = self[FunctionSettings], self._call_name
        code, inputs = self._code(graph, settings.arguments), self._inputs(graph)
        per_draw = settings.random and not self.is_stored
        call = graph.shared((name, per_draw), lambda: FunctionCall(name, code, inputs, per_draw))
        call.outputs.append(settings.output)
        return call

    def _batched_call(self, graph: FeatureGraph) -> BatchedCall:
        settings, limits, name = self[FunctionSettings], self[BatchedCallSettings], self._call_name
        for other in graph.specs.values():
            is_shared = isinstance(other, FunctionSpec) and other._call_name == name
            if is_shared and other[BatchedCallSettings] != limits:
                raise SettingsError(
                    f"{self.place} shares its function's call with `{other.name}`. Give both "
                    "fields the same `batch_seconds` and `batch_size`."
                )
        # Only `feeder prepare` uses other devices, since a daemon's GPUs are the trainers'.
        code = self._code(graph, {**(settings.arguments or {}), "device": "cpu"})
        model_key, inputs = digest(settings.function, settings.arguments), self._inputs(graph)
        call = graph.shared(
            (name, BatchedCall), lambda: BatchedCall(model_key, code, inputs, limits)
        )
        is_padded = self[OutputSettings].padded
        call.outputs[settings.output] = is_padded or call.outputs.get(settings.output, False)
        return call

    def _code(self, graph: FeatureGraph, arguments: Mapping[str, Any] | None) -> UserFunction:
        key = (self[FunctionSettings].function, arguments)
        return graph.user_code.get(lambda: UserFunction(*key, self.folder, "function"), *key)

    def _inputs(self, graph: FeatureGraph) -> dict[str, Feature]:
        return {name: graph.input(self, "inputs", name) for name in self.input_fields}


class FunctionCall:
    """Calls a user's function once for each example, however many fields use its result."""

    def __init__(
        self, name: str, code: UserFunction, inputs: Mapping[str, Feature], per_draw: bool
    ) -> None:
        """Calls of different names get unrelated generators."""
        self._name = name
        self.code = code
        self.inputs = inputs
        self.per_draw = per_draw
        self.outputs: list[str | None] = []  # the `output` of each field that uses it

    def result(self, example: Example, whole_chunk: bool) -> Outputs:
        """With `whole_chunk`, the calls for the other rows of its chunk are made at once too."""
        if self not in example.cache:
            wanted = example.chunk if whole_chunk else [example]
            examples = [each for each in wanted if self not in each.cache]
            seeds = example.chunk.examples.seeds(self._name, self.per_draw)
            calls = [
                Call((seeds.item(each.row), self.outputs), Clip(each, self.inputs, self.per_draw))
                for each in examples
            ]
            results = self.code.run(
                call_field_function, calls, lambda n: blaming(examples[n].row), self._name
            )
            for each, outputs in zip(examples, results, strict=True):
                each.cache[self] = outputs
        return example.cache[self]  # type: ignore[no-any-return]


class FunctionFeature(Feature):
    """Gives the result of a user's function as an array."""

    store_tag = "FunctionOutput"
    dtype = None
    inner_shape = None
    settings: FunctionSettings

    def __init__(self, call: FunctionCall | BatchedCall, settings: FunctionSettings) -> None:
        self.inputs = tuple(call.inputs.values())
        if isinstance(call, FunctionCall):  # a batched function sees only its inputs
            self.own_dependencies = ("columns",) if self.inputs else ("columns", "audio")
        self.settings = settings
        self.is_random = call.per_draw
        self.sample_rate, self.hop_length = settings.sample_rate, settings.hop_length
        self.call = call

    @property
    def has_known_length(self) -> bool:
        return False

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        """The function may need only a part of its inputs."""
        return ()

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        for feature in self.inputs:
            yield from feature.prefetch(examples)

    def lengths(self, examples: Examples) -> Ints:
        """An estimate, to reserve memory by: the length of its first input, or of the audio."""
        if not self.inputs:
            return examples.table.frames[examples.clips] // self.hop_length + 1
        given = np.array([feature.lengths(examples) for feature in self.inputs])
        return np.where((given == MISSING).any(axis=0), MISSING, np.maximum(given[0], 1))

    def compute(self, example: Example) -> NDArray[Any]:
        values = self.call.result(example, self.is_always_needed)[self.settings.output]
        if isinstance(values, FeederError):
            # A copy, because the cached error would form a cycle that keeps the batch's memory.
            raise type(values)(*values.args)
        return values

    def version(self) -> str:
        return self.call.code.source_version
