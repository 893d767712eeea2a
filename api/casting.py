"""Casts of arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from narrowfloat.builder import compile_function
from narrowfloat.dialect.conversion import (
    IntegerFormat,
    Rounding,
    make_conversion,
    number_format,
)
from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.dialect.formats import BY_DTYPE, FloatFormat
from narrowfloat.dialect.ops import build_convert
from narrowfloat.dialect.verification import fnuz_twin
from narrowfloat.lowering.decompose import mend_ocp_codes
from narrowfloat.lowering.generic import Operand, build_generic
from narrowfloat.lowering.values import Val
from narrowfloat.program import unchecked_entry
from narrowfloat.runtime.arrays import (
    Array,
    allocating,
    as_array,
    row_major,
    source_format,
    wrong_dtype,
)


def _elementwise(
    compute: Callable[..., ir.Value], widths: list[int], threads: int | None
) -> Callable[..., int]:
    """Compiles `compute` over flat arrays of integers of `widths`; the last is the output."""

    def elementwise(*buffers: ir.Value) -> None:
        *inputs, output = map(Operand.whole, buffers)
        build_generic(inputs, [output], [False], lambda *values: [compute(*values[:-1])])

    types = [f"memref<?xi{width}>" for width in widths]
    return unchecked_entry(compile_function(elementwise, *types, threads=threads))


class _Kernel(NamedTuple):
    run: Callable[..., int]
    dtype: np.dtype[Any]
    is_stochastic: bool


@lru_cache(maxsize=1024, typed=True)
def _cast_kernel(
    dtype: np.dtype[Any],
    to: Any,
    source: Any,
    rounding: str,
    overflow: str,
    limit: float | None,
    threads: int | None,
) -> _Kernel:
    result = number_format(to)
    if isinstance(result, IntegerFormat) and result.width == 1:
        raise ArgumentError("cannot cast to bool; compare with zero instead")
    origin = source_format(dtype, source, "x")
    conversion = make_conversion(origin, result, rounding, overflow, limit)
    is_stochastic = conversion.rounding is Rounding.STOCHASTIC

    def compute(value: Val, random: Val | None = None) -> ir.Value:
        return build_convert(value, conversion, random, codes=True)

    widths = [dtype.itemsize * 8, *[32] * is_stochastic, result.array_dtype.itemsize * 8]
    return _Kernel(_elementwise(compute, widths, threads), result.array_dtype, is_stochastic)


def cast(
    x: Any,
    to: Any,
    *,
    source: Any = None,
    rounding: str = "to_nearest_even",
    overflow: str = "default",
    limit: float | None = None,
    random: Any = None,
    out: Any = None,
    threads: int | None = None,
) -> Array:
    """Rounds each element of `x` once, to `to`: a `FloatFormat` or a NumPy dtype.

    A format with no dtype travels as unsigned codes, and `source` names the format of such input.
    `random` holds one uint32 per element, for `rounding="stochastic"`.
    """
    x = as_array(x, "x")
    try:
        run, dtype, is_stochastic = _cast_kernel(
            x.dtype, to, source, rounding, overflow, limit, threads
        )
    except TypeError as error:
        raise ArgumentError(f"cast takes formats, names and numbers as options: {error}") from None
    inputs = [row_major(x).ravel()]
    if is_stochastic or random is not None:
        inputs.append(_random_words(random, x.shape, is_stochastic))
    if out is None:
        result = allocating(np.empty, x.shape, dtype)
        run(*inputs, result.ravel())
        return result

    target = _checked_output(out, x.shape, dtype)
    if target.flags.carray and not any(np.may_share_memory(target, each) for each in inputs):
        run(*inputs, target.ravel())
    else:
        result = allocating(np.empty, x.shape, dtype)
        run(*inputs, result.ravel())
        target[...] = result
    return out


def _random_words(random: Any, shape: tuple[int, ...], is_stochastic: bool) -> Array:
    if random is None or not is_stochastic:
        raise ArgumentError("random must be given with rounding='stochastic', and only then")
    words = as_array(random, "random")
    if words.dtype.newbyteorder("=") != np.uint32:
        raise wrong_dtype("random", words.dtype, np.dtype(np.uint32))
    if words.shape != shape:
        raise ArgumentError(f"random must have the shape of x, {shape}, not {words.shape}")
    return row_major(words).ravel()


def _checked_output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if not hasattr(out, "shape") or isinstance(out, np.generic):
        raise ArgumentError(f"out must be an array, not {type(out).__name__}")
    array = as_array(out, "out")
    if array.dtype != dtype:
        raise wrong_dtype("out", array.dtype, dtype)
    if array.shape != shape:
        raise ArgumentError(f"out must have the shape of x, {shape}, not {array.shape}")
    if not array.flags.writeable:
        raise ArgumentError("out is read-only")
    return array


@lru_cache
def _bridge_kernel(format: FloatFormat) -> Callable[..., int]:
    return _elementwise(lambda codes: mend_ocp_codes(codes, format), [8, 8], None)


def ocp_to_fnuz(x: Any, scale: Any) -> tuple[Array, Any]:
    """An OCP fp8 array and its scale as FNUZ: `array * scale` keeps every finite value.

    -0 becomes 0; NaN and infinity become NaN.
    """
    x = as_array(x, "x")
    format = BY_DTYPE.get(x.dtype)
    twin = fnuz_twin(format, x.dtype)
    scales = as_array(scale, "scale")
    scale_format = BY_DTYPE.get(scales.dtype.newbyteorder("="))
    if type(scale) is not int and (scale_format is None or scale_format.width < 16):
        raise ArgumentError(
            f"scale must be of bfloat16, float16, float32 or float64, not {scales.dtype}"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        doubled = scales + scales
        if np.any(np.isinf(doubled) & np.isfinite(scales)):
            raise ArgumentError(f"twice the scale overflows {scales.dtype}")
    result = allocating(np.empty, x.shape, twin.dtype)
    _bridge_kernel(format)(row_major(x).ravel(), result.ravel())
    return result, scale * 2 if type(scale) in (int, float) else doubled
