"""A lowered GPU program: its code object, its manifest, and running it through HIP."""

from functools import cached_property

from mlir import ir

from narrowfloat.dialect.diagnostics import mlir_errors
from narrowfloat.dialect.traversal import nested_ops
from narrowfloat.lowering.targets import GpuTarget
from narrowfloat.passes.to_rocdl import lower_kernels
from narrowfloat.runtime.codegen import MachineCode, translate
from narrowfloat.runtime.signature import Signature


class GpuExecutable:
    """`module` has been through `narrow-lower`, and is left as it is."""

    def __init__(
        self, module: ir.Module, target: GpuTarget, signatures: dict[str, Signature]
    ) -> None:
        self._module = module
        self._target = target
        self._signatures = signatures

    @cached_property
    def _lowered(self) -> ir.Module:
        """A module that holds a copy of the kernels' module, in the LLVM dialect."""
        root = self._module.operation
        with root.context, root.location, mlir_errors():
            holder = ir.Module.create()
            with ir.InsertionPoint(holder.body):
                for kernels in nested_ops(root, {"gpu.module"}):
                    lower_kernels(kernels.clone().operation, self._target)
        return holder

    @cached_property
    def code(self) -> MachineCode:
        kernels = next(iter(self._lowered.body), self._lowered)
        return MachineCode(translate(kernels.operation), self._target)
