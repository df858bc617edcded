"""The `function` kind of field."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import digest
from feeder._core.user_code import UserCode
from feeder._features.base import MISSING, Feature
from feeder._features.clip import Clip
from feeder._features.examples import Example, Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.settings import (
    LengthMatchSettings,
    OutputSettings,
    PaddingSettings,
    StoreSettings,
)
from feeder._features.spec import FieldSpec, FingerprintRule


class FunctionSettings(Struct, frozen=True, kw_only=True):
    """The settings that name a user's function, its arguments and its input fields."""

    function: str
    arguments: dict[str, Any] | None = None
    inputs: tuple[str, ...] = ()
    output: str | None = None
    random: bool = True
    sample_rate: Annotated[int, Meta(ge=1)] | None = None
    hop_length: Annotated[int, Meta(ge=1)] = 1


class FunctionSpec(FeatureSpec):
    """A field of kind `function`: what a user's function or model returns for a clip."""

    kind = "function"
    groups = (PaddingSettings, FunctionSettings, OutputSettings, LengthMatchSettings, StoreSettings)
    fingerprint = FingerprintRule(
        "Function", (PaddingSettings, FunctionSettings), (OutputSettings, LengthMatchSettings)
    )

    @property
    def input_fields(self) -> tuple[str, ...]:
        return self[FunctionSettings].inputs

    def has_estimated_length(self, specs: Mapping[str, FieldSpec]) -> bool:
        return not (self.is_stored or self[LengthMatchSettings].length_of)

    def make_feature(self, graph: FeatureGraph) -> Feature:
        settings = self[FunctionSettings]
        key = (settings.function, settings.arguments)
        code = graph.user_code.get(lambda: UserCode(*key, self.folder, "function"), *key)
        inputs = {name: graph.input(self, "inputs", name) for name in settings.inputs}
        per_draw = settings.random and not self.is_stored
        # It seeds the function's generator, so its parts must never change.
        name = digest(*key, settings.inputs)
        call = graph.shared((name, per_draw), lambda: FunctionCall(name, code, inputs, per_draw))
        return graph.with_store(self, FunctionFeature(call, settings), is_model=True)


class FunctionCall:
    """Calls a user's function once for each example, however many fields use its result."""

    def __init__(
        self, name: str, code: UserCode, inputs: Mapping[str, Feature], per_draw: bool
    ) -> None:
        """Calls of different names get unrelated generators."""
        self._name = name
        self.code = code
        self.inputs = inputs
        self.per_draw = per_draw

    def result(self, example: Example) -> object:
        if self not in example.cache:
            generator = example.generator(self._name, self.per_draw)
            clip = Clip(example, self.inputs, self.per_draw)
            example.cache[self] = self.code.call(clip, generator)
        return example.cache[self]


class FunctionFeature(Feature):
    """Gives the result of a user's function as an array."""

    store_tag = "FunctionOutput"
    dtype = None
    inner_shape = None
    settings: FunctionSettings

    def __init__(self, call: FunctionCall, settings: FunctionSettings) -> None:
        self.inputs = tuple(call.inputs.values())
        self.own_dependencies = ("columns",) if self.inputs else ("columns", "audio")
        self.settings = settings
        self.is_random = call.per_draw
        self.sample_rate, self.hop_length = settings.sample_rate, settings.hop_length
        self._call = call

    @property
    def has_known_length(self) -> bool:
        return False

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        """The function may need only a part of its inputs."""
        return ()

    def lengths(self, examples: Examples) -> Ints:
        """An estimate, to reserve memory by: the length of its first input, or of the audio."""
        if not self.inputs:
            return examples.table.frames[examples.clips] // self.hop_length + 1
        given = np.array([feature.lengths(examples) for feature in self.inputs])
        return np.where((given == MISSING).any(axis=0), MISSING, np.maximum(given[0], 1))

    def compute(self, example: Example) -> NDArray[Any]:
        result, output = self._call.result(example), self.settings.output
        reference = self.settings.function
        if output is not None:
            if not isinstance(result, Mapping) or output not in result:
                raise SettingsError(f"{reference} must return a dict that has {output!r}.")
            result = result[output]
        values = as_array(result, reference)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise DataError(
                f"{reference} returned NaN or infinity, which would spoil a model's weights. "
                "Where that only marks a gap, such as an unvoiced frame, return a finite number."
            )
        return values

    def version(self) -> str:
        return self._call.code.source_version


def as_array(result: object, reference: str) -> NDArray[Any]:
    """Tensors become arrays, and float64 becomes float32."""
    if hasattr(result, "detach"):
        tensor = result.detach().cpu()
        result = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
    try:
        values = np.asarray(result)
    except ValueError:
        values = np.empty(0, object)
    if values.dtype.kind not in "biufU":
        raise SettingsError(
            f"{reference} returned {result!r:.80}. It must return an array, a number or a string, "
            "or a dict of them from which `output` picks one."
        )
    return values.astype(np.float32) if values.dtype == np.float64 else values
