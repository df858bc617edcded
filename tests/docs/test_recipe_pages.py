"""The config and code for each trainer in recipes.md and docs/trainers, on generated inputs."""

import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest

import feeder
from feeder._config.recipes import tomllib
from tests.support import toucan_models
from tests.support.batches import numpy_loader
from tests.support.corpora import make_corpus
from tests.support.docs import blocks, section
from tests.support.pattern_streams import write_tone
from tests.support.prepared import SOVITS_SYMBOLS, make_patterns, make_sovits, make_toucan
from tests.support.processes import Daemon
from tests.support.processes import feeder as command
from tests.support.tfrecords import clip, write_shards


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def examples(heading, language):
    """`heading` is one of recipes.md, or the file name of a page in docs/trainers."""
    if heading.endswith(".md"):
        return blocks(f"trainers/{heading}", language)
    return section("reference/recipes.md", heading, language)


def configure(heading, number=0):
    write("config.toml", text := examples(heading, "toml")[number])
    return tomllib.loads(text)


def serve(heading, number=0, skip=()):
    """The first batch of each stream in the section's config."""
    batches = {}
    names = [name for name in configure(heading, number)["streams"] if name not in skip]
    with Daemon("config.toml") as daemon:
        for name in names:
            with numpy_loader(daemon.address, name) as loader:
                batches[name] = next(iter(loader))
    return batches


def sizes(batches):
    return {name: len(batch.as_tuple()) for name, batch in batches.items()}


def run(heading, **names):
    """Runs the section's code among the trainer's own `names`, and returns them all."""
    (code,) = examples(heading, "python")
    names |= {"feeder": feeder, "itertools": itertools, "np": np}
    exec(code, names)
    return names


def test_gpt_sovits():
    make_sovits("logs/my-voice")
    write("text/symbols2.py", f"symbols = {SOVITS_SYMBOLS}")
    configure("gpt-sovits.md")
    hps = SimpleNamespace(train=SimpleNamespace(batch_size=2))
    torch = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: False))
    with run("gpt-sovits.md", hps=hps, rank=1, n_gpus=2, torch=torch)["train_loader"] as loader:
        loader.batch_sampler.set_epoch(1)
        ssl, *rest = next(iter(loader))
    assert (ssl.shape[1], len(rest)) == (768, 7)


def test_f5():
    rows = (line.split("|") for line in make_corpus(Path(), 6).read_text().splitlines())
    write("metadata.csv", "audio_file|text\n" + "".join(f"{a}|{text}\n" for a, _, text in rows))
    write("data/my-voice_pinyin/vocab.txt", "\n".join(" abcdefgh"))
    write("f5_text.py", examples("f5-tts.md", "python")[0])
    write("f5_tts/model/utils.py", "convert_char_to_pinyin = lambda texts: [*map(list, texts)]")
    assert sizes(serve("f5-tts.md")) == {"train": 4}


@pytest.mark.parametrize("number", [0, 1], ids=["one speaker", "several speakers"])
def test_matcha(number):
    for corpus in configure("matcha-tts.md", number)["corpora"].values():
        path = Path(corpus["path"])
        make_corpus(path.parent, 6, speakers="01").rename(path)
    write("matcha/text/symbols.py", "symbols = list('_abcdefgh')")
    write("matcha/text/cleaners.py", "def english_cleaners2(text): return text.lower()")
    methods, reads = examples("matcha-tts.md", "python")
    exec(methods, names := {"feeder": feeder})
    module = SimpleNamespace(hparams=SimpleNamespace(batch_size=6))
    for method in ("train_dataloader", "val_dataloader"):
        with names[method](module) as loader:
            (batch,) = loader
        spks, durations, plotted = (
            eval(line, {"batch": batch, "one_batch": batch}) for line in reads.splitlines()
        )
        assert durations is None
        assert plotted is spks
        assert set(spks.tolist()) == {0, 1} if number else spks is None


def test_whisper():
    make_corpus(Path("LJSpeech-1.1"), 2)
    assert serve("Whisper")["train"]["mel"].shape == (2, 80, 3000)


def test_tacotron():
    heading = "Tacotron (multi_speaker_tts)"
    make_patterns("Patterns", "tacotron", frames=(50, 90))
    assert sizes(serve(heading, skip=["inference"])) == {"train": 6, "pre": 6}
    paths = [write_tone(Path("voice.wav"), 16_000, 200, 1)]
    names = run(heading, placeholder_Dict=dict(enumerate("abcdef")), texts=["Go on."], paths=paths)
    with names["loader"], names["inference"]:
        assert (names["feed"]["a"], names["batch"].as_tuple()[0]) == (True, False)


def test_glow_tts():
    for part in ("Train", "Eval"):
        make_patterns(f"Patterns/{part}", "multispeaker", frames=(50, 90))
        Path(f"Patterns/{part}/Token.yaml").replace("Patterns/Token.yaml")
    write_tone(Path("a.wav"), 24_000, 200, 1)
    write("Inference_Text.txt", "one\tA cab.\t1.0\t0\ta.wav\ta.wav\ta.wav\n")
    assert sizes(serve("Glow_TTS")) == {"train": 7, "dev": 7, "prosody": 3, "inference": 11}


def test_ge2e():
    for part in ("Train", "Eval"):
        make_patterns(f"Patterns/{part}", "speaker-2021", 40, speakers=2)
    batches = serve("GE2E (Speaker_Embedding_Torch)")
    assert sizes(batches) == {"train": 1, "dev": 1, "check": 2, "inference": 2}


def test_tacosinger():
    for part in ("Train", "Eval"):
        make_patterns(f"Patterns/{part}", "singing")
    write("Inference_for_Training/a.txt", "Duration\tText\tNote\n10\t<X>\t0\n20\t달\t60\n")
    assert sizes(serve("TacoSinger")) == {"train": 6, "dev": 6, "inference": 8}


@pytest.fixture
def hifi_gan_lists():
    """Four training clips and two validation clips, listed as HiFi-GAN lists them."""
    lists = {"training": ["a", "b", "c", "d"], "validation": ["e", "f"]}
    Path("LJSpeech-1.1/wavs").mkdir(parents=True)
    Path("ft_dataset").mkdir()
    for part, names in lists.items():
        write(f"LJSpeech-1.1/{part}.txt", "".join(f"{name}|Go on.|Go on.\n" for name in names))
        for name in names:
            write_tone(Path(f"LJSpeech-1.1/wavs/{name}.wav"), 22_050, 200, 1)
            np.save(f"ft_dataset/{name}", np.zeros((80, 87), np.float32))
    return lists


def start_hifi_gan(checkpoint, epoch):
    """Runs the page's first three steps, and returns the trainer's names."""
    names = {"feeder": feeder, "h": SimpleNamespace(batch_size=2), "device": "cpu"}
    names |= {"state_dict_do": checkpoint, "epoch": epoch}
    exec("".join(examples("hifi-gan.md", "python")[:3]), names)
    return names


@pytest.mark.parametrize("mode", [0, 1], ids=["recordings", "fine-tuning"])
def test_hifi_gan_on_two_ranks(hifi_gan_lists, mode, monkeypatch):
    configure("hifi-gan.md", mode)
    monkeypatch.setenv("WORLD_SIZE", "2")
    trained = []
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        names = start_hifi_gan(None, 0)
        with names["train_loader"] as loader:
            ((mel, wav, ids, _),) = loader
        assert (mel.shape, wav.shape) == ((2, 80, 32), (2, 8192))
        trained += ids
    assert sorted(trained) == hifi_gan_lists["training"]
    with names["validation_loader"] as loader:
        assert [id for _, _, (id,), _ in loader] == hifi_gan_lists["validation"]


@pytest.mark.usefixtures("hifi_gan_lists")
def test_hifi_gan_resumes_and_fine_tunes_from_a_checkpoint():
    configure("hifi-gan.md")
    names = start_hifi_gan({"steps": 6}, 3)
    with names["train_loader"] as loader:
        batches = iter(loader)
        next(batches)
        checkpoint = eval(examples("hifi-gan.md", "python")[3], names)
        rest = [ids for _, _, ids, _ in batches]
    assert checkpoint["loader"]["epoch"] == 3
    with start_hifi_gan(checkpoint, 3)["train_loader"] as loader:
        assert [ids for _, _, ids, _ in loader] == rest
    configure("hifi-gan.md", 1)
    with start_hifi_gan(checkpoint, 3)["train_loader"] as loader:
        assert [bool(mel.any()) for mel, *_ in loader] == [False, False]


def test_parallel_wavegan():
    make_patterns("Pattern/Train", "vocoder")
    write_tone(Path("a.wav"), 16_000, 200, 1)
    write("Inference_Wav_for_Training.txt", "Label\tPath\none\ta.wav\n")
    Path("Mels").mkdir()
    np.save("Mels/a.npy", np.zeros((20, 80), np.float32))
    batches = serve("Parallel WaveGAN")
    assert sizes(batches) == {"train": 3, "dev": 5, "inference": 3}


def test_waveglow():
    for mode in ("train", "eval"):
        write_shards(Path("tfr_dir"), [[clip(0, 70), clip(1, 71)]], mode=mode)
    assert sizes(serve("WaveGlow")) == {"train": 2, "eval": 2}
    features, labels = next(run("WaveGlow")["batches"]())
    assert (features["wav"].shape, features["mel"].shape) == ((6, 16384, 1), (6, 64, 80))
    assert labels == {}


def test_singing_conversion():
    heading = "Singing conversion (PVCGAN)"
    song, *_ = songs = make_patterns("Pattern", "conversion", 3, frames=(710, 760))
    write("Inference_for_Training.txt", f"from\tPattern/{song}\tto\t1\t5\t45\n")
    Path("made").mkdir()
    assert sizes(serve(heading)) == {"train": 6, "dev": 6, "accumulation": 7, "inference": 7}

    def back_translate(mels, pitches, singers, noises):
        return singers.flip(0), mels[:, :, 2:-2].mT

    with (
        feeder.Loader("config.toml") as train,
        feeder.Loader("config.toml", "accumulation") as accumulation,
    ):
        assert train.info["clips"] == len(songs)
        run(heading, train=train, accumulation=accumulation, back_translate=back_translate)
        assert train.info["clips"] == 2 * len(songs)


def test_toucan_from_its_cache():
    make_toucan("Corpora/English")
    assert sizes(serve("IMS-Toucan")) == {"train": 10}


def test_toucan_from_recordings():
    (data := Path("data")).mkdir()
    toucan_models.make_recordings(data, a=(toucan_models.square(2), "ab ba", "eng"))
    write("data/paths-and-transcripts.txt", "a.wav|ab ba\n")
    shutil.copy(toucan_models.__file__, "mine.py")
    with Path("mine.py").open("a") as file:
        file.write(
            "Voice, Encoder, Decoder, Embedder, Aligner = voice, encode, decode, embed, align"
        )
    configure("IMS-Toucan", 1)
    prepared = command("prepare")
    assert prepared.returncode == 0, prepared.stderr
    assert sizes(serve("IMS-Toucan", 1)) == {"train": 10}


@pytest.mark.parametrize("heading", ["A packed language model", "Orpheus"])
def test_token_ids_in_parquet(heading):
    Path("tokens").mkdir()
    table = pyarrow.table({"input_ids": [[1, 2, 3], [4, 5]]})
    pyarrow.parquet.write_table(table, "tokens/train.parquet")
    labels = serve(heading)["train"]["labels"]
    assert {2, 3, 5} <= set(labels.ravel().tolist())


def test_zipvoice():
    write_tone(Path("a.wav"), 24_000, 200, 2)
    write("custom_train.tsv", "one\ta b\ta.wav\n")
    write("symbols.txt", "_\n \na\nb\n")
    names = run(
        "ZipVoice", batch=serve("ZipVoice")["train"], params=SimpleNamespace(feat_scale=0.1)
    )
    assert (names["tokens"], names["features"].shape) == ([[2, 1, 3]], (1, 188, 100))
