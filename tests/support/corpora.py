"""Small corpora and config files."""

import json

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
