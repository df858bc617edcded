"""A Batch is a dict and a pytree, and keeps its attributes however a framework rebuilds it."""

import copy
import pickle
import sys
import weakref
from collections import OrderedDict
from functools import partial
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32, send_to_device, slice_tensors
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.utils import _cast_forward_inputs, _recursive_to
from torch.nn.parallel import DistributedDataParallel, scatter_gather
from torch.utils import _pytree as pytree
from torch.utils.data import default_convert
from torch.utils.data._utils.pin_memory import pin_memory

from feeder import Batch
from feeder._client.batch import BatchMetadata, _batches_by_name_id
from tests.support.processes import Process

META = torch.device("meta")


def make_batch(step=7, names=("mel", "mel_lengths", "text")):
    """A batch of five rows, of which the last is filler. Every value tells its step and row."""
    rows, ids = torch.arange(5), [f"{step}-{row}" for row in range(5)]
    values = (rows[:, None].repeat(1, 3).float() + step, rows, [f"text {id}" for id in ids])
    metadata = BatchMetadata(ids, 2, step, rows == 4, (names[1], names[0]))
    return Batch(dict(zip(names, values, strict=True)), metadata)


def assert_attributes(batch, step=7, rows=range(5)):
    assert type(batch) is Batch
    assert (batch.epoch, batch.step, batch.ids) == (2, step, [f"{step}-{row}" for row in rows])
    assert batch.repeated.is_meta or batch.repeated.tolist() == [row == 4 for row in rows]
    assert [value.ndim for value in batch.as_tuple()] == [1, 2]


def prepare_input(batch):
    from transformers import Trainer

    trainer = SimpleNamespace(args=SimpleNamespace(device=META), is_deepspeed_enabled=False)
    trainer._prepare_input = lambda data: Trainer._prepare_input(trainer, data)
    return trainer._prepare_input(batch)


MOVES = {
    "to": lambda batch: batch.to(META),
    "DDP": lambda batch: _recursive_to((batch,), META, False)[0][0],
    "tree_map": lambda batch: pytree.tree_map_only(torch.Tensor, lambda t: t.to(META), batch),
    "Lightning": lambda batch: move_data_to_device([batch], META)[0],
    "Accelerate": lambda batch: send_to_device([batch], META)[0],
    "Transformers": prepare_input,
}
CASTS = {
    "FSDP": lambda batch: _cast_forward_inputs(torch.half, batch=batch)[1]["batch"],
    "Lightning": lambda batch: apply_to_collection(batch, torch.Tensor, torch.Tensor.half),
}
COPIES = {
    "copy()": lambda batch: batch.copy(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "union": lambda batch: batch | {},
    "mapping": lambda batch: type(batch)(dict(batch)),
    "pairs": lambda batch: type(batch)(pair for pair in batch.items()),
    "keywords": lambda batch: type(batch)(**batch),
    "default_convert": default_convert,
    "pin_memory": pin_memory,
    "convert_to_fp32": convert_to_fp32,
}


@pytest.mark.parametrize("move", MOVES)
def test_a_move_takes_along_the_attributes(move):
    moved = MOVES[move](make_batch())
    assert_attributes(moved)
    assert moved["mel"].device == moved.repeated.device == META
    assert moved["text"] == make_batch()["text"]


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_takes_along_the_attributes(cast):
    result = CASTS[cast](make_batch())
    assert_attributes(result)
    assert result["mel"].dtype == torch.half
    assert_attributes(Batch(dict(result)))


@pytest.mark.parametrize("names", [("mel", "mel_lengths", "text"), "xyz"])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_a_separate_batch_with_the_same_attributes(how, names, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # pinning needs a GPU
    batch, other = make_batch(7, names), make_batch(8, names)
    result = COPIES[how](batch)
    assert_attributes(result)
    assert_attributes(COPIES[how](other), step=8)
    assert torch.equal(result.pop(names[0]), batch[names[0]])
    assert [list(result), list(batch)] == [list(names[1:]), list(names)]
    assert Batch({names[0]: batch[names[0]]}).step is None


def test_it_behaves_as_a_dict():
    batch = make_batch()
    assert isinstance(batch, dict)
    assert (lambda mel, **rest: list(rest))(**batch) == ["mel_lengths", "text"]
    batch.update(weight=0.5, language="en", extra={"mask": torch.ones(5)})
    del batch["text"]
    assert (batch.get("text"), batch.pop("text", None)) == (None, None)
    with pytest.raises(KeyError, match=r"no 'text'\. Its fields are: mel, mel_lengths, weight"):
        batch["text"]
    assert repr(batch).startswith("Batch(epoch=2, step=7, mel=[5, 3], mel_lengths=[5], weight=0.5")
    moved = batch.to(META)
    assert (moved["language"], moved["extra"]["mask"].device) == ("en", META)
    assert_attributes(moved)
    moved.ids = ["other"]
    assert (moved.copy().ids, len(batch.ids)) == (["other"], 5)


def test_equality_ignores_the_order_and_the_attributes():
    batch = Batch({"a": 1, "b": 2}, BatchMetadata(["id"], 0, 0, None))
    for kind in (dict, OrderedDict, Batch, MappingProxyType):
        assert batch == kind({"b": 2, "a": 1})
        assert (batch != kind({"b": 2, "a": 1}), batch != kind({"a": 1})) == (False, True)
    with pytest.raises(TypeError, match="unhashable"):
        hash(batch)


def test_a_dropped_batch_is_freed_at_once():
    batch = make_batch()
    leaves, structure = pytree.tree_flatten(batch)
    reference, name_ids = weakref.ref(batch), [*map(id, batch)]
    del batch
    assert reference() is None
    assert not any(name_id in _batches_by_name_id for name_id in name_ids)
    assert_attributes(pytree.tree_unflatten(leaves, structure))


def test_a_name_that_python_shares_leads_to_no_batch():
    batch = make_batch(names=[f"unseen_{number}" for number in range(3)])
    assert Batch({sys.intern(name): value for name, value in batch.items()}).step is None


def test_all_batches_have_one_tree_structure():
    first, second = make_batch(7), make_batch(8)
    assert pytree.tree_structure(first) == pytree.tree_structure(second)
    paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(first)]
    assert paths[:3] == ["['mel']", "['mel_lengths']", "['text'][0]"]
    both = pytree.tree_map(lambda a, b: a + b, first, second)
    assert_attributes(both)
    assert both["mel"][0, 0] == 15
    structure = pytree.tree_structure(first)
    assert pytree.treespec_loads(pytree.treespec_dumps(structure)) == structure


@pytest.fixture
def scatter(monkeypatch):
    """DataParallel's scatter, with copies on the CPU in place of the copies on each GPU."""

    def split(devices, sizes, dim, tensor):
        return tuple(part.clone() for part in tensor.chunk(len(devices), dim))

    monkeypatch.setattr(scatter_gather.Scatter, "apply", split)
    return lambda batch, count: [a for (a,) in scatter_gather.scatter((batch,), range(count))]


def test_each_part_of_a_scatter_has_the_attributes_of_its_own_rows(scatter):
    batch = make_batch()
    for count, sizes in ((1, [5]), (2, [3, 2]), (4, [2, 2, 1]), (2, [3, 2])):
        parts = scatter(batch, count)
        assert [len(part.ids) for part in parts] == sizes
        for part in parts:
            assert_attributes(part, rows=part["mel_lengths"].tolist())
            assert part["text"] == [f"text {id}" for id in part.ids]
    batch["ragged"] = [torch.ones(1)] * 5
    assert [(part.ids, part.repeated) for part in scatter(batch, 2)] == [([], None)]


@pytest.mark.parametrize("how", ["rebuilt", "mapped"])
def test_a_batch_with_several_rows_for_each_clip_keeps_its_attributes(how):
    metadata = BatchMetadata(["a", "b"], 1, 7, torch.tensor([False, True]))
    batch = Batch({"windows": torch.ones(6, 4), "windows_lengths": torch.ones(6)}, metadata)
    if how == "rebuilt":
        cast = Batch({name: value.half() for name, value in batch.items()})
    else:
        cast = pytree.tree_map(torch.Tensor.half, batch)
    assert (cast.ids, cast.step, cast.repeated.tolist()) == (["a", "b"], 7, [False, True])


def test_a_slice_has_the_attributes_of_its_own_rows():
    batch = make_batch()
    assert_attributes(Batch({name: value[3:] for name, value in batch.items()}), rows=[3, 4])
    sliced = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor[::2], batch)
    assert_attributes(sliced, rows=[0, 2, 4])
    assert sliced["text"] == ["text 7-0", "text 7-2", "text 7-4"]
    del batch["text"]
    assert_attributes(slice_tensors(batch, slice(1, 3)), rows=[1, 2])
    arrays = Batch({name: value.numpy() for name, value in batch.items()})
    assert_attributes(Batch({name: value[4:] for name, value in arrays.items()}), rows=[4])
    assert_attributes(Batch({name: value.T for name, value in arrays.items()}))


@pytest.mark.parametrize("change", [lambda v: v[[4, 0]], lambda v: torch.cat([v, v])])
def test_rows_that_cannot_be_traced_get_no_ids(change):
    changed = pytree.tree_map_only(torch.Tensor, change, make_batch())
    assert (changed.ids, changed.repeated, changed.step) == ([], None, 7)


class Model(torch.nn.Linear):
    """A model that takes a whole batch, and keeps the one that reached it."""

    def forward(self, batch):
        self.seen = batch
        return super().forward(batch["mel"])[~batch.repeated].sum()


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [lambda m: m, partial(torch.compile, backend="eager")])
def test_a_step_under_ddp(process_group, wrap):
    parallel = DistributedDataParallel(model := Model(3, 1))
    parallel.device_ids = [0]  # as on a GPU, where DDP rebuilds its inputs
    wrapped = wrap(parallel)
    for step in range(3):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            wrapped(batch := make_batch(step)).backward()
        assert model.seen is not batch
        assert_attributes(model.seen, step)


def test_a_step_under_fsdp_with_mixed_precision(process_group):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(Model(3, 1), mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    model(make_batch()).backward()
    assert model.seen["mel"].dtype == torch.bfloat16
    assert_attributes(model.seen)


def read(batch):
    mel = (lambda mel, **_: mel)(**batch)
    return mel.sum(1) * ~batch.repeated + batch.as_tuple()[0] + batch.get("absent", 0)


def change(batch):
    batch = batch.copy().to("cpu")
    batch["mel"] = batch["mel"] * 2
    return batch


def change_in_place(batch):
    batch["twice"] = batch["mel"] * 2
    return batch


def map_tree(batch):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor * 2, batch)


@pytest.mark.parametrize("function", [read, change, change_in_place, map_tree])
def test_one_compiled_graph_serves_all_batches(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    batches = [make_batch(step) for step in range(3)]
    if function in (change, map_tree):  # these read the strings, which would be new constants
        for batch in batches:
            del batch["text"]
    for step, batch in enumerate(batches):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            result = compiled(batch)
        expected = function(batch.copy())
        if function is read:
            assert torch.equal(result, expected)
            continue
        for each in (result, result.copy(), Batch(dict(result)), prepare_input(result)):
            assert_attributes(each, step)
            assert list(each) == list(expected)
        assert torch.equal(result["mel"], expected["mel"])


def test_an_exported_model_takes_other_batches():
    class Sum(torch.nn.Module):
        """Adds two fields."""

        def forward(self, batch):
            return batch["mel"].sum(1) + batch["mel_lengths"]

    first, second = make_batch(7), make_batch(8)
    del first["text"], second["text"]
    assert torch.equal(torch.export.export(Sum(), (first,)).module()(second), Sum()(second))


def test_torch_is_not_imported_and_may_come_later():
    script = """
import sys, numpy, feeder
batch = feeder.Batch({"mel": numpy.ones((2, 3))})
feeder.Batch({name: value[:1] for name, value in batch.copy().items()})
assert "torch" not in sys.modules
from torch.utils._pytree import tree_leaves
assert tree_leaves(batch.copy())[0] is batch["mel"]
"""
    with Process([sys.executable, "-c", script]) as process:
        assert process.wait() == 0, process.log
