"""F5-TTS's train.py, with a budget of frames and with a fixed number of rows."""

import ast
import os
import runpy
import sys
from collections import Counter
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from feeder._dsp.resampling import resample
from trainers.shared import Check, CheckError, Run, edit, sentence, shims, write_clip

TRAINER, SCRIPT = "src/f5_tts/model/trainer.py", "src/f5_tts/train/train.py"
IMPORTS = "from trainers import f5\nfrom trainers.shared import recording"
DATA = Path("data/my-voice_pinyin")
RATES = (22050, 44100, 16000, 24000)
# Each clip has its own number of frames, by which the records know it. Both checks make 8 batches
# of them, which fills every update on two ranks.
SECONDS = np.geomspace(0.35, 1.6, 24)
FRAMES, MAX_SAMPLES = 300, 4
TINY = (
    *("model.arch.dim=32", "model.arch.depth=1", "model.arch.heads=2", "model.arch.text_dim=16"),
    *("model.arch.conv_layers=1", "optim.epochs=3", "optim.learning_rate=0.01"),
    *("optim.num_warmup_updates=2", "optim.grad_accumulation_steps=2"),
    *("ckpts.logger=null", "ckpts.last_per_updates=3", "ckpts.save_per_updates=5"),
)


class F5(Check):
    name = "f5-tts"
    checkout = "F5-TTS"
    page = "f5-tts.md"
    python_path = ("src",)
    wrong_setting = ('resampler = "torchaudio"', 'resampler = "soxr"')
    batch_type, batch_size = "frame", FRAMES

    # The documented steps

    def follow_docs(self, folder, page):
        (config,), (text_function,) = page.blocks("toml"), page.blocks("python")
        steps = page.blocks("python", "Changes to trainer.py")
        loader, total, prepare, position, symbols, save, load = steps
        (folder / "config.toml").write_text(config)
        (folder / "f5_text.py").write_text(text_function)
        with edit(folder / TRAINER) as source:
            source.after_imports("import feeder\nimport tomli")
            train = source.definition("train")
            train.call("DataLoader", 0).enclosing(ast.If).replace(loader)
            train.assignment("total_updates").replace(total)
            train.call("accelerator.prepare").replace(prepare)
            train.call("skip_first_batches").enclosing(ast.If).replace(position)
            train.assignment("infer_text").insert_before(symbols)
            source.definition("save_checkpoint").assignment("checkpoint").insert_after(save)
            source.definition("load_checkpoint").find(
                "last `del`", lambda node: isinstance(node, ast.Delete), -1
            ).insert_before(load)

    # Only for the check

    def write_corpus(self, folder):
        lines = ["audio_file|text\n"]
        for number, seconds in enumerate(SECONDS):
            path, rate = folder / "wavs" / f"{number}.wav", RATES[number % len(RATES)]
            write_clip(path, number, round(seconds * rate), rate)
            lines.append(f"{path}|{sentence(number)}{'你好' * (number % 3 == 0)}\n")
        (folder / "metadata.csv").write_text("".join(lines), encoding="utf-8")

    def adapt(self, folder):
        if (folder / "f5_text.py").exists():
            with edit(folder / "f5_text.py") as source:
                # The daemon needs one file of this package, and has no shims for the others.
                source.prepend(
                    "import sys, types\n"
                    "sys.modules['f5_tts.model'] = package = types.ModuleType('f5_tts.model')\n"
                    f"package.__path__ = [{str((folder / TRAINER).parent)!r}]"
                )
        with edit(folder / SCRIPT) as source:
            source.prepend(f"{IMPORTS}\nf5.add_shims()")
            source.definition("main").prepend("recording.seed(0)")
            source.call("main", -1).replace("f5.launch(main)")
        with edit(folder / TRAINER) as source:
            source.prepend(IMPORTS)
            train = source.definition("train")
            train.assignment("start_update").insert_after(
                "step = start_update * self.grad_accumulation_steps"
            )
            loop = train.loop_over("current_dataloader")
            loop.prepend(
                "recording.begin_step(step)\n"
                "rate, generated = self.optimizer.param_groups[0]['lr'], torch.zeros(1)"
            )
            loop.append(
                "recording.record('train', epoch, step, f5.checked_frames(self, batch), loss=loss,"
                " rate=rate, update=global_update, sample=generated.abs().mean())\n"
                "step += 1"
            )

    def replay(self, folder):
        with edit(folder / SCRIPT) as source:
            source.assignment("train_dataset").insert_after(
                "recording.replay('train', train_dataset,"
                " [item['mel_spec'].shape[1] for item in train_dataset])"
            )

    def command(self, run):
        return [
            *(SCRIPT, "--config-name=F5TTS_v1_Base.yaml", "datasets.name=my-voice", *TINY),
            f"datasets.batch_size_type={self.batch_type}",
            f"datasets.batch_size_per_gpu={self.batch_size}",
            f"datasets.max_samples={MAX_SAMPLES if self.batch_type == 'frame' else 2}",
            f"ckpts.save_dir={os.path.relpath(run.output, run.folder)}",
            f"hydra.run.dir={run.folder / 'logs'}",
        ]

    def stop_and_resume_steps(self, ranks):
        return 7, 6  # An epoch has 8 / ranks steps, so the checkpoint of update 3 is inside one.

    def more_checks(self, train, folder, work):
        yield compare_resamplers()
        stop, resume = self.stop_and_resume_steps(2)
        for before, after in ((2, 1), (1, 2)):
            output = work / f"from-{before}-to-{after}"
            stopped = train(Run(folder, output, before), stop_at=stop)
            resumed = train(Run(folder, output, after, resumes=True))
            kept = [each for records in stopped for each in records[:resume]]
            served = Counter(
                (each.loop, clip) for each in sum(resumed, kept) for clip in each.clips
            )
            if len(served) != 3 * len(SECONDS) or max(served.values()) > 1:
                raise CheckError(f"From {before} to {after} ranks, the epochs had {dict(served)}.")
            rates = [each.values["rate"] for each in resumed[0]]
            if rates[0] != stopped[0][resume].values["rate"] or not 0 <= rates[-1] <= rates[0] / 2:
                raise CheckError(f"From {before} to {after} ranks, the rates were {rates}.")
            yield f"Saved on {before} and resumed on {after}: each epoch had each clip once"


class F5Samples(F5):
    """`max_samples` is below the batch size here, and must have no effect."""

    name = "f5-tts-samples"
    batch_type, batch_size = "sample", 3

    def more_checks(self, train, folder, work):
        return ()


CHECKS = [F5(), F5Samples()]


def compare_resamplers():
    """Compare with torchaudio itself. The longest clips have lengths that it rounds down."""
    shims.use_plain_torchaudio()
    import torchaudio

    largest = 0.0
    for rate in (8000, 11025, 16000, 22050, 32000, 44100, 48000, 96000, 22051):
        to_rate = 24000 if rate % 5 == 0 else 800  # Its own table would take gigabytes.
        transform = torchaudio.transforms.Resample(rate, to_rate)
        for samples in (1, 2, 13, 1000, 441_034):
            audio = np.random.default_rng(samples).uniform(-1, 1, samples).astype(np.float32)
            expected = transform(torch.from_numpy(audio)).numpy()
            found = resample(audio, rate, to_rate, "torchaudio")
            if found.shape != expected.shape or not np.abs(found - expected).max() <= 1e-6:
                raise CheckError(f"{samples} samples at {rate} Hz differ from torchaudio's.")
            largest = max(largest, np.abs(found - expected).max())
    return f"Resampled noise is within {largest:.1e} of torchaudio's, and has the same lengths"


# These run inside the trainer.


def add_shims():
    """Besides the usual shims, leave out the logger and the vocoder, which need the network."""
    shims.use_cpu()
    shims.use_plain_torchaudio()
    import torchaudio

    sys.modules["wandb"] = module_from_spec(ModuleSpec("wandb", None))
    torchaudio.save = lambda *_: None
    sys.modules["f5_tts.infer.utils_infer"] = SimpleNamespace(
        load_vocoder=lambda **_: SimpleNamespace(decode=lambda mel: mel),
        nfe_step=2,
        cfg_strength=2.0,
        sway_sampling_coef=-1.0,
    )


def launch(main):
    """Prepare the data with the trainer's own script, and run `main` on each rank."""
    if not (DATA / "vocab.txt").exists():
        script = runpy.run_path("src/f5_tts/train/datasets/prepare_csv_wavs.py")
        script["prepare_and_save_set"]("metadata.csv", DATA)
    ranks = os.environ["CHECK_RANKS"]
    os.environ["ACCELERATE_USE_CPU"] = "true"

    def run_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        main()

    if ranks == "1":
        main()
    else:
        torch.multiprocessing.spawn(run_rank, nprocs=int(ranks))


def checked_frames(trainer, batch):
    """Return each row's number of frames, after checking the trainer's own limits."""
    frames = batch["mel_lengths"].tolist()
    # The trainer's budget does not count the frame that centring adds to each clip.
    too_large = sum(frames) - len(frames) > FRAMES or len(frames) > MAX_SAMPLES
    if trainer.batch_size_type == "frame" and too_large:
        raise CheckError(f"A batch with {frames} frames is over the budget.")
    return frames
