"""Kernel ops that upstream leaves unlowered, or lowers to calls into ROCm's or C's library."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import gpu, llvm, vector

from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.lowering.control import when
from narrowfloat.lowering.rewriting import Rule
from narrowfloat.lowering.targets import WAVE_SIZE
from narrowfloat.lowering.values import Val, ceil_div, constant, emit, index, integer, select

# Where the runtime puts a launch's sizes, among the hidden arguments of code objects since v5:
# the offset of x, and the width of each of x, y and z.
_HIDDEN_SIZES = {"grid": (0, 32), "workgroup": (12, 16)}
_KNOWN_SIZES = {"grid": "gpu.known_grid_size", "workgroup": "gpu.known_block_size"}
_CONSTANT_SPACE, PRIVATE_SPACE = 4, 5


def _enum(attribute: ir.Attribute) -> str:
    """The case of an enum attribute, such as `x` in `#gpu<dim x>`."""
    return str(attribute).removesuffix(">").rpartition(" ")[2]


def _trap_unless(op: ir.Operation) -> Sequence[ir.Value]:
    with when(~Val(op.operands[0])):
        ir.Operation.create("llvm.intr.trap")
    return []


def _thread_ids() -> tuple[Val, Val]:
    """The thread's number in its workgroup, and how many threads that has."""
    number, count = index(0), index(1)
    for dimension in gpu.Dimension:
        number = number + Val(gpu.thread_id(dimension)) * count
        count = count * Val(gpu.block_dim(dimension))
    return number, count


def _subgroup_reduce(op: ir.Operation) -> Sequence[ir.Value]:
    """A butterfly in which a lane meets the first lane of the other half, if that is active."""
    total, attributes = Val(op.operands[0]), op.attributes
    stride = attributes["cluster_stride"].value if "cluster_stride" in attributes else 1
    size = attributes["cluster_size"].value if "cluster_size" in attributes else WAVE_SIZE
    if size * stride > WAVE_SIZE:
        raise ArgumentError(f"has a cluster that spans more than a wave of {WAVE_SIZE} lanes")
    lane = Val(gpu.lane_id()).resize(32)
    active = emit("rocdl.ballot", integer(WAVE_SIZE), constant(integer(1), 1))
    for level in range(size.bit_length() - 1):
        distance = stride << level
        source = (lane ^ distance) & ~(distance - stride)
        other = Val(
            gpu.ShuffleOp(total, source, lane.like(WAVE_SIZE), gpu.ShuffleMode.IDX).results[0]
        )
        is_active = (active >> source.resize(WAVE_SIZE)).resize(1)
        total = select(is_active, _combine(_enum(attributes["op"]), total, other), total)
    return [total]


def _combine(kind: str, a: Val, b: Val) -> Val:
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if a.is_float else "i"
    return emit(f"arith.{kind}", a.type, a, b)


def _as_transfer(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream unrolls transfers of several dimensions, but not loads and stores."""
    access = op.opview
    is_load = op.name == "vector.load"
    type = access.result.type if is_load else access.valueToStore.type
    if type.rank < 2 or access.base.type.element_type != type.element_type:
        return None
    place = (
        access.base,
        access.indices,
        ir.AffineMap.get_minor_identity(len(access.indices), type.rank),
    )
    in_bounds = [True] * type.rank
    if is_load:
        return [vector.transfer_read(type, *place, emit("ub.poison", type.element_type), in_bounds)]
    vector.transfer_write(None, access.valueToStore, *place, in_bounds)
    return []


SOURCE_RULES: dict[str, Rule] = {
    "cf.assert": _trap_unless,
    "gpu.subgroup_id": lambda op: [_thread_ids()[0] // WAVE_SIZE],
    "gpu.num_subgroups": lambda op: [ceil_div(_thread_ids()[1], WAVE_SIZE)],
    "gpu.subgroup_reduce": _subgroup_reduce,
    "vector.load": _as_transfer,
    "vector.store": _as_transfer,
}
"""For before upstream's conversions."""


def _launch_size(op: ir.Operation) -> Sequence[ir.Value]:
    _, kind, _, dimension = op.name.split(".")
    axis, function, type = "xyz".index(dimension), op.parent, op.result.type
    if _KNOWN_SIZES[kind] in function.attributes:
        size = function.attributes[_KNOWN_SIZES[kind]][axis]
        return [llvm.mlir_constant(ir.IntegerAttr.get(type, size))]
    offset, width = _HIDDEN_SIZES[kind]
    pointer = llvm.PointerType.get(_CONSTANT_SPACE)
    hidden = llvm.call_intrinsic(pointer, "llvm.amdgcn.implicitarg.ptr", [], [], [])
    field = llvm.getelementptr(pointer, hidden, [], [offset + axis * width // 8], integer(8), None)
    size = llvm.load(integer(width), field)
    return [size if size.type == type else emit("llvm.zext", type, size)]


def _move_to_private_memory(op: ir.Operation) -> Sequence[ir.Value] | None:
    generic = op.result.type
    if generic != llvm.PointerType.get():
        return None
    private = op.clone().result
    private.set_type(llvm.PointerType.get(PRIVATE_SPACE))
    return [llvm.addrspacecast(generic, private)]


LOWERED_RULES: dict[str, Rule] = {
    "llvm.alloca": _move_to_private_memory,
    **{f"rocdl.{kind}.dim.{axis}": _launch_size for kind in _HIDDEN_SIZES for axis in "xyz"},
}
"""For after them."""
