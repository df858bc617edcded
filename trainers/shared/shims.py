"""Lets code that was written for GPUs and older libraries run here. It runs inside the trainer.

Nothing in this module is a step for users. Runs with Feeder and with the trainer's own loader get
the same shims.
"""

import functools
import importlib
import math
import os
import sys
from types import SimpleNamespace

import numpy as np
import soundfile
import torch
import torch.distributed
import torch.multiprocessing

import feeder


def use_cpu() -> None:
    """Send to the CPU and gloo what was meant for a GPU. Call it before the trainer's imports."""
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    _override(torch.nn.parallel.DistributedDataParallel, "__init__", device_ids=None)
    _override(feeder.Loader, "__init__", device="cpu")
    start_group = torch.distributed.init_process_group

    def init_process_group(*_, rank=None, world_size=None, **__):
        # The ranks meet in a file, since a TCP store would listen on every interface.
        start_group(
            "gloo",
            init_method=f"file://{os.environ['CHECK_RECORDS']}/rendezvous",
            rank=int(os.environ["RANK"]) if rank is None else rank,
            world_size=int(os.environ["WORLD_SIZE"]) if world_size is None else world_size,
        )

    def spawn(*arguments, **options):
        # Imports take most of a short run, so the ranks share them. Optimizers need this one.
        importlib.import_module("torch._dynamo")
        return torch.multiprocessing.start_processes(*arguments, **options, start_method="fork")

    torch.distributed.init_process_group = init_process_group
    torch.multiprocessing.spawn = spawn


class TorchWithGpus:
    """Takes the place of `torch` in one script, which then sees a GPU for each rank."""

    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: int(os.environ["CHECK_RANKS"]),
        set_device=lambda device: None,
        manual_seed=lambda seed: None,
        empty_cache=lambda: None,
    )

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def allow_old_calls() -> None:
    """Accept `torch.stft` without `return_complex`, and librosa's filters without keywords."""
    import librosa.filters

    new_stft, new_mel = torch.stft, librosa.filters.mel

    def stft(*arguments, return_complex=False, **options):
        spectrum = new_stft(*arguments, return_complex=True, **options)
        return spectrum if return_complex else torch.view_as_real(spectrum)

    @functools.cache  # Some trainers ask for the filters at every step.
    def mel(*arguments, **options):
        names = ("sr", "n_fft", "n_mels", "fmin", "fmax")
        return new_mel(**dict(zip(names, arguments, strict=False)), **options)

    torch.stft, librosa.filters.mel = stft, mel


def use_plain_torchaudio() -> None:
    """Import torchaudio without its compiled part, which needs CUDA, and read files with soundfile.

    Its resampler and its spectrograms are written in Python, and stay its own.
    """
    sys.modules["torchaudio._extension"] = SimpleNamespace(
        _IS_TORCHAUDIO_EXT_AVAILABLE=False, fail_if_no_align=lambda function: function
    )
    import torchaudio

    def load(path):
        samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        return torch.from_numpy(np.ascontiguousarray(samples.T)), sample_rate

    torchaudio.load = load


def narrow(convolution: type[torch.nn.Module]):
    """Make layers of at most 8 channels, for models whose sizes are not in their config."""

    def make(inputs, outputs, *arguments, groups=1, **options):
        inputs, outputs = min(inputs, 8), min(outputs, 8)
        groups = math.gcd(groups, inputs, outputs)
        return convolution(inputs, outputs, *arguments, groups=groups, **options)

    return make


def narrow_discriminators(models) -> None:
    """Shrink discriminators like HiFi-GAN's. `models` is their file, as `edit` gives it."""
    for name, layer in (("DiscriminatorP", "Conv2d"), ("DiscriminatorS", "Conv1d")):
        models.definition(name).definition("__init__").prepend(
            f"from trainers.shared import shims\n{layer} = shims.narrow(torch.nn.{layer})"
        )


def _override(owner: type, name: str, **values) -> None:
    """Replace these keyword arguments of a method, where a caller gives them."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def changed(*arguments, **options):
        return method(*arguments, **{key: values.get(key, own) for key, own in options.items()})

    setattr(owner, name, changed)
