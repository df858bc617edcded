"""Matcha-TTS's train.py, under Lightning, for one speaker and for several."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from trainers.shared import Check, CheckError, edit, sentence, write_clip

DATA_MODULE = "matcha/data/text_mel_datamodule.py"
BASE_MODULE = "matcha/models/baselightningmodule.py"
TINY = [
    "model.spk_emb_dim=8",
    "model.encoder.encoder_params={n_channels:16,filter_channels:16,n_layers:1}",
    "model.encoder.encoder_params.filter_channels_dp=16",
    "model.decoder={channels:[16,16],attention_head_dim:8,num_mid_blocks:1}",
]


class Matcha(Check):
    name = "matcha"
    checkout = "Matcha-TTS"
    page = "matcha-tts.md"
    other_headings = ("Several speakers",)
    python_path = (".",)
    wrong_setting = ("mean = -5.536622", "mean = -5.5")
    config_heading = None
    data = "ljspeech"
    lists = ("data/LJSpeech-1.1/train.txt", "data/LJSpeech-1.1/val.txt")

    # The documented steps

    def follow_docs(self, folder, page):
        (config,) = page.blocks("toml", self.config_heading)
        methods, reads = page.blocks("python", "Changes to the code")
        (folder / "config.toml").write_text(config)
        with edit(folder / DATA_MODULE) as source:
            source.after_imports("import feeder")
            for method in ast.parse(methods).body:
                source.definition(method.name).replace(ast.unparse(method))
        with edit(folder / BASE_MODULE) as source:
            for line in ast.parse(reads).body:
                ReadWithGet(line.value).visit(source.node)

    # Only for the check

    def write_corpus(self, folder):
        for name, numbers in zip(self.lists, (range(12), range(12, 16)), strict=True):
            lines = []
            for number in numbers:
                path = f"data/wavs/{number}.wav"
                write_clip(folder / path, number, 14_000 + 450 * number, 22050)
                speaker = [str(7 * (number % 3))] * (self.data == "vctk")
                lines.append("|".join([path, *speaker, sentence(number)]) + "\n")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("".join(lines))

    def adapt(self, folder):
        build_alignment(folder)
        with edit(folder / "matcha/train.py") as source:
            source.prepend(
                "import os\n"
                "from trainers.shared import shims\n"
                # The checkpoint holds Hydra's config objects, and this check has written it.
                "os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'\n"
                "shims.use_cpu()\n"
                "shims.use_plain_torchaudio()"
            )
        with edit(folder / "matcha/utils/utils.py") as source:
            # Plots are slow, and need calls that NumPy and Matplotlib have dropped.
            source.definition("plot_tensor").prepend("return np.zeros((1, 1, 3), np.uint8)")
        with edit(folder / BASE_MODULE) as source:
            source.after_imports("from trainers.shared import recording")
            training = source.definition("training_step")
            training.prepend("recording.begin_step(self.global_step)")
            training.call("get_losses").insert_after(
                "recording.record('train', self.current_epoch, self.global_step,"
                " batch['filepaths'], **loss_dict)"
            )
            validation = source.definition("validation_step")
            validation.prepend("recording.seed(batch_idx)")
            validation.call("get_losses").insert_after(
                "recording.record('validation', self.global_step, self.global_step,"
                " batch['filepaths'], **loss_dict)"
            )

    def replay(self, folder):
        with edit(folder / DATA_MODULE) as source:
            source.after_imports("from trainers.shared import recording")
            for kind, name in (("train", "self.trainset"), ("validation", "self.validset")):
                source.assignment(name).insert_after(
                    f"recording.replay({kind!r}, {name},"
                    f" [row[0] for row in {name}.filepaths_and_text])"
                )

    def command(self, run):
        return [
            *("matcha/train.py", "run_name=check", "test=false", f"hydra.run.dir={run.output}"),
            *(f"data={self.data}", "data.batch_size=2", *TINY),
            *["trainer=ddp", "trainer.sync_batchnorm=false"] * (run.ranks > 1),
            *("trainer.accelerator=cpu", f"trainer.devices={run.ranks}", "trainer.precision=32"),
            "trainer.max_epochs=3",
            "callbacks.model_checkpoint={monitor:null,save_top_k:1,every_n_epochs:null,"
            "every_n_train_steps:4}",
            *[f"ckpt_path={run.output}/checkpoints/last.ckpt"] * run.resumes,
        ]

    def stop_and_resume_steps(self, ranks):
        return 5, 4  # An epoch has 6 steps on one rank and 3 on two, so step 4 is inside one.


class MatchaSpeakers(Matcha):
    name = "matcha-speakers"
    other_headings = (None,)
    wrong_setting = ("fields.y =", 'fields.spks = { kind = "speaker" }\nfields.y =')
    config_heading = "Several speakers"
    data = "vctk"
    lists = tuple(f"data/filelists/vctk_audio_sid_text_{p}_filelist.txt" for p in ("train", "val"))


CHECKS = [Matcha(), MatchaSpeakers()]


class ReadWithGet(ast.NodeTransformer):
    """Given the call `name.get(key)`, puts it wherever the code has `name[key]`."""

    def __init__(self, call):
        self._call = call
        self._old = ast.unparse(ast.Subscript(call.func.value, call.args[0]))

    def visit_Subscript(self, node):
        return self._call if ast.unparse(node) == self._old else self.generic_visit(node)


def build_alignment(folder):
    """Compile Matcha's Cython module, as installing it would. The copies share one build."""
    package = folder / "matcha/utils/monotonic_align"
    build = folder.with_name("alignment")
    if not build.exists():
        build.mkdir()
        shutil.copy(package / "core.pyx", build)
        result = subprocess.run(
            [Path(sys.executable).with_name("cythonize"), "--inplace", "--quiet", "core.pyx"],
            cwd=build,
            env=os.environ | {"CFLAGS": f"-O0 -w -I{np.get_include()}"},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise CheckError(f"Cannot compile Matcha's alignment module:\n{result.stderr}")
    for library in build.glob("core.*.so"):
        shutil.copy(library, package)
