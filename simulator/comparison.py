"""Judges a compiled function's results against the evaluation of its source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from narrowfloat.dialect.errors import ArgumentError
from narrowfloat.dialect.formats import FloatFormat
from narrowfloat.dialect.types import format_of
from narrowfloat.simulator.evaluation import evaluator
from narrowfloat.simulator.numbers import Array, as_f64
from narrowfloat.simulator.ranges import Range, order_key, samples
from narrowfloat.simulator.upstream import parameter_types, to_array, to_value


@dataclass(frozen=True)
class Comparison:
    """One result, or one memref argument, beside what the source says it should be."""

    name: str
    size: int
    mismatches: int
    """Elements outside what any correct program may give."""
    max_absolute_error: float = 0
    max_relative_error: float = 0
    """Both from the reference values, over the elements that are finite on both sides."""
    first_mismatch: str | None = None

    @property
    def ok(self) -> bool:
        return self.first_mismatch is None

    def __str__(self) -> str:
        errors = (
            f"max absolute error {self.max_absolute_error:.3g}, "
            f"max relative error {self.max_relative_error:.3g}"
        )
        if self.ok:
            return f"{self.name}: ok, {self.size:,} elements, {errors}"
        return (
            f"{self.name}: mismatch in {self.mismatches:,} of {self.size:,} elements, {errors}; "
            f"{self.first_mismatch}"
        )


def compare(
    module: ir.Module,
    entry: str,
    arguments: Sequence[NDArray[Any]],
    actual_results: Sequence[NDArray[Any]],
    *,
    actual_arguments: Sequence[NDArray[Any]] | None = None,
) -> list[Comparison]:
    """Compares each result, then each memref argument that either side wrote to.

    `arguments` are as they were before the run, and are left alone; `actual_arguments` are all of
    them after it. An element must have the reference's bits, with all NaNs alike, unless it depends
    on the order of a sum or on a transcendental op: then it must lie within what those can explain.
    """
    machine = evaluator(module, bounded=True)
    function = machine.entry(entry)
    types = parameter_types(function, arguments)
    values = [
        Range(*(to_value(np.array(array, order="C"), type) for _ in range(3)))
        if isinstance(type, ir.MemRefType)
        else to_value(array, type)
        for array, type in zip(arguments, types)
    ]
    results = machine.run(function, values)
    if len(results) != len(actual_results):
        raise ArgumentError(f"@{entry} has {len(results)} results, not {len(actual_results)}")

    def judge(name: str, expected: Any, actual: Array, type: ir.Type) -> Comparison:
        bounds = [to_array(sample, function) for sample in samples(expected)]
        with np.errstate(all="ignore"):
            return _compare(name, bounds, np.asarray(actual), format_of(type))

    names = [f"result {position}" for position in range(len(results))]
    result_types = function.attributes["function_type"].value.results
    comparisons = list(map(judge, names, results, actual_results, result_types))
    for position, actual in enumerate(actual_arguments or ()):
        if isinstance(types[position], ir.MemRefType):
            found = judge(f"argument {position}", values[position], actual, types[position])
            if values[position].value.buffer.written or not found.ok:
                comparisons.append(found)
    return comparisons


def _compare(
    name: str, bounds: list[Array], actual: Array, format: FloatFormat | None
) -> Comparison:
    expected = bounds[0]
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        text = f"it is {_type(actual)}, expected {_type(expected)}"
        return Comparison(name, expected.size, expected.size, np.inf, np.inf, text)
    key, keys = order_key(actual, format), [order_key(bound, format) for bound in bounds]
    wrong = (key < np.minimum.reduce(keys)) | (key > np.maximum.reduce(keys))
    got, *wanted = (
        x.astype(np.float64) if format is None else as_f64(x, format) for x in (actual, *bounds)
    )
    wrong &= np.isnan(wanted).all(axis=0) | ~np.isnan(wanted).any(axis=0)
    error = np.where(np.isfinite(got) & np.isfinite(wanted[0]), np.abs(got - wanted[0]), 0)
    relative = np.where((error > 0) & (wanted[0] != 0), error / np.abs(wanted[0]), 0)
    first = None
    if wrong.any():
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        shown = (got, *wanted) if format else (actual, *bounds)
        found, value, *ends = (x[at].item() for x in shown)
        first = f"first at {list(at)}: got {found}, expected {value}"
        if min(ends) < max(ends):
            first += f" (or {min(ends)} to {max(ends)})"
    largest = (float(np.max(x, initial=0)) for x in (error, relative))
    return Comparison(name, expected.size, int(wrong.sum()), next(largest), next(largest), first)


def _type(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"
