"""Small corpora and config files."""

import io
import json
import tarfile

import numpy as np
import soundfile

RATE = 22_050
STREAMS = {
    "train": {"recipe": "tts", "batch_size": 4, "seed": 1},
    "dev": {"recipe": "tts", "batch_size": 4, "split": "dev"},
    "vits": {"recipe": "vits", "batch_seconds": 4},
    "crops": {"recipe": "vits", "batch_size": 4, "crop_samples": 2048},
}


def clip_id(number):
    return f"wavs/{number:03}.wav"


def make_corpus(folder, count, *, first=0, letters="abcdefgh", speakers=("ann", "bob", "cy")):
    """Add clips of 0.2 to 1 s of noise to `folder`'s list, and return the list."""
    (folder / "wavs").mkdir(parents=True, exist_ok=True)
    with (folder / "list.txt").open("a", encoding="utf-8") as manifest:
        for number in range(first, first + count):
            rng = np.random.RandomState(number)
            samples = rng.randint(-8000, 8000, rng.randint(RATE // 5, RATE), dtype=np.int16)
            soundfile.write(folder / clip_id(number), samples, RATE)
            text = "".join(rng.choice(list(letters), 2 + len(samples) // 2000))
            manifest.write(f"{clip_id(number)}|{speakers[number % len(speakers)]}|{text}\n")
    return folder / "list.txt"


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def shard_members(shard, clips=8, format="WAV"):
    """The files of one WebDataset shard. The clips with odd numbers have a `dnsmos` above 3."""
    members = {}
    for number in range(shard * clips, (shard + 1) * clips):
        rng, audio = np.random.RandomState(number), io.BytesIO()
        samples = rng.randint(-8000, 8000, rng.randint(RATE // 5, RATE), dtype=np.int16)
        soundfile.write(audio, samples, RATE, format=format)
        columns = {
            "text": f"Say {number}.",
            "speaker": f"s{number % 3}",
            "dnsmos": 2.5 + number % 2,
        }
        members[f"clip{number:03}.{format.lower()}"] = audio.getvalue()
        members[f"clip{number:03}.json"] = json.dumps(columns).encode()
    return members


def make_shards(folder, count, *, first=0, **options):
    for shard in range(first, first + count):
        write_tar(folder / f"{shard:03}.tar", shard_members(shard, **options))
    return folder


def settings(corpus, *, server=None, split=None, **streams):
    """`corpus` is a path, or a dict of them by name."""
    corpora = corpus if isinstance(corpus, dict) else {"main": corpus}
    return {
        "server": {"workers": 2} | (server or {}),
        "split": split or {"dev_fraction": 0.2},
        "corpora": {name: {"path": str(path)} for name, path in corpora.items()},
        "streams": streams or {"train": STREAMS["train"]},
    }


def write_config(folder, corpus, name="config.toml", **tables):
    lines = (f"{key} = {_toml(value)}\n" for key, value in settings(corpus, **tables).items())
    (folder / name).write_text("".join(lines), encoding="utf-8")
    return folder / name


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, default=str)
