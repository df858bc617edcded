"""Writes TFRecord shards, sharing no code with the reader."""

import gzip
import struct
import zlib

import numpy as np

HOP = 256
COMPRESSIONS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def _remainder(value):
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_TABLE = [_remainder(byte) for byte in range(256)]


def slow_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def with_checksum(data):
    crc = slow_crc32c(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(*payloads):
    return b"".join(
        with_checksum(struct.pack("<Q", len(each))) + with_checksum(each) for each in payloads
    )


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def sized(number, content):
    return varint(8 * number + 2) + varint(len(content)) + content


def map_entry(key, feature):
    return sized(1, sized(1, key.encode()) + sized(2, feature))


def example(**features):
    """Arrays and bytes become one byte string, and lists of integers a packed list."""

    def feature(value):
        if isinstance(value, list):
            return sized(3, sized(1, b"".join(map(varint, value))))
        return sized(1, sized(1, value if isinstance(value, bytes) else value.tobytes()))

    return sized(1, b"".join(map_entry(key, feature(each)) for key, each in features.items()))


def clip(seed, frames, *, channels=80, hop=HOP):
    """`wav` [frames * hop] and `mel` [frames, channels]."""
    rng = np.random.default_rng(seed)
    return {
        "wav": rng.uniform(-1, 1, frames * hop).astype("<f4"),
        "mel": rng.uniform(-11, 2, (frames, channels)).astype("<f4"),
    }


def write_shards(folder, shards, *, prefix="ljs", mode="train", compression="plain"):
    """Each shard is a list of records, and each record a dict of features."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, records in enumerate(shards):
        paths.append(folder / f"{prefix}_{mode}_{number:04}_of_{len(shards):04}.tfrecord")
        plain = framed(*(example(**record) for record in records))
        paths[-1].write_bytes(COMPRESSIONS[compression](plain))
    return paths
