"""A small text-to-mel trainer that uses Feeder. Copy it as a starting point.

Pass the address of a running daemon, or a config file to start a private daemon:

python client.py [ADDRESS or CONFIG] [--checkpoint run.pt]
torchrun --nproc-per-node 2 client.py [ADDRESS or CONFIG] [--checkpoint run.pt]
MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 mpiexec -n 2 python client.py [ADDRESS or CONFIG]
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.progress import Progress
from torch import Tensor, nn

from feeder import Batch, FeederError, Loader

# MPI launchers set these variables instead of RANK, WORLD_SIZE and LOCAL_RANK. The first row is
# for Open MPI, and the second row is for MPICH and Intel MPI.
MPI_VARIABLES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
]


class TextToMel(nn.Module):
    """Repeats each token for an equal number of frames, then predicts the mel spectrogram."""

    def __init__(self, info: dict[str, Any], width: int = 64) -> None:
        super().__init__()
        self.symbols = nn.Embedding(len(info["symbols"]), width)
        self.speakers = nn.Embedding(len(info["speakers"]), width)
        self.layers = nn.Sequential(
            nn.Conv1d(width, 2 * width, kernel_size=5, padding=2),
            nn.ReLU(),
            nn.Conv1d(2 * width, info["fields"]["mel"]["shape"][1], kernel_size=1),
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean absolute error over the frames that are not padding."""
        mel, lengths = batch["mel"], batch["mel_lengths"][:, None]
        frames = torch.arange(mel.shape[2], device=mel.device)
        positions = frames.minimum(lengths - 1) * batch["tokens_lengths"][:, None] // lengths
        hidden = self.symbols(batch["tokens"].gather(1, positions))
        hidden = hidden + self.speakers(batch["speaker"])[:, None]
        errors: Tensor = (self.layers(hidden.transpose(1, 2)) - mel).abs().mean(dim=1)
        return errors[frames < lengths].mean()


def train(loader: Loader, device: torch.device, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = TextToMel(loader.info).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    stateful: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location="cpu").items():
            stateful[name].load_state_dict(state)

    network: nn.Module = model
    if dist.is_initialized():
        # `find_unused_parameters` also stops DDP from changing the order in which it sums the
        # gradients, so a resumed run gets exactly the same weights as an uninterrupted run.
        network = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    is_main = not dist.is_initialized() or dist.get_rank() == 0

    if loader.epoch >= options.epochs:
        if is_main:
            print(f"{loader.epoch} epochs are done already. Raise --epochs to go on.")
        return

    # After a checkpoint is loaded, the Loader continues at the saved epoch and step.
    with Progress(disable=not is_main, transient=True) as bars:
        for epoch in range(loader.epoch, options.epochs):
            bar = bars.add_task(f"Epoch {epoch + 1}", total=len(loader))
            losses = []
            for batch in loader:
                loss = network(batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
                bars.update(bar, completed=batch.step + 1)
                if is_main and len(losses) % options.checkpoint_every == 0:
                    save_checkpoint(stateful, options.checkpoint)
            bars.remove_task(bar)
            if is_main and losses:
                save_checkpoint(stateful, options.checkpoint)
                print(
                    f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}, "
                    f"{loader.stats()['waited_seconds']:.3f} s spent waiting for data so far"
                )
    if is_main:
        print(loader.stats()["verdict"])


def save_checkpoint(stateful: dict[str, Any], path: Path | None) -> None:
    if path:
        # Write a temporary file first, so that a crash cannot leave half a checkpoint.
        torch.save({name: part.state_dict() for name, part in stateful.items()}, f"{path}.part")
        Path(f"{path}.part").replace(path)


def read_mpi_environment() -> None:
    """Set torchrun's rank variables under MPI. You must set MASTER_ADDR and MASTER_PORT."""
    for names in MPI_VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if "RANK" not in os.environ and all(values) and values[1] != "1":
            os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), values, strict=True))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a small text-to-mel model.")
    parser.add_argument(
        "source", nargs="?", default="tcp://127.0.0.1:5555", help="a daemon address or config file"
    )
    parser.add_argument("--stream", default="train")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--checkpoint", type=Path, help="the file to save to and resume from")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--keys", help="a secret file from `feeder keygen`")
    options = parser.parse_args(arguments)

    read_mpi_environment()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        with Loader(
            options.source,
            options.stream,
            device=device,
            timeout=options.timeout,
            keys=options.keys,
        ) as loader:
            train(loader, device, options)
    except FeederError as error:
        sys.exit(f"Error: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
