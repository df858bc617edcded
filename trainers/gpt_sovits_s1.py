"""GPT-SoVITS's first stage, s1_train.py, under Lightning."""

import os
from pathlib import Path

import numpy as np
import torch
import yaml

from trainers.shared import Check, edit

SCRIPT = "GPT_SoVITS/s1_train.py"
EXPERIMENT = Path("logs/my-voice")
PHONES = ["AA1", "B", "IY0", "K", "n", "i3", "h", "ao3", ",", "["]
# Both loaders repeat these ten clips ten times, which gives buckets of 40 and 60 rows.
TOKEN_COUNTS = [30, 35, 40, 49, 50, 55, 60, 65, 70, 75]
# The trainer steps its optimizer at the fifth batch, and saves no gradients in checkpoints.
STEPS = 5


class FirstStage(Check):
    name = "gpt-sovits-s1"
    checkout = "GPT-SoVITS"
    page = "gpt-sovits-s1.md"
    other_headings = ("Checking the data",)
    python_path = (".", "GPT_SoVITS")
    wrong_setting = ('"phoneme_ids": {', '"bert_feature": {"masks": {}}, "phoneme_ids": {')

    # The documented steps

    def follow_docs(self, folder, page):
        loader, fit = page.blocks("python", "Changes to the code")
        with edit(folder / SCRIPT) as source:
            source.after_imports("import feeder")
            source.assignment("data_module").replace(loader)
            source.call("trainer.fit").replace(fit)

    # Only for the check

    def write_corpus(self, folder):
        """Every second clip has BERT features. The last has too few phones, so it is left out."""
        experiment = folder / EXPERIMENT
        (experiment / "3-bert").mkdir(parents=True)
        phone_lines, token_lines = [], ["item_name\tsemantic_audio\n"]
        for number, count in enumerate([*TOKEN_COUNTS, 400]):
            name, generator = f"{number}.wav", np.random.default_rng(number)
            phones = generator.choice(PHONES, 8 + number)
            phone_lines.append(f"{name}\t{' '.join(phones)}\tNone\twords\n")
            tokens = generator.integers(1024, size=count)
            token_lines.append(f"{name}\t{' '.join(map(str, tokens))}\n")
            if number % 2:
                features = torch.from_numpy(generator.normal(size=(len(phones), 1024))).half()
                torch.save(features.T, experiment / "3-bert" / f"{name}.pt")
        (experiment / "2-name2text.txt").write_text("".join(phone_lines))
        (experiment / "6-name2semantic.tsv").write_text("".join(token_lines))

    def adapt(self, folder):
        with edit(folder / SCRIPT) as source:
            source.prepend(
                "import os\n"
                "from trainers.shared import shims\n"
                # The checkpoint holds a Path, and this check has written it.
                "os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'\n"
                "shims.use_cpu()"
            )
            source.after_imports(
                "from trainers import gpt_sovits_s1\nTrainer = gpt_sovits_s1.cpu_trainer"
            )
        with edit(folder / "GPT_SoVITS/AR/models/t2s_lightning_module.py") as source:
            source.after_imports("from trainers.shared import recording")
            training = source.definition("training_step")
            training.prepend(
                f"step = {STEPS} * self.current_epoch + batch_idx\nrecording.begin_step(step)"
            )
            # A new model's loss hardly depends on the BERT features, but this gradient does.
            training.call("manual_backward").insert_after(
                "recording.record('train', self.current_epoch, step,"
                " batch['semantic_ids_len'].tolist(), loss=loss, accuracy=acc,"
                " bert_gradient=self.model.bert_proj.weight.grad.norm())"
            )

    def replay(self, folder):
        with edit(folder / "GPT_SoVITS/AR/data/bucket_sampler.py") as source:
            # Without a GPU, the sampler ignores the ranks.
            source.after_imports("from trainers.shared import shims\ntorch = shims.TorchWithGpus()")
        with edit(folder / "GPT_SoVITS/AR/data/data_module.py") as source:
            source.after_imports("from trainers.shared import recording")
            # Its batches hold no names, so a clip is known by its number of tokens.
            source.assignment("self._train_dataset").insert_after(
                "recording.replay('train', self._train_dataset,"
                " [len(tokens) for tokens, _ in self._train_dataset.semantic_phoneme])"
            )

    def command(self, run):
        config = yaml.safe_load((run.folder / "GPT_SoVITS/configs/s1longer-v2.yaml").read_text())
        config |= {
            "output_dir": str(run.output),
            "train_semantic_path": str(EXPERIMENT / "6-name2semantic.tsv"),
            "train_phoneme_path": str(EXPERIMENT / "2-name2text.txt"),
        }
        config["train"] |= {
            "epochs": 3,
            "batch_size": 100 // STEPS // run.ranks,
            "precision": "32",
            "if_save_latest": True,
            "if_save_every_weights": False,
            "half_weights_save_dir": "",
            "exp_name": "check",
        }
        config["model"] |= {"embedding_dim": 16, "hidden_dim": 16, "head": 2, "n_layer": 1}
        (run.folder / "tiny.yaml").write_text(yaml.safe_dump(config))
        return [SCRIPT, "--config_file=tiny.yaml"]

    def stop_and_resume_steps(self, ranks):
        return STEPS + 2, STEPS  # The trainer saves only between epochs.


CHECKS = [FirstStage()]


def cpu_trainer(**options):
    """Runs inside the trainer. It gives each rank a CPU process, as the script gives each a GPU."""
    from pytorch_lightning import Trainer

    return Trainer(**options | {"devices": int(os.environ["CHECK_RANKS"]), "strategy": "ddp"})
