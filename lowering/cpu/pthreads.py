"""The two functions through which generated code meets the C library's threads.

Threads live for one call and share no state between calls, so `fork` and concurrent callers need
no care, and an object file needs no runtime of ours.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import llvm

from narrowfloat.dialect.diagnostics import op_error
from narrowfloat.lowering.control import carrying_loop, loop
from narrowfloat.lowering.targets import CpuTarget
from narrowfloat.lowering.values import Val, constant, emit, index, integer, select

_CPU_COUNT = "narrow.cpu_count"
_RUN_WORKERS = "narrow.run_workers"
_AFFINITY_BYTES = 1024  # a bit for each of the 8,192 CPUs that Linux can have
_DARWIN_SC_NPROCESSORS_ONLN = 58
_DYNAMIC = -(2**31)  # how llvm.getelementptr marks an index that is an operand


def pointer() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def stack_slots(element: ir.Type, count: Val) -> Val:
    return Val(llvm.alloca(pointer(), count, element))


def slot(slots: Val, element: ir.Type, number: Val) -> Val:
    """The address of one of `slots`."""
    return Val(llvm.getelementptr(pointer(), slots, [number.resize(64)], [_DYNAMIC], element, 0))


def call_cpu_count(module: ir.Operation, target: CpuTarget) -> Val:
    """How many CPUs the caller may run on."""
    if not _has_function(module, _CPU_COUNT):
        with internal_function(module, _CPU_COUNT, integer(64), []):
            count = _online_cpus(module) if "apple" in target.triple else _allowed_cpus(module)
            llvm.ReturnOp(arg=count.max(1))
    return call(_CPU_COUNT, integer(64), []).to_index()


def _online_cpus(module: ir.Operation) -> Val:
    name = constant(integer(32), _DARWIN_SC_NPROCESSORS_ONLN)
    return _call_libc(module, "sysconf", integer(64), [name])


def _allowed_cpus(module: ir.Operation) -> Val:
    size, caller = constant(integer(64), _AFFINITY_BYTES), constant(integer(32), 0)
    mask = stack_slots(integer(64), size // 8)
    status = _call_libc(module, "sched_getaffinity", integer(32), [caller, size, mask])
    count = _call_libc(module, "__sched_cpucount", integer(32), [size, mask])
    return select(status.eq(0), count, 1).resize(64)


def define_run_workers(module: ir.Operation) -> None:
    if _has_function(module, _RUN_WORKERS):
        return
    parameters = [pointer(), pointer(), integer(64)]
    with internal_function(module, _RUN_WORKERS, integer(64), parameters) as arguments:
        work, shared, workers = arguments
        handles, null = stack_slots(integer(64), workers), emit("llvm.mlir.zero", pointer())

        def start(_: Val, started: list[Val]) -> list[Val]:
            # A thread that cannot be made leaves its share to the others.
            operands = [slot(handles, integer(64), started[0]), null, work, shared]
            status = _call_libc(module, "pthread_create", integer(32), operands)
            return [started[0] + status.eq(0).to_index()]

        (started,) = carrying_loop(1, workers.to_index(), 1, [index(0)], start)
        llvm.CallOp(pointer(), [work, shared], [], [])
        with loop(0, started) as number:
            thread = Val(llvm.load(integer(64), slot(handles, integer(64), number)))
            _call_libc(module, "pthread_join", integer(32), [thread, null])
        llvm.ReturnOp(arg=started.resize(64))


def call_run_workers(work: str, shared: Val, workers: Val) -> None:
    """Calls `work(shared)` on this thread and on up to `workers - 1` new ones, and waits."""
    address = Val(llvm.mlir_addressof(pointer(), work))
    call(_RUN_WORKERS, integer(64), [address, shared, workers.resize(64)])


@contextmanager
def internal_function(
    module: ir.Operation, name: str, result: ir.Type, parameters: Sequence[ir.Type]
) -> Iterator[list[Val]]:
    function = _declare(module, name, result, parameters)
    function.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    function.attributes["no_inline"] = ir.UnitAttr.get()
    with ir.InsertionPoint(entry := function.body.blocks.append(*parameters)):
        yield [Val(argument) for argument in entry.arguments]


def _declare(
    module: ir.Operation, name: str, result: ir.Type, parameters: Sequence[ir.Type]
) -> llvm.LLVMFuncOp:
    type = ir.Type.parse(f"!llvm.func<{result} ({', '.join(map(str, parameters))})>")
    start = ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
    return llvm.LLVMFuncOp(name, ir.TypeAttr.get(type), ip=start)


def _has_function(module: ir.Operation, name: str) -> bool:
    # Ours come first in the module, so this ends early; a symbol table would visit everything.
    for op in module.regions[0].blocks[0]:
        if "sym_name" in op.attributes and op.attributes["sym_name"].value == name:
            if op.operation.name != "llvm.func":
                raise op_error(op, "has a name that threads need; rename it, or set threads to 1")
            return True
    return False


def call(name: str, result: ir.Type, operands: Sequence[Val]) -> Val:
    return Val(llvm.CallOp(result, operands, [], [], callee=name).result)


def _call_libc(module: ir.Operation, name: str, result: ir.Type, operands: Sequence[Val]) -> Val:
    if not _has_function(module, name):
        _declare(module, name, result, [operand.type for operand in operands])
    return call(name, result, operands)
