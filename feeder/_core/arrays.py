"""Short names for the types of NumPy arrays.

Kernels are compiled for the types in their annotations, so arrays with more than one axis have
names of their own.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Shorts = NDArray[np.int16]
Int32s = NDArray[np.int32]
Ints = NDArray[np.int64]
UInt64s = NDArray[np.uint64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Mask = NDArray[np.bool_]

Bytes2D = Annotated[Bytes, "2-D"]
Ints2D = Annotated[Ints, "2-D"]
Doubles2D = Annotated[Doubles, "2-D"]
Floats2D = Annotated[Floats, "2-D"]
Floats3D = Annotated[Floats, "3-D"]

Audio = NDArray[Any]  # int16, or float32 with full scale at 1.0
Arrays = dict[str, NDArray[Any]]
