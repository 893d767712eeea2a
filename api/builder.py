"""Typed functions that emit `narrow` ops into a front end's own context and insertion point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func
from mlir.passmanager import PassManager

from narrowfloat.dialect import definition, ops, types, verification
from narrowfloat.dialect.conversion import (
    IntegerFormat,
    Number,
    make_conversion,
    number_format,
)
from narrowfloat.dialect.diagnostics import from_mlir, reporting
from narrowfloat.dialect.errors import ArgumentError, Diagnostic, SourceError, unknown_choice
from narrowfloat.dialect.formats import FloatFormat, f32
from narrowfloat.passes.pipeline import Lower
from narrowfloat.program import Program

__all__ = [
    "Tensor",
    "add_pass",
    "compile_function",
    "convert",
    "element_type",
    "load_dialect",
    "ocp_to_fnuz",
    "scaled_matmul",
]

Element = Any
"""A `FloatFormat`, a NumPy dtype or an MLIR type."""


def load_dialect(context: ir.Context | None = None) -> None:
    """Makes the `narrow` dialect known to `context`, or to the current one. It may be repeated."""
    if context is None and ir.Context.current is None:
        raise ArgumentError("no MLIR context is current; pass one, or enter it with `with`")
    definition.load_dialect(context)


def element_type(element: Element) -> ir.Type:
    """The MLIR type of a format or a dtype, in the current context."""
    load_dialect()
    if isinstance(element, ir.Type):
        return element
    number = number_format(element)
    if isinstance(number, IntegerFormat):
        return ir.IntegerType.get_signless(number.width)
    return types.mlir_type(number)


@contextmanager
def _building(location: ir.Location | None, **operands: ir.Value | None) -> Iterator[None]:
    for name, value in operands.items():
        if value is not None and not isinstance(value, ir.Value):
            raise ArgumentError(f"{name} must be an mlir.ir.Value, not {type(value).__name__}")
    try:
        context = ir.InsertionPoint.current.block.owner.context
    except ValueError:
        raise ArgumentError("no insertion point is current; enter one with `with`") from None
    if any(value is not None and value.context is not context for value in operands.values()):
        raise ArgumentError("an operand belongs to another MLIR context than the insertion point")
    definition.load_dialect(context)
    with context, location or ir.Location.current or ir.Location.unknown():
        yield


def _checked(result: ir.Value) -> ir.Value:
    """A refused op leaves no trace in the caller's IR."""
    op = result.owner.operation
    try:
        verification.verify_op(op)
    except ArgumentError as error:
        name = op.name
        op.erase()
        raise ArgumentError(f"{name}: {error}") from None
    return result


def _number_of(element: Element, unsigned: bool) -> Number:
    if not isinstance(element, ir.Type):
        return number_format(element)
    return types.number_of(element, signed=not unsigned)


def convert(
    value: ir.Value,
    to: Element,
    *,
    rounding: str = "to_nearest_even",
    overflow: str = "default",
    limit: float | None = None,
    random: ir.Value | None = None,
    unsigned: bool = False,
    loc: ir.Location | None = None,
) -> ir.Value:
    """Emits `narrow.convert`. `unsigned` says how to read a signless integer type."""
    with _building(loc, value=value, random=random):
        source, result = _number_of(value.type, unsigned), _number_of(to, unsigned)
        conversion = make_conversion(source, result, rounding, overflow, limit)
        is_custom = isinstance(result, FloatFormat) and result.dtype is None
        if is_custom and isinstance(value.type, ir.VectorType | ir.MemRefType):
            raise ArgumentError(f"only scalars and tensors can hold {result}, not {value.type}")
        return _checked(ops.build_convert(value, conversion, random))


def ocp_to_fnuz(
    value: ir.Value, scale: ir.Value, *, loc: ir.Location | None = None
) -> tuple[ir.Value, ir.Value]:
    """Emits `narrow.ocp_to_fnuz`: the FNUZ values and the doubled scale."""
    with _building(loc, value=value, scale=scale):
        twin = types.mlir_type(verification.fnuz_twin(types.format_of(value.type), value.type))
        results = [types.with_element(value.type, twin), scale.type]
        op = ir.Operation.create("narrow.ocp_to_fnuz", results, [value, scale])
        return _checked(op.results[0]), op.results[1]


def scaled_matmul(
    a: ir.Value,
    b: ir.Value,
    *,
    scale_a: ir.Value | None = None,
    scale_b: ir.Value | None = None,
    bias: ir.Value | None = None,
    result: Element = f32,
    transpose_b: bool = False,
    loc: ir.Location | None = None,
) -> ir.Value:
    """Emits `narrow.scaled_matmul` on tensors; `result` is the result's element type."""
    with _building(loc, a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias):
        matmul = ops.ScaledMatmul(a, b, scale_a, scale_b, bias, bool(transpose_b))
        shape = verification.product_shape(matmul)
        return _checked(matmul.build(Tensor(shape, result).type()))


def add_pass(manager: PassManager, name: str = "narrow-lower", **options: Any) -> list[Diagnostic]:
    """Adds one of our passes, by its `narrow-opt` name, to a manager that runs on modules.

    Errors fail the manager's run as MLIR diagnostics. Remarks are appended to the returned list.
    """
    from narrowfloat.passes.registry import PASSES

    if not isinstance(name, str) or name not in PASSES:
        raise unknown_choice("pass", name, PASSES)
    known = PASSES[name].__dataclass_fields__.keys() - {"name", "needs_module"}
    for option in options.keys() - known:
        raise unknown_choice(f"{name} option", option, sorted(known))
    chosen, remarks = PASSES[name](**options), []

    def run(op: ir.Operation, pass_: Any) -> None:
        definition.load_dialect(op.context)
        try:
            with reporting() as report:
                chosen.run(op)
            remarks.extend(dict.fromkeys(report.remarks))
        except SourceError as error:
            for each in error.diagnostics:
                place = each.file and ir.Location.file(
                    each.file, each.line, each.column, op.context
                )
                (place or op.location).emit_error(each.message)
            pass_.signal_pass_failure()

    manager.add(run, name=name, argument=name)
    return remarks


@dataclass(frozen=True)
class Tensor:
    """A tensor argument for `compile_function`. A size of None is dynamic."""

    shape: Sequence[int | None]
    element: Element

    def type(self) -> ir.Type:
        """The MLIR type, in the current context."""
        if not isinstance(self.shape, Sequence) or not all(
            size is None or (isinstance(size, int | np.integer) and 0 <= size < 2**62)
            for size in self.shape
        ):
            raise ArgumentError(f"a shape holds sizes of 0 or more, or None, not {self.shape!r}")
        dynamic = ir.ShapedType.get_dynamic_size()
        shape = [dynamic if size is None else size for size in self.shape]
        return ir.RankedTensorType.get(shape, element_type(self.element), loc=ir.Location.unknown())


def compile_function(
    function: Callable[..., Any],
    *arguments: Tensor | Element | str,
    target: str = "host",
    threads: int | None = None,
) -> Program:
    """Calls `function` once on MLIR values, and compiles the ops that it emits, under its name.

    Each argument is a `Tensor`, a scalar's format or dtype, or an MLIR type as text.
    """
    lowering = Lower(target, threads)
    code = getattr(function, "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<function>", 0)
    with definition.new_context(), ir.Location.file(file, line, 0):
        module, inputs = ir.Module.create(), list(map(_argument_type, arguments))
        with ir.InsertionPoint(module.body):
            op = func.FuncOp(getattr(function, "__name__", "main"), (inputs, []))
        with ir.InsertionPoint(op.add_entry_block()):
            results = _returned(function(*op.arguments))
            func.ReturnOp(results)
        signature = ir.FunctionType.get(inputs, [result.type for result in results])
        op.attributes["function_type"] = ir.TypeAttr.get(signature)
    return Program(module, lowering)


def _argument_type(argument: Tensor | Element | str) -> ir.Type:
    if isinstance(argument, str):
        try:
            return ir.Type.parse(argument)
        except ir.MLIRError as error:
            reasons = "; ".join(from_mlir(info).message for info in error.error_diagnostics)
            raise ArgumentError(f"{argument!r} is no MLIR type: {reasons}") from None
    return argument.type() if isinstance(argument, Tensor) else element_type(argument)


def _returned(returned: Any) -> list[ir.Value]:
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    for value in (values := [] if returned is None else values):
        if not isinstance(value, ir.Value):
            raise ArgumentError(f"the function must return MLIR values, not {type(value).__name__}")
    return values
