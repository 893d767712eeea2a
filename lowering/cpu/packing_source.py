"""Reading a matmul's factor as words, with zeros, and no access, past its edges."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm, memref, vector

from narrowfloat.lowering.contraction import Factor, K
from narrowfloat.lowering.control import branch, loop
from narrowfloat.lowering.cpu.micro_words import Multiplier
from narrowfloat.lowering.cpu.pthreads import slot, stack_slots
from narrowfloat.lowering.cpu.threads import at_function_entry
from narrowfloat.lowering.values import Index, Val, constant, index, integer, is_exactly, select
from narrowfloat.lowering.vectors import reinterpret, shuffle, splat, vector_of


@dataclass(frozen=True)
class Source:
    """A block of a factor. Its *lines* are the rows of A or the columns of B."""

    factor: Factor
    multiplier: Multiplier
    along_k: bool
    """Whether it is read a line at a time, rather than across its lines."""
    start: Val
    lines: Val
    depth: Val

    @property
    def buffer(self) -> Val:
        assert self.factor.view.buffer is not None
        return self.factor.view.buffer

    @property
    def element_bytes(self) -> int:
        return self.factor.format.storage_bits // 8

    def address(self, line: Index, k: Index) -> Val:
        strides = self.factor.view.strides
        return self.start + line * strides[self.factor.axis] + k * strides[K]

    def clamped(self, line: Val) -> Val:
        """Lines past the edge repeat the last one; their products are never used."""
        return line.min(self.lines - 1)

    def prefetch(self, line: Index, k: Index) -> None:
        """The position may lie outside the factor: a prefetch cannot fault."""
        prefetch(self.buffer, self.address(line, k))

    def load_along(self, lines: Sequence[Val], k: Val) -> list[Val]:
        """The codes of a run along K, for each of `lines`."""
        runs = [(self.address(line, k), self.depth - k) for line in lines]
        return self._load(runs, self.factor.view.strides[K], self.multiplier.run)

    def load_across(self, line: Val, k: Val) -> Val:
        """The codes of the word at `k` of each of two vectors of lines."""
        depth, pair = self.multiplier.depth, self.multiplier.pair
        runs = [
            (self.address(line, k + step), select(k + step < self.depth, self.lines - line, 0))
            for step in range(depth)
        ]
        rows = self._load(runs, self.factor.view.strides[self.factor.axis], pair)
        order = [step * pair + lane for lane in range(pair) for step in range(depth)]
        return rows[0] if depth == 1 else shuffle(rows[0], rows[1], order)

    def words(self, codes: Val) -> list[Val]:
        return self.multiplier.words(self.factor, codes)

    def _load(self, runs: Sequence[tuple[Val, Val]], stride: Index, length: int) -> list[Val]:
        """Each run is an address and how many elements exist from there. The last has fewest."""
        type = vector_of(length, self.buffer.element)

        def whole() -> list[Val]:
            return [Val(vector.load(type, self.buffer, [start])).bits() for start, _ in runs]

        def partial() -> list[Val]:
            counts = [(start, count.max(0).min(length)) for start, count in runs]
            if is_exactly(stride, 1) and self._has_masked_loads:
                return [self._load_masked(*run, length) for run in counts]
            return [self._load_elements(*run, stride, length) for run in counts]

        is_whole = _likely((runs[-1][1] >= length) & index(stride).eq(1))
        return branch(is_whole, whole, partial, [vector_of(length, self._code)] * len(runs))

    @property
    def _code(self) -> ir.Type:
        return integer(self.buffer.width)

    @property
    def _has_masked_loads(self) -> bool:
        """Elsewhere LLVM expands a masked load into a branch for every lane."""
        is_bf16 = isinstance(self.buffer.element, ir.BF16Type)
        return ("avx512bf16" if is_bf16 else "avx512bw") in self.multiplier.target.features

    def _load_masked(self, start: Val, count: Val, length: int) -> Val:
        ones = constant(integer(length), -1) >> (length - count).resize(length)
        mask = reinterpret(splat(select(count.eq(0), 0, ones), 1), integer(1))
        type = vector_of(length, self.buffer.element)
        zeros = constant(vector_of(length, self._code), 0).bitcast(self.buffer.element)
        return Val(vector.maskedload(type, self.buffer, [start], mask, zeros)).bits()

    def _load_elements(self, start: Val, count: Val, stride: Index, length: int) -> Val:
        type = vector_of(length, self._code)
        with at_function_entry():
            staged = stack_slots(type, constant(integer(64), 1))
        llvm.store(constant(type, 0), staged)
        with loop(0, count) as position:
            code = Val(memref.load(self.buffer, [start + position * stride])).bits()
            # Volatile, or LLVM calls memcpy here, and spills a kernel's registers to do so.
            llvm.store(code, slot(staged, self._code, position), volatile_=True)
        return Val(llvm.load(type, staged))


def prefetch(buffer: Val, address: Val) -> None:
    memref.prefetch(buffer, [address], False, 2, True)


def _likely(condition: Val) -> Val:
    return Val(llvm.intr_expect(condition, constant(integer(1), 1)))
