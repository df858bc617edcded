"""Keeps the C allocator from handing batch-sized blocks back to the system between batches."""

import numpy as np

# Just under the most that glibc adapts to.
_BLOCK_BYTES = 31 * 2**20


def reuse_large_blocks() -> None:
    """Once glibc has freed a block, it keeps freed ones up to that size for reuse.

    Until then each batch is faulted in page by page, which costs as much as receiving it. The
    block is never touched, so this takes no memory, and other allocators ignore it.
    """
    np.empty(_BLOCK_BYTES, np.uint8)
