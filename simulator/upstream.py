"""The one table of what upstream's ops mean, for the simulator and the evaluation alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.simulator.control_ops import CONTROL
from narrowfloat.simulator.elementwise_ops import ELEMENTWISE
from narrowfloat.simulator.interpreter import Fault
from narrowfloat.simulator.memory import MemRef
from narrowfloat.simulator.memref_ops import MEMREF
from narrowfloat.simulator.numbers import Array
from narrowfloat.simulator.vector_memory_ops import VECTOR_MEMORY
from narrowfloat.simulator.vector_ops import VECTOR

UPSTREAM = ELEMENTWISE | CONTROL | MEMREF | VECTOR | VECTOR_MEMORY


def parameter_types(function: ir.Operation, arguments: Sequence[Array]) -> list[ir.Type]:
    types = [value.type for value in function.regions[0].blocks[0].arguments]
    if len(types) != len(arguments):
        name = function.attributes["sym_name"].value
        raise ArgumentError(f"@{name} takes {len(types)} arguments, not {len(arguments)}")
    return types


def to_value(array: Array, type: ir.Type) -> Any:
    return MemRef.of(array, type.layout) if isinstance(type, ir.MemRefType) else np.asarray(array)


def to_array(value: Any, function: ir.Operation) -> Array:
    """A result of `function`, as an array of its own."""
    try:
        return np.array(value.array() if isinstance(value, MemRef) else value, order="C")
    except Fault as fault:
        raise Fault(f"returns a memref that {fault}").at(function) from None
