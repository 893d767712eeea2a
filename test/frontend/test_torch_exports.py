"""Fresh torch-mlir exports against PyTorch."""

import re
from functools import cache

import numpy as np
import pytest
from running import execute, on_host_and_gfx942, wide

import narrowfloat as nf

torch = pytest.importorskip("torch")
fx = pytest.importorskip("torch_mlir.fx")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CASES = pytest.importorskip("torch_modules").cases()


@cache
def exported(name):
    module, inputs, dynamic_axes, _ = CASES[name]
    shapes = [{axis: torch.export.Dim(f"size{axis}") for axis in dynamic_axes}] * len(inputs)
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    return str(fx.export_and_import(program, output_type="linalg-on-tensors"))


@on_host_and_gfx942
@pytest.mark.parametrize("name", CASES)
def test_gives_pytorchs_result(name, target):
    module, inputs, dynamic_axes, instructions = CASES[name]
    program = nf.compile(exported(name), target)
    inputs = [torch.cat([each, each[:2]]) for each in inputs] if dynamic_axes else inputs
    with torch.no_grad():
        expected = module(*inputs)
    actual = execute(program, target, "main", *inputs)
    for ours, theirs in zip(actual, expected) if name == "gated" else [(actual, expected)]:
        error = np.abs(wide(ours) - theirs.double().numpy())
        # The order of a sum can move a later fp8 rounding, and with it a row.
        assert np.median(error) < 1e-5 and error.max() < 0.3
    if target == "gfx942":
        chosen = [re.search(r"v_mfma_f32_\w+?_(\w+)", each.message) for each in program.explanation]
        assert set(filter(None, (match and match[1] for match in chosen))) == instructions
        assert not [each for each in program.remarks if "plain reduction" in each.message]
        assert program.object_code and program.manifest
