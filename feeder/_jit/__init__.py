"""Compiling native code with Numba. Only this package uses Numba's internals."""
