"""A program for a CPU, loaded and callable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.runtime.jit import Library, failure, libc
from narrowfloat.runtime.signature import Parameter, Signature


class CpuExecutable:
    def __init__(self, object_code: bytes, signatures: dict[str, Signature]) -> None:
        self._library = Library(object_code, len(signatures))
        self._signatures = signatures
        self.entries = {name: self._library.entry(n) for n, name in enumerate(signatures)}

    def run(self, entry: str, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """`arrays` must have passed `arrays.as_argument`."""
        results = self._signatures[entry].results
        slots = [
            np.empty(3 + 2 * len(result.shape), np.int64)
            if result.is_buffer
            else np.empty([size or 0 for size in result.shape], result.dtype)
            for result in results
        ]
        if message := self.entries[entry](*arrays, *slots):
            raise failure(message)
        return [
            _adopt(slot, result) if result.is_buffer else slot
            for slot, result in zip(slots, results)
        ]


class _Allocation:
    """Memory that compiled code returned, freed with the last array that views it."""

    def __init__(self, owned: int, interface: dict[str, Any]) -> None:
        self._owned = owned
        self.__array_interface__ = interface

    def __del__(self, free: Any = libc.free) -> None:
        free(self._owned)


def _adopt(descriptor: NDArray[np.int64], result: Parameter) -> NDArray[Any]:
    owned, data, offset, *extents = descriptor.tolist()
    rank, item = len(result.shape), result.dtype.itemsize
    interface = {
        "version": 3,
        "typestr": f"|V{item}",
        "data": (data + offset * item, False),
        "shape": tuple(extents[:rank]),
        "strides": tuple(stride * item for stride in extents[rank:]),
    }
    array = np.asarray(_Allocation(owned, interface)).view(result.dtype)
    # What we do not own is an argument, a constant or an earlier result.
    return array if owned else array.copy()
