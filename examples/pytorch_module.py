"""A PyTorch module with fp8 weights, exported by torch-mlir and compiled with no change."""

import numpy as np
import torch
from torch_mlir import fx

import narrowfloat as nf

FP8 = torch.float8_e4m3fnuz


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().amax(dim=1, keepdim=True) / 224
    return (x / scale).to(FP8), scale


class Fp8Linear(torch.nn.Module):
    """Written as PyTorch users write it: widen, multiply in f32, scale."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        weight, scale = quantize_rows(layer.weight.detach())
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale.flatten())
        self.register_buffer("bias", layer.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, scale = quantize_rows(x)
        return torch.relu(codes.float() @ self.weight.float().T * scale * self.scale + self.bias)


def main() -> None:
    torch.manual_seed(0)
    module = Fp8Linear(torch.nn.Linear(128, 64))
    exported = torch.export.export(
        module, (torch.randn(4, 128),), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    # torch-mlir has an MLIR of its own, so the module crosses over as text.
    text = str(fx.export_and_import(exported, output_type="linalg-on-tensors"))

    cpu, gpu = nf.compile(text), nf.compile(text, "gfx942")
    print(*gpu.explanation, sep="\n")
    x = torch.randn(19, 128)
    expected = module(x).numpy()
    for name, call in {"CPU": cpu.run, "simulated gfx942": gpu.simulate}.items():
        result = call("main", x)
        np.testing.assert_allclose(result, expected, atol=1e-3)
        print(f"{name}: within {np.abs(result - expected).max():.1e} of PyTorch")


if __name__ == "__main__":
    main()
