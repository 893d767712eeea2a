"""What a compiled function takes and returns, as its source declared it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from narrowfloat.dialect.formats import FloatFormat


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. Scalars travel as 0-d arrays, and vectors as arrays."""

    kind: Literal["tensor", "memref", "vector", "scalar"]
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    format: FloatFormat | None
    text: str
    """Its MLIR type."""
    strides: tuple[int | None, ...] | None = None
    """In elements, for a memref with a strided layout. Everything else is row-major."""
    offset: int | None = 0
    written: bool = False
    """Whether the function may write to it, which only a memref allows."""

    @property
    def is_buffer(self) -> bool:
        return self.kind in ("tensor", "memref")


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
