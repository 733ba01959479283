"""The types in public signatures. A module that uses them postpones its annotations, so that
`help` shows these names and not what they stand for."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike


class CudaArray(Protocol):
    """An array on a GPU: PyTorch's, CuPy's, Numba's, or any other with the CUDA array interface."""

    @property
    def __cuda_array_interface__(self) -> Mapping[str, object]: ...


Input: TypeAlias = ArrayLike | CudaArray
StateInput: TypeAlias = Input | Sequence[Input]
WeightsInput: TypeAlias = Sequence[Mapping[str, ArrayLike]]
DType: TypeAlias = str | np.dtype | type[np.generic]

# A NumPy array, or one of x's library if x is on a GPU. A union with `CudaArray` would have none of
# NumPy's methods, so a checker would refuse `y.sum()`.
Output: TypeAlias = np.ndarray | Any
# h alone, or a tuple such as (h, c). The cell decides which.
State = TypeVar("State", bound=Output | tuple[Output, ...])
