"""The pass that moves the bodies of parallel loops into functions for threads to run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from mlir import ir
from mlir.dialects import llvm

from narrowfloat.dialect.traversal import ancestors, block_ops, defining_op, nested_ops
from narrowfloat.lowering.cpu.pthreads import (
    call_run_workers,
    define_run_workers,
    internal_function,
    pointer,
    stack_slots,
)
from narrowfloat.lowering.cpu.threads import WORKERS, at_function_entry
from narrowfloat.lowering.rewriting import before
from narrowfloat.lowering.values import Val, constant, emit, integer
from narrowfloat.passes.base import Pass

_CONSTANTS = ("arith.constant", "ub.poison", "vector.constant_mask", "memref.get_global")

Uses = dict[ir.Value, list[tuple[ir.Operation, int]]]


@dataclass(frozen=True)
class OutlineThreads(Pass):
    """Runs the parallel loops of CPU kernels on pthreads."""

    name = "narrow-outline-threads"
    needs_module = True

    def apply(self, root: ir.Operation) -> None:
        teams: dict[ir.Operation, list[ir.Operation]] = {}
        for op in nested_ops(root, {"scf.for"}):
            if WORKERS in op.attributes:
                module = next(outer for outer in ancestors(op) if outer.name == "builtin.module")
                teams.setdefault(module, []).append(op)
        for module, loops in teams.items():
            define_run_workers(module)
            for team, name in zip(loops, _free_names(module)):
                with before(team):
                    _outline(team, module, name)
                team.erase()


def _free_names(module: ir.Operation) -> Iterator[str]:
    taken = ir.SymbolTable(module)
    return (name for number in count() if (name := f"narrow.worker.{number}") not in taken)


def _outline(team: ir.Operation, module: ir.Operation, name: str) -> None:
    """Workers share a record: the next worker's number, then the values that they capture."""
    body = team.regions[0].blocks[0]
    uses = _outside_values(body)
    captured = [value for value in uses if not _is_constant(value)]
    fields = [integer(64), *(_llvm_type(value.type) for value in captured)]
    record = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, fields))})>")

    def field(shared: Val, position: int) -> ir.Value:
        return llvm.getelementptr(pointer(), shared, [], [0, position], record, 0)

    with at_function_entry():
        shared = stack_slots(record, constant(integer(64), 1))
    for position, value in enumerate([constant(integer(64), 0), *captured]):
        llvm.store(_retyped(value, fields[position]), field(shared, position))
    call_run_workers(name, shared, Val(team.operands[1]))

    with internal_function(module, name, pointer(), [pointer()]) as (shared,):
        one = constant(integer(64), 1)
        worker = llvm.atomicrmw(llvm.AtomicBinOp.add, shared, one, llvm.AtomicOrdering.monotonic)
        body.arguments[0].replace_all_uses_with(Val(worker).to_index())
        inside = {
            value: _retyped(llvm.load(fields[position], field(shared, position)), value.type)
            for position, value in enumerate(captured, 1)
        }
        for value, places in uses.items():
            copy = inside[value] if value in inside else value.owner.operation.clone().result
            for op, position in places:
                op.operands[position] = copy
        end = llvm.ReturnOp(arg=shared)
    for op in block_ops(body)[:-1]:
        op.move_before(end)


def _outside_values(body: ir.Block) -> Uses:
    """The values from outside `body` that it uses, and where."""
    ops = [inner for op in block_ops(body) for inner in nested_ops(op)]
    own = set(body.arguments)
    for op in ops:
        own.update(op.results)
        for region in op.regions:
            for block in region:
                own.update(block.arguments)
    uses: Uses = {}
    for op in ops:
        for position, operand in enumerate(op.operands):
            if operand not in own:
                uses.setdefault(operand, []).append((op, position))
    return uses


def _is_constant(value: ir.Value) -> bool:
    op = defining_op(value)
    return op is not None and op.name in _CONSTANTS


def _retyped(value: ir.Value, type: ir.Type) -> ir.Value:
    """A cast that cancels against the one that the conversion to LLVM will add."""
    return value if value.type == type else emit("builtin.unrealized_conversion_cast", type, value)


def _llvm_type(type: ir.Type) -> ir.Type:
    """What upstream's conversion makes of `type`; the bindings do not expose its converter."""
    if isinstance(type, ir.MemRefType):
        space = type.memory_space
        address = f"ptr<{space.value}>" if isinstance(space, ir.IntegerAttr) else "ptr"
        shape = [f"array<{type.rank} x i64>"] * 2 if type.rank else []
        return ir.Type.parse(f"!llvm.struct<({', '.join([address, address, 'i64', *shape])})>")
    if isinstance(type, ir.VectorType):
        *outer, lanes = type.shape or [1]
        result = ir.VectorType.get([lanes], _llvm_type(type.element_type))
        for size in reversed(outer):
            result = ir.Type.parse(f"!llvm.array<{size} x {result}>")
        return result
    if isinstance(type, ir.ComplexType):
        return ir.Type.parse(f"!llvm.struct<({type.element_type}, {type.element_type})>")
    if isinstance(type, ir.IndexType):
        return integer(64)
    if isinstance(type, ir.IntegerType) or (isinstance(type, ir.FloatType) and type.width <= 8):
        return integer(type.width)
    return type
