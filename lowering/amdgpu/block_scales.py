"""Scales that change every `SCALE_BLOCK` elements along K, applied to MFMA results."""

from narrowfloat.dialect.definition import SCALE_BLOCK
from narrowfloat.lowering.access import Lanes, View
from narrowfloat.lowering.amdgpu.launch import is_multiple
from narrowfloat.lowering.amdgpu.lds import LdsTile
from narrowfloat.lowering.amdgpu.mfma import BLOCK, SUMS_PER_LANE
from narrowfloat.lowering.amdgpu.waves import Region, Wave
from narrowfloat.lowering.contraction import Contraction, M, N
from narrowfloat.lowering.values import Index, Val, fma, index, minimum, select
from narrowfloat.lowering.vectors import from_lanes

_Key = tuple[int, int, int, int]
"""A scale, a block along K, and a wave's blocks along M and N; 0 where the scale is uniform."""


class BlockScales:
    """Needs a K of at least 1."""

    def __init__(
        self, contraction: Contraction, region: Region, wave: Wave, lds: dict[int, LdsTile]
    ) -> None:
        self._contraction, self._region = contraction, region
        self._loaded: dict[_Key, Val] = {}
        # Sums wholly past K are 0, which an infinite scale would turn into NaN.
        self._passes_k = not is_multiple(contraction.k, wave.tile.k) and (
            wave.tile.k > SCALE_BLOCK or wave.tile.waves_k > 1
        )

        def position(axis: int, block: int, lane: Index, count: Index) -> Index:
            line = wave.first_line(axis) + lane + block * wave.block_distance(axis) * BLOCK
            return minimum(lds[axis].row_of(line), count - 1)

        first = wave.part * SUMS_PER_LANE
        self._rows = [
            [position(M, block, first + each, region.rows) for each in range(SUMS_PER_LANE)]
            for block in range(wave.tile.blocks_m)
        ]
        self._columns = [
            position(N, block, wave.lane, region.columns) for block in range(wave.tile.blocks_n)
        ]

    def load(self, k: Index, blocks: int) -> None:
        """Loads the scales of `blocks` blocks from `k` on."""
        self._loaded = {}
        for block in range(blocks):
            start, size = index(k + block * SCALE_BLOCK), self._contraction.k
            position = start.min(size - 1) // SCALE_BLOCK
            for number, view in enumerate(self._contraction.scales):
                for row in range(1 if view.is_uniform(M) else len(self._rows)):
                    for column in range(1 if view.is_uniform(N) else len(self._columns)):
                        scale = self._load(view, position, row, column)
                        if self._passes_k:
                            scale = select(start < size, scale, 0)
                        self._loaded[number, block, row, column] = scale

    def _load(self, view: View, block: Val, row: int, column: int) -> Val:
        rows = self._rows[row][: 1 if view.is_uniform(M) else None]
        points = (self._region.point(each, self._columns[column], block) for each in rows)
        scales = [Lanes().load(view, point) for point in points]
        return from_lanes(scales) if len(scales) > 1 else scales[0]

    def add(self, sums: Val, unscaled: Val, block: int, row: int, column: int) -> Val:
        *others, last = (
            self._loaded[
                n, block, row * (not view.is_uniform(M)), column * (not view.is_uniform(N))
            ]
            for n, view in enumerate(self._contraction.scales)
        )
        for scale in others:
            unscaled = unscaled * scale
        return fma(unscaled, last, sums)
