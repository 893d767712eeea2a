"""PyTorch modules of the kinds that front ends export, with example inputs."""

import torch
from torch import nn
from torch.nn import functional

FP8 = torch.float8_e4m3fnuz


def quantize_rows(x):
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-6) / 240
    return (x / scale).clamp(-240, 240).to(FP8), scale


class DynamicLinear(nn.Module):
    """Per-row dynamic quantisation against per-column fp8 weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        weight, scale = quantize_rows(torch.randn(outputs, inputs) / inputs**0.5)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale.flatten())
        self.register_buffer("bias", torch.randn(outputs))

    def forward(self, x):
        codes, scale = quantize_rows(x.float())
        return codes.float() @ self.weight.float().T * scale * self.scale + self.bias


class Attention(nn.Module):
    def forward(self, q, k, v):
        scores = q.float() @ k.float().transpose(-1, -2) / q.shape[-1] ** 0.5
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1).to(torch.bfloat16)
        return weights.float() @ v.float()


class Block(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads, self.attention = heads, Attention()
        self.first, self.second = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = DynamicLinear(width, 3 * width), DynamicLinear(width, width)
        self.up, self.down = DynamicLinear(width, 4 * width), DynamicLinear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.first(x)).to(torch.bfloat16).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.mix(self.attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class Gated(nn.Module):
    """Plain bf16 layers, padding, concatenation and several results."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(24, 20, dtype=torch.bfloat16) for _ in range(2))

    def forward(self, x):
        x = functional.pad(x, (1, 2))
        hidden = functional.silu(self.gate(x).float()) * self.up(x).float()
        return torch.cat([hidden, hidden[..., ::2].tanh()], dim=-1), hidden.argmax(-1)


class SelfAttention(nn.Module):
    """With two dynamic sizes, its views are exported as `tensor.reshape`."""

    def forward(self, x):
        scores = x.float() @ x.float().transpose(-1, -2) / 4
        return scores.softmax(-1).to(torch.bfloat16).float() @ x.float()


class MatrixVector(nn.Module):
    def forward(self, matrix, vector):
        return matrix.float() @ vector.float()


def cases():
    """By name: the module, its inputs, their dynamic axes, and the MFMA types it should get."""
    torch.manual_seed(0)
    heads = tuple(torch.randn(2, 3, 17, 16).to(torch.bfloat16) for _ in range(3))
    matrix, vector = torch.randn(6, 90).to(FP8), torch.randn(90).to(FP8)
    fp8, bf16 = {"fp8_fp8"}, {"bf16"}
    return {
        "per_row": (DynamicLinear(72, 50), (torch.randn(33, 72),), [], fp8),
        "rank_3": (DynamicLinear(40, 24), (torch.randn(3, 9, 40),), [], fp8),
        "dynamic_batch": (DynamicLinear(40, 24), (torch.randn(5, 9, 40),), [0], fp8),
        "matrix_vector": (MatrixVector(), (matrix, vector), [], fp8),
        "attention": (Attention(), heads, [], bf16),
        "dynamic_attention": (Attention(), heads, [0], bf16),
        "dynamic_sequence": (SelfAttention(), heads[:1], [0, 2], bf16),
        "block": (Block(), (torch.randn(2, 11, 32),), [], fp8 | bf16),
        "dynamic_block": (Block(), (torch.randn(3, 11, 32),), [0], fp8 | bf16),
        "gated": (Gated(), (torch.randn(2, 7, 21).to(torch.bfloat16),), [], bf16),
    }
