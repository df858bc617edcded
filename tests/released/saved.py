"""The run whose cache, store and states the release has written to `fixtures/`."""

import shutil
from itertools import islice

from tests.released import corpora
from tests.released.cases import SPEAKER, TOKENS, function, stream
from tests.released.files import write_rows, write_toml
from tests.released.observe import describe_batches, open_loader, prepare, serve

# A cache holds absolute paths, and its folders are named by hashes of them. On Linux this path
# leads to the daemon's working folder, so the saved cache fits in any temporary folder.
WORKING_FOLDER = "/proc/self/cwd"
# Rows of the corpus's list. It grew once before the states were saved, and can grow again.
FIRST, SAVED, GROWN = slice(18, 20), slice(2, 20), slice(0, 20)

PLAIN = {
    "tokens": TOKENS,
    "wav": {"kind": "waveform", "sample_rate": 8000},
    **SPEAKER,
}
FRAMING = {"sample_rate": 8000, "n_fft": 256, "win_length": 256, "hop_length": 128}
SHORT_FRAMES = {"sample_rate": 2000, "n_fft": 16, "win_length": 16, "hop_length": 16}
STORED = {
    "tokens": TOKENS,
    "wav": {"kind": "waveform", "sample_rate": 1000, "store": True},
    "mel": {"kind": "mel", "n_mels": 4, "fmax": 4000, "store": True} | FRAMING,
    "spec": {"kind": "spectrogram", "store": True} | FRAMING | SHORT_FRAMES,
    "pitch": {"kind": "pitch", "store": True},
    "energy": {"kind": "energy", "store": True},
    "durations": {"kind": "durations", "aligner": "mine:align"},
    "drawn": function("draw", store=True),
}
SHARED = {"text_function": "mine:letters", "batch_size": 2}
CONFIGS = {
    "plain.toml": {
        side: stream(PLAIN, "main", split=side, crop_samples=1024, seed=7, **SHARED)
        for side in ("train", "dev")
    },
    "stored.toml": {"train": stream(STORED, "main", **SHARED)},
}
# For each state: the world size that saved it, and the one that resumes it.
STATES = {"mid-epoch": (1, 1), "more-ranks": (1, 3), "after-a-change-of-ranks": (2, 1)}


def write_corpus(root, part):
    corpora.write_user_files(root)
    header, *rows = corpora.recordings(root / "main", 20, 3000, 4000, rate=8000)
    write_rows(root / "main" / "list.txt", [header, *rows[part]], "|")
    corpora.fix_times(root / "main")
    for name, streams in CONFIGS.items():
        tables = {
            "server": {"workers": 1, "cache": "saved-cache", "store": "saved-store"},
            "split": {"dev_fraction": 0.001},
            "corpora": {"main": {"path": f"{WORKING_FOLDER}/main/list.txt"}},
            "streams": streams,
        }
        write_toml(root / name, tables)


def restore(root, folder):
    return shutil.copytree(corpora.FIXTURES / folder, root / folder)


def rest_of_epoch(address, state, world_size=1):
    batches = []
    for rank in range(world_size):
        with open_loader(address, "train", rank, world_size) as loader:
            loader.load_state_dict(state)
            batches += loader
    return describe_batches(batches)


def tables(address):
    with open_loader(address, "dev") as loader:
        held_out = [id for batch in loader for id in batch.ids]
        return {name: loader.info[name] for name in ("symbols", "speakers")} | {"dev": held_out}


def _advance(address, state, world_size, steps):
    with open_loader(address, "train", 0, world_size) as loader:
        if state:
            loader.load_state_dict(state)
        else:
            loader.set_epoch(2)
        list(islice(loader, steps))
        return loader.state_dict()


def record(root):
    """Writes the cache and the store to `fixtures/`, and returns the states and what follows."""
    write_corpus(root, FIRST)
    with serve(root, "plain.toml") as address:
        tables(address)

    write_corpus(root, SAVED)
    runs = {}
    with serve(root, "plain.toml") as address:
        for name, (before, after) in STATES.items():
            state = _advance(address, None, 1, 2)
            if before > 1:
                state = _advance(address, state, before, 1)
            runs[name] = {"state": state, "rest": rest_of_epoch(address, state, after)}
        runs["tables"] = tables(address)
    prepare(root, "stored.toml")
    with serve(root, "stored.toml") as address:
        state = _advance(address, None, 1, 1)
        runs["stored"] = {"state": state, "rest": rest_of_epoch(address, state)}

    for folder in ("saved-cache", "saved-store"):
        shutil.rmtree(corpora.FIXTURES / folder, ignore_errors=True)
        # Locks and the records of a store's users belong to this machine.
        local = shutil.ignore_patterns("*lock", "users-v1", "*.reader")
        shutil.copytree(root / folder, corpora.FIXTURES / folder, ignore=local)
    return runs
