"""Counts in the main loop of a gfx942 GEMM, from its assembly."""

import math
import re
from dataclasses import dataclass

_SIMDS, _REGISTERS, _LDS_BYTES = 4, 512, 65536
_MULTIPLIES_PER_CYCLE = {"fp8": 512, "bf8": 512, "bf16": 256, "f16": 256, "f32": 32}
_MFMA = re.compile(r"v_mfma_f32_(\d+)x(\d+)x(\d+)_([a-z]+\d+)")
_LDS_READ = re.compile(r"ds_read(2?)(?:st64)?_[biu](\d+)")


@dataclass(frozen=True)
class Counts:
    other_instructions: float
    """Per 1024 MFMA cycles."""
    lds_bytes_read: float
    """Per lane and 1024 MFMA cycles."""
    registers: int
    spills: int
    waves_per_simd: float


def count(assembly: str, dynamic_lds: int = 0) -> Counts:
    """For the loop with the most MFMA cycles, and the kernel that holds it."""
    kernel, loop = max(_loops(assembly), key=lambda found: _mfma_cycles(found[1]))
    scale = 1024 / _mfma_cycles(loop)
    reads = filter(None, map(_LDS_READ.match, loop))
    facts = _metadata(assembly, kernel)
    waves = facts["max_flat_workgroup_size"] // 64
    by_registers = min(8, _REGISTERS // (8 * math.ceil(facts["vgpr_count"] / 8))) * _SIMDS // waves
    by_lds = _LDS_BYTES // (facts["group_segment_fixed_size"] + dynamic_lds)
    return Counts(
        scale * sum(not _MFMA.match(opcode) for opcode in loop),
        scale * sum(int(read[1] or 1) * int(read[2]) // 8 for read in reads),
        facts["vgpr_count"],
        facts["vgpr_spill_count"] + facts["sgpr_spill_count"],
        min(by_registers, by_lds) * waves / _SIMDS,
    )


def _loops(assembly: str) -> list[tuple[str, list[str]]]:
    """The kernel and opcodes of each run from a label to a branch back that holds no other."""
    loops: list[tuple[str, list[str]]] = []
    labels: dict[str, int] = {}
    kernel, opcodes = "", []
    for line in assembly.splitlines():
        if function := re.match(r"(\w+):", line):
            kernel = function[1]
        elif label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+([a-z]+_\w+) *(\S*)", line):
            opcodes.append(instruction[1])
            if "branch" in instruction[1] and instruction[2] in labels:
                loops.append((kernel, opcodes[labels[instruction[2]] :]))
                labels.clear()
    return loops


def _mfma_cycles(opcodes: list[str]) -> int:
    return sum(
        int(mfma[1]) * int(mfma[2]) * int(mfma[3]) // _MULTIPLIES_PER_CYCLE[mfma[4]]
        for mfma in filter(None, map(_MFMA.match, opcodes))
    )


def _metadata(assembly: str, kernel: str) -> dict[str, int]:
    entries = assembly.partition("amdhsa.kernels:")[2].split("\n  - ")
    entry = next(each for each in entries if f" {kernel}.kd" in each)
    return {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\n", entry)}
