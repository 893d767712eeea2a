"""What `--version` prints."""

import ctypes
from importlib.metadata import PackageNotFoundError, version

from llvmlite import binding
from mlir._mlir_libs import _mlir


def describe_versions() -> str:
    llvm = ".".join(map(str, binding.llvm_version_info))
    return (
        f"narrowfloat {_installed('narrowfloat')}\n"
        f"MLIR {_mlir_version()}\n"
        f"LLVM {llvm} (llvmlite {_installed('llvmlite')})"
    )


def _installed(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "(not installed)"


def _mlir_version() -> str:
    """The bindings have no call for it, so this asks the LLVM that they are linked with."""
    query = getattr(ctypes.CDLL(_mlir.__file__), "LLVMGetVersion", None)
    if query is None:
        return f"of unknown version, in {_mlir.__file__}"
    parts = [ctypes.c_uint() for _ in range(3)]
    query(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)
