"""Lowering a module that belongs to the caller's own context."""

from mlir import ir

from narrowfloat.dialect.definition import load_dialect
from narrowfloat.dialect.diagnostics import reporting
from narrowfloat.dialect.errors import ArgumentError, Diagnostic
from narrowfloat.dialect.traversal import block_ops
from narrowfloat.passes.pipeline import Lower


def lower(
    module: ir.Module, target: str = "host", *, threads: int | None = None, tile: str | None = None
) -> list[Diagnostic]:
    """Runs `narrow-lower` on `module` in place, and returns its remarks on slow paths.

    After an error the module is as it was.
    """
    lowering = Lower(target, threads, tile)
    if not isinstance(module, ir.Module | ir.Operation | ir.OpView):
        raise ArgumentError(f"lower takes an mlir.ir.Module, not {type(module).__name__}")
    root = module.operation
    load_dialect(root.context)
    copy = root.clone(ip=False).operation
    with reporting() as report:
        lowering.run(copy)
    body = root.regions[0].blocks[0]
    for op in reversed(block_ops(body)):
        op.erase()
    for op in block_ops(copy.regions[0].blocks[0]):
        body.append(op)
    for position in range(len(copy.attributes)):
        named = copy.attributes[position]
        root.attributes[named.name] = named.attr
    return list(dict.fromkeys(report.remarks))
