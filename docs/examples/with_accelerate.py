"""Trains a small speaker classifier with Accelerate.

accelerate launch with_accelerate.py SOURCE FOLDER [CHECKPOINT]

SOURCE is a config file or a daemon's address. Checkpoints are saved in FOLDER. To resume, pass one
of them as CHECKPOINT.
"""

import sys

import torch
from accelerate import Accelerator

from feeder import Loader

EPOCHS = 2
ACCUMULATE = 2  # Set the stream's `step_multiple` to the same value.

source, folder, *checkpoint = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATE)
torch.manual_seed(0)

# Do not pass the Loader to `prepare`. It already divides the data among the ranks.
with Loader(source, device=accelerator.device) as loader:
    model = torch.nn.Linear(80, len(loader.info["speakers"]))
    optimizer = torch.optim.Adam(model.parameters())
    # Do not pass the scheduler to `prepare` either, or it would step once for each process.
    updates = EPOCHS * len(loader) // ACCUMULATE
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(loader, scheduler)
    if checkpoint:
        accelerator.load_state(checkpoint[0])

    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                average = batch["mel"].sum(dim=2) / batch["mel_lengths"][:, None]
                loss = torch.nn.functional.cross_entropy(model(average), batch["speaker"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
                accelerator.save_state(f"{folder}/{epoch}-{batch.step}")
                accelerator.print(f"Learning rate {scheduler.get_last_lr()[0]:.6f}")
accelerator.end_training()
