"""The loaders for pickles and torch.save files, checked on files from the real writers."""

import io
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import zipfile
from collections import OrderedDict
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from feeder._codecs.array_refs import ArrayRef, read_values
from feeder._codecs.pickles import load_pickle
from feeder._codecs.torch_files import load_torch
from feeder._core.errors import DataError

PROTOCOLS = range(2, 6)
TORCH_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("pickles") / "stored.bin"


def comparable(value):
    """Make a value comparable with ==, whether it holds arrays, tensors or references."""
    if isinstance(value, ArrayRef):
        value = read_values(value)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="))
        return value.dtype.name, value.shape, native.tobytes()
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(comparable(each) for each in value)
    return repr(value.item() if isinstance(value, np.generic) else value)


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(["?", "u1", "<i2", ">i4", "<u8", "<f2", "<f4", ">f8"]))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    array = draw(hnp.arrays(dtype, shape))
    return array.transpose(draw(st.permutations(range(array.ndim))))


@st.composite
def tensors(draw):
    dtype = getattr(torch, draw(st.sampled_from(TORCH_DTYPES)))
    whole = torch.arange(120).reshape(4, 5, 6).to(dtype).requires_grad_(dtype.is_floating_point)
    cuts = tuple(draw(st.integers(0, 3) | st.builds(slice, *_CUT)) for _ in range(3))
    return whole.permute(draw(st.permutations(range(3))))[cuts]


_CUT = st.integers(0, 2), st.integers(2, 6), st.integers(1, 2)
_SCALARS = st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats() | st.text()


def nested(leaves):
    keys = st.text(max_size=3) | st.integers(0, 9) | st.tuples(st.text(max_size=1), st.none())
    return st.recursive(
        leaves | _SCALARS | st.integers(-9, 300).map(np.int16),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
        max_leaves=6,
    )


@seeded(60)
@given(st.tuples(arrays(), nested(arrays())), st.sampled_from(PROTOCOLS))
def test_pickles_come_back_as_written(file, value, protocol):
    value = [value, value[0]]
    file.write_bytes(pickle.dumps(value, protocol))
    assert comparable(load_pickle(file)) == comparable(value)


@seeded(60)
@given(st.tuples(tensors(), nested(tensors() | arrays())))
def test_torch_files_come_back_as_written(file, value):
    torch.save(value, file)
    assert comparable(load_torch(file)) == comparable(value)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_numpy_1_and_2_module_names_and_shared_one_character_strings(file, core):
    value = OrderedDict(a=["é", np.uint8([0xE9]), np.uint8([98]), "b", np.float32(2), np.ones(9)])
    file.write_bytes(re.sub(rb"numpy\._?core", core, pickle.dumps(value, 2)))
    assert comparable(load_pickle(file)) == comparable(value)


@cache
def sample(protocol):
    """The bytes of a small pickle, or of a torch file if `protocol` is None."""
    if protocol:
        mel = np.arange(12, dtype=np.float32).reshape(3, 4).T
        return pickle.dumps({"Mel": mel, ("a", 1): [np.int8(3), 2.5, "text", mel]}, protocol)
    torch.save([torch.ones(3, 4).T[1:], {"a": torch.arange(3)}], buffer := io.BytesIO())
    return buffer.getvalue()


def rezipped(data, change=lambda pickled: pickled, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as new:
        for name, content in members.items():
            new.writestr(name, change(content) if name.endswith("data.pkl") else content)
    return buffer.getvalue()


def flipped(data, bits):
    data = bytearray(data)
    for bit in bits:
        data[bit // 8 % len(data)] ^= 1 << bit % 8
    return bytes(data)


@pytest.mark.parametrize("protocol", [None, *PROTOCOLS])
def test_truncation_is_reported_with_file_and_offset(file, protocol):
    data = sample(protocol)
    for length in range(0, len(data), 3 if protocol else 23):
        file.write_bytes(data[:length])
        with pytest.raises(DataError, match=r"stored.bin: at offset \d+") as caught:
            (load_pickle if protocol else load_torch)(file)
        assert int(re.search(r"offset ([\d,]+)", str(caught.value))[1].replace(",", "")) <= length


@seeded(250)
@given(st.sampled_from([None, "inside", *PROTOCOLS]), st.randoms(use_true_random=True))
def test_flipped_bits_give_readable_data_or_a_data_error(file, kind, rng):
    bits = [rng.randrange(1 << 16) for _ in range(rng.randint(1, 3))]
    if kind == "inside":  # with a checksum that fits, so that the damage reaches the decoder
        file.write_bytes(rezipped(sample(None), lambda pickled: flipped(pickled, bits)))
    else:
        file.write_bytes(flipped(sample(kind), bits))
    try:
        value = (load_pickle if kind in PROTOCOLS else load_torch)(file)
    except DataError as error:
        assert str(file) in str(error)  # noqa: PT017
    else:
        comparable(value)


def test_a_changed_shape_fails_the_checksum(file):
    file.write_bytes(sample(None).replace(b"K\x03K\x03\x86", b"K\x02K\x03\x86"))
    with pytest.raises(DataError, match=r"at offset 64, data\.pkl does not match its checksum"):
        load_torch(file)


class MakesFolder:
    """An object that creates a folder if it is really unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [None, *PROTOCOLS])
def test_no_code_runs_and_no_object_array_is_built(file, tmp_path, protocol):
    for value, cause in [
        (MakesFolder(tmp_path / "made"), r"asks for '\w+\.mkdir'"),
        (np.array([1, "a"], object), "other than plain numbers"),
        (np.zeros(2, [("a", "f4")]), "other than plain numbers"),
    ]:
        file.write_bytes(pickle.dumps(value, protocol)) if protocol else torch.save(value, file)
        with pytest.raises(DataError, match=cause):
            (load_pickle if protocol else load_torch)(file)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (b"\x8e" + (1 << 60).to_bytes(8, "little"), "ends in the middle"),
        (b"X\xff\xff\xff\x7f", "ends in the middle"),
        (b"Nr\xff\xff\xff\x7f", "memo entry in the wrong order"),
        # A key that takes 2**60 steps to hash
        (b"})\x94" + b"".join(b"h%c\x86\x94" % i for i in range(60)) + b"Ns", "a key that"),
    ],
)
def test_a_small_file_cannot_use_much_memory_or_time(file, opcodes, cause):
    file.write_bytes(b"\x80\x04" + opcodes + b".")
    with pytest.raises(DataError, match=cause):
        load_pickle(file)


def test_a_tensor_cannot_outgrow_its_storage(file):
    torch.save(torch.ones(1).expand(1 << 30), file)
    with pytest.raises(DataError, match="in only 4 bytes"):
        load_torch(file)
    moved = rezipped(sample(None), lambda pickled: pickled.replace(b"QK\x01", b"QK\x02"))
    file.write_bytes(moved)
    with pytest.raises(DataError, match="in only 48 bytes"):
        load_torch(file)


def test_other_kinds_of_torch_file_are_named(file):
    torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False)
    with pytest.raises(DataError, match=r"torch 1\.5 and earlier"):
        load_torch(file)
    file.write_bytes(rezipped(sample(None), compression=zipfile.ZIP_DEFLATED))
    with pytest.raises(DataError, match="compressed"):
        load_torch(file)


def test_arrays_stay_in_the_file(tmp_path):
    big = np.zeros(1 << 21, np.float32)
    (tmp_path / "a").write_bytes(pickle.dumps(big, 4))
    torch.save(torch.from_numpy(big), tmp_path / "b")
    tracemalloc.start()
    try:
        views = load_pickle(tmp_path / "a"), load_torch(tmp_path / "b")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [view.shape for view in views] == [big.shape] * 2
    assert peak < big.nbytes / 8


def test_torch_is_not_imported(file):
    file.write_bytes(sample(None))
    script = (
        "import pathlib, sys; from feeder._codecs.torch_files import load_torch;"
        "load_torch(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, file], check=True)
