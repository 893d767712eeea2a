"""The pass that takes kernels to the LLVM and ROCDL dialects."""

from dataclasses import dataclass

from mlir import ir

from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.dialect.traversal import nested_ops
from narrowfloat.lowering.amdgpu import device_ops, kernel_abi
from narrowfloat.lowering.rewriting import apply_rules
from narrowfloat.lowering.targets import GPUS, GpuTarget
from narrowfloat.passes.base import TargetPass, option, run_upstream
from narrowfloat.passes.outline import symbols_of

VECTORS_TO_1D = ("convert-vector-to-scf{full-unroll=true}",)
MEMREFS_TO_FLAT = ("expand-strided-metadata", "lower-affine")


@dataclass(frozen=True)
class ToRocdl(TargetPass):
    """Lowers each `gpu.module` wholly to the LLVM and ROCDL dialects, with no call into ROCm's
    device libraries."""

    name = "narrow-to-rocdl"
    needs_module = True

    target: str = option("gfx942", ", ".join(GPUS))

    def __post_init__(self) -> None:
        if not isinstance(self.machine, GpuTarget):
            raise ArgumentError(f"{self.name} needs a GPU target, not {self.target!r}")

    def apply(self, root: ir.Operation) -> None:
        machine = self.machine
        assert isinstance(machine, GpuTarget)
        for module in nested_ops(root, {"gpu.module"}):
            lower_kernels(module, machine)


def lower_kernels(module: ir.Operation, target: GpuTarget) -> None:
    signatures = {
        name: kernel_abi.prepare_signature(op)
        for name, op in symbols_of(module).items()
        if op.name == "gpu.func" and "gpu.kernel" in op.attributes
    }
    apply_rules(module, device_ops.RULES)
    run_upstream(
        module,
        *VECTORS_TO_1D,
        *MEMREFS_TO_FLAT,
        "convert-scf-to-cf",
        "convert-vector-to-llvm{force-32bit-vector-indices=false}",
        f"convert-gpu-to-rocdl{{chipset={target.chip}}}",
        "reconcile-unrealized-casts",
    )
    apply_rules(module, {"llvm.alloca": device_ops.move_to_private_memory})
    symbols = symbols_of(module)
    for name, types in signatures.items():
        kernel_abi.fold_known_parts(symbols[name], types)
    run_upstream(module, "canonicalize{region-simplify=disabled}")
    for name in signatures:
        kernel_abi.drop_unused_arguments(symbols[name])
    from narrowfloat.dialect.diagnostics import op_error

    for op in nested_ops(module)[:-1]:
        if not op.name.startswith(("llvm.", "rocdl.")):
            raise op_error(op, "cannot be lowered")
