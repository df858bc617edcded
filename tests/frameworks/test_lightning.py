"""Training and resuming with Lightning."""

from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader

from feeder import Batch, Loader
from feeder.lightning import ElasticResume, _lightning_package
from tests.support.batches import real_ids
from tests.support.corpora import clip_id
from tests.support.fake_cuda import install_fake_cuda, needs_gpu

EVERY_ID = [clip_id(number) for number in range(60)]
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_the_example_resumes_on_the_same_more_and_fewer_devices(tmp_path, accumulating, train):
    def example(name, devices, *checkpoint):
        arguments = accumulating, tmp_path / name, devices, *(tmp_path / c for c in checkpoint)
        return train("docs/examples/with_lightning.py", *arguments)

    def weights(name):
        return torch.load(tmp_path / name / "epoch=1-step=8.ckpt")["state_dict"]["layer.weight"]

    unbroken = example("unbroken", 2)
    assert [unbroken.ids(0), unbroken.ids(1)] == [EVERY_ID] * 2
    resumed = example("resumed", 2, "unbroken/epoch=0-step=3.ckpt")
    assert resumed.ranks == [batches[6:] for batches in unbroken.ranks]
    assert torch.equal(weights("resumed"), weights("unbroken"))

    for devices in (1, 3):
        resized = example(f"on{devices}", devices, "unbroken/epoch=0-step=3.ckpt")
        assert sorted(unbroken.ids(0, range(6)) + resized.ids(0)) == resized.ids(1) == EVERY_ID


class Recorder(lightning.LightningModule):
    """A tiny model that records the batches it is trained on, and when it is validated."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, self.trainer.is_last_batch, batch))
        return self.layer.weight.sum()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(address, batch_size, callbacks, checkpoint=None, validate=False, wrap=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks)}
    options = quiet | {"max_epochs": 3, "num_sanity_val_steps": 0} | options
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options)
    with Loader(address, batch_size=batch_size) as loader, Loader(address, "dev") as dev:
        given = wrap(loader) if wrap else loader
        trainer.fit(model := Recorder(), given, dev if validate else None, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("every_n_train_steps", [1, None], ids=["by step", "by epoch"])
@pytest.mark.parametrize("batch_size", [6, 15, 30])
def test_every_checkpoint_resumes_under_any_layout(
    tmp_path, daemon, caplog, batch_size, every_n_train_steps, validate
):
    saving = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=every_n_train_steps, save_top_k=-1
    )
    first = fit(daemon.address, 15, [saving], validate=validate, max_epochs=2).seen
    for steps in range(1, 9) if every_n_train_steps else (4, 8):
        checkpoint = tmp_path / f"step={steps}.ckpt"
        resumed = fit(daemon.address, batch_size, [ElasticResume()], checkpoint, validate)
        seen = first[:steps] + resumed.seen
        for epoch in range(3):
            own = [(is_last, batch) for e, is_last, batch in seen if e == batch.epoch == epoch]
            assert sorted(real_ids(batch for _, batch in own)) == EVERY_ID
            assert [is_last for is_last, _ in own] == [False] * (len(own) - 1) + [True]
        assert set(resumed.validated) >= set(range(steps // 4, 3) if validate else ())
    assert "discards" not in caplog.text


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("every_n_train_steps", [1, None], ids=["by step", "by epoch"])
def test_epochs_that_are_limited_resume_exactly_and_without_a_warning(
    tmp_path, daemon, caplog, every_n_train_steps, validate
):
    def positions(seen):
        return [(epoch, batch.epoch, batch.step) for epoch, _, batch in seen]

    saving = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=every_n_train_steps, save_top_k=-1
    )
    options = {"validate": validate, "limit_train_batches": 2}
    unbroken = positions(fit(daemon.address, 15, [saving], **options).seen)
    assert unbroken == [(epoch, epoch, step) for epoch in range(3) for step in range(2)]
    for steps in (2, 3) if every_n_train_steps else (2,):
        resumed = fit(
            daemon.address, 15, [ElasticResume()], tmp_path / f"step={steps}.ckpt", **options
        )
        assert positions(resumed.seen) == unbroken[steps:]
    assert "discards" not in caplog.text


def test_without_the_callback_a_new_layout_loses_clips(tmp_path, daemon):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    first = fit(daemon.address, 6, [saving], max_epochs=1).seen[:3]
    resumed = fit(daemon.address, 15, [], tmp_path / "step=3.ckpt", max_epochs=1).seen
    assert len(real_ids(batch for _, _, batch in first + resumed)) < 60


def test_a_batch_survives_transfer_and_casting(daemon):
    _, _, batch = fit(daemon.address, 30, [], precision="bf16-true", max_epochs=1).seen[1]
    assert isinstance(batch, Batch)
    assert (batch["mel"].dtype, batch["tokens"].dtype) == (torch.bfloat16, torch.int64)
    assert (len(batch.ids), batch.step, batch.repeated.tolist()) == (30, 1, [False] * 30)


def test_a_loader_inside_a_dict_resumes_too(tmp_path, daemon):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"wrap": lambda loader: {"speech": loader}, "max_epochs": 1}
    first = fit(daemon.address, 6, [saving], **options).seen[:3]
    resumed = fit(daemon.address, 15, [ElasticResume()], tmp_path / "step=3.ckpt", **options).seen
    assert sorted(real_ids(batch["speech"] for _, _, batch in first + resumed)) == EVERY_ID


class FakeGpuStrategy(SingleDeviceStrategy):
    """Trains on the CPU, but chooses GPU 1 of a fake CUDA when Lightning chooses a real one."""

    def __init__(self, fake):
        super().__init__()
        self.fake = fake

    def setup_environment(self):
        self.fake.current_device = 1

    def batch_to_device(self, batch, *_, **__):
        self.fake.record("step", batch["mel"].gpu)
        return batch


@pytest.mark.parametrize("peeks", [False, True])
def test_batches_are_prefetched_to_the_gpu_that_lightning_chooses(daemon, monkeypatch, peeks):
    fake = install_fake_cuda(monkeypatch)
    options = {"logger": False, "enable_checkpointing": False, "callbacks": [ElasticResume()]}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=FakeGpuStrategy(fake), max_epochs=1, **options
    )
    with Loader(daemon.address) as loader, Loader(daemon.address, "dev") as dev:
        assert loader.info["speakers"]
        if peeks:
            assert next(iter(loader))["mel"].gpu == next(dev.largest())["mel"].gpu == 3
        trainer.fit(model := Recorder(), loader, {"dev": dev})
    assert sorted(real_ids(batch for _, _, batch in model.seen)) == EVERY_ID
    assert model.validated
    assert {call[2] for call in fake.calls if call[1] == "step"} == {1}
    assert {call[0] for call in fake.calls if call[1] == "copy"} == {"feeder-receiver"}


@pytest.mark.parametrize(
    ("trains_on", "loads_to", "warnings"),
    [("cuda", "cpu", 1), ("cuda", "meta", 0), ("cpu", None, 0)],
)
def test_a_loader_left_on_the_cpu_is_reported(daemon, caplog, trains_on, loads_to, warnings):
    with Loader(daemon.address, device=loads_to) as loader:
        loop = SimpleNamespace(_combined_loader=CombinedLoader(loader), restarting=False)
        strategy = SimpleNamespace(root_device=torch.device(trains_on))
        ElasticResume().on_train_start(SimpleNamespace(fit_loop=loop, strategy=strategy), None)
    assert caplog.text.count('device="auto"') == warnings


@needs_gpu
@pytest.mark.cuda
def test_lightning_gets_batches_that_are_on_its_gpu_already(daemon):
    class Checking(Recorder):
        """Looks at each batch before Lightning would move it."""

        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch["mel"].device == batch.repeated.device == self.device
            return batch

    options = {"logger": False, "enable_checkpointing": False, "callbacks": [ElasticResume()]}
    trainer = lightning.Trainer(devices=[torch.cuda.device_count() - 1], max_epochs=1, **options)
    with torch.cuda.device(0), Loader(daemon.address, device="auto") as loader:
        next(iter(loader))
        trainer.fit(model := Checking(), loader)
    assert sorted(real_ids(batch for _, _, batch in model.seen)) == EVERY_ID


@pytest.mark.parametrize(
    ("loaded", "installed", "expected"),
    [
        ([], ["lightning", "pytorch_lightning"], "lightning.pytorch"),
        ([], ["pytorch_lightning"], "pytorch_lightning"),
        (["pytorch_lightning"], ["lightning", "pytorch_lightning"], "pytorch_lightning"),
    ],
)
def test_the_callback_is_of_the_package_in_use(monkeypatch, loaded, installed, expected):
    monkeypatch.setattr("feeder.lightning.sys", SimpleNamespace(modules=loaded))
    monkeypatch.setattr("feeder.lightning.find_spec", installed.__contains__)
    assert _lightning_package() == expected
