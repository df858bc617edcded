"""Writes small folders of seeded noise, in the formats of other trainers' preparation scripts.

Each `make_` function returns what it wrote, by clip id and in the order of the corpus.
"""

import pickle
from pathlib import Path

import numpy as np
import soundfile

SOVITS_SYMBOLS = ["!", ",", ".", "AA1", "B", "IY0", "K", "N", "S", "T", "_"]
TACOTRON_SYMBOLS = ["<S>", "<E>", *" !\"'(),-.:;?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]"]
MULTISPEAKER_SYMBOLS = ["<S>", "<E>", *" ',.ABCDEFGHIJKLMNOPQRSTUVWXYZ"]

# The sample rate and hop length of each variant.
PATTERN_VARIANTS = {
    "tacotron": (16000, 200),
    "tacotron-speaker": (16000, 200),
    "tacotron-linear": (22050, 275),
    "multispeaker": (24000, 256),
    "vocoder": (16000, 256),
    "speaker-2020": (16000, 256),
    "speaker-2021": (22050, 256),
    "speaker-2024": (22050, 256),
    "conversion": (24000, 256),
    "singing": (22050, 256),
    "singing-mel": (48000, 240),
}
_WORDS = ["THE", "OLD", "PRESS", "PRINTS", "A", "FINE", "BOOK,", "IT'S", "DONE."]


def make_sovits(folder, clips=6, *, seconds=(0.7, 1.5), seed=0):
    """Write a GPT-SoVITS experiment: name -> phones, wav [N], ssl [768, S] and sv_emb [20480].

    Every third clip has SSL features that are one frame short, and every fourth has float32.
    """
    import torch

    folder, rng, stored = Path(folder), np.random.default_rng(seed), {}
    for name in ("4-cnhubert", "5-wav32k", "7-sv_cn"):
        (folder / name).mkdir(parents=True)
    for number in range(clips):
        name = f"clip {number:05}.{'mp3' if number % 2 else 'wav'}"
        frames = int(rng.uniform(*seconds) * 50)
        is_short = number % 3 == 1
        samples = 640 * frames + rng.integers(*((0, 159) if is_short else (159, 640)))
        dtype = np.float32 if number % 4 == 3 else np.float16
        wav = rng.integers(-8000, 8000, samples, np.int16)
        ssl = _noise(rng, 1, frames - is_short, 768).astype(dtype)
        sv_emb = _noise(rng, 1, 20480).astype(dtype)
        soundfile.write(folder / "5-wav32k" / name, wav, 32000, format="WAV")
        features = torch.from_numpy(ssl).transpose(1, 2).requires_grad_()
        torch.save(features, folder / "4-cnhubert" / f"{name}.pt")
        torch.save(torch.from_numpy(sv_emb), folder / "7-sv_cn" / f"{name}.pt")
        phones = " ".join(rng.choice(SOVITS_SYMBOLS, frames // 5 + 1))
        stored[name] = {"phones": phones, "wav": wav, "ssl": ssl[0].T, "sv_emb": sv_emb[0]}
    lines = [f"{name}\t{clip['phones']}\tNone\tsome words\n" for name, clip in stored.items()]
    (folder / "2-name2text.txt").write_text("".join(reversed(lines)), "utf-8")
    return stored


def make_toucan(folder, clips=6, *, codec_frames=(24, 120), seed=0):
    """Write both Toucan caches.

    Returns path -> text [L, 64], codes [24, C], durations, energy, pitch [L], ...
    The first clip has the fewest codec frames; 24 of them make its codes square.
    """
    rng, stored = np.random.default_rng(seed), {}
    for number in range(clips):
        length = int(rng.integers(*codec_frames)) if number else codec_frames[0]
        tokens = length // 4 + 2
        frames = 1 + 320 * length // 256
        is_boundary = np.arange(tokens) % 4 == 3
        text = rng.integers(0, 3, (tokens, 64), np.int16)
        text[:, 21] = is_boundary
        stored[f"/data/wavs/{seed}-{number}.wav"] = {
            "text": text,
            "codes": rng.integers(0, 1024, (24, length), np.int16),
            "frames": frames,
            "durations": rng.multinomial(frames, ~is_boundary / (~is_boundary).sum()),
            "energy": rng.random(tokens, np.float32),
            "pitch": rng.random(tokens, np.float32),
            "speaker_embedding": _noise(rng, 192),
        }
    write_toucan(folder, stored)
    return stored


def write_toucan(folder, stored):
    """Write what `make_toucan` returned, perhaps after changes."""
    import torch

    tts, pairs = [], []
    for path, clip in stored.items():
        each = {name: torch.tensor(value) for name, value in clip.items()}
        text, by_time = each["text"], each["codes"].T.contiguous()
        lengths = torch.tensor([len(text)]), each["frames"][None]
        prosody = each["durations"], each["energy"][:, None], each["pitch"][:, None]
        embedding = each["speaker_embedding"]
        tts.append([text, lengths[0], by_time.T, lengths[1], *prosody, embedding, path])
        pairs.append((text, by_time))
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(tts, Path(folder, "tts_train_cache.pt"))
    aligner = pairs, None, [row[7] for row in tts], list(stored)
    torch.save(aligner, Path(folder, "aligner_train_cache.pt"))


def make_patterns(folder, variant, clips=6, *, speakers=3, frames=(40, 90), seed=0):
    """Write a pattern folder of one of `PATTERN_VARIANTS`: listed name -> the pickled dict."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    stored = {}
    for number in reversed(range(clips)):  # because the real lists are not sorted
        length = int(rng.integers(*frames))
        pattern = _pattern(variant, number % speakers, length, rng)
        path = _pattern_path(variant, pattern, number)
        write_pickle(folder / path, pattern, 2 if variant.startswith("tacotron") else 4)
        stored[Path(path).name if variant == "speaker-2020" else path] = pattern
    protocol = 2 if variant.startswith(("tacotron", "conversion")) else 4
    write_pickle(folder / "METADATA.PICKLE", _metadata(variant, stored), protocol)
    if variant == "multispeaker":
        quoted = sorted((s.replace("'", "''"), i) for i, s in enumerate(MULTISPEAKER_SYMBOLS))
        (folder / "Token.yaml").write_text("".join(f"'{s}': {i}\n" for s, i in quoted))
    return stored


def write_pickle(path, value, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))


def _noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _pattern(variant, speaker, frames, rng):
    hop = PATTERN_VARIANTS[variant][1]
    samples = (frames - (variant != "singing")) * hop + int(rng.integers(hop))
    text = " ".join(rng.choice(_WORDS, frames // 20 + 3))
    dataset = ["VCTK", "LJ", "TIMIT"][speaker % 3]
    notes = frames // 12 + 2
    syllables = ["<X>", *map(str, rng.choice(list("달빛이봄가"), notes - 1))]
    jamo = ["<X>", *map(str, rng.choice(["ㄷ", "ㅏ", "ㄹ_", "_"], notes - 1))]
    values = {
        "Audio": rng.uniform(-0.9, 0.9, samples).astype(np.float32),
        "Mel": rng.uniform(-4, 4, (80, frames)).astype(np.float32).T,
        "Spectrogram": _noise(rng, 513 if variant == "singing" else 1025, frames).T,
        "Pitch": rng.random(frames, np.float32),
        "Silence": rng.integers(0, 2, frames, np.uint8),
        "Token": np.array([TACOTRON_SYMBOLS.index(letter) for letter in text], np.int32),
        "Text": {"singing": tuple(syllables), "singing-mel": tuple(jamo)}.get(variant, text),
        "Duration": tuple(rng.multinomial(frames, [1 / notes] * notes).tolist()),
        "Note": (0, *rng.integers(50, 80, notes - 1).tolist()),
        "Dataset": dataset,
        "Speaker": f"{dataset}.P{speaker:03}",
        "Singer": f"S{speaker}",
        "Speaker_ID": speaker,
        "Singer_ID": speaker,
    }
    values["Signal"] = values["Audio"]
    if variant == "speaker-2024":
        values["Mel"] = values["Mel"].T.astype(np.float16)
    keys = {
        "tacotron": "Token Mel Text Dataset",
        "tacotron-speaker": "Mel Speaker",
        "tacotron-linear": "Mel Spectrogram",
        "multispeaker": "Audio Mel Pitch Speaker_ID Speaker Dataset Text",
        "vocoder": "Audio Mel Speaker_ID Speaker Dataset",
        "speaker-2020": "Mel Speaker Dataset",
        "speaker-2021": "Mel Speaker_ID Speaker Dataset",
        "speaker-2024": "Mel Speaker Dataset",
        "conversion": "Signal Mel Pitch Singer_ID Dataset",
        "singing": "Audio Spectrogram Duration Text Note Singer Dataset",
        "singing-mel": "Audio Mel Pitch Silence Duration Text Note Singer Dataset",
    }
    return {key: values[key] for key in keys[variant].split()}


def _pattern_path(variant, pattern, number):
    dataset, speaker = pattern.get("Dataset"), pattern.get("Speaker")
    if variant in ("vocoder", "speaker-2020"):
        return f"{dataset}/{speaker}.{number:05}.PICKLE"
    if variant in ("multispeaker", "speaker-2021", "speaker-2024"):
        return f"{dataset}/{speaker}/{speaker}.{number:05}.PICKLE"
    if variant.startswith("singing"):
        return f"NAMS/{number // 10:03}/NAMS.S_{number // 10:03}.P_{number:05}.pickle"
    return f"{dataset or 'CLIP'}.{number:05}.PICKLE"


def _metadata(variant, stored):
    rate, hop = PATTERN_VARIANTS[variant]

    def each(key, measure=lambda value: value):
        return {name: measure(pattern[key]) for name, pattern in stored.items()}

    def by_speaker(key=lambda pattern: pattern["Speaker"]):
        groups = {}
        for name, pattern in stored.items():
            groups.setdefault(key(pattern), []).append(name)
        return groups

    keys = next(iter(stored.values())).keys()
    index = {"Sample_Rate": rate, "File_List": list(stored)}
    if variant == "conversion":
        return index | {
            "Confidence_Threshold": 0.6,
            "Gaussian_Smoothing_Sigma": 0.0,
            "Keyword_Index_Dict": {f"S{i}": i for i in each("Singer_ID").values()},
            "Sig_Length_Dict": each("Signal", len),
            "Pitch_Length_Dict": each("Pitch", len),
            "Singer_Index_Dict": each("Singer_ID"),
            "Dataset_Dict": each("Dataset"),
        }
    if variant.startswith("tacotron"):
        index |= {"Spectrogram_Dim": 1025, "Frame_Shift": 12.5, "Frame_Length": 50}
    elif variant in ("speaker-2021", "speaker-2024", "singing"):
        index |= {"N_FFT": 1024, "Frame_Shift": hop, "Frame_Length": 4 * hop}
    else:
        index |= {"Spectrogram_Dim": 1025, "Frame_Shift": hop, "Frame_Length": 4 * hop}
        index["Max_Abs_Mel"] = 4
    if "Mel" in keys:
        time = 1 if variant == "speaker-2024" else 0
        index |= {"Mel_Dim": 80, "Mel_Length_Dict": each("Mel", lambda mel: mel.shape[time])}
    if "Audio" in keys:
        index["Audio_Length_Dict"] = each("Audio", len)
    if variant.startswith("singing"):
        index["Music_Length_Dict"] = each("Note", len)
    else:
        tables = keys & {"Dataset", "Speaker", "Speaker_ID"}
        index |= {f"{key}_Dict": each(key) for key in sorted(tables)}
    match variant:
        case "tacotron":
            index["Token_Index_Dict"] = {symbol: i for i, symbol in enumerate(TACOTRON_SYMBOLS)}
            index["Token_Length_Dict"] = each("Token", len)
        case "tacotron-speaker":
            del index["File_List"]
            index["Speaker_File_List_Dict"] = groups = by_speaker()
            for name in (name for group in groups.values() for name in group):
                stored[name] = stored.pop(name)
        case "multispeaker":
            index["Pitch_Length_Dict"] = each("Pitch", len)
            index["Text_Length_Dict"] = each("Text", len)
            index["File_List_by_Speaker_Dict"] = by_speaker()
        case "speaker-2020":
            index["File_List_by_Speaker_Dict"] = by_speaker(lambda p: (p["Dataset"], p["Speaker"]))
        case "speaker-2021" | "speaker-2024":
            index |= {"File_List_by_Speaker_Dict": by_speaker(), "Text_Length_Dict": {}}
        case "singing":
            index["Spectrogram_Length_Dict"] = each("Spectrogram", len)
        case "singing-mel":
            index |= {"Mel_F_Min": 0, "Mel_F_Max": 22050}
    return index
