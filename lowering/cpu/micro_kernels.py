"""The three ways to multiply a strip of A by a block of B, and the blocks that suit each."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import lcm

from narrowfloat.dialect.definition import SCALE_BLOCK
from narrowfloat.lowering.control import branch, loop
from narrowfloat.lowering.cpu.micro_tiles import Strip, add_dot_products, add_outer_products
from narrowfloat.lowering.cpu.micro_words import WORD_BYTES, Multiplier
from narrowfloat.lowering.cpu.packing import Words, pack_panels, padded_words, round_up, widen_along
from narrowfloat.lowering.cpu.packing_source import Source
from narrowfloat.lowering.values import (
    Index,
    Val,
    ceil_div,
    index,
    is_exactly,
    maximum,
    minimum,
    select,
)


def T(name, default):
    return int(os.environ.get("T_" + name, default))


LINE_WORDS = 16
"""Words in a cache line. Rows are padded by one, so that they fall into different cache sets."""
_FEW_ROWS = 4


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

    def multiply(self, strip: Strip, panels: Words, staging: Words) -> None:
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

    def multiply(self, strip: Strip, panels: Words, staging: Words) -> None:
        panels = self._panels(strip.b, panels)
        packed_a = replace(strip.packed_a, stride=self._most_words + LINE_WORDS)
        lanes = self.multiplier.lanes

        def tile(row: Val, column: Val, width: int) -> None:
            number = column // self.width
            panel, a = replace(panels.at(number), stride=self.width), packed_a.at(row)

            def load_b(k: Val) -> list[list[Val]]:
                word, starts = k // self.multiplier.depth, range(0, width, lanes)
                if self.a_along_k and T("PA", 1):
                    for line in range(2):
                        strip.a.prefetch(self.rows + (number * 2 + line).min(self.rows - 1), k)
                if T("PS", 1):
                    strip.sums.prefetch(self.rows, number * 512 + word)
                return [[panel.load(word + u, start) for start in starts] for u in range(T("U", 2))]

            a_rows = [a.at(line) for line in range(self.rows)]
            span, stride = (0, strip.b.depth), T("U", 2) * self.multiplier.depth
            add_outer_products(strip, row, column, a_rows, width // lanes, load_b, span, stride)

        with loop(0, strip.a.lines, self.rows) as row:
            _cover(strip.b.lines, self.n, self.width, self.multiplier.pair, partial(tile, row))


@dataclass(frozen=True)
class StreamingKernel(Kernel):
    """With few rows, each element of B is used too seldom to repay packing it: B is read once,
    in the order of its memory, and widened in registers."""

    @property
    def rows(self) -> int:
        return min(self.m, _FEW_ROWS) if isinstance(self.m, int) else _FEW_ROWS

    def suits(self) -> Val | bool:
        return self.m <= T("MS", _FEW_ROWS)

    def _blocking(self, most_depth: Index, most_columns: Index, least_columns: int) -> Blocking:
        depth = self._even_depth(most_depth)
        rows = round_up(maximum(self.m, 1), self.rows)
        a_stride = depth // self.multiplier.depth + LINE_WORDS
        return Blocking(depth, rows, most_columns, least_columns, rows, 1, a_stride, 0)


@dataclass(frozen=True)
class DotKernel(StreamingKernel):
    """For a B that is contiguous along K. One row of A meets B in registers; for more, a few
    columns at a time are widened into L1, since widening costs as much as four rows' products."""

    def __str__(self) -> str:
        if is_exactly(self.m, 1):
            return "dot products with B widened in registers"
        return f"{self.rows}x{self.width} tiles of dot products"

    @property
    def width(self) -> int:
        return self.multiplier.target.vector_registers * 3 // 16

    @property
    def _most_words(self) -> int:
        """The widened columns take half of L1."""
        return self.multiplier.target.l1_bytes // 2 // WORD_BYTES // self.width

    def suits(self) -> Val | bool:
        """All of A must stay in L2, and K be deep enough to repay adding up the lanes."""
        if isinstance(self.m, int) and self.m <= _FEW_ROWS:
            return True
        fitting = self.multiplier.target.l2_bytes // 2 // WORD_BYTES // self._most_words
        return self.m <= minimum(maximum(self.k // T("KD", 8), _FEW_ROWS), T("MD", fitting))

    def blocking(self) -> Blocking:
        most = choose(self._is_one_row, 16384, self._most_words * self.multiplier.depth)
        return self._blocking(most, 2048, 64)

    @property
    def _is_one_row(self) -> Val | bool:
        return self.m <= 1

    def multiply(self, strip: Strip, panels: Words, staging: Words) -> None:
        branch(self._is_one_row, lambda: self._one_row(strip), lambda: self._rows(strip, staging))

    def _one_row(self, strip: Strip) -> None:
        b, width = strip.b, 4
        with loop(0, b.lines, width) as column:
            lines = [b.clamped(column + line) for line in range(width)]

            def load_b(k: Val) -> list[list[Val]]:
                for line in range(width, 2 * width):
                    b.prefetch(column + line, k, self.multiplier.run)
                return b.load_along(lines, k)

            add_dot_products(strip, 0, column, [strip.packed_a], width, load_b, self.multiplier.run)

    def _rows(self, strip: Strip, staging: Words) -> None:
        b, step = strip.b, self.multiplier.lanes * self.multiplier.depth
        # Each tile fetches its share of the next columns, so that memory is kept evenly busy.
        tiles = index(ceil_div(strip.a.lines, self.rows))
        share, pace = b.depth // tiles, ceil_div(step, tiles)
        with loop(0, b.lines, self.width) as column:
            widen_along(b, column, self.width, staging)
            with loop(0, tiles) as tile:

                def load_b(k: Val) -> list[list[Val]]:
                    for line in range(self.width, 2 * self.width):
                        b.prefetch(column + line, tile * share + k // step * pace)
                    word = k // self.multiplier.depth
                    return [[staging.load(line, word)] for line in range(self.width)]

                row = tile * self.rows
                a_rows = _packed_rows(strip, row, self.rows)
                add_dot_products(strip, row, column, a_rows, self.width, load_b, step)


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

    def multiply(self, strip: Strip, panels: Words, staging: Words) -> None:
        b, multiplier, depth = strip.b, self.multiplier, T("SD", 16)
        with loop(0, b.depth, depth) as first, loop(0, b.lines, self.width) as column:

            def load_b(k: Val) -> list[list[Val]]:
                for step in range(2):
                    b.prefetch(column, k + (depth + step))
                starts = range(0, self.width, multiplier.pair)
                pairs = [b.load_across(column + start, k) for start in starts]
                return [list(chain(*word)) for word in zip(*pairs)]

            def tile(row: Val, count: int) -> None:
                a_rows = _packed_rows(strip, row, count)
                span, vectors = (first, b.depth.min(first + depth)), self.width // multiplier.lanes
                add_outer_products(strip, row, column, a_rows, vectors, load_b, span, 2)

            _cover(strip.a.lines, self.m, self.rows, 1, tile)


def _packed_rows(strip: Strip, row: Val, count: int) -> list[Words]:
    return [strip.packed_a.at(strip.a.clamped(row + line)) for line in range(count)]


def choose(condition: Val | bool, chosen: Index, other: Index) -> Index:
    if isinstance(condition, bool):
        return chosen if condition else other
    return select(condition, chosen, other)


def _cover(
    count: Val, total: Index, size: int, small: int, tile: Callable[[Val, int], None]
) -> None:
    """Covers `count` of an axis's `total` positions with tiles of `size`, the last one `small`
    if that is enough."""
    may_end_small = small < size and (not isinstance(total, int) or 0 < total % size <= small)
    with loop(0, count, size) as start:
        is_small = count - start <= small if may_end_small else False
        branch(is_small, lambda: tile(start, small), lambda: tile(start, size))
