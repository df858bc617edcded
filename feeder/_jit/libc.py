"""Functions of the C library on 64-bit Linux. Only native code can call them.

They take the arguments that their manual pages list. A pointer is passed as an integer address.
"""

from numba import types

_INT = types.int32
_LONG = _ADDRESS = types.int64

bcopy = types.ExternalFunction("bcopy", types.void(_ADDRESS, _ADDRESS, _LONG))
open = types.ExternalFunction("open", _INT(_ADDRESS, _INT))
statx = types.ExternalFunction("statx", _INT(_INT, _ADDRESS, _INT, _INT, _ADDRESS))
pread = types.ExternalFunction("pread", _LONG(_INT, _ADDRESS, _LONG, _LONG))
close = types.ExternalFunction("close", _INT(_INT))
