"""Choosing a GEMM's tile, by a rough model of the cycles that each would take."""

import math
from collections.abc import Sequence

from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.lowering.amdgpu.mfma import BLOCK, Mfma
from narrowfloat.lowering.amdgpu.sweeps import element_bytes
from narrowfloat.lowering.amdgpu.tiles import SIMDS, Plan, Tile, parse_tile, standard_tiles
from narrowfloat.lowering.contraction import Contraction, Factor, K
from narrowfloat.lowering.targets import GpuTarget
from narrowfloat.lowering.values import Index

_UNKNOWN_SIZE = 4096
_UNKNOWN_BATCH = 8
_LOAD_LATENCY = 1000
_BYTES_PER_CYCLE = 32
"""What one compute unit draws from L2."""
_LINE_BYTES = 64


def requested_plan(
    text: str, contraction: Contraction, instructions: Sequence[Mfma], target: GpuTarget
) -> Plan:
    plan = _plan(parse_tile(text), contraction, instructions, target)
    if obstacle := plan.obstacle(target):
        raise ArgumentError(f"cannot use tile {text}: with {plan.mfma.lhs} operands it {obstacle}")
    return plan


def best_plan(
    contraction: Contraction, instructions: Sequence[Mfma], target: GpuTarget, m: Index
) -> Plan:
    """The standard tile that suits the contraction best, were its M `m`."""
    tiles = standard_tiles(instructions[0].element_bytes)
    plans = (_plan(tile, contraction, instructions, target) for tile in tiles)
    return min(
        (plan for plan in plans if not plan.obstacle(target)),
        key=lambda plan: _cycles(plan, contraction, target, m),
    )


def _plan(
    tile: Tile, contraction: Contraction, instructions: Sequence[Mfma], target: GpuTarget
) -> Plan:
    """With the fastest instruction that fits the tile; if none does, with the smallest."""
    plans = [Plan(tile, mfma, bool(contraction.scales)) for mfma in instructions]
    return next((plan for plan in plans if not plan.obstacle(target)), plans[-1])


def _cycles(plan: Plan, contraction: Contraction, target: GpuTarget, rows: Index) -> float:
    tile = plan.tile
    m, n, k = (_guess(size, _UNKNOWN_SIZE) for size in (rows, contraction.n, contraction.k))
    batch = math.prod(_guess(size, _UNKNOWN_BATCH) for size in contraction.batch)
    groups = batch * math.ceil(m / tile.m) * math.ceil(n / tile.n)
    per_unit = math.ceil(groups / target.compute_units)
    instructions = tile.m * tile.n * tile.k / (BLOCK * BLOCK * plan.mfma.k)
    computing = instructions * plan.mfma.cycles / min(SIMDS, tile.waves * per_unit)
    loading = _load_cycles(contraction.lhs, min(m, tile.m), tile.k)
    loading += _load_cycles(contraction.rhs, min(n, tile.n), tile.k)
    # Workgroups that share a compute unit wait for their loads at the same time.
    waiting = math.ceil(per_unit / plan.groups_per_unit(target)) * _LOAD_LATENCY
    steps = math.ceil(k / tile.k)
    return steps * max(per_unit * (computing + loading), waiting) + waiting


def _load_cycles(factor: Factor, rows: int, k: int) -> float:
    width = element_bytes(factor.view)
    if factor.view.is_contiguous(K):
        return rows * max(k * width, _LINE_BYTES) / _BYTES_PER_CYCLE
    if factor.view.is_contiguous(factor.axis):
        return k * max(rows * width, _LINE_BYTES) / _BYTES_PER_CYCLE
    return rows * k


def _guess(size: Index, unknown: int) -> int:
    return size if isinstance(size, int) else unknown
