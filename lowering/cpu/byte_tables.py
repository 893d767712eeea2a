"""Casts from 8-bit formats as table look-ups in registers, on x86."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.dialect import reference
from narrowfloat.dialect.conversion import Conversion
from narrowfloat.dialect.formats import FloatFormat, bf16
from narrowfloat.lowering.cpu.permutes import look_up_16, permute_pair, table
from narrowfloat.lowering.values import Val, integer, select
from narrowfloat.lowering.vectors import reinterpret, shuffle


def _look_up_128(entries: NDArray[Any], codes: Val) -> Val:
    """Ignores the top bit of each of 64 bytes."""
    return permute_pair(table(8, entries[:64]), table(8, entries[64:128]), codes)


def _look_up_256(entries: NDArray[Any], codes: Val) -> Val:
    """Negative codes mostly repeat the positive ones, but for a sign, which saves a permute."""
    if not entries.any():
        return codes.like(0)
    found = _look_up_128(entries, codes)
    for sign in (0, 0x80):
        if (entries[129:] == entries[1:128] ^ sign).all():
            found = found ^ (codes & sign) if sign else found
            is_regular = entries[128] == entries[0] ^ sign
            return found if is_regular else select(codes.eq(0x80), int(entries[128]), found)
    return select(codes < 0, _look_up_128(entries[128:], codes), found)


@cache
def _results(conversion: Conversion) -> NDArray[Any]:
    source, result = conversion.source, conversion.result
    assert isinstance(source, FloatFormat) and isinstance(result, FloatFormat)
    values = reference.decode(source, np.arange(256))
    return reference.encode(
        result, values, conversion.rounding, conversion.overflow, conversion.limit
    )


def _interleave(low: Val, high: Val) -> Val:
    """Elements of twice the width, from their halves."""
    lanes = low.lanes
    pairs = shuffle(low, high, [at for lane in range(lanes) for at in (lane, lanes + lane)])
    return reinterpret(pairs, integer(2 * low.width))


def by_permutes(codes: Val, conversion: Conversion) -> Val:
    """Any deterministic cast of 64 codes, a byte of the result at a time. Needs AVX512-VBMI."""
    results = _results(conversion)
    tables = results.view(np.uint8).reshape(256, results.itemsize).T
    planes = [_look_up_256(plane, codes.bits()) for plane in tables]
    while len(planes) > 1:
        planes = list(map(_interleave, planes[::2], planes[1::2]))
    return planes[0]


def fnuz_to_bf16(codes: Val, format: FloatFormat) -> Val:
    """One register of codes. A normal value is its shifted code plus a constant; the subnormals
    and NaN, which fit in a 16-entry table, each have a constant of their own."""
    codes, normal = codes.bits(), 1 << format.mantissa_bits
    shift, nan_entry = bf16.mantissa_bits - format.mantissa_bits, 15
    small = np.arange(normal + 1)
    addends = np.zeros(16, np.uint16)
    addends[small] = _results(Conversion(format, bf16))[small] - (small << shift)
    addends[nan_entry] = _results(Conversion(format, bf16))[0x80] & 0x7FFF
    magnitude = codes & 0x7F
    entry = magnitude.umin(normal) | (codes.eq(0x80).resize(8, signed=True) & nan_entry)
    low, high = (look_up_16(half.tolist(), entry) for half in (addends & 0xFF, addends >> 8))
    return _interleave(low, high ^ (codes & 0x80)) + (magnitude.resize(16) << shift)
