"""What each format costs on real weights: the linear layers of distilbert/distilgpt2.

Downloads 350 MB once, prints a table, draws a plot, and checks a layer in the gfx942 simulator.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file

import narrowfloat as nf
from narrowfloat import builder

MODEL, BLOCKS, HEADS = "distilbert/distilgpt2", 6, 12
FORMATS = [nf.bf16, nf.f8E4M3FNUZ, nf.f8E4M3FN, nf.f8E5M2FNUZ, nf.f8E5M2]
KINDS = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
# Each word is one token of GPT-2's vocabulary, so no tokenizer is needed.
TEXT = """the old town stands on a hill above the river , and in the morning the people walk down
to the market to buy bread , fish and fruit . when the rain comes the streets are empty , the boats
stay near the bridge , and the children sit by the window and wait for the sun . in the evening the
lights come on one after another , and someone always starts to play music in the square ."""

Weights = dict[str, np.ndarray]
Linear = Callable[[str, np.ndarray], np.ndarray]


def download() -> tuple[Weights, list[int]]:
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    tokens = [vocabulary["Ġ" * word.isalpha() + word] for word in TEXT.split()]
    return {name.removeprefix("transformer."): array for name, array in stored.items()}, tokens


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def predict(weights: Weights, tokens: list[int], linear: Linear) -> np.ndarray:
    """GPT-2 in NumPy but for the blocks' linear layers: each next token's log-probabilities."""

    def normalize(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    count = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:count]
    for block in (f"h.{number}" for number in range(BLOCKS)):
        mixed = linear(f"{block}.attn.c_attn", normalize(f"{block}.ln_1", x))
        q, k, v = mixed.reshape(count, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(count), q @ k.mT / q.shape[-1] ** 0.5, -np.inf)
        attended = (np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + linear(f"{block}.attn.c_proj", attended)
        up = linear(f"{block}.mlp.c_fc", normalize(f"{block}.ln_2", x))
        gelu = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
        x = x + linear(f"{block}.mlp.c_proj", gelu)
    return log_softmax(normalize("ln_f", x) @ weights["wte.weight"].T)


def quantize(x: np.ndarray, format: nf.FloatFormat, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales each row or column to fill the format. bf16 has the range of f32, and needs none."""
    peak = np.abs(x).max(axis)
    scale = np.ones_like(peak) if format == nf.bf16 else peak / format.max
    return nf.cast(x / np.expand_dims(scale, axis), format, overflow="saturate"), scale


def operands(weights: Weights, format: nf.FloatFormat, name: str, x: np.ndarray) -> Weights:
    a, scale_a = quantize(x, format, axis=1)
    b, scale_b = quantize(weights[f"{name}.weight"], format, axis=0)
    return {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": weights[f"{name}.bias"]}


def narrow_linear(weights: Weights, format: nf.FloatFormat, name: str, x: np.ndarray) -> np.ndarray:
    return nf.matmul(**operands(weights, format, name, x))


def relative_error(actual: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def check_in_simulator(given: Weights) -> None:
    def layer(a, b, scale_a, scale_b, bias):
        return builder.scaled_matmul(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias)

    types = [builder.Tensor(array.shape, array.dtype) for array in given.values()]
    program = builder.compile_function(layer, *types, target="gfx942")
    product = given["a"].astype("d") @ given["b"].astype("d")
    exact = product * given["scale_a"][:, None] * given["scale_b"] + given["bias"]
    error = relative_error(program.simulate("layer", *given.values()), exact)
    print(*(each.message for each in program.explanation), sep="\n")
    print(f"Simulated gfx942 against f64 on the same fp8 operands: relative error {error:.1e}")
    assert error < 1e-4


def plot(errors: dict[nf.FloatFormat, list[float]], path: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(KINDS), sharey=True)
    for position, (panel, kind) in enumerate(zip(panels, KINDS)):
        for format, values in errors.items():
            style = "x:" if format in (nf.f8E4M3FN, nf.f8E5M2) else "o-"
            panel.plot(values[position :: len(KINDS)], style, fillstyle="none", label=format.name)
        panel.set(title=kind, xlabel="block", xticks=range(BLOCKS), yscale="log")
        panel.grid(which="both", alpha=0.25)
    panels[0].set_ylabel("relative error of the layer's output")
    panels[0].yaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle("distilgpt2's linear layers, with weights and inputs in each format")
    figure.savefig(path, dpi=110)


def report(weights: Weights, tokens: list[int], plot_path: Path) -> None:
    inputs, outputs = {}, {}

    def recorded(name: str, x: np.ndarray) -> np.ndarray:
        inputs[name], outputs[name] = x, x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
        return outputs[name]

    def perplexity(predictions: np.ndarray) -> float:
        return np.exp(-predictions[range(len(tokens) - 1), tokens[1:]].mean())

    exact, errors = predict(weights, tokens, recorded), {}
    print(
        "| Format | Median layer error | Worst layer | KL from f32 | Same top token | Perplexity |"
    )
    print(f"|---|--:|--:|--:|--:|--:|\n| f32 | | | | | {perplexity(exact):.1f} |")
    for format in FORMATS:
        linear = partial(narrow_linear, weights, format)
        errors[format] = [relative_error(linear(n, x), outputs[n]) for n, x in inputs.items()]
        predictions = predict(weights, tokens, linear)
        divergence = (np.exp(exact) * (exact - predictions)).sum(-1).mean()
        same = np.sum(predictions.argmax(-1) == exact.argmax(-1))
        print(
            f"| {format} | {np.median(errors[format]):.2%} | {max(errors[format]):.2%} "
            f"| {divergence:.5f} | {same}/{len(tokens)} | {perplexity(predictions):.1f} |"
        )
    plot(errors, plot_path)
    print()
    check_in_simulator(operands(weights, nf.f8E4M3FNUZ, name := "h.0.attn.c_proj", inputs[name]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plot", type=Path, default=Path("distilgpt2.png"), help="where to save it"
    )
    plot_path = parser.parse_args().plot
    report(*download(), plot_path)
