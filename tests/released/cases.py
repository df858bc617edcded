"""The streams whose identities are pinned. Add groups; change none.

The streams of a group share one config and one daemon, and so their tables of symbols and speakers.
A stream named after a recipe sets only what that recipe requires, and its corpora.
"""

CORPORA = {
    "short": {"path": "short/list.txt"},
    "long": {"path": "long/list.txt"},
    "damaged": {"path": "damaged/list.txt"},
    "english": {"path": "english", "language": "en"},
    "german": {"path": "german", "language": "de"},
    "glow-list": {"path": "glow.txt", "format": "glow-list"},
    "matcha-list": {"path": "matcha.txt"},
    "vits-list": {"path": "matcha.txt", "format": "vits-list"},
    "sovits-s1": {"path": "sovits-s1/6-name2semantic.tsv"},
    "scores": {"path": "scores", "format": "scores"},
    "conversion-list": {"path": "conversion.txt"},
    "empty": {"path": "empty", "format": "arrays", "optional": True},
    "middles": {"path": "arrays", "start_sample": 512, "stop_sample": 8192, "speaker": "eve"},
}  # Any other name is a folder with default settings.


def recipe(name, *corpora, **settings):
    return {name: {"recipe": name, "corpora": list(corpora), **settings}}


def recipes(names, *corpora, **settings):
    return {name: recipe(name, *corpora, **settings)[name] for name in names.split()}


def stream(fields, *corpora, **settings):
    return {"corpora": list(corpora or ["short"]), "batch_size": 4, "fields": fields, **settings}


def function(name, *inputs, **settings):
    return {"kind": "function", "function": f"mine:{name}", "inputs": list(inputs), **settings}


def stored_from(*inputs):
    """A stored field whose key holds all that its inputs are made from."""
    return function("size", *inputs, arguments={"names": list(inputs)}, store=True)


def named(**functions):
    return {field: {"function": f"mine:{name}"} for field, name in functions.items()}


SYMBOLS = {"symbols": "symbols.json"}
LANGUAGE = {"language": {"ids": {"en": 12, "de": 1}}}
ALIGNER = {"durations": {"aligner": "mine:align"}}
CODEC = named(text="vectors", voice="voice", codes="encode", speaker_embedding="embed")
TOUCAN_AUDIO = {"text_function": "mine:letters"}
TOUCAN_FIELDS = LANGUAGE | ALIGNER | CODEC | named(decoded="decode")

AUDIO_RECIPES = {
    **recipes("tts vits vocoder vocoder-whole pwgan-whole", "short"),
    **recipe("f5", "short", **SYMBOLS),
    **recipe("matcha", "matcha-list", **SYMBOLS),
    **recipes("whisper ge2e-inference", "long"),
    **recipe("fastspeech", "long", fields=ALIGNER),
    **recipe("tacotron-inference", "long"),
    **recipes("toucan-audio toucan-audio-multi", "long", fields=TOUCAN_FIELDS, **TOUCAN_AUDIO),
    **recipe("toucan-audio-aligner", "long", fields=CODEC | named(ids="ids"), **TOUCAN_AUDIO),
}

PREPARED_RECIPES = {
    **recipes("sovits-v1 sovits-v2 sovits-v2pro sovits-v3 sovits-v3b", "sovits", **SYMBOLS),
    **recipes("sovits-v4 sovits-slice sovits-slice-dev", "sovits", **SYMBOLS),
    **recipe("tacotron", "tacotron"),
    **recipes("glow-tts glow-tts-prosody", "glow", **SYMBOLS),
    **recipe("glow-tts-inference", "glow-list", **SYMBOLS),
    **recipes("ge2e ge2e-check", "ge2e"),
    **recipe("singing", "singing"),
    **recipe("singing-inference", "scores"),
    **recipe("pwgan", "pwgan"),
    **recipe("pwgan-mels", "mels"),
    **recipes("waveglow waveglow-eval", "shards"),
    **recipe("singing-conversion", "conversion", "empty"),
    **recipes("singing-conversion-dev singing-conversion-accumulation", "conversion"),
    **recipe("singing-conversion-inference", "conversion-list"),
    **recipe("toucan", "english", fields=LANGUAGE),
    **recipe("toucan-multi", "english", "german", fields=LANGUAGE),
    **recipe("toucan-aligner", "english", fields=named(ids="ids")),
}

# The fields that a recipe does not store, but a user can. Their keys are pinned too.
STORABLE = {
    "tts": "mel",
    "vits": "spec wav",
    "vocoder": "mel mel_loss",
    "vocoder-whole": "mel wav mel_loss",
    "pwgan-whole": "mel uncut wav",
    "f5": "mel",
    "matcha": "y",
    "whisper": "mel",
    "ge2e-inference": "mel",
    "fastspeech": "mel",
    "tacotron-inference": "mel",
    "toucan-audio": "mel recording trimmed decoded speech_lengths",
    "sovits-v1": "spec wav",
    "sovits-v2": "spec wav",
    "sovits-v2pro": "spec wav",
    "sovits-v3": "spec mel wav",
    "sovits-v3b": "spec mel wav",
    "sovits-v4": "spec mel wav",
    "sovits-slice": "whole_spec whole_wav ssl spec wav reference",
    "sovits-slice-dev": "spec wav reference",
    "glow-tts-inference": "mel",
    "singing-conversion": "mixup wav pitch mixed_mel mel",
    "toucan-aligner": "ids",
}

MEL = {"kind": "mel"}
WAV = {"kind": "waveform", "sample_rate": 24_000}
TOKENS = {"kind": "tokens"}
SPEAKER = {"speaker": {"kind": "speaker"}}
FRAMES = {"mel": MEL | {"hidden": True}, **SPEAKER}
BUCKETS = {"buckets": [10, 40, 80], "bucket_by": "mel"}

SAMPLING = {
    "length": stream(SPEAKER, seed=5),
    "seconds": {
        "corpora": ["short"],
        "fields": SPEAKER,
        "batch_seconds": 2.5,
        "quadratic_seconds": 8,
        "max_batch_size": 5,
        "step_multiple": 2,
        "min_seconds": 0.35,
        "max_seconds": 0.65,
    },
    "random": stream(SPEAKER, sampler="random"),
    "unshuffled": stream(SPEAKER, shuffle=False),
    "drop-last": stream(SPEAKER, drop_last=True, batch_size=7),
    "sorted": stream(FRAMES, sampler="sorted", bucket_by="mel"),
    "by-speaker": stream(SPEAKER, sampler="speaker"),
    "even": stream(SPEAKER, sampler="even", balance="speaker", batch_size=6),
    "even-languages": stream(SPEAKER, sampler="even", balance="language", batch_size=5),
    "endless": stream(SPEAKER, sampler="endless", batch_size=7),
    "vits-sampler": stream(FRAMES, sampler="vits", **BUCKETS),
    "buckets": stream(FRAMES, **BUCKETS),
    "utterances": stream(SPEAKER, utterances=3, batch_size=6),
    "weights": stream(SPEAKER, "short", "long", weights={"short": 2, "long": 1}),
    "temperature": stream(SPEAKER, balance="language", temperature=2),
    "part-of-the-clips": stream(SPEAKER, repeat=0.3),
    "repeat-below": stream(SPEAKER, "long", repeat_below=20),
    "where": stream(SPEAKER, where={"language": "en", "label": ["1", "2"]}, exclude="exclude.txt"),
    "subset": stream(SPEAKER, max_speakers=2, max_per_speaker=4, seed=3),
    "train": stream(SPEAKER, split="train"),
    "dev": stream({"wav": WAV}, split="dev", crop_samples=1000),
}

SPEAKER_SPLIT = {
    f"{side}-speakers": stream(SPEAKER, split=side, speakers="speakers.json")
    for side in ("train", "dev")
}

# Settings at their default stay out of digests. So these set one of each block, to pin the order.
LAYOUT = {"pad_multiple": 4, "pad_extra": 1, "lengths_dtype": "int32", "max_length": 100_000}
FIXED_TRANSFORMS = [
    {"kind": "trim", "top_db": 20, "frame_length": 512, "hop_length": 128},
    {"kind": "gain", "peak": 0.5, "scale": 0.9, "db": -3},
    {"kind": "preemphasis", "coefficient": 0.9},
    {"kind": "speed", "factor": 1.25},
]
AUDIO = {"resampler": "ffmpeg", "transforms": FIXED_TRANSFORMS[1:3]}
SOURCE = {"array": "absent", "of": "source", "resampler": "ffmpeg", "store": True}
AVERAGED = {"per": "durations", "normalise": True, "of": "spec", "store": True}
MASKS = {"time": 3, "time_width": 9, "time_share": 0.5, "frequency": 1, "frequency_width": 30}

FIELDS = {
    "all-blocks": stream(
        {
            "text": TOKENS | LAYOUT | {"start": "<S>", "end": "<E>", "array": "absent"},
            "source": WAV | LAYOUT | AUDIO | {"channel_axis": True, "store": True},
            "wav": WAV | LAYOUT | SOURCE | {"sample_rate": 16_000},
            "spec": {"kind": "spectrogram", "n_fft": 2048} | LAYOUT | SOURCE,
            "mel": MEL | LAYOUT | SOURCE | {"n_mels": 20, "time_first": True},
            "windows": {"kind": "windows", "of": "spec", "count": 2, "frames": 8, "overlap": 2}
            | LAYOUT,
            "noise": {"kind": "noise", "width_of": "mel", "dtype": "float16"},
            "durations": {
                "kind": "durations",
                "aligner": "mine:align",
                "arguments": {"steps": 2},
                "tokens": "text",
                "zero": [" "],
                "score": "shifted",
                "outlier_deviations": 4,
                "outlier_min_clips": 500,
                "of": "spec",
            }
            | LAYOUT,
            "energy": {"kind": "energy"} | LAYOUT | AVERAGED,
            "pitch": {"kind": "pitch", "fmin": 90, "fill_unvoiced": False} | LAYOUT | AVERAGED,
            "sizes": stored_from("text", "wav", "mel", "windows", "energy", "pitch", "durations"),
            "position": {"kind": "position"},
            "number": {"kind": "column", "column": "label", "dtype": "int32", "channel_axis": True},
            "label": {"kind": "column"},
            **SPEAKER,
        },
        "long",
        sort_rows_by="text",
        order=["mel", True, "", "text_lengths"],
    ),
    "frame-values": stream(
        {
            "mel": MEL | {"store": True, "dtype": "bfloat16"},
            "pitch": {"kind": "pitch", "store": True},
            "energy": {"kind": "energy", "store": True, "ragged": True},
        },
        "long",
    ),
    "corpus-arrays": stream(
        {
            "mel": MEL | {"array": "mel", "sample_rate": 24_000},
            "wav": WAV | {"array": "audio"},
            "codes": {"kind": "array", "length_of": "mel", "sample_rate": 24_000, "hop_length": 256}
            | LAYOUT,
            "sizes": stored_from("mel", "wav", "codes"),
        },
        "arrays",
    ),
    "array-or-computed": stream(
        {"mel": MEL | {"array": "mel", "sample_rate": 24_000}, "sizes": stored_from("mel")},
        "arrays",
        "long",
    ),
    "token-arrays": stream(
        {"tokens": TOKENS | {"array": "tokens", "blanks": True}, "sizes": stored_from("tokens")},
        "tacotron",
        symbols="feeder.recipes._tacotron:SYMBOLS",
        text_function="feeder.recipes._tacotron:upper",
    ),
    "part-of-each-clip": stream({"wav": WAV | {"store": True}}, "middles"),
    "optional-corpus": stream({"mel": {"kind": "array"}}, "arrays", "empty"),
    "other-recording": stream({"wav": WAV | {"audio_column": "other"}}),
    "functions": stream(
        {
            "drawn": function("draw", arguments={"count": 2}),
            "fixed": function("draw", random=False, padded=False),
            "kept": function("draw", arguments={"count": 4}, store=True),
            "first": function("both", output="first"),
            "second": function("both", output="second", length_of="kept", store=True) | LAYOUT,
            "samples": function("samples", sample_rate=12_000, store=True),
            "wav": WAV | {"of": "samples", "store": True},
            "phones": TOKENS,
        },
        "long",
        batch_function="mine:stamp",
        text_function="mine:phones",
    ),
    "fixed-transforms": stream(
        {"wav": WAV | {"store": True}, "mel": MEL | {"store": True}},
        "long",
        transforms=FIXED_TRANSFORMS,
    ),
    "random-transforms": stream(
        {
            name: WAV | {"transforms": transforms}
            for name, transforms in {
                "gain": [{"kind": "gain", "db": [-12, 0]}],
                "noise": [{"kind": "noise", "snr_db": [0, 10]}],
                "speed": [{"kind": "speed"}],
                "sometimes": [{"kind": "preemphasis", "probability": 0.5}],
                "function": [
                    {"kind": "trim"},
                    {"kind": "function", "function": "mine:halve", "arguments": {"start": 7}},
                ],
            }.items()
        }
    ),
    "masks": stream({"mel": MEL | {"masks": {}}, "zeroed": MEL | {"masks": MASKS | {"value": 0}}}),
    "random-windows": stream(
        {"mel": MEL, "windows": {"kind": "windows", "position": "random", "count": 2}}, "long"
    ),
    "crop-samples": stream(
        {"wav": WAV, "mel": MEL | {"sample_rate": 24_000, "crop": "frames", "context": 1}},
        crop_samples=10_240,
        short_clips="pad",
    ),
    "crop-frames": stream({"mel": MEL}, crop_frames=[20, 36], short_clips="reflect"),
    "crop-resampled": stream(
        {"wav": WAV | {"sample_rate": 16_000}, "whole": WAV | {"crop": "none"}},
        crop_samples=6000,
        short_clips="skip",
        resample_crops=True,
    ),
}

# Some files of this corpus are deleted after the daemon has started.
UNREADABLE = {
    "substitutes": stream({"wav": WAV}, "damaged", batch_size=8),
    "substitutes-of-one-speaker": stream({"wav": WAV}, "damaged", utterances=2, batch_size=8),
}

# Each group's streams, and its `[split]`.
GROUPS = {
    "audio-recipes": (AUDIO_RECIPES, {}),
    "prepared-recipes": (PREPARED_RECIPES, {}),
    "sampling": (SAMPLING, {"dev_fraction": 0.25}),
    # No speaker falls to dev by its hash, so one is held out.
    "speaker-split": (SPEAKER_SPLIT, {"dev_fraction": 0.001, "by": "speaker"}),
    "fields": (FIELDS, {}),
    "unreadable": (UNREADABLE, {}),
}
