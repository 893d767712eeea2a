"""MLIR bytecode. Its reader trusts its input, so a process of its own tries each file first."""

import io
import subprocess
import sys
import tempfile

from mlir import ir

from narrowfloat.dialect.definition import new_context
from narrowfloat.dialect.diagnostics import mlir_errors
from narrowfloat.dialect.errors import Diagnostic, SourceError
from narrowfloat.dialect.limits import MAX_NESTING, check_text

MAGIC = b"ML\xefR"
_TRIAL_SECONDS = 120
_SMALLEST_PAGE, _LARGEST_PAGE = 1 << 12, 1 << 16


def dump(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def load(data: bytes, context: ir.Context) -> ir.Module:
    """Weights in bytecode must lie at aligned addresses, so MLIR has to map it from a file.

    LLVM maps only a file that is large and ends inside a page. Padding the producer's name, which
    follows the magic number and a byte of version, makes it so.
    """
    padding = b" " * (_LARGEST_PAGE + (0 if len(data) % _SMALLEST_PAGE else _SMALLEST_PAGE // 2))
    producer = len(MAGIC) + 1
    with tempfile.NamedTemporaryFile(suffix=".mlirbc") as file, mlir_errors():
        file.writelines([data[:producer], padding, memoryview(data)[producer:]])
        file.flush()
        return ir.Module.parseFile(file.name, context)


def vet(data: bytes, name: str) -> None:
    """Raises unless `load` will either succeed, within the limits on nesting, or raise."""
    command = [sys.executable, "-P", "-m", __name__]
    try:
        trial = subprocess.run(command, input=data, capture_output=True, timeout=_TRIAL_SECONDS)
        if trial.returncode == 0:
            return
    except subprocess.TimeoutExpired:
        pass
    message = (
        "cannot read this MLIR bytecode: it is damaged, or its nesting is past the limit of "
        f"{MAX_NESTING} levels"
    )
    raise SourceError(Diagnostic("error", message, name))


def _try_loading(data: bytes) -> None:
    context = new_context()
    for lenient in (False, True):  # The caller's context may know more dialects than this one.
        context.allow_unregistered_dialects = lenient
        try:
            module = load(data, context)
        except SourceError:
            continue
        text = module.operation.get_asm(
            binary=True, large_elements_limit=16, large_resource_limit=16, enable_debug_info=True
        )
        return check_text(text, "")


if __name__ == "__main__":
    _try_loading(sys.stdin.buffer.read())
