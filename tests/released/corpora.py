"""The corpora of the golden tests. Any change to their bytes changes the expected values."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet

from tests.released import files
from tests.released.files import floats, integers, voice, write, write_rows

FIXTURES = Path(__file__).parent / "fixtures"
FILE_TIME_NS = 1_600_000_000 * 10**9
LETTERS = [*" ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
TACOTRON_SYMBOLS = ["<S>", "<E>", *" !\"'(),-.:;?", *LETTERS[1:], "[", "]"]
SPEAKERS = ["ann", "bob", "cy", "dee"]
WORDS = ["THE", "OLD", "PRES", "PRINTS", "FINE", "BOKS", "DONE", "QUICK"]


def text(name, words=4):
    return " ".join(WORDS[number] for number in integers(name, words, len(WORDS)))


def between(name, low, high):
    return low + int(integers(name, 1, high - low)[0])


def float_voice(name, count):
    return (voice(name, count) / 32768).astype("<f4")


def recordings(folder, count, shortest, longest, rate=24_000):
    """Returns the rows of the list, whose first is the header."""
    rows = [("audio", "speaker", "language", "text", "label", "other")]
    for number in range(count):
        name = f"{number:02}.wav"
        files.write_wav(folder / name, voice(name, between(name, shortest, longest)), rate)
        language = "de" if number % 3 == 0 else "en"
        rows.append((name, SPEAKERS[number % 4], language, text(name, 2), number % 5, "00.wav"))
    write_rows(folder / "list.txt", rows, "|")
    return rows


def predicted_mels(folder, recordings):
    """A mel at 22,050 Hz for each recording, with one frame more than HiFi-GAN's."""
    for path in recordings.glob("*.wav"):
        frames = (path.stat().st_size - 44) // 2 * 22_050 // 24_000 // 256 + 1
        write(folder / f"{path.stem}.npy", files.npy(floats(path.name, 80, frames)))


def arrays(folder):
    for number in range(8):
        name, frames = f"a{number}", between(f"a{number}", 40, 70)
        files.write_npz(
            folder / f"{name}.npz",
            audio=voice(name, frames * 256),
            mel=floats(name, frames, 80),
            codes=integers(name, frames - 1, 100),
            sample_rate=24_000,
            hop_length=256,
            text=text(name, 2),
            speaker=SPEAKERS[number % 2],
        )
        write(folder.with_name("mels") / f"{name}.npy", files.npy(floats(name, frames, 80)))


def token_table(folder):
    """CosyVoice's columns, and `input_ids` with the id at which Llasa's speech begins."""
    rows = []
    for number in range(12):
        name = f"t{number}"
        files.write_wav(folder / f"{name}.wav", voice(name, between(name, 25_000, 30_000)), 24_000)
        ids = integers(name, between(name, 9, 40), 1000).tolist()
        row = {
            "utt": name,
            "audio": f"{name}.wav",
            "text": text(name, 2),
            "spk": SPEAKERS[number % 3],
        }
        row |= {"input_ids": [*ids[:4], 128_260, *ids[4:]], "speech_token": ids}
        rows.append(row | {f"{of}_embedding": floats(name + of, 4) for of in ("utt", "spk")})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    model = {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "THE"}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "Whitespace"}}
    write(folder.with_name("tokenizer.json"), json.dumps(tokenizer).encode())


def sovits(folder):
    rows = []
    for number in range(6):
        name, frames = f"s{number}.wav", between(f"s{number}", 36, 60)
        files.write_wav(folder / "5-wav32k" / name, voice(name, 640 * frames + 200), 32_000)
        ssl = floats(name, 1, 768, frames - number % 2).astype("<f2")
        files.write_torch(folder / "4-cnhubert" / f"{name}.pt", ssl)
        files.write_torch(folder / "7-sv_cn" / f"{name}.pt", floats(name, 1, 20_480))
        rows.append((name, " ".join(text(name, 2).replace(" ", "")), None, "words"))
    write_rows(folder / "2-name2text.txt", rows)


def sovits_first_stage(folder):
    phone_rows, token_rows = [], [("item_name", "semantic_audio")]
    for number in range(6):
        name = f"s{number}.wav"
        phones = text(name, 3).replace(" ", "")
        phone_rows.append((name, " ".join(phones), None, "words"))
        token_rows.append((name, " ".join(map(str, integers(name, 35 + 6 * number, 1024)))))
        if number % 2:
            files.write_torch(folder / "3-bert" / f"{name}.pt", floats(name, 1024, len(phones)))
    write_rows(folder / "2-name2text.txt", phone_rows)
    write_rows(folder / "6-name2semantic.tsv", token_rows)


def toucan(folder):
    rows = []
    for number in range(6):
        name = f"{folder.name}{number}"
        length = between(name, 30, 50)
        tokens, frames = length // 4, 1 + 320 * length // 256
        durations = np.diff(np.arange(tokens + 1) * frames // tokens)
        prosody = [floats(name + part, tokens, 1) + 2 for part in ("energy", "pitch")]
        vectors = integers(name, tokens * 64, 3).astype("<i2").reshape(tokens, 64)
        codes = integers(name, 24 * length, 1024).astype("<i2").reshape(24, length)
        row = [vectors, np.array([tokens]), codes, np.array([frames]), durations, *prosody]
        rows.append([*row, floats(name, 192), f"wavs/{name}.wav"])
    files.write_torch(folder / "tts_train_cache.pt", rows)


def shards(folder):
    for mode, count in (("train", 4), ("eval", 2)):
        lengths = {f"{mode}{number}": 67 + 3 * number for number in range(count)}
        records = [
            {"wav": float_voice(name, frames * 256), "mel": floats(name, frames, 80)}
            for name, frames in lengths.items()
        ]
        files.write_tfrecord(folder / f"lj_{mode}_0000_of_0001.tfrecord", records)


def patterns(folder, keys, metadata, lengths, frames=(60, 220), count=6):
    """`lengths` maps each table of lengths in the metadata to the key that it measures."""
    stored = {}
    for number in range(count):
        name, speaker = f"P{number:02}.PICKLE", number % 2
        length = between(name, *frames)
        notes = 3 + number % 3
        makers = {
            "Audio": float_voice(name, (length - 1) * 256 + 100),
            "Mel": floats(name, length, 80),
            "Spectrogram": floats(name, length, 513) if "Note" in keys else None,
            "Pitch": floats(name, length) + 1,
            "Token": np.array([TACOTRON_SYMBOLS.index(c) for c in text(name)], "<i4"),
            "Text": ("<X>", *"달빛이봄가")[:notes] if "Note" in keys else text(name),
            "Duration": tuple(np.diff(np.arange(notes + 1) * length // notes).tolist()),
            "Note": (0, *range(60, 59 + notes)),
            "Dataset": "VCTK",
            "Speaker": SPEAKERS[speaker],
            "Speaker_ID": speaker,
        }
        aliases = {"Signal": "Audio", "Singer": "Speaker", "Singer_ID": "Speaker_ID"}
        stored[name] = {key: makers[aliases.get(key, key)] for key in keys.split()}
        files.write_pickle(folder / name, stored[name])
    tables = {
        f"{table}_Length_Dict": {name: len(each[key]) for name, each in stored.items()}
        for table, key in lengths.items()
    }
    files.write_pickle(folder / "METADATA.PICKLE", {"File_List": list(stored)} | metadata | tables)


def pattern_folders(root):
    def framing(rate, hop, window, **others):
        return {"Sample_Rate": rate, "Frame_Shift": hop, "Frame_Length": window} | others

    mel = {"Spectrogram_Dim": 1025, "Mel_Dim": 80}
    table = {symbol: number for number, symbol in enumerate(TACOTRON_SYMBOLS)}
    patterns(
        root / "tacotron",
        "Token Mel Text Dataset",
        framing(16_000, 12.5, 50, Token_Index_Dict=table, **mel),
        {"Mel": "Mel", "Token": "Token"},
    )
    patterns(
        root / "glow",
        "Audio Mel Pitch Speaker_ID Speaker Dataset Text",
        framing(24_000, 256, 1024, Max_Abs_Mel=4, **mel),
        {key: key for key in ("Audio", "Mel", "Pitch", "Text")},
        frames=(150, 260),
    )
    patterns(
        root / "pwgan",
        "Audio Mel Speaker_ID Speaker Dataset",
        framing(16_000, 256, 1024, Max_Abs_Mel=4, **mel),
        {"Audio": "Audio", "Mel": "Mel"},
    )
    patterns(
        root / "ge2e",
        "Mel Speaker_ID Speaker Dataset",
        framing(22_050, 256, 1024, N_FFT=1024, Mel_Dim=80, Speaker_ID_Dict={}),
        {"Mel": "Mel"},
        frames=(200, 300),
        count=44,
    )
    patterns(
        root / "singing",
        "Spectrogram Audio Duration Text Note Singer Dataset",
        framing(22_050, 256, 1024, N_FFT=1024),
        {"Audio": "Audio", "Spectrogram": "Spectrogram", "Music": "Note"},
        frames=(30, 60),
    )
    patterns(
        root / "conversion",
        "Signal Mel Pitch Singer_ID Dataset",
        {"Sample_Rate": 24_000, "Keyword_Index_Dict": {"ann": 0, "bob": 1}},
        {"Sig": "Signal", "Pitch": "Pitch"},
        frames=(210, 260),
    )


def inference_lists(root):
    wavs = [f"long/{number:02}.wav" for number in range(5)]
    rows = [(f"L{n}", text(f"L{n}"), 1.25, n, *wavs[n : n + 3]) for n in range(3)]
    write_rows(root / "glow.txt", rows)
    rows = [(f"A{n}", f"conversion/P0{n}.PICKLE", f"B{n}", n, 10, 60 + 9 * n) for n in range(3)]
    write_rows(root / "conversion.txt", rows)
    for number in range(3):
        rows = [(9 + n, syllable, 60 + n) for n, syllable in enumerate("달빛이봄"[: number + 2])]
        write_rows(root / "scores" / f"{number}.txt", [("Duration", "Text", "Note"), *rows])
    rows = [(f"short/{n:02}.wav", n % 3, text(f"M{n}")) for n in range(8)]
    write_rows(root / "matcha.txt", rows, "|")


def write_user_files(root):
    """What lies beside a config."""
    write(root / "mine.py", (FIXTURES / "mine.py.txt").read_bytes())
    write(root / "symbols.json", json.dumps(["<pad>", "<S>", "<E>", *LETTERS]))
    write(root / "speakers.json", json.dumps(SPEAKERS[::-1]))
    write(root / "exclude.txt", "03.wav\n07.wav\n")
    # Praat's version is part of a store key. This keeps a new release of it out of the tests.
    metadata = "Metadata-Version: 2.1\nName: praat-parselmouth\nVersion: 0.4.0\n"
    write(root / "praat_parselmouth-0.4.0.dist-info" / "METADATA", metadata)


def fix_times(root):
    for path in root.rglob("*"):
        os.utime(path, ns=(FILE_TIME_NS, FILE_TIME_NS))


def write_all(root):
    write_user_files(root)
    recordings(root / "short", 40, 8000, 16_000)
    recordings(root / "long", 6, 26_000, 32_000)
    recordings(root / "damaged", 24, 4000, 8000)
    predicted_mels(root / "ft_dataset", root / "long")
    arrays(root / "arrays")
    sovits(root / "sovits")
    sovits_first_stage(root / "sovits-s1")
    toucan(root / "english")
    toucan(root / "german")
    shards(root / "shards")
    pattern_folders(root)
    inference_lists(root)
    token_table(root / "tokens")
    (root / "empty").mkdir()
    fix_times(root)
