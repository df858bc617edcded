"""The settings and presets of spectrograms. docs/reference/mel-presets.md describes the presets.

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
    """The sample rate in Hz. Audio at another rate is resampled with the field's `resampler`."""
    n_fft: Annotated[int, Meta(ge=2, le=65_536)] = 1024
    """The size of the FFT. Even sizes whose only prime factors are 2, 3 and 5 use Feeder's fast
    kernel. Other sizes use `scipy.fft`, which is slower."""
    hop_length: _Size = 256
    """The number of samples from one frame to the next. It can be at most `n_fft`."""
    win_length: Annotated[int, Meta(ge=2)] | None = None
    """The length of the window. By default, it is `n_fft`. A shorter window is padded with zeros on
    both sides."""
    window: Literal["hann", "hann-symmetric"] = "hann"
    """The window function. `"hann"` is the periodic Hann window."""
    framing: Literal["same", "center", "center-rounded", "start"] = "same"
    """How the clip is extended at its ends, and how many frames it has. The counts that follow hold
    for even sizes. `"same"` extends each end by `(n_fft - hop_length) // 2` samples, and gives
    `samples // hop_length` frames. `"center"` extends each end by `n_fft // 2`, and gives one frame
    more. `"center-rounded"` has the frames of `"center"`, but their count is `samples / hop_length`
    rounded to the nearest integer, as in Lhotse. `"start"` begins a frame at every hop and extends
    only the end, which gives `samples / hop_length` frames, rounded up."""
    pad_mode: Literal["reflect", "constant"] = "reflect"
    """Whether the ends are extended by reflection or with zeros (`"constant"`). If the clip is
    shorter than the extension, the reflection repeats, as in `numpy.pad`."""
    silence_samples: Annotated[int, Meta(ge=0, le=10_000_000)] = 0
    """The number of zeros to add at each end of the clip, after `preemphasis` and before `framing`.
    StyleTTS 2 adds 5000."""
    drop_last_frame: bool = False
    """Removes the last frame."""
    frame_multiple: _Size = 1
    """Rounds the number of frames down to a multiple of this number, after `drop_last_frame`.
    StyleTTS 2 uses 2."""
    power_offset: _NonNegative = 0.0
    """A number that is added to the power of each bin. The magnitude is
    `sqrt(max(re² + im² + power_offset, power_floor))`."""
    power_floor: _NonNegative = 0.0
    """The lowest power of a bin, after `power_offset` is added."""
    preemphasis: _Fraction = 0.0
    """Before framing, each sample becomes `x[n] - preemphasis * x[n - 1]`."""
    spectral_subtraction: _Fraction = 0.0
    """Subtracts this fraction of each bin's mean over the clip from the bin's magnitudes. Negative
    results become 0. Tacotron's option uses 0.1."""
    # It changes the audio's length, so `StftFeature` applies it before it calls a `Spectrogram`.
    sample_multiple: _Size = 1
    """Before all other steps, adds zeros to the end of the clip until its length is a multiple of
    this number. CosyVoice 2 uses 960, so that each speech token has two frames."""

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
    """Whether the mel filters are applied to the magnitudes (1) or to their squares (2)."""
    n_mels: Annotated[int, Meta(ge=1, le=4096)] = 80
    """The number of mel filters."""
    fmin: _NonNegative = 0.0
    """The lowest frequency that the filters cover, in Hz."""
    fmax: _NonNegative | None = None
    """The highest frequency that the filters cover, in Hz. By default, it is half the sample
    rate."""
    mel_scale: Literal["slaney", "htk"] = "slaney"
    """The mel scale. `"slaney"` is librosa's default, and `"htk"` is torchaudio's."""
    mel_norm: Literal["slaney", "none"] = "slaney"
    """`"slaney"` gives all filters the same area, and `"none"` gives them the same height."""
    mel_triangles: Literal["hz", "mel"] = "hz"
    """Whether the sides of the filters are straight lines on the Hz scale or on the mel scale.
    TensorFlow and Kaldi use `"mel"`."""
    filter_sample_rate: _Rate | None = None
    """Builds the filters as if the audio had this sample rate, as StyleTTS 2 does. By default, it
    is `sample_rate`."""
    zero_value: _NonNegative = 0.0
    """Replaces the filter outputs that are exactly 0, before the logarithm. IMS-Toucan needs
    this."""
    log_offset: _NonNegative = 0.0
    """A number that is added before the logarithm, which is taken of
    `max(x + log_offset, log_floor)`."""
    log_floor: _NonNegative = 1e-5
    """The lowest value of which the logarithm is taken. This setting or `log_offset` must be
    positive."""
    log: Literal["ln", "log10", "db"] = "ln"
    """The kind of logarithm. `"db"` is `20 * log10(x)`, whatever the value of `power`."""
    dynamic_range: Annotated[float, Meta(gt=0)] | None = None
    """Raises low values, so that none is more than this far below the clip's highest value. It is
    in the units of `log`. `inf` removes a preset's limit."""
    mean: _Number | tuple[_Number, ...] = 0.0
    """Normalises the values to `(x - mean) / std`. Give one number, or a list of `n_mels`
    numbers."""
    std: _Number | tuple[_Number, ...] = 1.0
    """The divisor in that normalisation. Give one number, or a list of `n_mels` numbers."""
    min_value: float | None = None
    """The lower limit of the result. `-inf` removes a preset's limit."""
    max_value: float | None = None
    """The upper limit of the result. `inf` removes a preset's limit."""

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
                raise ValueError(
                    f"std={std:g}: must not be zero, because the values are divided by it"
                )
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
