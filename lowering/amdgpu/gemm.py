"""A contraction as one MFMA kernel."""

from functools import partial, reduce
from operator import and_

from mlir import ir

from narrowfloat.dialect.diagnostics import explain, remark
from narrowfloat.lowering.amdgpu.block_scales import BlockScales
from narrowfloat.lowering.amdgpu.epilogue import Epilogue
from narrowfloat.lowering.amdgpu.launch import (
    MAX_GRID_THREADS,
    WORD_BYTES,
    Workgroup,
    launch,
    require_at_most,
)
from narrowfloat.lowering.amdgpu.lds import CHUNK_WORDS, LdsTile
from narrowfloat.lowering.amdgpu.main_loop import MainLoop
from narrowfloat.lowering.amdgpu.mfma import BLOCK, Mfma, instructions_for
from narrowfloat.lowering.amdgpu.products import Products
from narrowfloat.lowering.amdgpu.staging import Stager, Staging
from narrowfloat.lowering.amdgpu.sweeps import is_empty
from narrowfloat.lowering.amdgpu.tile_choice import best_plan, requested_plan
from narrowfloat.lowering.amdgpu.tiles import Plan
from narrowfloat.lowering.amdgpu.waves import Wave, count_groups, find_region
from narrowfloat.lowering.amdgpu.windows import Window
from narrowfloat.lowering.contraction import Contraction, K, M
from narrowfloat.lowering.control import branch, carrying_loop
from narrowfloat.lowering.targets import GpuTarget
from narrowfloat.lowering.values import Index, Val, index, is_exactly, minimum, select

SKINNY_ROWS = 64
"""A dynamic M gets a second kernel, for sizes up to this."""


def emit_gemm(contraction: Contraction, target: GpuTarget, tile: str | None) -> None:
    instructions = instructions_for(contraction.lhs.format, contraction.rhs.format, target)
    choose = partial(best_plan, contraction, instructions, target)
    requested = None if tile is None else requested_plan(tile, contraction, instructions, target)
    if is_empty(contraction.tail.sizes[:K]):
        return
    _remark_on_slow_paths(contraction, instructions[0], target)
    emit = partial(_emit_launch, contraction, target)
    plan, m = requested or choose(contraction.m), contraction.m
    if requested or isinstance(m, int) or (skinny := choose(SKINNY_ROWS // 2)) == plan:
        emit(plan, "gemm")
    else:
        branch(
            m > SKINNY_ROWS,
            partial(emit, plan, "gemm"),
            partial(emit, skinny, "gemm_skinny", f" where M is at most {SKINNY_ROWS}"),
        )


def _remark_on_slow_paths(contraction: Contraction, mfma: Mfma, target: GpuTarget) -> None:
    say, lhs, rhs = partial(remark, ir.Location.current), contraction.lhs, contraction.rhs
    for factor, format in ((lhs, mfma.lhs), (rhs, mfma.rhs)):
        if factor.format != format:
            say(
                f"widens {factor.format} to {format} on its way into LDS, "
                f"as {target.chip} has no MFMA for {lhs.format} x {rhs.format}"
            )
        size = contraction.tail.sizes[factor.axis]
        has_run = factor.view.is_contiguous(K) or factor.view.is_contiguous(factor.axis)
        if not has_run and not (is_exactly(size, 1) and is_exactly(contraction.k, 1)):
            say(f"loads a {factor.format} operand by element, as no stride of it is known to be 1")
    if obstacle := contraction.tail.body.obstacle:
        say(f"runs its fused tail on scalars, as '{obstacle.name}' has no vector form")


def _emit_launch(
    contraction: Contraction, target: GpuTarget, plan: Plan, name: str, case: str = ""
) -> None:
    tile = plan.tile
    explain(ir.Location.current, f"{contraction}: {plan.mfma.name}, tile {tile}{case}")
    stagings = _stagings(contraction, plan)
    for staging in stagings:
        rows = minimum(contraction.tail.sizes[staging.factor.axis], staging.lds.rows)
        Window(staging.factor, rows, minimum(contraction.k, tile.k)).require_in_reach(staging.rows)
    groups = count_groups(contraction, tile)
    message = f"has more tiles of {tile.m}x{tile.n} than a grid has room for"
    require_at_most(groups, MAX_GRID_THREADS // tile.threads, message)
    with launch(name, groups, tile.threads, plan.lds_bytes // WORD_BYTES) as group:
        _emit_body(contraction, target, plan, group, stagings)


def _stagings(contraction: Contraction, plan: Plan) -> list[Staging]:
    """Interleaved rows serve the transposing writes, and give a lane neighbouring outputs."""
    tile, stagings, start = plan.tile, [], 0
    for factor, format, rows in (
        (contraction.lhs, plan.mfma.lhs, tile.m),
        (contraction.rhs, plan.mfma.rhs, tile.n),
    ):
        is_plain = factor.axis == M and factor.view.is_contiguous(K)
        interleave = 1 if is_plain else min(CHUNK_WORDS, rows // BLOCK)
        lds = LdsTile(start, rows, plan.row_bytes // WORD_BYTES, interleave)
        stagings.append(Staging.choose(factor, contraction.tail.sizes, format, tile, lds))
        start = lds.end
    return stagings


def _emit_body(
    contraction: Contraction,
    target: GpuTarget,
    plan: Plan,
    group: Workgroup,
    stagings: list[Staging],
) -> None:
    region = find_region(group.number, contraction, plan.tile, target)
    wave = Wave.of(group.thread, plan.tile)
    lds = {staging.factor.axis: staging.lds for staging in stagings}
    stagers = [
        Stager(staging, group, staging.factor.view.address(region.point(0, 0)), rows)
        for staging, rows in zip(stagings, (region.rows, region.columns))
    ]
    scales = BlockScales(contraction, region, wave, lds) if contraction.scales else None
    products = Products(plan, group, wave, lds, scales)

    def run(start: Index, stop: Index, sums: list[Val]) -> list[Val]:
        products.sums = sums
        MainLoop(plan, group, stagers, products).run(start, stop)
        return products.sums

    k, sums = contraction.k, products.sums
    conditions = [each for staging in stagings if (each := staging.whole_tiles_are_safe())]
    if conditions:
        # Where they are not, each tile is loaded with the care that the last one gets.
        span = select(reduce(and_, conditions), index(k).max(1), plan.tile.k)

        def run_span(start: Val, sums: list[Val]) -> list[Val]:
            group.barrier()
            return run(start, (start + span).min(k), sums)

        sums = carrying_loop(0, k, span, sums, run_span)
    else:
        has_terms = k > 0 if isinstance(k, int) or scales else True
        sums = branch(has_terms, partial(run, 0, k, sums), lambda: sums, [s.type for s in sums])
    Epilogue(contraction, plan, group, region, wave, lds).emit(sums)
