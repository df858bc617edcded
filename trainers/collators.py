"""Compares the batches of recipes with those that the models' own collators make of the same clips.

Run it as `python -m trainers.collators CHECKOUTS`. See docs/trainers/checks.md.
"""

import argparse
import ast
import os
import runpy
import sys
import tempfile
import typing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import soundfile
import torch

import feeder
from trainers.shared import CheckError, sentence, shims, write_clip

CHECKS = []  # Nothing is trained here, so `python -m trainers` has nothing to run.
CLIPS = 12
RATES = (24000, 22050, 16000, 44100)


def packed_lm(_, folder):
    from transformers import DataCollatorWithFlattening

    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    rows = token_rows()
    write_parquet(folder / "train.parquet", rows)
    for batch in batches(folder, "train.parquet", 'recipe = "packed-lm"\npack_length = 512'):
        own, size = collate([rows[id] for id in batch.ids]), batch["input_ids_lengths"].sum()
        # Feeder's rows have a fixed width, and their padding is a sequence of its own.
        for name in ("input_ids", "labels", "position_ids", "seq_idx"):
            yield name, batch[name][:, :size], own[name], 0
        for side in "qk":
            edges = batch[f"cu_seq_lens_{side}"][: len(batch.ids) + 1]
            yield f"cu_seq_lens_{side}", edges, own[f"cu_seq_lens_{side}"], 0
            longest = max(own[f"max_length_{side}"], 512 - size)
            yield f"max_length_{side}", batch[f"max_length_{side}"], longest, 0


def orpheus(checkout, folder):
    import yaml

    config = yaml.safe_load((checkout / "pretrain/config.yaml").read_text())
    collate = definition(checkout / "pretrain/train.py", "data_collator", **config)
    rows, settings = token_rows(), 'recipe = "orpheus"\nbatch_size = 4'
    labelled = {id: row | {"labels": [-100] * 5 + row["input_ids"][5:]} for id, row in rows.items()}
    own_labels = '\nfields.labels = { kind = "array", dtype = "int64", pad_value = -100 }'
    for file, examples, extra in ("a.parquet", rows, ""), ("b.parquet", labelled, own_labels):
        write_parquet(folder / file, examples)
        for batch in batches(folder, file, settings + extra):
            for name, values in collate([examples[id] for id in batch.ids]).items():
                yield name, batch[name], values, 0


def llasa(checkout, folder):
    from transformers import default_data_collator

    tokenizer = llama_tokenizer(checkout / "train_tts.py")
    texts, generator = {str(n): sentence(n) for n in range(CLIPS)}, np.random.default_rng(0)
    for id in texts:
        np.save(folder / f"{id}.wav.npy", generator.integers(65536, size=generator.integers(1900)))
    script = runpy.run_path(checkout / "data_instruction/get_memmap_from_token.py")
    script["init_worker"](texts, folder, tokenizer, 2048, tokenizer.first_speech_id)
    rows = np.stack([script["process_audio_id"](id) for id in texts])
    rows.tofile(folder / "train_input_ids.memmap")
    np.save(folder / "train_input_ids_shape.npy", rows.shape)
    names = {"os": os, "np": np, "Dataset": object}
    dataset = definition(checkout / "train_tts.py", "TTSDataset", **names)
    dataset = dataset(folder, "train", tokenizer)
    for batch in batches(folder, ".", 'recipe = "llasa"', 'format = "llasa"'):
        for name, values in default_data_collator([dataset[int(id)] for id in batch.ids]).items():
            yield name, batch[name], values, 0


def cosyvoice2(checkout, folder):
    from hyperpyyaml import load_hyperpyyaml
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    # These are needed only by the models, and by stages that this pipeline does not have.
    sys.modules.update({name: MagicMock() for name in ("pyworld", "onnxruntime")})
    sys.modules["matcha.utils"] = package = ModuleType("matcha.utils")
    package.__path__ = [str(checkout / "third_party/Matcha-TTS/matcha/utils")]
    sys.path += [str(checkout), str(checkout / "third_party/Matcha-TTS")]
    import_module("matcha").utils = package
    # A small byte-level BPE stands for Qwen's, which would need a download.
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(map(sentence, range(100)), 300, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer).save_pretrained(folder / "base")
    overrides = dict.fromkeys(["llm", "flow", "hift", "hifigan"])
    with (checkout / "examples/libritts/cosyvoice2/conf/cosyvoice2.yaml").open() as file:
        config = load_hyperpyyaml(file, overrides | {"qwen_pretrain_path": str(folder / "base")})
    config["get_tokenizer"]().tokenizer.save_pretrained(folder / "text")

    generator = np.random.default_rng(0)
    rows = {
        id: {"utt": id, "audio_data": path.read_bytes(), "wav": str(path), "spk": "one"}
        | {"text": f"{text}[breath]", "speech_token": generator.integers(6561, size=9 + len(text))}
        | {name: generator.normal(size=192) for name in ("utt_embedding", "spk_embedding")}
        for id, text, path in recordings(folder)
    }
    write_parquet(folder / "parquet_000000000.tar", rows, id_column="utt")
    (folder / "data.list").write_text(f"{folder / 'parquet_000000000.tar'}\n")
    *stages, _, _, _, pad = config["data_pipeline"]  # It leaves out shuffle, sort and batch.
    samples = [{"src": str(folder / "parquet_000000000.tar")}]
    for stage in stages:
        samples = stage(samples)
    samples = {sample["utt"]: sample for sample in samples}
    settings = 'recipe = "cosyvoice2"\ntokenizer = "text/tokenizer.json"\nbatch_seconds = 12'
    for batch in batches(folder, "data.list", settings):
        (own,) = pad([[samples[id] for id in batch.ids]])
        for name, values in own.items():
            found = batch[name + "gths" if name.endswith("_len") else name]
            if name.endswith("embedding"):
                unit = found / np.linalg.norm(found, axis=1, keepdims=True)
                yield f"{name}, scaled to length 1", unit, values, 1e-6
            elif name == "whisper_feat":
                # CosyVoice adds its zeros before it resamples to 16 kHz, and Feeder after that.
                yield from apart_from_end(name, found, values, own[f"{name}_len"], 6, 1e-4)
            else:
                yield name, found, values, 1e-4 if name == "speech_feat" else 0


def zipvoice(checkout, folder):
    from lhotse import CutSet, load_manifest
    from lhotse.dataset import OnTheFlyFeatures

    sys.path.append(str(checkout))
    from zipvoice.bin.prepare_dataset import prepare_dataset
    from zipvoice.dataset.dataset import SpeechSynthesisDataset
    from zipvoice.utils.feature import VocosFbank

    lines = [f"{id}\t{text}\t{path}\n" for id, text, path in recordings(folder)]
    (folder / "train.tsv").write_text("".join(lines))
    symbols = ["_", *sorted({letter for n in range(CLIPS) for letter in sentence(n)})]
    (folder / "tokens.txt").write_text("".join(f"{s}\t{n}\n" for n, s in enumerate(symbols)))
    (folder / "symbols.txt").write_text("".join(f"{symbol}\n" for symbol in symbols))
    prepare_dataset(folder / "train.tsv", "custom", "train", 24000, 1, folder)
    names = {"Tokenizer": object} | vars(typing)
    tokenizer = definition(checkout / "zipvoice/tokenizer/tokenizer.py", "SimpleTokenizer", **names)
    tokenizer = tokenizer(folder / "tokens.txt")
    tokenize = definition(checkout / "zipvoice/bin/train_zipvoice.py", "tokenize_text", Cut=object)
    cuts = load_manifest(folder / "custom_cuts_train.jsonl.gz")
    cuts = {cut.supervisions[0].id: tokenize(cut, tokenizer) for cut in cuts}
    dataset = SpeechSynthesisDataset(None, OnTheFlyFeatures(VocosFbank()), return_tokens=True)
    settings = 'recipe = "zipvoice"\nsymbols = "symbols.txt"\nbatch_seconds = 12'
    for batch in batches(folder, "train.tsv", settings, 'columns = ["id", "text", "audio"]'):
        own = dataset[CutSet([cuts[id] for id in batch.ids])]
        yield "features_lens", batch["features_lengths"], own["features_lens"], 0
        # A resampled cut may be a sample shorter than torchaudio's result, which Feeder keeps.
        files = [soundfile.info(folder / f"{id}.wav") for id in batch.ids]
        sizes = np.ceil([file.frames * 24000 / file.samplerate for file in files])
        is_cut = sizes - [cuts[id].num_samples for id in batch.ids] == 1
        features = batch["features"], own["features"], own["features_lens"]
        yield from apart_from_end("features", *features, 2 * is_cut, 5e-3)
        yield "text", batch["text"], own["text"], 0
        for found, tokens in zip(batch["tokens"], own["tokens"], strict=True):
            yield "tokens", found, tokens, 0


# Each takes a checkout and an empty folder. For each field of each batch, it yields the field's
# name, Feeder's values, the collator's values and the largest difference that is allowed.
COMPARISONS = {
    packed_lm: "",
    orpheus: "Orpheus-TTS",
    llasa: "LLaSA_training",
    cosyvoice2: "CosyVoice",
    zipvoice: "ZipVoice",
}


def apart_from_end(name, found, expected, lengths, last, tolerance):
    """Compare [rows, frames, bins], but only measure the `last` frames of each clip."""
    expected = expected.numpy()
    if found.shape != expected.shape:
        raise CheckError(f"`{name}` is {found.shape}, and the collator's is {expected.shape}.")
    left = lengths.numpy()[:, None] - np.arange(found.shape[1])
    is_end = (left > 0) & (left <= np.reshape(last, (-1, 1)))
    yield name, found[~is_end], expected[~is_end], tolerance
    if is_end.any():
        yield f"{name}, last frames", found[is_end], expected[is_end], np.inf


def definition(path, name, **names):
    """One function or class of a script that would train, or import too much, if it were run."""
    (node,) = (n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name)
    exec(compile(ast.Module([node], []), path, "exec"), names := names | {"torch": torch})
    return names[name]


def llama_tokenizer(script):
    """What Llasa uses of Llama 3.2's tokenizer, from packages: the Hub's copy needs a login."""
    import jinja2
    import tiktoken
    from llama_models.llama3.tokenizer import Tokenizer

    llama = Tokenizer.get_instance()
    (added,) = (
        ast.literal_eval(node.value)
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "Start_End_tokens"
    )
    ids = llama.special_tokens | {token: llama.n_words + n for n, token in enumerate(added)}
    ranks = llama.model._mergeable_ranks
    bpe = tiktoken.Encoding(
        "llasa", pat_str=llama.pat_str, mergeable_ranks=ranks, special_tokens=ids
    )
    template = Path(find_spec("trl").origin).with_name("chat_templates") / "llama3_2.jinja"
    template = jinja2.Template(template.read_text(), trim_blocks=True, lstrip_blocks=True)

    def encode(text):
        return bpe.encode(text, allowed_special="all")

    return SimpleNamespace(
        pad_token_id=llama.eot_id,
        first_speech_id=llama.n_words + len(added),
        convert_tokens_to_ids=ids.__getitem__,
        encode_plus=lambda text, **_: {"input_ids": np.array([encode(text)])},
        apply_chat_template=lambda chat, **_: encode(
            template.render(messages=chat, bos_token="<|begin_of_text|>")
        ),
    )


def token_rows():
    generator = np.random.default_rng(0)
    sizes = generator.integers(10, 300, CLIPS)
    return {
        f"row{number}": {"input_ids": generator.integers(156_000, size=size).tolist()}
        for number, size in enumerate(sizes)
    }


def recordings(folder):
    for number, seconds in enumerate(np.geomspace(1.1, 4, CLIPS)):
        path, rate = folder / f"clip{number}.wav", RATES[number % len(RATES)]
        write_clip(path, number, round(seconds * rate), rate)
        yield path.stem, sentence(number), path


def write_parquet(path, rows, id_column="id"):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([{id_column: id} | row for id, row in rows.items()])
    pyarrow.parquet.write_table(table, path)


def batches(folder, corpus, settings, corpus_settings=""):
    """One epoch, which must have every clip."""
    (folder / "config.toml").write_text(
        f'[server]\ncache = "cache"\n[corpora.main]\npath = "{corpus}"\n{corpus_settings}\n'
        f"[streams.train]\n{settings}\n"
    )
    with feeder.Loader(folder / "config.toml", output="numpy") as loader:
        epoch = list(loader)
    if len(ids := [id for batch in epoch for id in batch.ids]) != CLIPS:
        raise CheckError(f"The epoch has {len(ids)} of {CLIPS} clips.")
    return epoch


def largest_differences(results):
    largest = {}
    for name, found, expected, tolerance in results:
        found, expected = np.asarray(found), np.asarray(expected)
        forms = [f"{each.dtype.name} {list(each.shape)}" for each in (found, expected)]
        if forms[0] != forms[1]:
            raise CheckError(f"`{name}` is {forms[0]}, and the collator's is {forms[1]}.")
        is_text = found.dtype.kind == "U"
        difference = (found != expected if is_text else abs(found - expected)).max()
        if not difference <= tolerance:
            raise CheckError(f"`{name}` differs from the collator's by {float(difference):g}.")
        largest[name] = max(largest.get(name, 0), float(difference))
    return largest


def main():
    parser = argparse.ArgumentParser(prog="python -m trainers.collators", description=__doc__)
    parser.add_argument("checkouts", type=Path, help="the folder that holds the checkouts")
    checkouts, failed = parser.parse_args().checkouts.resolve(), False
    if not checkouts.is_dir():
        parser.error(f"There is no folder {checkouts}.")
    sys.dont_write_bytecode = True  # The checkouts must stay as they are.
    shims.use_plain_torchaudio()
    for compare, name in COMPARISONS.items():
        if not (checkouts / name).is_dir():
            print(f"{compare.__name__}: skipped, as there is no {checkouts / name}")
            continue
        print(compare.__name__, flush=True)
        with tempfile.TemporaryDirectory(prefix="feeder-collators-") as folder:
            try:
                largest = largest_differences(compare(checkouts / name, Path(folder)))
            except CheckError as error:
                print(f"  FAILED. {error}")
                failed = True
                continue
        for field, difference in largest.items():
            print(f"  {field}: {f'within {difference:.1e}' if difference else 'equal'}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
