"""Narrowing in 16-bit and 8-bit lanes, two to four times as many to a register as f32 gives."""

from narrowfloat.dialect.conversion import Conversion, Overflow
from narrowfloat.dialect.formats import FloatFormat, bf16
from narrowfloat.lowering.cpu.byte_tables import look_up_16
from narrowfloat.lowering.emulation import ceiling_code
from narrowfloat.lowering.targets import CpuTarget
from narrowfloat.lowering.values import Val, integer, select
from narrowfloat.lowering.vectors import in_groups, reinterpret, shuffle

_POINT = bf16.mantissa_bits
_INFINITY = bf16.max_code + 1


def _halves(value: Val) -> tuple[Val, Val]:
    """The high and the low half of each element."""
    parts = reinterpret(value.bits(), integer(value.width // 2))
    return shuffle(parts, parts, range(1, parts.lanes, 2)), shuffle(
        parts, parts, range(0, parts.lanes, 2)
    )


def _round_to_even(high: Val, low: Val) -> Val:
    """`high`, with `low` as its fraction."""
    is_over_half = (low | (high & 1)).compare("ugt", 1 << (low.width - 1))
    return high - is_over_half.resize(high.width, signed=True)


def to_bf16(value: Val) -> Val:
    """From f32, to nearest even. The CPU's own instruction flushes subnormals."""
    high, low = _halves(value)
    is_nan = ((high & 0x7FFF) | low.umin(1)) > _INFINITY
    assert bf16.nan_code is not None
    return select(is_nan, (high & 0x8000) | bf16.nan_code, _round_to_even(high, low))


def fits_half_lanes(format: FloatFormat) -> bool:
    """Whether bf16's fields, with a sticky last bit, are enough to round to `format`."""
    is_inside = format.smallest_subnormal / 2 >= bf16.smallest_normal and format.max * 2 < bf16.max
    has_nan = format.nan_code is not None
    return format.width == 8 and has_nan and format.mantissa_bits <= _POINT - 2 and is_inside


def to_byte(value: Val, conversion: Conversion, target: CpuTarget) -> Val:
    """From f32 or bf16, to nearest even."""
    format = conversion.result
    assert isinstance(format, FloatFormat) and format.nan_code is not None
    words = value.bits()
    if value.width == 32:
        high, low = _halves(value)
        words = high | low.umin(1)
    magnitude = words & 0x7FFF

    # Clamping first makes underflow and overflow ordinary roundings. The lower bound, half the
    # least subnormal, is a tie that goes to zero.
    binades = format.mantissa_bits + 1
    least = (bf16.bias + format.min_exponent - binades) << _POINT
    is_default = conversion.overflow is Overflow.DEFAULT
    ceiling = format.max_code + 1 if is_default else ceiling_code(conversion)
    most = _as_bf16_bits(ceiling, format)
    above_least = magnitude.umin(most).umax(least) - least

    # A code with eight bits of fraction: each binade below the normals shifts one place less.
    places = (above_least >> _POINT).umin(binades)
    significand = above_least - (places << _POINT) + (1 << _POINT)
    code = _round_to_even(*_halves(_shift_left(significand, places, target)))

    if conversion.overflow is Overflow.SATURATE:
        code = select(magnitude >= _INFINITY, format.max_code + 1, code)
    if conversion.overflow is Overflow.SATURATE_INF or format.has_infinity:
        code = select(magnitude > _INFINITY, format.nan_code, code)
    sign = _halves(words)[0] & 0x80
    return code | (sign if format.has_negative_zero else sign & (code + 0x7F))


def _as_bf16_bits(code: int, format: FloatFormat) -> int:
    """The value of a nonzero code, as if none were special."""
    shortfall = max(format.mantissa_bits + 1 - code.bit_length(), 0)
    exponent = bf16.bias - format.bias - shortfall
    return (code << (shortfall + _POINT - format.mantissa_bits)) + (exponent << _POINT)


def _shift_left(words: Val, places: Val, target: CpuTarget) -> Val:
    """Only AVX-512 shifts words by differing amounts; older CPUs multiply by a looked-up power."""
    if target.vector_bytes == 64 or not target.is_x86:
        return words << places

    def powers(some: Val) -> Val:
        positions = reinterpret(some | 0x8000, integer(8))
        return reinterpret(look_up_16([1 << n for n in range(8)], positions), integer(16))

    return words * in_groups(target.vector_bytes // 2, powers, places)
