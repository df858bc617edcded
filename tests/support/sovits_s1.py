"""Writes what GPT-SoVITS's preparation leaves for its first stage."""

import numpy as np

from tests.support.prepared import SOVITS_SYMBOLS

TOKENS_FILE, PHONES_FILE = "6-name2semantic.tsv", "2-name2text.txt"


def make_first_stage(folder, sizes):
    """`sizes` has each clip's numbers of phones and tokens. Returns name -> phones, tokens, bert.

    Of every three clips, one has no BERT file, one has float16 and one has float32.
    """
    import torch

    rng, stored = np.random.default_rng(0), {}
    (folder / "3-bert").mkdir(parents=True)
    for number, (phone_count, token_count) in enumerate(sizes):
        name = f"clip {99 - number}.wav"
        bert = np.zeros((phone_count, 1024), np.float32)
        if number % 3:
            dtype = (np.float16, np.float32)[number % 3 - 1]
            bert = (rng.integers(-999, 999, bert.shape) / 512).astype(dtype)
            torch.save(torch.from_numpy(bert).T, folder / "3-bert" / f"{name}.pt")
        phones = [SOVITS_SYMBOLS[id] for id in rng.integers(len(SOVITS_SYMBOLS), size=phone_count)]
        tokens = rng.integers(1024, size=token_count)
        stored[name] = {"phones": phones, "tokens": tokens, "bert": bert.T.astype(np.float32)}
    phones = [f"{name}\t{' '.join(clip['phones'])}\tNone\twords\n" for name, clip in stored.items()]
    tokens = [f"{name}\t{' '.join(map(str, clip['tokens']))}\n" for name, clip in stored.items()]
    (folder / PHONES_FILE).write_text("".join(reversed(phones)), "utf-8")
    (folder / TOKENS_FILE).write_text("".join(["item_name\tsemantic_audio\n", *tokens]), "utf-8")
    return stored
