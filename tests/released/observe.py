"""Runs Feeder through its public interface, and describes what it gives in plain JSON values."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import msgpack
import numpy as np

import feeder
from tests.released.cases import CORPORA, GROUPS, STORABLE
from tests.released.files import integers, write_toml

STEPS = 3  # of each of the first two epochs
# Runs `python -m feeder prepare` for each config. One process saves the time of many starts.
PREPARE_ALL = """
import runpy, sys
for config in sys.argv[1:]:
    sys.argv = ["feeder", "prepare", config]
    try:
        runpy.run_module("feeder", run_name="__main__")
    except SystemExit as end:
        if end.code:
            sys.exit(f"Cannot prepare {config}")
"""


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _python(root, *arguments):
    """A process that imports the same Feeder as this one."""
    paths = os.pathsep.join(map(str, [root, Path(feeder.__file__).parents[1]]))
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=root,
        env=os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def prepare(root, *configs):
    with _python(root, "-c", PREPARE_ALL, *configs) as process:
        try:
            output = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0, output[-3000:]


@contextmanager
def serve(root, config):
    """Gives the address of a daemon."""
    with _python(root, "-m", "feeder", "serve", config, "--bind", "tcp://127.0.0.1:*") as process:
        try:
            log = ""
            while not (listening := re.search(r"Listening on ([^\s,]+)", log)):
                line = process.stdout.readline()
                assert line, log
                log += line
            yield listening[1]
            process.terminate()
            process.communicate()
        finally:
            process.kill()


def open_loader(address, stream, rank=0, world_size=1, **options):
    options |= {"output": "numpy", "prefetch": 1, "timeout": 120}
    return feeder.Loader(address, stream, rank=rank, world_size=world_size, **options)


def write_config(root, name, streams, split=None):
    used = dict.fromkeys(corpus for stream in streams.values() for corpus in stream["corpora"])
    tables = {
        "server": {"workers": 1, "cache": f"caches/{name}", "store": f"stores/{name}"},
        "split": split or {},
        "corpora": {corpus: CORPORA.get(corpus, {"path": corpus}) for corpus in used},
        "streams": streams,
    }
    write_toml(root / f"{name}.toml", tables)
    return f"{name}.toml"


def describe_batches(batches):
    """Digests of what is exact, and two rounded numbers for each field of floats.

    The first number is the root mean square. The second is a sum with fixed random signs, which
    changes when values move, as they do with another crop or mask.
    """
    layout, exact, floats = [], [], {}
    for batch in batches:
        for name, value in batch.items():
            if isinstance(value, list) and isinstance(value[0], str):
                layout.append([name, "string", len(value)])
                exact.append(value)
                continue
            value = np.array(value) if isinstance(value, int) else value
            for array in value if isinstance(value, list) else [value]:
                layout.append([name, array.dtype.name, array.shape])
                if array.dtype.kind in "biu":
                    exact.append(array.tolist())
                else:
                    floats.setdefault(name, []).append(array.astype(np.float64).ravel())
        names = {id(value): name for name, value in batch.items()}
        layout.append([names.get(id(value)) or repr(value) for value in batch.as_tuple()])
    return {
        "clips": digest([[b.epoch, b.step, list(b.ids), b.repeated.tolist()] for b in batches]),
        "shapes": digest(layout),
        "integers": digest(exact),
        "floats": {name: _sums(np.concatenate(parts)) for name, parts in floats.items()},
    }


def _sums(values):
    signs = np.resize(2 * integers("signs", 100_003, 2) - 1, len(values))
    sums = np.sqrt(np.mean(values**2)), (values * signs).sum() / np.sqrt(len(values))
    return [float(f"{each:.5g}") for each in sums]


def assert_same_batches(found, expected):
    for part in ("clips", "shapes", "integers"):
        assert found[part] == expected[part], f"The {part} differ."
    assert list(found["floats"]) == list(expected["floats"])
    for name, sums in expected["floats"].items():
        difference = np.abs(np.subtract(found["floats"][name], sums)).max()
        assert difference <= 0.003 * sums[0], f"`{name}`: {found['floats'][name]}, not {sums}"


def describe_stream(address, name):
    # The 32 rows of a GPT-SoVITS batch are large, and would take half of the tests' time.
    options = {"batch_size": 3} if name.startswith("sovits") else {}
    with open_loader(address, name, **options) as loader:
        batches = list(islice(loader, STEPS))
        loader.set_epoch(1)
        batches += islice(loader, STEPS)
        fingerprint = loader.state_dict()["edition"]["fingerprint"]
        return {"fingerprint": fingerprint, "steps": len(loader), **describe_batches(batches)}


def describe_group(root, group):
    streams, split = GROUPS[group]
    config = write_config(root, group, streams, split)
    if any(map(_stores, streams.values())):
        prepare(root, config)
    with serve(root, config) as address:
        if group == "unreadable":
            for number in (2, 9, 12, 19):
                (root / "damaged" / f"{number:02}.wav").unlink()
        return {name: describe_stream(address, name) for name in streams}


def _stores(stream):
    by_recipe = stream.get("recipe", "").startswith(("fastspeech", "toucan-audio"))
    return by_recipe or any(field.get("store") for field in stream.get("fields", {}).values())


def stored_streams():
    """Every recipe, so that one which begins to store shows too, and the other stored fields."""
    streams = {name: own for group, _ in GROUPS.values() for name, own in group.items()}
    chosen = {name: own for name, own in streams.items() if "recipe" in own or _stores(own)}
    for name, names in STORABLE.items():
        fields = dict(streams[name].get("fields", {}))
        fields |= {field: fields.get(field, {}) | {"store": True} for field in names.split()}
        # A stored spectrogram must be cropped by frames.
        if name in ("whisper", "vocoder", "singing-conversion"):
            fields = {field: own | {"crop": "frames"} for field, own in fields.items()}
        chosen[f"{name}+store"] = streams[name] | {"fields": fields}
    return chosen


def describe_store(store):
    """For each folder: its field, the number of its entries, and a digest of their keys."""
    folders = {}
    for mark in store.glob("*/v1.txt"):
        rows = b"".join(table.read_bytes() for table in mark.parent.glob("*.table"))
        # A row has 64 bytes. The key is in the first 16, and a type of 0 marks a failed clip.
        starts = range(0, len(rows), 64)
        keys = sorted(rows[at : at + 16].hex() for at in starts if any(rows[at + 32 : at + 34]))
        folders[mark.parent.name] = f"{mark.read_text('utf-8')}, {len(keys)}, {digest(keys)}"
    return dict(sorted(folders.items(), key=lambda pair: pair[::-1]))


def describe_stores(root):
    """Each stream is prepared alone, into a store of its own."""
    streams = stored_streams()
    prepare(root, *(write_config(root, f"only-{n}", {n: own}) for n, own in streams.items()))
    return {name: describe_store(root / "stores" / f"only-{name}") for name in streams}


def describe_findings(root):
    """What indexing found in files of arrays, as `describe_stores` has left it in the caches.

    These records are lists without names, so the order of their values is part of the format.
    """

    def without_root(value):
        if isinstance(value, dict):
            # The release ignores these newer keys, and their absence means None.
            unset = {key for key in ("block", "header") if value.get(key) is None}
            return {key: without_root(item) for key, item in value.items() if key not in unset}
        if isinstance(value, list):
            return [without_root(item) for item in value]
        if isinstance(value, str):
            return value.replace(str(root), "").replace(os.sep, "/")
        return value.hex() if isinstance(value, bytes) else value

    findings = {}
    for file in root.glob("caches/only-*/corpus-v1-*/examined-*.arrays"):
        # After 12 bytes comes a line of JSON that lists the arrays.
        contents, body = file.read_bytes()[12:].split(b"\n", 1)
        _, (size,), offset = json.loads(contents)["found-v1"]
        for path, (*stamp, found) in msgpack.unpackb(body[offset : offset + size])[1].items():
            record = without_root([os.fsdecode(path), stamp, msgpack.unpackb(found)])
            findings.setdefault(file.name, set()).add(json.dumps(record, sort_keys=True))
    return {name: digest(sorted(findings[name])) for name in sorted(findings)}
