"""The examples check their own results. distilgpt2 runs on made-up weights, with no download."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return runpy.run_path(EXAMPLES / name)


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert [path.name for path in EXAMPLES.glob("*.*") if path.name not in index] == ["README.md"]


def test_front_end(capsys):
    load("front_end.py")["main"]()
    printed = capsys.readouterr().out
    assert "model.txt:2:1: note" in printed and "fp8_fp8" in printed
    assert "wrong.txt:2: b must have shape" in printed


def test_pytorch_module(capsys):
    load("pytorch_module.py", "torch", "torch_mlir")["main"]()
    assert "fp8_fp8" in capsys.readouterr().out


def test_distilgpt2(tmp_path, capsys):
    example = load("distilgpt2.py", "huggingface_hub", "matplotlib", "safetensors")
    width = 2 * example["HEADS"]
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    layers |= {"ln_1": (1,), "ln_2": (1,)}
    shapes = {f"h.{n}.{name}": shape for n in range(6) for name, shape in layers.items()}
    shapes |= {"ln_f": (1,), "wte": (1, 1), "wpe": (1, 1)}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.{kind}": random.normal(0, 0.3, np.multiply(sizes, width)).astype(np.float32)
        for name, shape in shapes.items()
        for kind, sizes in (("weight", shape), ("bias", shape[-1:]))
    }
    formats = example["FORMATS"]
    formats[:] = formats[1:2]
    example["report"](weights, list(range(9)), tmp_path / "plot.png")
    assert "| f8E4M3FNUZ |" in capsys.readouterr().out and (tmp_path / "plot.png").exists()
