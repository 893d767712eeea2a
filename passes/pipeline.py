"""The whole lowering."""

from dataclasses import dataclass

from mlir import ir

from narrowfloat.lowering.targets import GpuTarget
from narrowfloat.passes.base import Pass, TargetPass, run_upstream
from narrowfloat.passes.bufferize import Bufferize
from narrowfloat.passes.casts import LowerCasts
from narrowfloat.passes.codes import UseCodes
from narrowfloat.passes.expand_math import ExpandMath
from narrowfloat.passes.fuse import Fuse
from narrowfloat.passes.guards import InsertGuards
from narrowfloat.passes.kernels import LowerLoops, LowerMatmul, threads_option, tile_option
from narrowfloat.passes.legality import CheckLowered
from narrowfloat.passes.recognize import RecognizeContractions
from narrowfloat.passes.threads import OutlineThreads
from narrowfloat.passes.to_linalg import ToLinalg
from narrowfloat.passes.verify import Verify
from narrowfloat.passes.widen import WidenArithmetic


@dataclass(frozen=True)
class CleanUp(Pass):
    """Runs upstream's `canonicalize` and `cse`."""

    name = "narrow-clean-up"

    def apply(self, root: ir.Operation) -> None:
        run_upstream(root, "canonicalize", "cse")


@dataclass(frozen=True)
class Lower(TargetPass):
    """The whole pipeline: from tensors and narrow types to the target's vector code, or to GPU
    kernels and the host code that launches them."""

    name = "narrow-lower"
    needs_module = True

    threads: int | None = threads_option()
    tile: str | None = tile_option()

    def __post_init__(self) -> None:
        self.stages()  # They check the options.

    def stages(self) -> list[Pass]:
        target = self.target
        to_kernels = [
            *(Verify(), ToLinalg(), InsertGuards(), RecognizeContractions(), WidenArithmetic()),
            *(UseCodes(), Fuse(), Bufferize()),
            LowerMatmul(target, self.threads, prepare=False, tile=self.tile),
            LowerLoops(target, self.threads, prepare=False),
        ]
        arithmetic = [ExpandMath(), LowerCasts(target), CleanUp()]
        if isinstance(self.machine, GpuTarget):
            from narrowfloat.passes.outline import OutlineKernels

            return [*to_kernels, OutlineKernels(), *arithmetic, CheckLowered(target)]
        return [*to_kernels, *arithmetic, OutlineThreads(target), CheckLowered(target)]

    def apply(self, root: ir.Operation) -> None:
        for stage in self.stages():
            stage.run(root)
