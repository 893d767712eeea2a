"""Expanded math ops need no library, and give the same bits on every target."""

import platform
import re

import numpy as np
import pytest
from math_cases import BINARY, UNARY, inputs, program

# One op for each way of computing: the others are made of the same steps.
CASES = [
    *((op, "f32") for op in ("math.exp", "math.tanh", "math.erf", "math.rsqrt", "math.floor")),
    *((op, "f32") for op in ("math.tan", "math.acos", *BINARY)),
    ("math.powf", "f64"),
]


def assert_same_bits_as_host(run, op, type):
    operands = inputs(op, type, count=100)
    expected = program(op, type).run("f", *operands)
    code = f"u{expected.itemsize}"
    np.testing.assert_array_equal(run("f", *operands).view(code), expected.view(code))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize(("op", "type"), CASES)
def test_without_fma_or_sse4(op, type):
    assert_same_bits_as_host(program(op, type, "x86-64").run, op, type)


@pytest.mark.parametrize(("op", "type"), CASES)
def test_simulated_gpu(op, type):
    assert_same_bits_as_host(program(op, type, "gfx942").simulate, op, type)


@pytest.mark.parametrize("op", UNARY | BINARY)
def test_no_library_function_is_called(op):
    name = op.partition(".")[2].replace("remf", "fmod").replace("powf", "pow")
    text = program(op, "f32").llvm_ir
    assert not re.search(rf"@(llvm\.)?{name}f?\b|\bfrem\b|llvm\.fmuladd|llvm\.fma\b", text)
