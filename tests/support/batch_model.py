"""A slow and obvious model of docs/reference/fields.md, and random settings to try it on."""

import math

import numpy as np
import soundfile

from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings
from feeder._wire.frames import dtype_named
from tests.support.arrays import HOP, RATE

SPECTRUM = {"sample_rate": RATE, "hop_length": HOP, "n_fft": 512, "win_length": 512, "n_mels": 16}
_MEL = Spectrogram(MelSettings(**PRESETS["hifigan"] | SPECTRUM))
CODE = "def halve(clip, generator, name):\n    return clip[name] / 2\n"
FRAMES = (30, 41, 52, 9, 17, 5, 24, 33)


def make_corpora(folder):
    """The same clips as 16-bit files, and as arrays with further arrays beside them."""
    for name in ("wav", "npz"):
        (folder / name).mkdir(parents=True)
    clips = {}
    for number, frames in enumerate(FRAMES):
        id, rng = f"c{number}", np.random.RandomState(number)
        samples = rng.randint(-8000, 8000, frames * HOP + 7 * number, dtype=np.int16)
        text = "".join(rng.choice(list("abc"), 1 + number))
        arrays = {
            "audio": samples / np.float32(2**15),
            "ssl": rng.randn(frames, 16).astype(np.float16),
            "codes": rng.randint(0, 99, frames).astype(np.int32),
        }
        soundfile.write(folder / "wav" / f"{id}.wav", samples, RATE)
        np.savez(folder / "npz" / f"{id}.npz", text=text, sample_rate=RATE, **arrays)
        clips[id] = {name: values.T for name, values in arrays.items()} | {"text": text}
    lines = (f"{id}.wav|{clip['text']}\n" for id, clip in clips.items())
    (folder / "wav" / "list.txt").write_text("".join(lines))
    return {"wav": folder / "wav" / "list.txt", "npz": folder / "npz"}, clips


def random_stream(rng, has_arrays):
    """The fields and the other settings of a stream."""

    def some(share, **options):
        return {k: rng.choice(v) for k, v in options.items() if rng.random() < share}

    timing = {"sample_rate": RATE, "hop_length": HOP}
    function = {"kind": "function", "function": "mine:halve", "arguments": {"name": "mel"}}
    others = {
        "wav": {"kind": "waveform"} | some(0.2, crop=["none"]),
        "tokens": {"kind": "tokens"} | some(0.4, blanks=[True], start=["a"], end=["b"]),
        "half": function | {"inputs": ["mel"]} | timing | some(0.3, length_of=["mel"]),
        "noise": {"kind": "noise", "width_of": "mel"},
        "windows": {"kind": "windows", "count": 3, "frames": 8, "overlap": 2},
    }
    if has_arrays:
        others |= {name: {"kind": "array"} | timing for name in ("ssl", "codes")}
        others["windows"]["of"] = rng.choice(["mel", "codes"])
    fields = {"mel": {"kind": "mel"} | SPECTRUM | some(0.4, crop=["frames"])}
    fields |= {name: field for name, field in others.items() if rng.random() < 0.4}
    if fields.get("windows", {}).get("of") == "codes":
        fields["codes"] = others["codes"]
    sized = [name for name in fields if name != "noise"]
    for field in fields.values():
        share = rng.choice([0, 0.15, 0.4])
        field |= some(share, pad_value=[-3, 5], pad_extra=[1], pad_multiple=[4], context=[1, 3])
        field |= some(share, time_first=[True], channel_axis=[True], length_multiple=[2])
        field |= some(share, dtype=["float16", "bfloat16", "float32", "float64"])
        field |= some(share / 2, width_of=sized, width_scale=[0.5, 2], ragged=[True])
        if field.get("dtype") and "pad_value" in field:
            field["pad_value"] = -11.513
    fields.get("noise", {}).pop("length_multiple", None)
    settings = some(0.6, crop_frames=[6, 20, [4, 35]], short_clips=["pad", "reflect", "skip"])
    settings |= some(0.3, sort_rows_by=sized, transforms=[[{"kind": "gain", "scale": 0.5}]])
    return fields, settings


class Model:
    def __init__(self, fields, settings, symbols):
        self.fields, self.settings, self.symbols = fields, settings, symbols
        self.short_clips = settings.get("short_clips", "keep")
        along = {"mel", "wav", "half", "ssl", "codes"} if "crop_frames" in settings else ()
        self.cropped = [n for n, f in fields.items() if n in along and f.get("crop") != "none"]

    def batch(self, clips, rng, least_widths):
        """Each field's values, and the clip in each row. Noise is left as None."""
        steps = self.settings.get("crop_frames")
        if isinstance(steps, list):
            fewest, most = steps
            word = rng and int(rng.per_step("crop length")[0])
            steps = fewest + word % (most - fewest + 1) if rng else most
        words = rng.per_row("crop").tolist() if rng else [0] * len(clips)
        rows = [self._row(clip, steps, word) for clip, word in zip(clips, words, strict=True)]
        widths = {}
        for name, field in self.fields.items():
            width = max(row[field.get("width_of", name)][1] for row in rows)
            multiple = field.get("pad_multiple", 1)
            width = math.ceil((width + field.get("pad_extra", 0)) / multiple) * multiple
            width = round(width * field.get("width_scale", 1))
            widths[name] = max(width, least_widths.get(name, 0))
        order = list(range(len(rows)))
        if by := self.settings.get("sort_rows_by"):
            order.sort(key=lambda row: -min(rows[row][by][1], widths[by]))
        values = {}
        for name, width in widths.items():
            if name == "noise":
                values |= {name: None, "noise_lengths": np.full(len(rows), width)}
            else:
                values |= self._padded(name, [rows[row][name] for row in order], width)
        return values, order

    def whole(self, name, clip):
        audio = clip["audio"] / 2 if "transforms" in self.settings else clip["audio"]
        field = self.fields.get(name, {})
        match name:
            case "wav" | "noise":
                return audio
            case "mel":
                return _mel(audio)
            case "half":
                return _mel(audio) / 2
            case "tokens":
                text = field.get("start", "") + clip["text"] + field.get("end", "")
                ids = [self.symbols.index(letter) for letter in text]
                spread = [0, *(each for id in ids for each in (id, 0))]
                return np.array(spread if field.get("blanks") else ids)
            case "windows":
                source = self.whole(field.get("of", "mel"), clip)
                spare = source.shape[-1] - 20
                start = spare // 2 if spare >= 0 else -(-spare // 2)
                windows = [_cut(source, start + 6 * k, 8, None) for k in range(3)]
                return np.stack(windows).astype(source.dtype)
        return clip[name]

    def _row(self, clip, steps, word):
        """For each field: its values with where the row starts and what fills it; its length."""
        sources = {name: self.whole(self._source(name), clip) for name in self.fields}
        start = self._start(sources, steps, word) if self.cropped else 0
        row = {}
        for name, field in self.fields.items():
            values, first, length = sources[name], 0, sources[name].shape[-1]
            fill = field.get("pad_value", 0)
            if name in self.cropped:
                stride = self._stride(name)
                first = start * stride
                whole, length = length, steps * stride
                length = min(length, whole - first) if self.short_clips == "keep" else length
                fill = None if self.short_clips == "reflect" else fill
                if self._source(name) == "wav" and not field.get("context"):
                    values = _cut(values, first, length, fill and 0).astype(np.float32)
                    values = _mel(values) if name == "mel" else values
                    first, length = 0, values.shape[-1]
            row[name] = (values, first, fill), length - length % field.get("length_multiple", 1)
        return row

    def _source(self, name):
        field = self.fields[name]
        by_audio = name == "mel" and not field.get("context") and field.get("crop") != "frames"
        return "wav" if by_audio and name in self.cropped else name

    def _stride(self, name):
        return HOP if self._source(name) == "wav" else 1

    def _start(self, sources, steps, word):
        def spare(start):
            """The least room before and after the crop, in frames."""
            before, after = [], []
            for name in self.cropped:
                context, stride = self.fields[name].get("context", 0), self._stride(name)
                before.append(start - math.ceil(context / stride))
                after.append((sources[name].shape[-1] - context) // stride - start - steps)
            return min(before), min(after)

        if fitting := [start for start in range(max(FRAMES)) if min(spare(start)) >= 0]:
            return fitting[word % len(fitting)]
        centred = next(s for s in range(-40, 40) if spare(s)[0] >= spare(s)[1])
        return centred if self.short_clips == "reflect" else max(centred, 0)

    def _padded(self, name, rows, width):
        field = self.fields[name]
        context, pad = field.get("context", 0), field.get("pad_value", 0)
        dtype = dtype_named(field.get("dtype") or rows[0][0][0].dtype.name)
        lengths, made = [min(length, width) for _, length in rows], []
        for ((values, first, fill), _), length in zip(rows, lengths, strict=True):
            values = values if name in self.cropped else values[..., :length]
            values = _cut(values, first - context, length + 2 * context, fill)
            values = values if field.get("ragged") else _cut(values, 0, width + 2 * context, pad)
            for each in values if name == "windows" else [values]:
                each = each[None] if field.get("channel_axis") else each
                swaps = field.get("time_first") and each.ndim > 1
                made.append((each.swapaxes(-1, -2) if swaps else each).astype(dtype))
        served = made if field.get("ragged") else np.stack(made)
        return {name: served, f"{name}_lengths": np.repeat(lengths, len(made) // len(rows))}


def _mel(audio):
    values = np.empty((_MEL.bins, int(_MEL.frames(np.array([len(audio)]))[0])), np.float32)
    _MEL.write(audio, values, pad=0)
    return values


def _cut(values, start, length, fill):
    """Past the ends comes `fill`, or for None the mirror image."""
    margin = abs(start) + length
    margins = [(0, 0)] * (values.ndim - 1) + [(margin, margin)]
    how = {"mode": "reflect"} if fill is None else {"constant_values": fill}
    padded = np.pad(values.astype(np.float64), margins, **how)
    return padded[..., margin + start : margin + start + length]
