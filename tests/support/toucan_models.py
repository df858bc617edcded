"""Stand-ins for what a user of the `toucan-audio` recipes brings: toys, and the golden data's."""

import json
import re
from pathlib import Path

import numpy as np
import soundfile

from feeder import DataError
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display

RATE = 16_000
LOUD = 0.01  # the toy voice activity's threshold


def fill_store(config):
    job = PrepareJob(StreamCatalog(config, preparing=True), (), False)
    job.run(lambda job: ThreadWorkers(job.streams, 1), no_display)


def split_phones(phones):
    return re.findall("\u02c8?.[\u02b0-\u02c7\u02c9-\u036f\u2b00-\u2bff]*", phones)


def phonemize(text, language):
    return split_phones(f"~{text.replace('c', 'ts') if language == 'deu' else text}~#")


def vectors(clip, generator):
    phones = clip.symbols("phones")
    if "?" in phones:
        raise DataError("The table lacks '?'.")
    rows = np.zeros((len(phones), 64), np.int16)
    for row, phone in zip(rows, phones, strict=True):
        row[21 if phone == " " else 22 + ord(phone) % 40] = 1
    return rows.T


def vectors_time_first(clip, generator):
    return vectors(clip, generator).T


def ids(clip, generator):
    rows = clip["text"].T
    return rows[rows[:, 21] == 0].argmax(axis=1)


def voice(clip, generator):
    is_loud = np.abs(clip["recording"]) > LOUD
    edges = np.flatnonzero(np.diff(is_loud, prepend=False, append=False))
    return edges[::2], edges[1::2]


def voice_in_seconds(clip, generator):
    return np.array(voice(clip, generator)) / RATE


def encode(clip, generator):
    """Every 16th sample, in the first 20 of the 24 rows."""
    speech = clip["trimmed"]
    kept = np.pad(speech, (0, -len(speech) % 320))[::16].reshape(-1, 20).T
    return np.pad(np.rint(512 + 511 * kept).astype(np.int64), ((0, 4), (0, 0)))


def decode(clip, generator):
    return np.repeat((clip["codes"][:20].T.ravel() - 512) / 511, 16)


def decode_short(clip, generator):
    return decode(clip, generator)[:-640]


def embed(clip, generator):
    return np.resize(clip["trimmed"][2000:], 192)


def align(audio, sample_rate, symbols):
    """Equal shares of the time."""
    spoken = np.array([symbol != " " for symbol in symbols])
    frames, count = 1 + len(audio) // 256, spoken.sum()
    logits = 9 * np.eye(count + 1)[np.arange(frames) * count // frames]
    return logits, np.where(spoken, np.cumsum(spoken) - 1, -1), count


def toy_settings(**changes):
    names = {"text": "vectors", "voice": "voice", "codes": "encode", "decoded": "decode"}
    names |= {"speaker_embedding": "embed"} | changes
    fields = {field: {"function": f"{__name__}:{name}"} for field, name in names.items()}
    fields["durations"] = {"aligner": f"{__name__}:align"}
    fields["language"] = {"ids": {"eng": 1709, "deu": 1448}}
    return {"recipe": "toucan-audio", "text_function": f"{__name__}:phonemize", "fields": fields}


def square(seconds, pitch=125):
    return 0.3 * np.where(np.arange(int(seconds * RATE)) * pitch % RATE < RATE // 2, 1, -1)


def make_recordings(folder, **clips):
    """`clips` are name=(samples, text, language). Returns their manifest."""
    lines = []
    for name, (samples, text, language) in clips.items():
        soundfile.write(folder / f"{name}.wav", samples, RATE, "FLOAT")
        line = {"id": name, "audio": f"{name}.wav", "text": text, "language": language}
        lines.append(json.dumps(line) + "\n")
    (folder / "clips.jsonl").write_text("".join(lines))
    return folder / "clips.jsonl"


class _Golden:
    """Answers as the models did when the golden data was made."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.items = json.loads((self.folder / "manifest.json").read_bytes())["items"]
        self.table = json.loads((self.folder / "phones.json").read_bytes())

    def recorded(self, clip, name):
        with np.load(self.folder / "expected/batch_mono.npz") as batch:
            paths = [self.items[index]["path"] for index in batch["indices"]]
            row = paths.index(clip.id)
            return batch[f"codes_{row}"] if name == "codes" else batch[name][row]

    def vectors(self, phones):
        ones = {entry["symbol"]: entry["ones"] for entry in self.table["phones"]}
        rows = np.zeros((len(phones), 64), np.int16)
        for row, phone in zip(rows, phones, strict=True):
            base, *modifiers = phone.removeprefix(self.table["stress_mark"])
            row[ones[self.table["replacements"].get(base, base)]] = 1
            row[0] = phone.startswith(self.table["stress_mark"])
            for modifier in map(self.table["modifiers"].get, modifiers):
                row[modifier["features"]] = modifier["value"]
        return rows

    def classes(self, rows):
        known = {tuple(entry["ones"]): entry["aligner_id"] for entry in self.table["phones"]}
        found = (known[tuple(13 + np.flatnonzero(row[13:] == 1))] for row in rows)
        return np.array([-1 if id is None else id for id in found])


class GoldenVectors(_Golden):
    def __call__(self, clip, generator):
        return self.vectors(clip.symbols("phones")).T


class GoldenIds(_Golden):
    def __call__(self, clip, generator):
        classes = self.classes(clip["text"].T)
        return classes[classes >= 0]


class GoldenVoice(_Golden):
    def __call__(self, clip, generator):
        return [0], [len(clip["recording"])]


class GoldenEncoder(_Golden):
    def __call__(self, clip, generator):
        return self.recorded(clip, "codes")


class GoldenDecoder(_Golden):
    def __call__(self, clip, generator):
        (item,) = (i for i in self.items if i["codec_frames"] == clip["codes"].shape[1])
        return soundfile.read(self.folder / item["path"], dtype="float32")[0]


class GoldenEmbedder(_Golden):
    def __call__(self, clip, generator):
        return self.recorded(clip, "speaker_embeddings")


class GoldenAligner(_Golden):
    def __call__(self, audio, sample_rate, symbols):
        (item,) = (item for item in self.items if item["samples"] == len(audio))
        with np.load(self.folder / "expected/alignment.npz") as recorded:
            return recorded[f"logits_{item['index']}"], self.classes(self.vectors(symbols)), 144
