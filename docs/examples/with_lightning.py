"""Trains a small speaker classifier with Lightning, on DEVICES GPUs or CPU processes.

python with_lightning.py SOURCE FOLDER DEVICES [CHECKPOINT]

SOURCE is a config file or a daemon's address. Checkpoints are saved in FOLDER. To resume, pass one
of them as CHECKPOINT.
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from feeder import Loader
from feeder.lightning import ElasticResume


class SpeakerClassifier(lightning.LightningModule):
    def __init__(self, speakers):
        super().__init__()
        self.layer = torch.nn.Linear(80, speakers)

    def training_step(self, batch):
        average = batch["mel"].sum(dim=2) / batch["mel_lengths"][:, None]
        return torch.nn.functional.cross_entropy(self.layer(average), batch["speaker"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    source, folder, devices, *checkpoint = sys.argv[1:]
    trainer = lightning.Trainer(
        devices=int(devices),
        max_epochs=2,
        accumulate_grad_batches=2,  # Set the stream's `step_multiple` to the same value.
        callbacks=[ElasticResume(), ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)],
        logger=False,
    )
    # With "auto", the Loader copies batches to the GPU that Lightning chooses for this rank.
    with Loader(source, device="auto") as loader:
        model = SpeakerClassifier(len(loader.info["speakers"]))
        trainer.fit(model, loader, ckpt_path=checkpoint[0] if checkpoint else None)
