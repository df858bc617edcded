"""The settings and presets of spectrograms. docs/reference/mel-presets.md describes each one.

Presets and users' files rely on the defaults, so a default never changes.
"""

import math
import sys
from collections.abc import Mapping
from importlib.resources import files
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The kernel works in float32, so its constants must be normal float32 numbers.
_SMALLEST = 2.0**-126
_LARGEST = 1e38

_Rate = Annotated[int, Meta(ge=1, le=10_000_000)]
_Size = Annotated[int, Meta(ge=1, le=65_536)]
_Number = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]
_NonNegative = Annotated[float, Meta(ge=0, le=_LARGEST)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]


class SpectrumSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a linear spectrogram, such as its FFT size, hop and padding.

    Its values are `sqrt(max(re² + im² + power_offset, power_floor))` of an STFT.
    """

    sample_rate: _Rate = 22050
    n_fft: Annotated[int, Meta(ge=2, le=65_536)] = 1024
    hop_length: _Size = 256
    win_length: Annotated[int, Meta(ge=2)] | None = None  # None means n_fft.
    window: Literal["hann", "hann-symmetric"] = "hann"
    framing: Literal["same", "center", "center-rounded", "start"] = "same"
    pad_mode: Literal["reflect", "constant"] = "reflect"
    silence_samples: Annotated[int, Meta(ge=0, le=10_000_000)] = 0
    drop_last_frame: bool = False
    frame_multiple: _Size = 1
    power_offset: _NonNegative = 0.0
    power_floor: _NonNegative = 0.0
    preemphasis: _Fraction = 0.0
    spectral_subtraction: _Fraction = 0.0
    # It changes the audio's length, so `StftFeature` applies it before it calls a `Spectrogram`.
    sample_multiple: _Size = 1

    def __post_init__(self) -> None:
        for name in ("hop_length", "win_length"):
            length = getattr(self, name)
            if length is not None and not 1 <= length <= self.n_fft:
                raise ValueError(f"{name}={length}: must be from 1 to n_fft={self.n_fft}")

    @property
    def edge_samples(self) -> int:
        """The number of samples of padding before the clip."""
        if self.framing == "start":
            return 0
        return (self.n_fft - self.hop_length if self.framing == "same" else self.n_fft) // 2

    @property
    def end_samples(self) -> int:
        """The number of samples of padding after the clip."""
        if self.framing == "center-rounded":  # The last frame then needs half a hop of the clip.
            return self.n_fft - self.edge_samples - (self.hop_length + 1) // 2
        return self.n_fft - 1 if self.framing == "start" else self.edge_samples


class MelSettings(SpectrumSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a log-mel spectrogram, listed in the order in which they apply."""

    power: Literal[1, 2] = 1
    n_mels: Annotated[int, Meta(ge=1, le=4096)] = 80
    fmin: _NonNegative = 0.0
    fmax: _NonNegative | None = None  # None means half the sample rate.
    mel_scale: Literal["slaney", "htk"] = "slaney"
    mel_norm: Literal["slaney", "none"] = "slaney"
    mel_triangles: Literal["hz", "mel"] = "hz"
    filter_sample_rate: _Rate | None = None  # None means sample_rate.
    zero_value: _NonNegative = 0.0
    log_offset: _NonNegative = 0.0
    log_floor: _NonNegative = 1e-5
    log: Literal["ln", "log10", "db"] = "ln"
    dynamic_range: Annotated[float, Meta(gt=0)] | None = None
    mean: _Number | tuple[_Number, ...] = 0.0
    std: _Number | tuple[_Number, ...] = 1.0
    min_value: float | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_band()
        self._check_scaling()
        if max(self.log_offset, self.log_floor) < _SMALLEST:
            raise ValueError(
                f"log_floor={self.log_floor}, log_offset={self.log_offset}: one must be at least "
                f"{_SMALLEST}, or silence has no logarithm"
            )

    @property
    def nyquist(self) -> float:
        """The frequency in Hz that the filter bank takes the last FFT bin to have."""
        return (self.filter_sample_rate or self.sample_rate) / 2

    @property
    def band(self) -> tuple[float, float]:
        """The lowest and highest frequency of the filter bank, in Hz."""
        return self.fmin, self.nyquist if self.fmax is None else self.fmax

    @property
    def value_range(self) -> tuple[float, float]:
        """The limits of the result, infinite where there is none."""
        return (
            -math.inf if self.min_value is None else self.min_value,
            math.inf if self.max_value is None else self.max_value,
        )

    def _check_band(self) -> None:
        fmin, fmax = self.band
        if fmax > self.nyquist:
            rate = "filter_sample_rate" if self.filter_sample_rate else "sample_rate"
            raise ValueError(f"fmax={fmax:g}: must be at most {self.nyquist:g}, half of {rate}")
        if fmin >= fmax:
            raise ValueError(f"fmin={fmin:g}: must be below fmax={fmax:g}")

    def _check_scaling(self) -> None:
        for name, value in (("mean", self.mean), ("std", self.std)):
            if isinstance(value, tuple) and len(value) != self.n_mels:
                raise ValueError(
                    f"{name}=[{len(value)} numbers]: must be one number, "
                    f"or one for each of n_mels={self.n_mels}"
                )
        for std in self.std if isinstance(self.std, tuple) else (self.std,):
            if abs(std) < _SMALLEST:
                raise ValueError(f"std={std:g}: must not be zero, since it divides")
        lowest, highest = self.value_range
        if not lowest < highest:
            raise ValueError(f"min_value={lowest:g}: must be below max_value={highest:g}")


def _read_presets() -> Mapping[str, Mapping[str, Any]]:
    text = files("feeder._dsp").joinpath("spectrogram/presets.toml").read_text(encoding="utf-8")
    presets: dict[str, Mapping[str, Any]] = {}
    for name, values in tomllib.loads(text).items():
        inherited = presets[values.pop("like")] if "like" in values else {}
        presets[name] = MappingProxyType({**inherited, **values})
    return MappingProxyType(presets)


# The settings of each preset, by its name.
PRESETS = _read_presets()
