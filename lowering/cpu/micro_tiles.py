"""Tiles of sums that stay in registers while a loop runs along K."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from narrowfloat.dialect.definition import SCALE_BLOCK
from narrowfloat.lowering.access import Lanes, Point, View
from narrowfloat.lowering.contraction import M, N
from narrowfloat.lowering.control import carrying_loop
from narrowfloat.lowering.cpu.micro_words import Multiplier
from narrowfloat.lowering.cpu.packing import Words
from narrowfloat.lowering.cpu.packing_source import Source
from narrowfloat.lowering.values import Index, Val, index, minimum
from narrowfloat.lowering.vectors import shuffle

Step = Callable[[Val, list[Val]], list[Val]]
"""Adds the products at some `k` to a tile's sums."""


@dataclass(frozen=True)
class Strip:
    """A few packed rows of A, the block of B that they meet, and the sums to add to."""

    a: Source
    packed_a: Words
    b: Source
    sums: Words
    scales: Sequence[View]
    origin: Point
    """Where in the whole contraction it begins."""

    @property
    def multiplier(self) -> Multiplier:
        return self.b.multiplier

    def scale_products(
        self, rows: Sequence[Index], columns: Sequence[Index], width: int | None, k: Val
    ) -> list[Val]:
        """The product of the block scales for each row and each `width` columns, row by row."""
        *batch, m, n, first_k = self.origin
        block = (k + first_k) // SCALE_BLOCK
        loaded: dict[tuple[int, int, int], Val] = {}

        def scale(number: int, row: int, column: int) -> Val:
            view = self.scales[number]
            key = number, 0 if view.is_uniform(M) else row, 0 if view.is_uniform(N) else column
            if key not in loaded:
                i, j = self.a.clamped(index(rows[row])), self.b.clamped(index(columns[column]))
                lanes = Lanes(width, N, self.b.lines - j)
                loaded[key] = lanes.load(view, [*batch, i + m, j + n, block])
            return loaded[key]

        return [
            reduce(mul, (scale(number, row, column) for number in range(len(self.scales))))
            for row in range(len(rows))
            for column in range(len(columns))
        ]


def add_outer_products(
    strip: Strip,
    row: Index,
    column: Index,
    a_rows: Sequence[Words],
    vectors: int,
    load_b: Callable[[Val], list[Val]],
    span: tuple[Index, Index],
    unroll: int = 1,
    look_ahead: Callable[[Val], None] = lambda k: None,
) -> None:
    """A tile whose lanes are columns: each word of A is broadcast against vectors of B."""
    multiplier = strip.multiplier
    rows = [row + number for number in range(len(a_rows))]
    columns = [column + number * multiplier.lanes for number in range(vectors)]

    def step(k: Val, sums: list[Val]) -> list[Val]:
        look_ahead(k)
        for number in range(unroll):
            word = k // multiplier.depth + number
            b, previous, sums = load_b(word), iter(sums), []
            for a_row in a_rows:
                a = a_row.broadcast(0, word)
                sums += [multiplier.accumulate(next(previous), a, words) for words in b]
        return sums

    corner = strip.sums.at(row, column)
    places = [(i, j * multiplier.lanes) for i in range(len(rows)) for j in range(vectors)]
    totals = _sum_along_k(
        strip,
        [corner.load(*place) for place in places],
        span,
        unroll * multiplier.depth,
        step,
        lambda k: strip.scale_products(rows, columns, multiplier.lanes, k),
    )
    for place, total in zip(places, totals):
        corner.store(*place, [total])


def add_dot_products(
    strip: Strip,
    row: Index,
    column: Val,
    a_rows: Sequence[Words],
    width: int,
    look_ahead: Callable[[Val], None],
) -> None:
    """A tile whose lanes run along K, as B does in memory. They are added up at the end."""
    multiplier, b = strip.multiplier, strip.b
    rows = [row + number for number in range(len(a_rows))]
    lines = [b.clamped(column + number) for number in range(width)]

    def step(k: Val, sums: list[Val]) -> list[Val]:
        look_ahead(k)
        sums, word = list(sums), k // multiplier.depth
        for j, codes in enumerate(b.load_along(lines, k)):
            for half, words in enumerate(b.words(codes)):
                for i, a_row in enumerate(a_rows):
                    a = a_row.load(0, word + half * multiplier.lanes)
                    sums[i * width + j] = multiplier.accumulate(sums[i * width + j], a, words)
        return sums

    totals = _sum_along_k(
        strip,
        [multiplier.zeros()] * (len(rows) * width),
        (0, b.depth),
        multiplier.run,
        step,
        lambda k: strip.scale_products(rows, lines, None, k),
    )
    for i, place in enumerate(rows):
        sums = _add_lanes(totals[i * width : (i + 1) * width])
        strip.sums.store(place, column, [strip.sums.load(place, column, width) + sums])


def _sum_along_k(
    strip: Strip,
    initial: list[Val],
    span: tuple[Index, Index],
    stride: int,
    step: Step,
    scales_at: Callable[[Val], list[Val]],
) -> list[Val]:
    start, stop = span
    if not strip.scales:
        return carrying_loop(start, stop, stride, initial, step)

    def add_block(k: Val, totals: list[Val]) -> list[Val]:
        zeros = [strip.multiplier.zeros()] * len(totals)
        sums = carrying_loop(k, minimum(k + SCALE_BLOCK, stop), stride, zeros, step)
        return [total + each * scale for total, each, scale in zip(totals, sums, scales_at(k))]

    return carrying_loop(start, stop, SCALE_BLOCK, initial, add_block)


def _add_lanes(vectors: list[Val]) -> Val:
    """The sum of each vector's lanes, as one vector. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        evens = range(0, 2 * vectors[0].lanes, 2)
        vectors = [
            shuffle(first, second, evens) + shuffle(first, second, [lane + 1 for lane in evens])
            for first, second in zip(vectors[::2], vectors[1::2])
        ]
    (sums,) = vectors
    while sums.lanes > count:
        evens = range(0, sums.lanes, 2)
        sums = shuffle(sums, sums, evens) + shuffle(sums, sums, [lane + 1 for lane in evens])
    return sums
