"""The kinds of field. A new kind is a module in `kinds`, and a line here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from feeder._core.errors import SettingsError
from feeder._core.settings import only_key, parse_settings
from feeder._features.kinds.array import ArraySpec
from feeder._features.kinds.column import ColumnSpec
from feeder._features.kinds.durations import DurationsSpec
from feeder._features.kinds.energy import EnergySpec
from feeder._features.kinds.function import FunctionSpec
from feeder._features.kinds.labels import AlignedSpec, LabelsSpec
from feeder._features.kinds.mask import MaskSpec
from feeder._features.kinds.noise import NoiseSpec
from feeder._features.kinds.pitch import PitchSpec
from feeder._features.kinds.position import PositionSpec
from feeder._features.kinds.sequence import SequenceSpec
from feeder._features.kinds.speaker import SpeakerSpec
from feeder._features.kinds.spectrogram import MelSpec, SpectrogramSpec
from feeder._features.kinds.tokens import TokensSpec
from feeder._features.kinds.waveform import WaveformSpec
from feeder._features.kinds.windows import WindowsSpec
from feeder._features.settings import OutputSettings, PaddingSettings
from feeder._features.spec import FieldSpec, field_place

_SPECS: tuple[type[FieldSpec], ...] = (
    TokensSpec,
    WaveformSpec,
    SpectrogramSpec,
    MelSpec,
    SpeakerSpec,
    ColumnSpec,
    ArraySpec,
    FunctionSpec,
    WindowsSpec,
    NoiseSpec,
    EnergySpec,
    PitchSpec,
    DurationsSpec,
    PositionSpec,
    SequenceSpec,
    LabelsSpec,
    MaskSpec,
)
KINDS = {spec.kind: spec for spec in _SPECS}

# A struct, so that an unknown kind gets the same error as any other invalid setting.
_KnownKind: Any = msgspec.defstruct("KnownKind", [("kind", Literal[tuple(KINDS)])])


def parse_fields(tables: Mapping[str, object], place: str, folder: Path) -> dict[str, FieldSpec]:
    """The specs of a stream's `fields` table, in its order."""
    kinds = {
        name: KINDS[
            parse_settings(only_key(values, "kind"), field_place(place, name), _KnownKind).kind
        ]
        for name, values in tables.items()
    }
    specs: dict[str, FieldSpec] = {}
    # Labels and masks take settings from any other field, so they follow even those parsed last.
    for name in sorted(
        tables, key=lambda name: (issubclass(kinds[name], AlignedSpec), kinds[name].is_parsed_last)
    ):
        specs[name] = kinds[name](name, tables[name], place, folder, specs)
    for name, spec in specs.items():
        if PaddingSettings in spec and spec[OutputSettings].padded and f"{name}_lengths" in specs:
            raise SettingsError(
                f"{place}: the field `{name}` already adds `{name}_lengths` to the batch. Rename "
                f"your field `{name}_lengths`."
            )
    return {name: specs[name] for name in tables}
