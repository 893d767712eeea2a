"""Loops flattened into numbered items of work, for threads to share out."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from narrowfloat.lowering.access import Lanes, View
from narrowfloat.lowering.amdgpu.launch import ACCESS_BYTES, floor_power_of_two, is_multiple
from narrowfloat.lowering.nest import LoopNest, delinearize
from narrowfloat.lowering.values import Index, Val, is_exactly, product


@dataclass(frozen=True)
class Sweep:
    """A box of iterations. Along its last loop it begins at `start`, and an item is a vector."""

    sizes: tuple[Index, ...]
    lanes: Lanes
    start: Index = 0

    @property
    def count(self) -> Index:
        return product(self.sizes)

    def point(self, item: Val) -> list[Index]:
        point = delinearize(item, self.sizes)
        if point:
            point[-1] = point[-1] * (self.lanes.width or 1) + self.start
        return point


def sweeps(sizes: Sequence[Index], width: int, axis: int) -> list[Sweep]:
    """Whole vectors along the last of `sizes`, which is loop `axis`; then the scalars left."""
    if width == 1:
        return [Sweep(tuple(sizes), Lanes())]
    *outer, inner = sizes
    vectors = Sweep((*outer, inner // width), Lanes(width, axis))
    if is_multiple(inner, width):
        return [vectors]
    return [vectors, Sweep((*outer, inner % width), Lanes(), inner // width * width)]


def vector_width(nest: LoopNest, axis: int) -> int:
    """Enough lanes along `axis` to give the narrowest contiguous operand its widest access."""
    contiguous = [view for view in nest.views if view.buffer and view.is_contiguous(axis)]
    if nest.body.obstacle or not contiguous:
        return 1
    width = ACCESS_BYTES // min(map(element_bytes, contiguous))
    size = nest.sizes[axis]
    return max(1, min(width, floor_power_of_two(size)) if isinstance(size, int) else width)


def element_bytes(view: View) -> int:
    element = view.element
    return -(-element.width // 8) if isinstance(element, ir.IntegerType | ir.FloatType) else 8


def is_empty(sizes: Sequence[Index]) -> bool:
    return any(is_exactly(size, 0) for size in sizes)
