"""Compiles kernels to machine code. Only this package imports Numba and llvmlite.

A kernel is a Python function that is compiled to machine code and runs without the GIL. Kernels
live beside the code that calls them, in files whose names end in `kernel.py`. Numba is slow to
import, so callers import those files, and the modules here, only when they first need a kernel.

    compiler.py      compiles kernels
    kernel_cache.py  keeps the machine code on disk
    sources.py       finds the source files that a kernel depends on
    vectors.py       a small language for SIMD loops
    transpose.py     transposes square tiles, in that language
    bits.py          processor instructions for reading bit streams
    random.py        NumPy's default random generator
    libc.py          functions of the C library
    foreign.py       calls to other C libraries, and access to memory, by address
"""
