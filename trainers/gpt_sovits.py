"""GPT-SoVITS's second stage, s2_train.py, with the model of v2."""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch

from trainers.shared import Check, edit, recording, shims, write_clip

SCRIPT = "GPT_SoVITS/s2_train.py"
EXPERIMENT = Path("logs/my-voice")
RATE, HOP, WIDTH = 32000, 640, 16
PHONES = ["AA1", "B", "IY0", "K", "n", "i3", "h", "ao3", ",", "."]


class SecondStage(Check):
    name = "gpt-sovits"
    checkout = "GPT-SoVITS"
    page = "gpt-sovits.md"
    programs = ("ffmpeg",)
    python_path = (".", "GPT_SoVITS")
    wrong_setting = ("[streams.train]", "[streams.train]\nfields.spec.power_offset = 1e-3")

    # The documented steps

    def follow_docs(self, folder, page):
        (config,), (loader,) = page.blocks("toml"), page.blocks("python")
        (folder / "config.toml").write_text(config)
        with edit(folder / SCRIPT) as source:
            source.after_imports("import feeder")
            run = source.definition("run")
            for name in ("train_dataset", "train_sampler", "collate_fn"):
                run.assignment(name).remove()
            run.assignment("train_loader").replace(loader)

    # Only for the check

    def write_corpus(self, folder):
        """Ten clips, which both loaders repeat ten times an epoch. No two have the same length."""
        experiment, lines = folder / EXPERIMENT, []
        (experiment / "4-cnhubert").mkdir(parents=True)
        for number in range(10):
            name, frames, generator = f"{number}.wav", 34 + number, np.random.default_rng(number)
            write_clip(experiment / "5-wav32k" / name, number, frames * HOP + 60 * number, RATE)
            # HuBERT gives one frame fewer than the spectrogram has for some lengths.
            features = generator.normal(size=(1, 768, frames - (number < 3)))
            torch.save(torch.from_numpy(features).half(), experiment / "4-cnhubert" / f"{name}.pt")
            lines.append(f"{name}\t{' '.join(generator.choice(PHONES, 4 + number))}\tNone\twords\n")
        (experiment / "2-name2text.txt").write_text("".join(lines))

    def adapt(self, folder):
        with edit(folder / "GPT_SoVITS/module/models.py") as models:
            shims.narrow_discriminators(models)
            # Users start from a trained codebook. The k-means for a new one fails on two ranks.
            models.after_imports(
                f"import functools\nMRTE = functools.partial(MRTE, {WIDTH}, {WIDTH}, {WIDTH})\n"
                "ResidualVectorQuantizer = functools.partial("
                "ResidualVectorQuantizer, kmeans_init=False)"
            )
        with edit(folder / "tools/my_utils.py") as source:
            # It starts ffmpeg for each row.
            source.append("import functools\nload_audio = functools.cache(load_audio)")
        with edit(folder / SCRIPT) as source:
            source.prepend(
                "import sys, importlib.machinery, importlib.util\n"
                "from trainers import gpt_sovits\n"
                "from trainers.shared import recording, shims\n"
                "shims.use_cpu()\n"
                # Only the web pages and the model of v3 use these.
                "for name in ('gradio', 'pandas', 'f5_tts.model'):\n"
                "    spec = importlib.machinery.ModuleSpec(name, None)\n"
                "    sys.modules[name] = importlib.util.module_from_spec(spec)\n"
                "sys.modules['f5_tts.model'].DiT = None"
            )
            source.after_imports("torch = shims.TorchWithGpus()")
            loop = source.definition("train_and_evaluate").loop_over("train_loader")
            loop.prepend("recording.begin_step(global_step)")
            loop.call("scaler.update").insert_after(
                "recording.record('train', epoch, global_step, y_lengths.tolist(),"
                " generator=loss_gen_all, mel=loss_mel, kl=loss_kl, discriminator=loss_disc_all)"
            )

    def replay(self, folder):
        with edit(folder / SCRIPT) as source:
            source.assignment("train_dataset").insert_after("gpt_sovits.replay(train_dataset)")

    def command(self, run):
        config = json.loads((run.folder / "GPT_SoVITS/configs/s2.json").read_text())
        config |= {"name": "check", "s2_ckpt_dir": str(run.output)}
        config["data"]["exp_dir"] = str(EXPERIMENT)
        config["train"] |= {
            "epochs": 2,
            "batch_size": 25,
            "segment_size": 4 * HOP,
            "fp16_run": False,
            # The trainer decays the rate twice when it resumes, with any loader.
            "lr_decay": 1.0,
            "gpu_numbers": "",
            "pretrained_s2G": "",
            "pretrained_s2D": "",
            "save_every_epoch": 1,
            "if_save_latest": 1,
            "if_save_every_weights": False,
        }
        config["model"] |= {
            f"{part}_channels": WIDTH for part in ("inter", "hidden", "filter", "gin")
        }
        config["model"] |= {
            "version": "v2",
            "n_layers": 2,
            "upsample_initial_channel": 32,
            "resblock_kernel_sizes": [3],
        }
        (run.folder / "tiny.json").write_text(json.dumps(config))
        checkpoints = run.folder / EXPERIMENT / "logs_s2_v2"
        checkpoints.unlink(missing_ok=True)
        checkpoints.symlink_to(run.output)
        return [SCRIPT, "--config=tiny.json"]

    def stop_and_resume_steps(self, ranks):
        steps = 4 // ranks  # of an epoch. The trainer saves only between epochs.
        return steps + 1, steps


CHECKS = [SecondStage()]


def replay(dataset):
    """Runs inside the trainer. Its batches hold no names, so a clip is known by its length."""
    files = [EXPERIMENT / "5-wav32k" / row[0] for row in dataset.audiopaths_sid_text]
    recording.replay("train", dataset, [soundfile.info(file).frames for file in files])
