"""Expected results of casts, from gfloat."""

import gfloat
import numpy as np
from running import wide

MODES = {
    "to_nearest_even": gfloat.RoundMode.TiesToEven,
    "to_nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "upward": gfloat.RoundMode.TowardPositive,
    "downward": gfloat.RoundMode.TowardNegative,
}


def describe(format):
    return gfloat.FormatInfo(
        format.name,
        k=1 + format.exponent_bits + format.mantissa_bits,
        precision=format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if format.specials == "ieee" else gfloat.Domain.Finite,
        has_nz=format.specials != "fnuz",
        num_high_nans={"ieee": 2**format.mantissa_bits - 1, "fn": 1}.get(format.specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )


def values_of(format, codes):
    with np.errstate(all="ignore"):
        return gfloat.decode_ndarray(describe(format), np.asarray(codes).astype(np.int64))


def rounded(format, x, rounding="to_nearest_even", overflow="default", limit=None, random=None):
    x, info = wide(x), describe(format)
    if random is None:
        mode = {"rnd": MODES[rounding]}
    else:
        mode = {"rnd": gfloat.RoundMode.StochasticFastest, "srbits": wide(random), "srnumbits": 32}
    with np.errstate(all="ignore"):
        saturated = gfloat.round_ndarray(info, x, sat=True, **mode)
        if limit is not None:
            top = gfloat.round_float(info, limit, gfloat.RoundMode.TowardZero)
            saturated = np.clip(saturated, -top, top)
        if format.specials == "finite":
            return np.where(np.isnan(x), 0, saturated)
        if overflow == "saturate_inf":
            return saturated
        plain = gfloat.round_ndarray(info, x, **mode)
    return (
        plain
        if overflow == "default" and limit is None
        else np.where(np.isinf(x), plain, saturated)
    )


def all_codes(format):
    return np.arange(2**format.width).astype(format.code_dtype).view(format.array_dtype)


def hard_inputs(format, dtype):
    """Every value of `format` and every tie, each with its two neighbours, and the specials."""
    values = values_of(format, np.arange(format.max_code + 1))
    values = np.append(values, 2 * values[-1] - values[-2])
    extremes = np.finfo(dtype)
    others = [np.inf, extremes.max, extremes.tiny, values[1] / 4, values[1] / 2**20]
    with np.errstate(over="ignore"):
        points = np.concatenate([values, values[:-1] + np.diff(values) / 2, others]).astype(dtype)
        around = [np.nextafter(points, dtype(side)) for side in (0, np.inf)]
    bits = np.array([np.inf], dtype).view(f"u{extremes.bits // 8}")
    nans = np.concatenate([bits + 1, bits | bits >> 1, bits | bits - 1]).view(dtype)
    positive = np.concatenate([points, *around, nans])
    return np.concatenate([positive, -positive])
