"""The last pass of the lowering: nothing is left behind in silence."""

import math
from dataclasses import dataclass

from mlir import ir

from narrowfloat.dialect.conversion import Conversion
from narrowfloat.dialect.diagnostics import diagnostic
from narrowfloat.dialect.errors import Diagnostic, SourceError
from narrowfloat.dialect.formats import bf16, f16, f32
from narrowfloat.dialect.limits import MAX_VECTOR_ELEMENTS
from narrowfloat.dialect.ops import conversion_of
from narrowfloat.dialect.traversal import defined_values, nested_ops
from narrowfloat.dialect.types import element_type, format_of
from narrowfloat.lowering.targets import CpuTarget, Target
from narrowfloat.passes.base import TargetPass
from narrowfloat.passes.widen import computes

_COMMON = {"builtin", "func", "arith", "math", "index", "ub", "affine", "scf", "cf", "memref"}
_COMMON |= {"vector", "llvm"}
_MAX_ERRORS = 20


@dataclass(frozen=True)
class CheckLowered(TargetPass):
    """Turns every op or type that the target cannot take into an error at its source line."""

    name = "narrow-check-lowered"

    def apply(self, root: ir.Operation) -> None:
        machine = self.machine
        errors: dict[str, Diagnostic] = {}
        for op in nested_ops(root):
            if reason := _fault(op, machine):
                message = f"'{op.name}' op cannot be lowered for {machine.name}: {reason}"
                errors.setdefault(str(op.location), diagnostic("error", op.location, message))
        if errors:
            raise SourceError(*list(errors.values())[:_MAX_ERRORS])


def _fault(op: ir.Operation, target: Target) -> str | None:
    dialect = op.name.partition(".")[0]
    own = {"x86vector"} if isinstance(target, CpuTarget) else {"gpu", "amdgpu", "rocdl"}
    if dialect not in _COMMON | own:
        if op.name == "linalg.yield":
            return None
        if dialect in ("narrow", "linalg", "tensor", "bufferization"):
            return "no lowering has taken it"
        return f"the '{dialect}' dialect is not supported there"
    for value in defined_values(op):
        if isinstance(value.type, ir.RankedTensorType | ir.UnrankedTensorType):
            return f"{value.type} is still a tensor"
        if isinstance(value.type, ir.UnrankedMemRefType):
            return f"{value.type} has no rank"
        if (
            isinstance(value.type, ir.VectorType)
            and math.prod(value.type.shape) > MAX_VECTOR_ELEMENTS
        ):
            return f"{value.type} has over {MAX_VECTOR_ELEMENTS} elements; use a tensor"
    if not computes(op.name) or _is_native_cast(conversion_of(op), target):
        return None
    for value in (*op.operands, *op.results):
        element, format = element_type(value.type), format_of(value.type)
        if isinstance(element, ir.FloatType) and (format is None or format.is_narrow):
            return f"it computes on {element}"
    return "it names a rounding mode" if "roundingmode" in op.attributes else None


def _is_native_cast(conversion: Conversion | None, target: Target) -> bool:
    if conversion in (Conversion(f32, f16), Conversion(f16, f32)):
        return not isinstance(target, CpuTarget) or not target.is_x86 or "f16c" in target.features
    is_bf16 = conversion == Conversion(f32, bf16)
    return is_bf16 and not isinstance(target, CpuTarget) and target.native_bf16_convert
