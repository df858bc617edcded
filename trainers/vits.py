"""VITS's train.py and train_ms.py."""

import ast
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import soundfile

from trainers.shared import Check, edit, recording, sentence, shims, write_clip

RATE, HOP, WIDTH = 22050, 256, 16
BATCH_SIZE = 2
# Two buckets, of which the second needs filler. No two clips have the same number of frames.
TRAIN_FRAMES, VALIDATION_FRAMES = [*range(40, 48), 301, 302, 303], [50, 51]


class Vits(Check):
    name = "vits"
    checkout = "vits"
    page = "vits.md"
    other_headings = ("Several speakers", "Other data settings")
    wrong_setting = ('recipe = "vits-single"', 'recipe = "vits-single"\nfields.text.blanks = false')
    config_heading = None
    script = "train.py"
    model_config = "configs/ljs_base.json"

    # The documented steps

    def follow_docs(self, folder, page):
        (config,) = page.blocks("toml", self.config_heading)
        train_loader, eval_loader, save, load = page.blocks("python", "Changes to the code")
        (folder / "config.toml").write_text(config)
        with edit(folder / self.script) as source:
            source.after_imports("import feeder")
            run = source.definition("run")
            for name in ("train_dataset", "train_sampler", "collate_fn", "eval_dataset"):
                run.assignment(name).remove()
            run.assignment("train_loader").replace(train_loader)
            run.assignment("eval_loader").replace(eval_loader)
            source.call("save_checkpoint", 1).insert_after(save)
            run.call("load_checkpoint", 0).enclosing(ast.Try).node.orelse = ast.parse(load).body

    # Only for the check

    def write_corpus(self, folder):
        data = json.loads((folder / self.model_config).read_text())["data"]
        lists = {"training_files": TRAIN_FRAMES, "validation_files": VALIDATION_FRAMES}
        for setting, lengths in lists.items():
            lines = []
            for frames in lengths:
                path = f"DUMMY/{frames}.wav"
                write_clip(folder / path, frames, frames * HOP + frames % 50, RATE)
                speaker = [str(9 + 41 * (frames % 3))] * bool(data["n_speakers"])
                lines.append("|".join([path, *speaker, sentence(frames)]) + "\n")
            (folder / data[setting]).write_text("".join(lines))

    def adapt(self, folder):
        build_alignment(folder)
        with edit(folder / "models.py") as models:
            shims.narrow_discriminators(models)
        with edit(folder / "utils.py") as source:
            source.call("basicConfig").remove()  # It turns on every library's debug messages.
            for name in ("plot_spectrogram_to_numpy", "plot_alignment_to_numpy"):
                source.definition(name).prepend("return torch.zeros(1, 1, 3)")
        with edit(folder / self.script) as source:
            source.prepend(
                "import trainers.vits\n"
                "from trainers.shared import recording, shims\n"
                "shims.use_cpu()\n"
                "shims.allow_old_calls()"
            )
            source.after_imports("torch = shims.TorchWithGpus()")
            loop = source.definition("train_and_evaluate").loop_over("train_loader")
            loop.prepend("recording.begin_step(global_step)\nclips = y_lengths.tolist()")
            loop.call("scaler.update").insert_after(
                "recording.record('train', epoch, global_step, clips, generator=loss_gen_all,"
                " mel=loss_mel, kl=loss_kl, duration=loss_dur, discriminator=loss_disc_all)"
            )
            # The trainer has no validation loss. It only synthesises one clip.
            source.definition("evaluate").loop_over("eval_loader").prepend(
                "recording.record('validation', global_step, global_step, y_lengths.tolist(),"
                " text=x.sum(), spec=spec.sum(), wav=y.abs().sum())"
            )

    def replay(self, folder):
        with edit(folder / self.script) as source:
            source.assignment("train_sampler").insert_after(
                "trainers.vits.replay('train', train_dataset, train_sampler)"
            )
            source.assignment("eval_dataset").insert_after(
                "trainers.vits.replay('validation', eval_dataset)"
            )

    def command(self, run):
        config = json.loads((run.folder / self.model_config).read_text())
        config["train"] |= {
            "epochs": 2,
            "batch_size": BATCH_SIZE,
            "segment_size": 4 * HOP,
            "fp16_run": False,
            "eval_interval": 4,
        }
        config["model"] |= {f"{part}_channels": WIDTH for part in ("inter", "hidden", "filter")}
        config["model"] |= {
            "n_layers": 1,
            "upsample_initial_channel": 32,
            "resblock_kernel_sizes": [3],
        }
        (run.folder / "tiny.json").write_text(json.dumps(config))
        return [self.script, "--config=tiny.json", f"--model={run.output}"]

    def stop_and_resume_steps(self, ranks):
        # Step 4 is saved. It is inside the first epoch on one rank, and the second on two.
        return 5, 5


class VitsSpeakers(Vits):
    name = "vits-speakers"
    other_headings = (None, "Other data settings")
    wrong_setting = (
        'recipe = "vits-multi"',
        'recipe = "vits-multi"\nfields.sid = { kind = "speaker" }',
    )
    config_heading = "Several speakers"
    script = "train_ms.py"
    model_config = "configs/vctk_base.json"


CHECKS = [Vits(), VitsSpeakers()]


def replay(kind, dataset, sampler=None):
    """Runs inside the trainer. Its batches hold no names, so a clip is known by its length."""
    rows = getattr(dataset, "audiopaths_and_text", None) or dataset.audiopaths_sid_text
    clips = [soundfile.info(row[0]).frames for row in rows]

    def require_same_batch(record):
        """The recipe promises the sampler's own clips at every step, not only in every epoch."""
        own = [clips[index] for index in sampler.batches[record.step % len(sampler)]]
        if record.clips != sorted(own, reverse=True):
            raise ValueError(f"Step {record.step} had {record.clips}. VITS's sampler has {own}.")

    recording.replay(kind, dataset, clips, require_same_batch if sampler else None)


def build_alignment(folder):
    """Compile VITS's Cython module, as its README says. Both checks share one build."""
    build = folder.parents[1] / "vits-alignment"
    if not build.exists():
        build.mkdir()
        shutil.copy(folder / "monotonic_align/core.pyx", build)
        subprocess.run(
            [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "--quiet", "core.pyx"],
            cwd=build,
            env=os.environ | {"CFLAGS": f"-O0 -w -I{np.get_include()}"},
            capture_output=True,
            check=True,
        )
    shutil.copytree(build, folder / "monotonic_align/monotonic_align")
