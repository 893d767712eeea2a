"""Masked accesses of bf16 and f16, in the LLVM dialect, move integers instead.

LLVM's x86 back end aborts on some of them, and expands others into calls of `__truncsfbf2`.
"""

from collections.abc import Sequence

from mlir import ir

from narrowfloat.dialect.types import element_type, with_element
from narrowfloat.lowering.rewriting import rebuild
from narrowfloat.lowering.values import emit, integer


def _as_integers(type: ir.Type) -> ir.Type:
    is_half = isinstance(element_type(type), ir.BF16Type | ir.F16Type)
    return with_element(type, integer(16)) if is_half else type


def _bitcast(value: ir.Value, type: ir.Type) -> ir.Value:
    return value if value.type == type else emit("llvm.bitcast", type, value)


def _move_integers(op: ir.Operation) -> Sequence[ir.Value] | None:
    if all(_as_integers(value.type) == value.type for value in (*op.operands, *op.results)):
        return None
    operands = [_bitcast(operand, _as_integers(operand.type)) for operand in op.operands]
    moved = rebuild(op, operands, [_as_integers(result.type) for result in op.results])
    return [_bitcast(value, result.type) for value, result in zip(moved, op.results)]


RULES = {
    f"llvm.intr.masked.{access}": _move_integers
    for access in ("load", "store", "gather", "scatter")
}
