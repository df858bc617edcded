"""The look-up tables for FLAC's CRC-16. `flac_kernel.make_crc_table` replaces them."""

import numpy as np

from feeder._core.arrays import Ints


def tables(polynomial: int, bits: int, *, lowest_first: bool) -> Ints:
    assert (bits, lowest_first) == (16, False)
    crc = np.arange(256, dtype=np.int64) << 8
    for _ in range(8):
        crc = crc << 1 ^ (crc >> 15) * (polynomial | 1 << 16)
    rows = [crc.astype(np.uint16).byteswap().astype(np.int64)]
    while len(rows) < 16:
        rows.append(rows[0][rows[-1] & 0xFF] ^ rows[-1] >> 8)
    return np.concatenate(rows)
