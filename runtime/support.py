"""The native code between Python and a compiled entry.

It releases the GIL, and keeps a list of what the call allocates, so that a failed check can
unwind to here and leak nothing. Compiled code reaches it as C's allocator and `puts`.
"""

import mmap

from llvmlite import ir

_WORD, _INT, _BYTE, _POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.PointerType()
_VOID, _NULL = ir.VoidType(), ir.Constant(_POINTER, None)

HEADER_BYTES = 64
"""Ahead of each allocation: the previous and the next one. A call's state starts the same way."""
_PREVIOUS, _NEXT, _MESSAGE, _JUMP_BUFFER = 0, 8, 16, 64
_STATE_BYTES = 1024
_HUGE_PAGES_FROM = 4 << 20


class _Function(ir.IRBuilder):
    def __init__(self, module: ir.Module, name: str, result: ir.Type, *inputs: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, inputs), name)
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    def call_named(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        type = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, type, name)
        return self.call(callee, arguments)

    def at(self, base: ir.Value, offset: int) -> ir.Value:
        return self.gep(base, [_WORD(offset)], source_etype=_BYTE)

    def get(self, base: ir.Value, offset: int) -> ir.Value:
        return self.load(self.at(base, offset), typ=_POINTER)

    def put(self, base: ir.Value, offset: int, value: ir.Value) -> None:
        self.store(value, self.at(base, offset))

    def link(self, first: ir.Value, second: ir.Value) -> None:
        self.put(first, _NEXT, second)
        self.put(second, _PREVIOUS, first)

    def each_allocation(self, state: ir.Value) -> tuple[ir.Value, ir.Block]:
        """Starts a loop over the list. Returns the node, and the block that goes on to the next.
        After the last node, control reaches the function's last block."""
        start = self.block
        first = self.get(state, _NEXT)
        test, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        node = self.phi(_POINTER)
        following = self.get(node, _NEXT)
        node.add_incoming(first, start)
        node.add_incoming(following, body)
        self.cbranch(self.icmp_unsigned("==", node, state), end, body)
        self.position_at_end(body)
        return node, test


def support_module(thread_key: int) -> str:
    """`thread_key` is the pthread key under which each thread finds its call's state."""
    module, key = ir.Module("support"), _WORD(thread_key)
    memory = (_define_allocate, _define_allocate_zeros, _define_release, _define_keep)
    for define in (*memory, _define_stack_depth, _define_fail, _define_call):
        define(module, key)
    return str(module)


def _define_allocate(module: ir.Module, key: ir.Constant) -> None:
    f = _Function(module, "allocate", _POINTER, _WORD)
    size = f.add(f.arguments[0], _WORD(HEADER_BYTES))
    node = f.call_named("malloc", _POINTER, size)
    with f.if_then(f.icmp_unsigned("==", node, _NULL)):
        f.ret(_NULL)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # As NumPy does: faulting in small pages can take longer than the work itself.
        with f.if_then(f.icmp_unsigned(">=", size, _WORD(_HUGE_PAGES_FROM))):
            page = f.and_(f.ptrtoint(node, _WORD), _WORD(-mmap.PAGESIZE))
            f.call_named(
                "madvise", _INT, f.inttoptr(page, _POINTER), size, _INT(mmap.MADV_HUGEPAGE)
            )
    state = f.call_named("pthread_getspecific", _POINTER, key)
    f.link(node, f.get(state, _NEXT))
    f.link(state, node)
    f.ret(f.at(node, HEADER_BYTES))


def _define_allocate_zeros(module: ir.Module, _: ir.Constant) -> None:
    """LLVM turns a `malloc` that is then filled with zeros into `calloc`."""
    f = _Function(module, "allocate_zeros", _POINTER, _WORD, _WORD)
    size = f.mul(*f.arguments)
    memory = f.call_named("allocate", _POINTER, size)
    with f.if_then(f.icmp_unsigned("!=", memory, _NULL)):
        f.call_named("memset", _POINTER, memory, _INT(0), size)
    f.ret(memory)


def _define_release(module: ir.Module, _: ir.Constant) -> None:
    f = _Function(module, "release", _VOID, _POINTER)
    node = f.at(f.arguments[0], -HEADER_BYTES)
    f.link(f.get(node, _PREVIOUS), f.get(node, _NEXT))
    f.call_named("free", _VOID, node)
    f.ret_void()


def _define_keep(module: ir.Module, key: ir.Constant) -> None:
    """Takes a result off the list and returns what to free later; null if it is not ours."""
    f = _Function(module, "keep", _POINTER, _POINTER)
    node, again = f.each_allocation(f.call_named("pthread_getspecific", _POINTER, key))
    end, found = f.function.blocks[-1], f.append_basic_block()
    f.cbranch(f.icmp_unsigned("==", f.at(node, HEADER_BYTES), f.arguments[0]), found, again)
    f.position_at_end(found)
    f.link(f.get(node, _PREVIOUS), f.get(node, _NEXT))
    f.ret(node)
    f.position_at_end(end)
    f.ret(_NULL)


def _define_stack_depth(module: ir.Module, key: ir.Constant) -> None:
    """The bytes of stack in use since the call began, which is where its state lies."""
    f = _Function(module, "stack_depth", _WORD)
    state = f.call_named("pthread_getspecific", _POINTER, key)
    f.ret(f.sub(f.ptrtoint(state, _WORD), f.ptrtoint(f.alloca(_BYTE), _WORD)))


def _define_fail(module: ir.Module, key: ir.Constant) -> None:
    f = _Function(module, "fail", _VOID, _POINTER)
    state = f.call_named("pthread_getspecific", _POINTER, key)
    f.put(state, _MESSAGE, f.arguments[0])
    f.call_named("_longjmp", _VOID, f.at(state, _JUMP_BUFFER), _INT(1))
    f.unreachable()


def _define_call(module: ir.Module, key: ir.Constant) -> None:
    """A METH_FASTCALL function whose `self` is the entry's address. It returns 0, or the address
    of a failed check's message."""
    f = _Function(module, "call", _POINTER, _POINTER, _POINTER, _WORD)
    state = f.alloca(_BYTE, _STATE_BYTES)
    state.type, state.align = _POINTER, 64  # llvmlite would give it a typed pointer.
    f.link(state, state)
    f.put(state, _MESSAGE, _NULL)
    entry = f.call_named("PyLong_AsVoidPtr", _POINTER, f.arguments[0])
    thread = f.call_named("PyEval_SaveThread", _POINTER)
    f.call_named("pthread_setspecific", _INT, key, state)
    jumped = f.call_named("_setjmp", _INT, f.at(state, _JUMP_BUFFER))
    module.globals["_setjmp"].attributes.add("returns_twice")
    with f.if_then(f.icmp_signed("==", jumped, _INT(0))):
        entry.type = ir.FunctionType(_VOID, [_POINTER]).as_pointer()
        f.call(entry, [f.arguments[1]])
    node, again = f.each_allocation(state)
    f.call_named("free", _VOID, node)
    f.branch(again)
    f.position_at_end(f.function.blocks[-1])
    f.call_named("PyEval_RestoreThread", _VOID, thread)
    f.ret(f.call_named("PyLong_FromVoidPtr", _POINTER, f.get(state, _MESSAGE)))
