"""How the other loaders read clips and compute fields, in a usual and in a tuned version."""

import io
import math
import os
import random
import threading
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.support import RATE
from benchmarks.user_function import checksum
from benchmarks.workloads import (
    FLOOR,
    GAIN_DB,
    HOP,
    LINEAR_OFFSET,
    MASK_BANDS,
    MASK_FRAMES,
    MASK_SHARE,
    MASKS,
    MEL_OFFSET,
    MELS,
    N_FFT,
    PAD,
    SNR_DB,
    BenchBatch,
    mel_bank,
    resample,
)

WAV_HEADER_BYTES = 44
FRAMES_AT_ONCE, MELS_AT_ONCE, BINS = 256, 20, N_FFT // 2 + 1
_thread = threading.local()


class UsualClips:
    """A dataset as usually written: it reads a whole clip, and calls `torch.stft` per field."""

    def __init__(self, workload, corpus):
        self.workload, self.paths, self.window = workload, corpus.paths, torch.hann_window(N_FFT)
        self.banks = {field: torch.from_numpy(mel_bank(field)).float() for field in MELS}

    def __getitem__(self, clip):
        audio = torch.from_numpy(self._read(self.paths[clip]))
        if self.workload.crop:
            audio = audio[random.randint(0, len(audio) - self.workload.crop) :][
                : self.workload.crop
            ]
        fields = {field: self._make(field, audio) for field in self.workload.fields}
        return self.paths[clip].name, fields, len(audio) // HOP

    def _read(self, path):
        from scipy.io import wavfile

        if self.workload.encoding == "wav":
            return wavfile.read(path)[1].astype(np.float32) / 32768
        return resample(*soundfile.read(path, dtype="float32"))

    def _make(self, field, audio):
        if field == "wav":
            return audio
        audio = torch.nn.functional.pad(audio[None], (PAD, PAD), mode="reflect")[0]
        stft = torch.stft(audio, N_FFT, HOP, window=self.window, center=False, return_complex=True)
        power = torch.view_as_real(stft).pow(2).sum(-1)
        if field == "spec":
            return torch.sqrt(power + LINEAR_OFFSET)
        return torch.log(torch.clamp(self.banks[field] @ torch.sqrt(power + MEL_OFFSET), min=FLOOR))


def usual_collate(items):
    ids, rows, frames = zip(*items, strict=True)
    fields = {}
    for field, first in rows[0].items():
        width = max(row[field].shape[-1] for row in rows)
        fields[field] = torch.zeros(len(rows), *first.shape[:-1], width)
        for padded, row in zip(fields[field], rows, strict=True):
            padded[..., : row[field].shape[-1]] = row[field]
    return BenchBatch(list(ids), fields, np.array(frames))


def decode_with_soundfile(workload, source, samples):
    """Decodes a path or a file's bytes, through the sample type that is fastest for each format."""
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    if workload.encoding == "stereo24":
        return _mix_down(soundfile.read(source, dtype="int32")[0], workload.rate)
    if workload.encoding in ("opus", "mp3"):
        return resample(*soundfile.read(source, dtype="float32"))
    audio, rate = soundfile.read(source, dtype="int16")
    return audio if rate == RATE else resample(np.multiply(audio, 1 / 32768, dtype="f4"), rate)


def decode_with_numpy(workload, source, samples):
    """Decodes 24-bit stereo with no WAV parser, as overlapping 32-bit words less their low byte."""
    data = source if isinstance(source, bytes) else source.read_bytes()
    words = np.ndarray(2 * samples, "<i4", data, WAV_HEADER_BYTES - 1, strides=3)
    return _mix_down((words & -256).reshape(-1, 2), workload.rate)


def decode_with_sphn(workload, source, samples):
    """sphn always gives 48 kHz, and leaves it to the caller to drop Opus's pre-skip."""
    import sphn

    data = source if isinstance(source, bytes) else source.read_bytes()
    (audio,), rate = sphn.read_opus_bytes(data)
    pre_skip = int.from_bytes(data[data.index(b"OpusHead") + 10 :][:2], "little")
    return resample(audio[pre_skip:][: samples * rate // workload.rate], rate)


def _mix_down(stereo, rate):
    return resample(stereo.astype("f4") @ np.full(2, 2.0**-32, "f4"), rate)


def read_tuned(workload, corpus, decode, clip):
    """Reads only the needed samples, as int16 unless they are resampled."""
    if workload.in_shards or workload.encoding != "wav":
        return decode(workload, corpus.paths[clip], int(corpus.samples[clip]))
    whole = int(corpus.samples[clip])
    count = workload.crop or whole
    start = random.randint(0, whole - count)
    file = os.open(corpus.paths[clip], os.O_RDONLY)
    try:
        return np.frombuffer(os.pread(file, 2 * count, WAV_HEADER_BYTES + 2 * start), np.int16)
    finally:
        os.close(file)


class TunedFields:
    """Computes a batch's fields with the fastest mix of NumPy, SciPy and torch that was tried.

    It works in single precision, in blocks that stay in cache, on only the bins that a bank uses.
    Two mels share one transform, and crops are transformed as one batch. All fields go into one
    flat tensor, since a worker process must pass a file descriptor for each tensor that it returns.
    """

    def __init__(self, workload):
        self.workload, self.window = workload, torch.hann_window(N_FFT)
        self.bands = {field: list(_bands(field)) for field in workload.fields if field in MELS}
        self.bins = max((bands[-1][1].stop for bands in self.bands.values()), default=BINS)

    def __call__(self, ids, clips):
        """Returns the arguments for `unpack`."""
        samples = np.array([len(clip) for clip in clips])
        longest = int(samples.max())
        rows = {"wav": (longest,), "spec": (self.bins, longest // HOP)}
        mel = (longest // HOP, 80) if self.workload.augments else (80, longest // HOP)
        shapes = {field: (len(clips), *rows.get(field, mel)) for field in self.workload.fields}
        if self.workload.function_steps:
            shapes["checksum"] = (len(clips),)  # its values are exact in float32
        packed = ids, _allocate(sum(map(math.prod, shapes.values()))), shapes, samples // HOP
        fields = unpack(*packed).fields
        if steps := self.workload.function_steps:
            fields.pop("checksum").numpy()[:] = [checksum(Path(id).stem, steps) for id in ids]
        if self.workload.crop:
            self._write(np.stack(clips), fields)
        elif self.workload.augments:
            for clip, mel in zip(clips, fields["mel"], strict=True):
                self._write(_add_gain_and_noise(clip), {"mel": mel.mT})
                _mask(mel.numpy()[: len(clip) // HOP])
        else:
            for row, clip in enumerate(clips):
                self._write(clip, {field: values[row] for field, values in fields.items()})
        return packed

    def _write(self, audio, out):
        samples = audio.shape[-1]
        edges = audio[..., PAD:0:-1], audio, audio[..., -2 : -PAD - 2 : -1]
        padded = np.concatenate(edges, axis=-1, dtype="f4")
        if audio.dtype == np.int16:
            padded *= np.float32(1 / 32768)
        if "wav" in out:
            out["wav"].numpy()[..., :samples] = padded[..., PAD:-PAD]
        frames, count = torch.from_numpy(padded).unfold(-1, N_FFT, HOP), samples // HOP
        for start in range(0, count, FRAMES_AT_ONCE):
            block = slice(start, min(start + FRAMES_AT_ONCE, count))
            spectrum = torch.fft.rfft(frames[..., block, :] * self.window).numpy()
            # Mels leave out the 1e-9 under the root: it saves passes, and changes only silence.
            magnitude = torch.from_numpy(np.abs(spectrum[..., : self.bins]))
            for field, bands in self.bands.items():
                for mels, bins, weights in bands:
                    out[field][..., mels, block] = (magnitude[..., bins] @ weights).mT
            if "spec" in out:
                values = magnitude.numpy()
                np.square(values, out=values)
                values += np.float32(LINEAR_OFFSET)
                out["spec"].numpy()[:, block] = np.sqrt(values, out=values).T
        for field in self.bands:
            out[field][..., :count].clamp_(min=FLOOR).log_()
        for field, values in out.items():
            values.numpy()[..., samples if field == "wav" else count :] = 0


def _add_gain_and_noise(clip):
    if not hasattr(_thread, "generator"):  # threads would wait for the lock of a shared one
        _thread.generator = torch.Generator().manual_seed(random.getrandbits(63))
    audio = np.multiply(clip, 10 ** (random.uniform(*GAIN_DB) / 20) / 32768, dtype="f4")
    deviation = math.sqrt(audio @ audio / len(audio)) * 10 ** (-random.uniform(*SNR_DB) / 20)
    # torch draws normal numbers faster than any of NumPy's generators.
    audio += torch.empty(len(audio)).normal_(0, deviation, generator=_thread.generator).numpy()
    return audio


def _mask(mel):
    """Applies SpecAugment to one clip's [frames, bands], in place."""
    mean = mel.mean()
    for view, widest in (mel, min(MASK_FRAMES, int(MASK_SHARE * len(mel)))), (mel.T, MASK_BANDS):
        for _ in range(MASKS):
            width = random.randint(0, widest)
            start = random.randint(0, len(view) - width)
            view[start : start + width] = mean


def _bands(field):
    """Splits the mel bank into a few bands, each without the bins that it gives no weight."""
    for first in range(0, 80, MELS_AT_ONCE):
        bank = mel_bank(field)[mels := slice(first, first + MELS_AT_ONCE)]
        used = np.flatnonzero(bank.any(axis=0)).tolist()
        bins = slice(used[0], used[-1] + 1)
        yield mels, bins, torch.from_numpy(bank[:, bins].T.astype("f4", order="C"))


def unpack(ids, flat, shapes, frames):
    parts = flat.split([math.prod(shape) for shape in shapes.values()])
    fields = {field: part.view(shapes[field]) for field, part in zip(shapes, parts, strict=True)}
    return BenchBatch(ids, fields, frames)


def _allocate(size):
    if torch.utils.data.get_worker_info() is None:
        return torch.from_numpy(np.empty(size, "f4"))  # NumPy asks for huge pages
    # Straight in shared memory, as torch's own collate function does.
    return torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * size))
