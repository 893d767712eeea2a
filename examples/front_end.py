"""A small front end on the builder: one layer a line, compiled for the CPU and for gfx942.

It owns its context, its insertion point and its pass manager, and its errors name its own lines.
"""

import numpy as np
from mlir import ir
from mlir.dialects import arith, func
from mlir.passmanager import PassManager

import narrowfloat as nf
from narrowfloat import builder

MODEL = """\
cast f8E4M3FNUZ
dense up
relu
cast f8E4M3FNUZ
dense down
cast bf16
"""


def build_layer(words: list[str], x: ir.Value, weights: dict[str, ir.Value]) -> ir.Value:
    match words:
        case ["cast", format]:
            return builder.convert(x, getattr(nf, format), overflow="saturate")
        case ["dense", name]:
            return builder.scaled_matmul(x, weights[name])
        case ["relu"]:
            zero = ir.FloatAttr.get(x.type.element_type, 0)
            zeros = arith.constant(x.type, ir.DenseElementsAttr.get_splat(x.type, zero))
            return arith.maximumf(x, zeros)
    raise nf.NarrowError(f"unknown layer {' '.join(words)!r}")


def build_module(text: str, file: str, arrays: dict[str, np.ndarray]) -> ir.Module:
    """The function `model` takes `arrays` in order: the input, then the weights."""
    module = ir.Module.create()
    types = [builder.Tensor(array.shape, array.dtype).type() for array in arrays.values()]
    with ir.InsertionPoint(module.body):

        @func.FuncOp.from_py_func(*types)
        def model(*arguments: ir.Value) -> ir.Value:
            x, weights = arguments[0], dict(zip(arrays, arguments))
            for number, line in enumerate(text.splitlines(), 1):
                try:
                    with ir.Location.file(file, number, 1):
                        x = build_layer(line.split(), x, weights)
                except nf.NarrowError as error:
                    raise nf.NarrowError(f"{file}:{number}: {error}") from None
            return x

    return module


def expected(x: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    hidden = np.maximum(x.astype(up.dtype).astype("f") @ up.astype("f"), 0)
    return (hidden.astype(up.dtype).astype("f") @ down.astype("f")).astype(nf.bf16.dtype)


def main() -> None:
    random = np.random.default_rng(0)  # Small integers, so that any order of summing is exact.
    arrays = {
        "x": random.integers(-3, 4, (16, 64)).astype(np.float32),
        "up": random.integers(-3, 4, (64, 96)).astype(nf.f8E4M3FNUZ.dtype),
        "down": random.integers(-3, 4, (96, 10)).astype(nf.f8E4M3FNUZ.dtype),
    }
    with ir.Context(), ir.Location.unknown():
        builder.load_dialect()
        module = build_module(MODEL, "model.txt", arrays)

        cpu, gpu = nf.compile(module), nf.compile(module, "gfx942")
        print(*gpu.explanation, sep="\n")
        for call in (cpu.run, gpu.simulate):
            np.testing.assert_array_equal(call("model", *arrays.values()), expected(**arrays))
        print("The CPU and the simulated gfx942 both give NumPy's result.")

        manager = PassManager()
        manager.add("canonicalize")
        builder.add_pass(manager, "narrow-lower", target="gfx942")
        manager.run(module.operation)
        print(f"Lowered in our own pass manager: {str(module).count('amdgpu.mfma')} MFMA ops.")

        try:
            build_module("cast bf16\ndense down", "wrong.txt", arrays)
        except nf.NarrowError as error:
            print(error)


if __name__ == "__main__":
    main()
