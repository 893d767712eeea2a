"""Programs that would kill the process if they ran as written."""

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import arith, func

import narrowfloat as nf


def test_endless_recursion():
    program = nf.compile("""func.func @count(%n: i64) -> i64 {
      %zero = arith.constant 0 : i64
      %one = arith.constant 1 : i64
      %done = arith.cmpi eq, %n, %zero : i64
      %result = scf.if %done -> i64 {
        scf.yield %zero : i64
      } else {
        %less = arith.subi %n, %one : i64
        %below = func.call @count(%less) : (i64) -> i64
        %mixed = arith.muli %below, %below : i64
        %here = arith.xori %mixed, %n : i64
        scf.yield %here : i64
      }
      return %result : i64
    }""")
    with pytest.raises(nf.NarrowError, match="1:1: error: recursion took over 256 KiB"):
        program.run("count", -1)
    assert program.run("count", 3) == 3**2 ^ 3


def test_index_outside_a_memref():
    program = nf.compile("""func.func @f(%x: memref<?xf32>, %i: index) -> f32 {
      %0 = memref.load %x[%i] : memref<?xf32>
      return %0 : f32
    }""")
    x = np.arange(4, dtype=np.float32)
    assert program.run("f", x, 3) == 3
    for outside in (4, -1, 2**40):
        with pytest.raises(nf.NarrowError, match=r"2:12: error: the index is outside dimension 0"):
            program.run("f", x, outside)


def test_large_stack_allocation():
    program = nf.compile("""func.func @f(%n: index, %i: index, %v: f32) -> f32 {
      %x = memref.alloca(%n) : memref<?xf32>
      memref.store %v, %x[%i] : memref<?xf32>
      %0 = memref.load %x[%i] : memref<?xf32>
      return %0 : f32
    }""")
    assert program.run("f", 100, 7, 2.5) == 2.5
    with pytest.raises(nf.NarrowError, match="on the stack"):
        program.run("f", 2**30, 7, 2.5)


def test_huge_vector():
    with pytest.raises(nf.NarrowError, match="has over 4096 elements"):
        nf.compile("func.func @f(%x: vector<100x100xf32>) { return }")


def test_cast_of_an_unranked_tensor():
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        narrow, wide = (ir.UnrankedTensorType.get(t.get()) for t in (ir.BF16Type, ir.F32Type))
        with ir.InsertionPoint(module.body):
            func.FuncOp.from_py_func(narrow, name="f")(lambda x: arith.extf(wide, x))
    for take in (nf.compile, nf.lower):
        with pytest.raises(nf.NarrowError, match="no rank"):
            take(module)
