"""Triton's GEMM for gfx942, with the settings that give its lowest counts on even shapes."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

_POINTERS = {"f8E4M3FNUZ": ("*fp8e4b8", 128), "bf16": ("*bf16", 64)}
"""Triton's type, and the step along K that fills LDS."""


@triton.jit
def _matmul(a, b, c, m, n, k, STEP: tl.constexpr, K_FIRST: tl.constexpr, EVEN: tl.constexpr):
    number = tl.program_id(0)
    tl.assume(number >= 0)
    across = tl.cdiv(n, 256)
    rows = number // across * 256 + tl.arange(0, 256)[:, None]
    columns = number % across * 256 + tl.arange(0, 256)[None, :]
    depth = tl.arange(0, STEP)
    a_rows, b_columns = (rows, columns) if EVEN else (rows % m, columns % n)
    a = a + a_rows * k + depth[None, :]
    b = b + depth[:, None] * n + b_columns if K_FIRST else b + b_columns * k + depth[:, None]
    sums = tl.zeros((256, 256), tl.float32)
    for step in range(tl.cdiv(k, STEP)):
        if EVEN:
            sums = tl.dot(tl.load(a), tl.load(b), sums)
        else:
            exists = depth < k - step * STEP
            sums = tl.dot(tl.load(a, exists[None, :], 0.0), tl.load(b, exists[:, None], 0.0), sums)
        a += STEP
        b += STEP * n if K_FIRST else STEP
    tl.store(c + rows * n + columns, sums, None if EVEN else (rows < m) & (columns < n))


def compile_gemm(
    type: str, sizes: tuple[int, ...], dynamic: bool, k_first: bool
) -> tuple[str, int]:
    """The assembly, and the LDS that its launch adds. Dynamic sizes are multiples of 16."""
    pointer, step = _POINTERS[type]
    even = not dynamic and all(size % 256 == 0 for size in sizes)
    constants = {"STEP": step, "K_FIRST": k_first, "EVEN": even}
    signature = {"a": pointer, "b": pointer, "c": "*fp32"} | dict.fromkeys("mnk", "i32")
    aligned = [["tt.divisibility", 16]]
    hints = {(position,): [*aligned, ["tt.pointer_range", 32]] for position in range(3)}
    if dynamic:
        hints |= {(position,): aligned for position in range(3, 6)}
    else:
        constants |= dict(zip("mnk", sizes))
    signature |= dict.fromkeys(constants, "constexpr")
    kernel = triton.compile(
        triton.compiler.ASTSource(_matmul, signature, constants, hints),
        GPUTarget("hip", "gfx942", 64),
        {"num_warps": 8, "num_stages": 2, "matrix_instr_nonkdim": 32, "kpack": 2},
    )
    return kernel.asm["amdgcn"], kernel.metadata.shared
