"""Compile time and peak memory as the input grows tenfold, each case in a fresh process."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

FP8 = "f8E4M3FNUZ"


def functions(count: int) -> str:
    return "\n".join(
        f"""func.func @f{n}(%x: tensor<{n + 64}xf32>) -> tensor<{n + 64}x{FP8}> {{
          %y = arith.truncf %x : tensor<{n + 64}xf32> to tensor<{n + 64}x{FP8}>
          return %y : tensor<{n + 64}x{FP8}>
        }}"""
        for n in range(count)
    )


def cast_chain(count: int, wide: str) -> str:
    """Each pair of casts is followed by an addition, so that none is redundant."""
    narrow = wide.replace("f32", FP8)
    steps = "\n".join(
        f"""%n{n} = arith.truncf %v{n} : {wide} to {narrow}
        %w{n} = arith.extf %n{n} : {narrow} to {wide}
        %v{n + 1} = arith.addf %w{n}, %v0 : {wide}"""
        for n in range(count // 2)
    )
    return f"func.func @f(%v0: {wide}) -> {wide} {{\n{steps}\nreturn %v{count // 2} : {wide}\n}}"


def weights(megabytes: int) -> str:
    rows = megabytes * 500
    data = np.random.default_rng(0).integers(0, 0x4000, rows * 1000, dtype=np.uint16)
    a, b, c = f"tensor<4x{rows}xbf16>", f"tensor<{rows}x1000xbf16>", "tensor<4x1000xf32>"
    return f"""func.func @f(%a: {a}, %c: {c}) -> {c} {{
      %b = arith.constant dense_resource<w> : {b}
      %d = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      return %d : {c}
    }}
    {{-# dialect_resources: {{ builtin: {{ w: "0x02000000{data.tobytes().hex()}" }} }} #-}}"""


CASES = {
    "functions": (functions, 100),
    "scalar casts": (lambda count: cast_chain(count, "f32"), 1000),
    "tensor casts": (lambda count: cast_chain(count, "tensor<?xf32>"), 1000),
    "MB of weights": (weights, 10),
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_source(case: str, size: int, path: Path) -> None:
    path.write_text(CASES[case][0](size))


def compile_once(path: Path, target: str) -> tuple[float, float]:
    """CPU seconds and added megabytes, from text to an object file, after a warm-up."""
    os.environ["NARROWFLOAT_CACHE"] = "off"
    import narrowfloat as nf

    assert nf.compile(functions(1), target).object_code
    memory, start = peak_megabytes(), time.process_time()
    assert nf.compile(path, target).object_code
    return time.process_time() - start, peak_megabytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=["host", "gfx942"])
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print("| Input | Target | Seconds | Growth | Added MB | Growth |\n|---|---|---|---|---|---|")
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for case in options.case:
            size = CASES[case][1]
            paths = {count: Path(folder, f"{count}.mlir") for count in (size, 10 * size)}
            for count, path in paths.items():
                pool.apply(write_source, (case, count, path))
            for target in options.target:
                small, large = (pool.apply(compile_once, (path, target)) for path in paths.values())
                print(
                    f"| {size:,} and {10 * size:,} {case} | {target} "
                    f"| {small[0]:.1f} and {large[0]:.1f} | {large[0] / small[0]:.1f}x "
                    f"| {small[1]:.0f} and {large[1]:.0f} | {large[1] / max(small[1], 1):.1f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
