"""Loading object code into this process and calling it."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding

from narrowfloat.dialect.errors import Diagnostic, NarrowError, SourceError
from narrowfloat.lowering.targets import host
from narrowfloat.runtime.codegen import LLVM_LOCK, target_machine
from narrowfloat.runtime.support import support_module

KEEP, STACK_DEPTH = "narrow.keep", "narrow.stack_depth"

_REPLACED = {"malloc": "allocate", "calloc": "allocate_zeros", "free": "release"}
_REPLACED |= {"puts": "fail", KEEP: "keep", STACK_DEPTH: "stack_depth"}
_METH_FASTCALL = 0x80
_library_numbers = itertools.count()

libc = ctypes.CDLL(None)
libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None


def entry_symbol(number: int) -> str:
    return f"narrow.entry.{number}"


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _link(engine: Any, object_code: bytes, exports: list[str], imports: dict[str, int]) -> Any:
    builder = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(engine, f"narrow{next(_library_numbers)}")


@cache
def _support() -> tuple[Any, Any, _MethodDefinition]:
    """The JIT, the support library in it, and the definition of its `call` for Python."""
    key = ctypes.c_ulong()
    if libc.pthread_key_create(ctypes.byref(key), None) != 0:
        raise NarrowError("the process has run out of thread-local keys")
    engine = binding.create_lljit_compiler(target_machine(host()), suppress_errors=True)
    module = binding.parse_assembly(support_module(key.value), context=binding.create_context())
    code = target_machine(host()).emit_object(module)
    library = _link(engine, code, ["call", *_REPLACED.values()], {})
    return engine, library, _MethodDefinition(b"entry", library["call"], _METH_FASTCALL, None)


class Library:
    """Loaded code with `count` entries."""

    def __init__(self, object_code: bytes, count: int) -> None:
        with LLVM_LOCK:
            engine, support, self._method = _support()
            imports = {name: support[replacement] for name, replacement in _REPLACED.items()}
            self._code = _link(engine, object_code, list(map(entry_symbol, range(count))), imports)

    def entry(self, number: int) -> Callable[..., int]:
        """Takes arrays, unchecked, as `entries.py` says. A nonzero result is for `failure`."""
        pointer, python = ctypes.c_void_p, ctypes.py_object
        new_function = ctypes.PYFUNCTYPE(python, pointer, python, python)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        address = self._code[entry_symbol(number)]
        # The function's module slot keeps the code loaded for as long as the function lives.
        return new_function(ctypes.addressof(self._method), address, self._code)


def failure(message_address: int) -> SourceError:
    message = ctypes.string_at(message_address).decode(errors="replace")
    return SourceError(Diagnostic.from_headline(message))
