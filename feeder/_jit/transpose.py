"""Transposes square tiles of `LANES` by `LANES` values in SIMD registers."""

from feeder._jit.vectors import (
    FLOAT32,
    INT16,
    LANES,
    FloatVector,
    Int,
    Pointer,
    switch,
    vector_code,
)


def transpose(tile: list[FloatVector]) -> list[FloatVector]:
    """Transpose a tile by swapping its off-diagonal blocks, for blocks of each size in turn."""
    block = LANES // 2
    while block:
        upper = [LANES + i - block if i & block else i for i in range(LANES)]
        lower = [LANES + i if i & block else i + block for i in range(LANES)]
        tile = [
            tile[i - block].shuffle(row, lower)
            if i & block
            else row.shuffle(tile[i + block], upper)
            for i, row in enumerate(tile)
        ]
        block //= 2
    return tile


@vector_code
def transpose_tile(
    source: Pointer, is_float16: Int, first: Int, stride: Int, out: Pointer, out_stride: Int
) -> None:
    """Transpose the float16 or float32 tile that starts at `source[first]` into float32 `out`.

    The strides count the elements from one row to the next. Int32 values can be passed as float32,
    because the bits are only moved.
    """
    for float16 in switch(is_float16, (False, True)):
        rows = (
            source.cast(INT16 if float16 else FLOAT32) + first + stride * i for i in range(LANES)
        )
        tile = [row.load_float16() if float16 else row.load() for row in rows]
        for i, vector in enumerate(transpose(tile)):
            (out + out_stride * i).store(vector)
