"""The three ways to multiply a strip of A by a block of B, and the blocks that suit each."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import lcm

from narrowfloat.dialect.definition import SCALE_BLOCK
from narrowfloat.lowering.control import branch, loop
from narrowfloat.lowering.cpu.micro_tiles import Strip, add_dot_products, add_outer_products
from narrowfloat.lowering.cpu.micro_words import WORD_BYTES, Multiplier
from narrowfloat.lowering.cpu.packing import Words, pack_panels, padded_words, round_up
from narrowfloat.lowering.cpu.packing_source import Source
from narrowfloat.lowering.values import Index, Val, ceil_div, maximum, minimum


def T(name, default):
    return int(os.environ.get("T_" + name, default))


LINE_WORDS = 16
"""Words in a cache line. Rows are padded by one, so that they fall into different cache sets."""


@dataclass(frozen=True)
class Blocking:
    """The sizes that a kernel asks for."""

    depth: Index
    most_rows: Index
    most_columns: Index
    least_columns: Index
    """Threads do not split a block into narrower ones than this."""
    strip_rows: Index
    row_multiple: Index
    a_stride: Index
    b_words: Index
    """The room that each column of B takes when packed."""


@dataclass(frozen=True)
class Kernel:
    multiplier: Multiplier
    m: Index
    n: Index
    k: Index
    a_along_k: bool

    def blocking(self) -> Blocking:
        raise NotImplementedError

    def pack(self, b: Source, panels: Words, staging: Words) -> None:
        """Prepares a block of B for all the strips that meet it."""

    def multiply(self, strip: Strip, panels: Words) -> None:
        raise NotImplementedError

    def _even_depth(self, most: Index) -> Index:
        """Splits K into blocks of about equal depth, which hold whole blocks of scales."""
        k = maximum(self.k, 1)
        return round_up(ceil_div(k, ceil_div(k, most)), SCALE_BLOCK)


@dataclass(frozen=True)
class PackedKernel(Kernel):
    """A block of B is packed to stay in the L2 cache, and a strip of A to stay in L1."""

    def __str__(self) -> str:
        return f"packed {self.rows}x{self.width} tiles"

    @property
    def vectors(self) -> int:
        most = self.multiplier.target.vector_registers // 8
        return 2 if isinstance(self.n, int) and self.n <= self.multiplier.pair else T("V", most)

    @property
    def width(self) -> int:
        return self.vectors * self.multiplier.lanes

    @property
    def rows(self) -> int:
        # Three quarters of the registers hold sums; the rest, the words being multiplied.
        return self.multiplier.target.vector_registers * 3 // 4 // self.vectors

    @property
    def _most_words(self) -> int:
        """A strip of A takes at most a third of L1, through which B streams."""
        words = self.multiplier.target.l1_bytes // 3 // (self.rows * WORD_BYTES)
        return T("KW", max(words // SCALE_BLOCK, 1) * SCALE_BLOCK)

    def blocking(self) -> Blocking:
        multiplier = self.multiplier
        depth = self._even_depth(self._most_words * multiplier.depth)
        words = depth // multiplier.depth
        fitting = T("L2", multiplier.target.l2_bytes // 2) // WORD_BYTES // words
        return Blocking(
            depth=depth,
            most_rows=T("MB", 1056),
            most_columns=maximum(minimum(fitting, 1024) // self.width, 1) * self.width,
            least_columns=128,
            strip_rows=self.rows if self.a_along_k else lcm(self.rows, multiplier.pair),
            row_multiple=self.rows,
            a_stride=self._most_words + LINE_WORDS,
            b_words=words,
        )

    def pack(self, b: Source, panels: Words, staging: Words) -> None:
        pack_panels(b, self.width, self._panels(b, panels), staging)

    def _panels(self, b: Source, panels: Words) -> Words:
        return replace(panels, stride=padded_words(b.depth, self.multiplier) * self.width)

    def multiply(self, strip: Strip, panels: Words) -> None:
        panels = self._panels(strip.b, panels)
        packed_a = replace(strip.packed_a, stride=self._most_words + LINE_WORDS)
        lanes = self.multiplier.lanes

        def tile(row: Val, column: Val, width: int) -> None:
            number = column // self.width
            panel, a = replace(panels.at(number), stride=self.width), packed_a.at(row)

            def load_b(word: Val) -> list[Val]:
                return [panel.load(word, start) for start in range(0, width, lanes)]

            def look_ahead(k: Val) -> None:
                if self.a_along_k and T("PA", 1):
                    for line in range(2):
                        strip.a.prefetch(self.rows + (number * 2 + line).min(self.rows - 1), k)
                if T("PS", 1):
                    strip.sums.prefetch(self.rows, number * 512 + k // self.multiplier.depth)

            a_rows = [a.at(line) for line in range(self.rows)]
            span = 0, strip.b.depth
            add_outer_products(
                strip, row, column, a_rows, width // lanes, load_b, span, T("U", 2), look_ahead
            )

        with loop(0, strip.a.lines, self.rows) as row:
            _cover(strip.b.lines, self.n, self.width, self.multiplier.pair, partial(tile, row))


@dataclass(frozen=True)
class StreamingKernel(Kernel):
    """With few rows, each element of B is used too seldom to repay packing it: B is read once,
    in the order of its memory, and widened in registers."""

    most_rows: int

    @property
    def rows(self) -> int:
        return min(self.most_rows, 4, max(self.m, 1) if isinstance(self.m, int) else 4)

    def _blocking(self, most_depth: Index, most_columns: Index, least_columns: int) -> Blocking:
        depth = self._even_depth(most_depth)
        rows = round_up(maximum(self.m, 1), self.rows)
        a_stride = depth // self.multiplier.depth + LINE_WORDS
        return Blocking(depth, rows, most_columns, least_columns, rows, 1, a_stride, 0)

    def _cover_rows(self, strip: Strip, tile: Callable[[Val, list[Words]], None]) -> None:
        def rows(row: Val, count: int) -> None:
            tile(row, [strip.packed_a.at(strip.a.clamped(row + line)) for line in range(count)])

        _cover(strip.a.lines, self.m, self.rows, 1, rows)


@dataclass(frozen=True)
class DotKernel(StreamingKernel):
    """For a B that is contiguous along K."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.width} tiles of dot products with B widened in registers"

    @property
    def width(self) -> int:
        return T("DW", self.multiplier.target.vector_registers // 8)

    def blocking(self) -> Blocking:
        words = self.multiplier.target.l2_bytes // 4 // WORD_BYTES // self.most_rows
        return self._blocking(min(words * self.multiplier.depth, 16384), 2048, 64)

    def multiply(self, strip: Strip, panels: Words) -> None:
        with loop(0, strip.b.lines, self.width) as column:

            def tile(row: Val, a_rows: list[Words]) -> None:
                def look_ahead(k: Val) -> None:
                    if T("PD", 1):
                        for line in range(self.width):
                            strip.b.prefetch(column + (self.width + line), k)

                add_dot_products(strip, row, column, a_rows, self.width, look_ahead)

            self._cover_rows(strip, tile)


@dataclass(frozen=True)
class SweepKernel(StreamingKernel):
    """For a B that is contiguous along N: a few of its rows at a time sweep over the sums."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.width} tiles with B widened in registers"

    @property
    def width(self) -> int:
        return self.multiplier.target.vector_registers // 8 * self.multiplier.lanes

    def blocking(self) -> Blocking:
        return self._blocking(4096, T("SC", 4096), 1024)

    def multiply(self, strip: Strip, panels: Words) -> None:
        b, multiplier, depth = strip.b, self.multiplier, T("SD", 16)
        with loop(0, b.depth, depth) as first, loop(0, b.lines, self.width) as column:

            def load_b(word: Val) -> list[Val]:
                starts = range(0, self.width, multiplier.pair)
                runs = [b.load_across(column + start, word * multiplier.depth) for start in starts]
                return [words for codes in runs for words in b.words(codes)]

            def look_ahead(k: Val) -> None:
                if T("PW", 1):
                    for step in range(multiplier.depth):
                        b.prefetch(column, k + (depth + step))

            def tile(row: Val, a_rows: list[Words]) -> None:
                span, vectors = (first, b.depth.min(first + depth)), self.width // multiplier.lanes
                add_outer_products(strip, row, column, a_rows, vectors, load_b, span, 1, look_ahead)

            self._cover_rows(strip, tile)


def _cover(
    count: Val, total: Index, size: int, small: int, tile: Callable[[Val, int], None]
) -> None:
    """Covers `count` of an axis's `total` positions with tiles of `size`, the last one `small`
    if that is enough."""
    may_end_small = small < size and (not isinstance(total, int) or 0 < total % size <= small)
    with loop(0, count, size) as start:
        is_small = count - start <= small if may_end_small else False
        branch(is_small, lambda: tile(start, small), lambda: tile(start, size))
