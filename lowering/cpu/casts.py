"""Casts that a CPU can do faster than by the general emulation."""

from narrowfloat.dialect.conversion import Conversion
from narrowfloat.lowering.casts import Method, standard
from narrowfloat.lowering.targets import CpuTarget


def native_cast(conversion: Conversion, lanes: int, target: CpuTarget) -> Method | None:
    if not target.is_x86:
        return standard(conversion, ("fcvt", "fcvt"))
    return standard(conversion, ("vcvtps2ph", "vcvtph2ps") if "f16c" in target.features else None)
