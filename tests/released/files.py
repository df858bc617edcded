"""Writers of the file formats that Feeder reads, which give the same bytes everywhere.

Store keys depend on each file's size, time and content. The output of `pickle`, `torch.save` and
`np.savez` changes between releases of those libraries, so these writers do not use them.
"""

import json
import struct
import zipfile
import zlib
from typing import NamedTuple

import numpy as np


def integers(name, count, limit):
    """`count` numbers from 0 to `limit` - 1, which depend only on `name`."""
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(count)
    return (words % np.uint64(limit)).astype(np.int64)


def floats(name, *shape):
    """Multiples of 1/256 between -1 and 1, which every float type holds exactly."""
    return ((integers(name, int(np.prod(shape)), 511) - 255) / 256).astype("<f4").reshape(shape)


def voice(name, count):
    """A 16-bit sawtooth wave with noise. The first and the last tenth are much quieter."""
    period = 100 + int(integers(name, 1, 60)[0])
    samples = np.arange(count) % period * 16_000 // period - 8000 + integers(name, count, 801) - 400
    samples[: count // 10] //= 64
    samples[-(count // 10) :] //= 64
    return samples.astype("<i2")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_rows(path, rows, separator="\t"):
    write(path, "".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_wav(path, samples, rate):
    size = samples.nbytes
    header = struct.pack("<4sI8sI", b"RIFF", 36 + size, b"WAVEfmt ", 16)
    header += struct.pack("<HHIIHH4sI", 1, 1, rate, 2 * rate, 2, 16, b"data", size)
    write(path, header + samples.tobytes())


def write_toml(path, tables):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f'"{key}" = {spell(item)}' for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        return json.dumps(value)

    write(path, "".join(f"{key} = {spell(value)}\n" for key, value in tables.items()))


def write_zip(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3
            archive.writestr(member, content)


def npy(values):
    array = np.asarray(values)
    header = f"{{'descr': '{array.dtype.str}', 'fortran_order': False, 'shape': {array.shape}, }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + header.ljust(117).encode() + b"\n" + array.tobytes()


def write_npz(path, **arrays):
    write_zip(path, {f"{name}.npy": npy(values) for name, values in arrays.items()})


class Opcodes(NamedTuple):
    """A part of a pickle that is already encoded."""

    data: bytes


def _global(module, name):
    return Opcodes(f"c{module}\n{name}\n".encode())


def _call(function, *arguments, state=None):
    built = b"" if state is None else _pickled(state) + b"b"
    return Opcodes(function.data + _pickled(arguments) + b"R" + built)


def _pickled(value, encode_array=None):
    def each(items):
        return b"".join(_pickled(item, encode_array) for item in items)

    match value:
        case Opcodes():
            return value.data
        case np.ndarray():
            return encode_array(value).data
        case None | bool():
            return {None: b"N", True: b"\x88", False: b"\x89"}[value]
        case int():
            return b"J" + struct.pack("<i", value)
        case float():
            return b"G" + struct.pack(">d", value)
        case str():
            return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
        case bytes():
            return b"B" + struct.pack("<I", len(value)) + value
        case tuple():
            return b"(" + each(value) + b"t"
        case list():
            return b"](" + each(value) + b"e"
    return b"}(" + each(item for pair in value.items() for item in pair) + b"u"


def write_pickle(path, value):
    def encode(array):
        state = (3, array.dtype.str[0], None, None, None, -1, -1, 0)
        dtype = _call(_global("numpy", "dtype"), array.dtype.str[1:], False, True, state=state)
        function = _global("numpy.core.multiarray", "_reconstruct")
        state = (1, array.shape, dtype, False, array.tobytes())
        return _call(function, _global("numpy", "ndarray"), (0,), b"b", state=state)

    write(path, b"\x80\x03" + _pickled(value, encode) + b".")


def write_torch(path, value):
    """As `torch.save` does, with a tensor for each array."""
    storages = {}

    def encode(array):
        key = str(len(storages))
        storages[f"archive/data/{key}"] = array.tobytes()
        kind = {"float32": "Float", "float16": "Half", "int64": "Long", "int16": "Short"}
        reference = ("storage", _global("torch", f"{kind[array.dtype.name]}Storage"), key, "cpu")
        storage = Opcodes(_pickled((*reference, array.size)) + b"Q")
        strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
        hooks = _call(_global("collections", "OrderedDict"))
        function = _global("torch._utils", "_rebuild_tensor_v2")
        return _call(function, storage, 0, array.shape, strides, False, hooks)

    pickled = b"\x80\x02" + _pickled(value, encode) + b"."
    write_zip(path, {"archive/data.pkl": pickled, **storages, "archive/version": b"3\n"})


def _crc32c_of_byte(value):
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc32c_of_byte(byte) for byte in range(256)]


def write_tfrecord(path, records):
    """Each record is a dict of arrays."""

    def with_checksum(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
        crc ^= 0xFFFFFFFF
        return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def sized(number, content):
        return varint(8 * number + 2) + varint(len(content)) + content

    def feature(name, array):
        return sized(1, sized(1, name.encode()) + sized(2, sized(1, sized(1, array.tobytes()))))

    examples = (sized(1, b"".join(feature(*pair) for pair in each.items())) for each in records)
    framed = (with_checksum(struct.pack("<Q", len(e))) + with_checksum(e) for e in examples)
    write(path, b"".join(framed))
