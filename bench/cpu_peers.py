"""Handing NumPy's arrays to torch and IREE, and the machine's own limits."""

import subprocess
import sysconfig
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import iree.runtime
import numpy as np
import torch

import narrowfloat as nf
from narrowfloat.dialect.formats import formats_by_dtype
from narrowfloat.lowering.targets import CPUS, host, missing_on_host

HAS_AVX2 = not missing_on_host(CPUS["x86-64-v3"])
# Its Python package brings libraries of the same names as the MLIR bindings'.
_IREE_COMPILE = Path(sysconfig.get_path("scripts"), "iree-compile")
_IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
]


def element(dtype: np.dtype) -> str:
    return formats_by_dtype()[np.dtype(dtype)].name


def shaped(kind: str, array: np.ndarray) -> str:
    return f"{kind}<{'x'.join(map(str, array.shape))}x{element(array.dtype)}>"


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Shares `array`'s memory."""
    codes = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return codes.view(getattr(torch, array.dtype.name))


def from_torch(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    return tensor.view(torch.uint8).numpy().view(dtype)


def iree_call(
    body: str, inputs: Sequence[np.ndarray], like: np.ndarray, flags: Sequence[str] = ()
) -> Callable[[], np.ndarray]:
    """`body` makes `%result` from `%x0`, `%x1`, ... The call neither copies nor allocates."""

    def codes(array: np.ndarray) -> str:
        return f"tensor<{'x'.join(map(str, array.shape))}xi{8 * array.itemsize}>"

    parameters = "".join(f"%codes{i}: {codes(x)}, " for i, x in enumerate(inputs))
    casts = "\n".join(
        f"%x{i} = arith.bitcast %codes{i} : {codes(x)} to {shaped('tensor', x)}"
        for i, x in enumerate(inputs)
    )
    source = f"""
    func.func @f({parameters}%out: !hal.buffer {{iree.abi.output = 0 : index}}) -> {codes(like)} {{
      {casts}
      {body}
      %bits = arith.bitcast %result : {shaped("tensor", like)} to {codes(like)}
      return %bits : {codes(like)}
    }}"""
    runtime, config = iree.runtime, iree.runtime.Config("local-sync")
    command = [_IREE_COMPILE, "-", *_IREE_FLAGS, *flags]
    binary = subprocess.check_output(command, input=source.encode())
    module = runtime.VmModule.copy_buffer(config.vm_instance, binary)
    context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
    function, allocator = module.lookup_function("f"), config.device.allocator
    memory = runtime.MemoryType.DEVICE_LOCAL | runtime.MemoryType.HOST_VISIBLE
    usage = runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING
    arguments = runtime.VmVariantList(len(inputs) + 1)
    for x in inputs:
        type = getattr(runtime.HalElementType, f"INT_{8 * x.itemsize}")
        data = x.view(f"i{x.itemsize}")
        arguments.push_ref(allocator.allocate_buffer_copy(memory, usage, config.device, data, type))
    out = allocator.allocate_buffer(memory, usage, like.nbytes)
    arguments.push_ref(out)
    result = out.map().asarray([like.nbytes], np.dtype("u1")).view(like.dtype).reshape(like.shape)

    def call() -> np.ndarray:
        context.invoke(function, arguments, runtime.VmVariantList(1))
        return result

    return call


def copy_call(moved_bytes: int) -> Callable[[], None]:
    """A copy that reads and writes `moved_bytes` in all."""
    source, target = np.ones((2, moved_bytes // 2), np.uint8)
    return lambda: np.copyto(target, source)


def side_by_side(calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """Runs calls that release the GIL on a thread each."""

    def run() -> None:
        others = [threading.Thread(target=call) for call in calls[1:]]
        for thread in others:
            thread.start()
        calls[0]()
        for thread in others:
            thread.join()

    return run


def peak_call(target: str, flops: float) -> Callable[[], None]:
    """Does `flops` operations with `target`'s best multiply instruction, and nothing else."""
    lanes, chains = (host() if target == "host" else CPUS[target]).vector_bytes // 4, 12
    sums = f"vector<{lanes}xf32>"
    factors, depth, step = sums, 1, f"math.fma %x, %x, %sum# : {sums}"
    if target == "host" and host().prefers_dot:
        factors, depth, chains = "vector<32xbf16>", 2, 24
        step = (
            'llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%sum#, %x, %x)'
            f" : ({sums}, {factors}, {factors}) -> {sums}"
        )

    def each(line: str, separator: str = "\n") -> str:
        return separator.join(line.replace("#", str(chain)) for chain in range(chains))

    memory = f"memref<{chains}x{lanes}xf32>"
    source = f"""
    func.func @peak(%memory: {memory}) {{
      {each("%c# = arith.constant # : index")}
      {each(f"%first# = vector.load %memory[%c#, %c0] : {memory}, {sums}")}
      %x = vector.bitcast %first0 : {sums} to {factors}
      %steps = arith.constant {round(flops / (2 * depth * lanes * chains))} : index
      {each("%last#", ", ")} = scf.for %i = %c0 to %steps step %c1
          iter_args({each("%sum# = %first#", ", ")}) -> ({each(sums, ", ")}) {{
        {each(f"%next# = {step}")}
        scf.yield {each("%next#", ", ")} : {each(sums, ", ")}
      }}
      {each(f"vector.store %last#, %memory[%c#, %c0] : {memory}, {sums}")}
      return
    }}"""
    program = nf.compile(source, target=target, threads=1)
    start = np.random.default_rng(0).uniform(1e-3, 2e-3, (chains, lanes)).astype(np.float16)
    return lambda: program.run("peak", start.astype(np.float32))
