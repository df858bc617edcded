"""HiFi-GAN's train.py, from recordings and in its fine-tuning mode."""

import ast
import json
from pathlib import Path
from types import SimpleNamespace

import librosa
import numpy as np
import scipy.signal
import soundfile

from trainers.shared import Check, edit, recording, sentence, shims, write_clip

RATE, HOP, CROP = 22050, 256, 8192
WAVS = Path("LJSpeech-1.1/wavs")
# In samples. One training clip is shorter than a crop.
LENGTHS = {
    "training.txt": [6000, *range(12_001, 23_000, 1000)],
    "validation.txt": [9001, 10_500, 11_300],
}


class HifiGan(Check):
    name = checkout = "hifi-gan"
    page = "hifi-gan.md"
    other_headings = ("Fine-tuning",)
    wrong_setting = ("peak = 0.95", "peak = 0.9")
    config_heading = None
    fine_tuning = False

    # The documented steps

    def follow_docs(self, folder, page):
        (config,) = page.blocks("toml", self.config_heading)
        training, validation, set_epoch, saved = page.blocks("python", "Changes to train.py")
        (folder / "config.toml").write_text(config)
        with edit(folder / "train.py") as source:
            source.after_imports("import feeder")
            train = source.definition("train")
            for name in ("trainset", "train_sampler", "validset"):
                train.assignment(name).remove()
            train.assignment("train_loader").replace(training)
            train.assignment("validation_loader").replace(validation)
            train.call("set_epoch").enclosing(ast.If).replace(set_epoch)
            train.dict_with("steps").add_entries(saved)

    # Only for the check

    def write_corpus(self, folder):
        number = 0
        for name, lengths in LENGTHS.items():
            lines = []
            for length in lengths:
                number += 1
                write_clip(folder / WAVS / f"LJ001-{number:04}.wav", number, length, RATE)
                lines.append(f"LJ001-{number:04}|{sentence(number)}|{sentence(number)}\n")
            (folder / WAVS.parent / name).write_text("".join(lines))

    def adapt(self, folder):
        with edit(folder / "models.py") as models:
            shims.narrow_discriminators(models)
        with edit(folder / "train.py") as source:
            source.prepend(
                "from trainers import hifi_gan\n"
                "from trainers.shared import recording, shims\n"
                "shims.use_cpu()\n"
                "shims.allow_old_calls()"
            )
            source.after_imports("torch = shims.TorchWithGpus()")
            train = source.definition("train")
            train.prepend("recording.seed(0)")  # The trainer seeds only its first process.
            for _ in range(2):  # Its plots take longer than its steps.
                train.call("add_figure", 0).remove()
            loop = train.loop_over("train_loader")
            loop.prepend("recording.begin_step(steps)")
            loop.call("optim_g.step").insert_after(
                "recording.record('train', epoch, steps, hifi_gan.stems(batch[2]),"
                " hifi_gan.crop_starts(batch), generator=loss_gen_all, mel=loss_mel,"
                " discriminator=loss_disc_all, rate=optim_g.param_groups[0]['lr'])"
            )
            loop.assignment("val_err_tot", -1).insert_after(
                "recording.record('validation', steps, steps, hifi_gan.stems(batch[2]),"
                " total=val_err_tot)"
            )

    def replay(self, folder):
        with edit(folder / "train.py") as source:
            source.assignment("trainset").insert_after("hifi_gan.replay_crops(trainset)")
            source.assignment("validset").insert_after(
                "recording.replay('validation', validset, hifi_gan.stems(validset.audio_files))"
            )

    def command(self, run):
        config = json.loads((run.folder / "config_v3.json").read_text())
        config |= {"batch_size": 4, "upsample_initial_channel": 16}
        (run.folder / "tiny.json").write_text(json.dumps(config))
        return [
            *("train.py", "--config=tiny.json", f"--checkpoint_path={run.output}"),
            *("--training_epochs=3", "--checkpoint_interval=4", "--validation_interval=7"),
            *["--fine_tuning=True"] * self.fine_tuning,
        ]

    def stop_and_resume_steps(self, ranks):
        return 6, 5  # An epoch has 3 steps, so the checkpoint after step 4 is inside the second.


class HifiGanFineTuning(HifiGan):
    name = "hifi-gan-fine-tuning"
    other_headings = (None,)
    wrong_setting = ('["train"]', '["train"]\ntransforms = [{ kind = "gain", peak = 0.95 }]')
    config_heading = "Fine-tuning"
    fine_tuning = True

    def write_corpus(self, folder):
        """Add mels that are near the recordings' own, as those of an acoustic model are."""
        super().write_corpus(folder)
        (folder / "ft_dataset").mkdir()
        for number, path in enumerate(sorted((folder / WAVS).iterdir())):
            audio, _ = soundfile.read(path)
            mel = librosa.feature.melspectrogram(y=audio, sr=RATE, hop_length=HOP, n_mels=80)
            mel = np.log(mel[:, : len(audio) // HOP] + 1e-5).astype(np.float32) / 2
            np.save(folder / "ft_dataset" / path.stem, mel[None] if number % 2 else mel)


CHECKS = [HifiGan(), HifiGanFineTuning()]


# These run inside the trainer.


def stems(paths):
    return [Path(path).stem for path in paths]


def crop_starts(batch):
    """Find the sample at which each row's crop starts in its file, whatever its gain."""
    starts = []
    for crop, name in zip(batch[1].numpy(), stems(batch[2]), strict=True):
        audio, _ = soundfile.read(WAVS / f"{name}.wav")
        if len(audio) >= CROP:  # The trainer draws no start for a shorter clip.
            energy = scipy.signal.correlate(audio**2, np.ones(CROP), "valid")
            starts.append(
                int(np.argmax(scipy.signal.correlate(audio, crop, "valid") / energy**0.5))
            )
    return starts


def replay_crops(dataset):
    """Make the trainer's dataset draw the starts of Feeder's crops."""
    import meldataset

    def before_batch(record):
        starts = iter(record.details)
        unit = HOP if dataset.fine_tuning else 1
        meldataset.random = SimpleNamespace(randint=lambda *_: next(starts) // unit)

    recording.replay("train", dataset, stems(dataset.audio_files), before_batch)
