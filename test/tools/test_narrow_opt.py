import re
from pathlib import Path

import pytest

from narrowfloat.passes.registry import PASSES

TWICE = """func.func @f(%a: f32) -> f32 {
  %0 = arith.addf %a, %a : f32
  %1 = arith.addf %a, %a : f32
  %2 = arith.mulf %0, %1 : f32
  return %2 : f32
}
"""
UNDECLARED = "func.func @f() -> f32 {\n%s\n  return %%x : f32 %s\n%s\n}"


def test_an_error_quotes_its_line_with_a_caret(narrow_opt):
    Path("a b.mlir").write_text('\ufefffunc.func private @"é"(%a: f33)\r\n', encoding="utf-8")
    outcome = narrow_opt("a b.mlir")
    headline, line, caret = outcome.err.splitlines()
    assert outcome.status == 1
    assert headline.startswith("a b.mlir:1:28: error: ")
    assert line == 'func.func private @"é"(%a: f33)'
    assert line[: caret.index("^")].endswith("%a:")


def test_a_long_line_is_quoted_in_part(narrow_opt):
    outcome = narrow_opt(stdin=f'module attributes {{a.b = "{"x" * 100_000}", !}} {{}}')
    outcome.failed_with('xx", !}')
    assert len(outcome.err) < 1000


@pytest.mark.parametrize(
    "arguments",
    [
        ["--cse"],
        ["-cse", "-"],
        ["--narrow-verify", "--canonicalize=max-iterations=2 top-down=true", "--cse"],
        ["--pass-pipeline=builtin.module(cse)"],
        ["-pass-pipeline", " builtin.module( func.func( narrow-verify , cse ) ) "],
        ["-p", "any(any(cse),gpu.module())"],
    ],
)
def test_ways_to_name_a_pass(narrow_opt, arguments):
    assert narrow_opt(*arguments, stdin=TWICE).succeeded().count("arith.addf") == 1


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["--narrow-lowr"], ["did you mean 'narrow-lower'", "narrow-verify"]),
        (["--narrow-lower=targt=host"], ["did you mean 'target'"]),
        (["--narrow-lower=target"], ["needs a value"]),
        (["--narrow-lower=target=gfx9000"], ["gfx90a, gfx942, gfx950"]),
        (["--narrow-lower=threads=many"], ["is an integer"]),
        (["--cse=colour=red"], ["no such option colour"]),
        (["--cse=},inline{"], ["unbalanced"]),
        (["--cse,inline"], ["unknown pass"]),
        (["-p", "cse"], ["builtin.module(cse)"]),
        (["-p", "builtin.module(cse"], ["expected ',' or ')'"]),
        (["-p", "builtin.module(cse{)"], ["expected '}'"]),
        (["-p", "builtin.module(func.fun(cse))"], ["'func.fun'"]),
        (["-p", "builtin.module(affine-loop-tile)"], ["did you intend to nest"]),
        (["-p", "builtin.module(func.func(narrow-lower))"], ["runs on a builtin.module"]),
        (["-p", "builtin.module(" * 5000 + "cse" + ")" * 5000], ["nesting is limited"]),
        (["-p", "builtin.module()", "--cse"], ["cannot be used with"]),
        (["--emit-bytecode", "--split-input-file"], ["one module"]),
        (["a.mlir", "b.mlir"], ["b.mlir"]),
        (["absent.mlir"], ["No such file"]),
    ],
)
def test_bad_arguments(narrow_opt, arguments, phrases):
    narrow_opt(*arguments, stdin=TWICE).failed_with(*phrases)


@pytest.mark.parametrize(
    ("above", "beside", "below", "complaint"),
    [
        ("", "// expected-error {{undeclared SSA}}", "", None),
        ("// expected-error@+1 {{undeclared}}", "", "", None),
        ("// expected-error @below {{undeclared}}", "", "", None),
        ("", "", "// expected-error@above {{undeclared}}", None),
        ("", "", "// expected-error@-1 {{undeclared}}\r", None),
        ("", "// expected-error-re {{use {{.*}} SSA {{v[a-z]{4}}} name}}", "", None),
        ("", "", "", "<stdin>:3:10: error: unexpected error: use of undeclared"),
        (
            "",
            "// expected-error {{use .* SSA}}",
            "",
            'expected error "use .* SSA" was not produced',
        ),
        ("", "// expected-remark {{undeclared}}", "", "unexpected error"),
        ("// expected-error {{undeclared}}", "", "", "<stdin>:2:4: error: expected error"),
        ("// expected-note {{x}}", "// expected-error {{SSA}}", "", 'note "x" was not produced'),
        ("", "// expected-error-re {{{{(}}}}", "", "invalid regex"),
    ],
)
def test_verify_diagnostics(narrow_opt, above, beside, below, complaint):
    outcome = narrow_opt("--verify-diagnostics", stdin=UNDECLARED % (above, beside, below))
    if complaint:
        outcome.failed_with(complaint)
    else:
        assert (outcome.status, outcome.err) == (0, "")


def test_notes_must_be_expected_unless_only_expected(narrow_opt):
    source = "func.func private @f()\nfunc.func private @f() // expected-error {{redefinition}}"
    narrow_opt("--verify-diagnostics", stdin=source).failed_with("1:1: error: unexpected note")
    narrow_opt("--verify-diagnostics=only-expected", stdin=source).succeeded()


def test_a_failed_part_keeps_its_line_and_stops_no_other(narrow_opt):
    source = f"{TWICE}// -----\nfunc.func @g(\n// -----\n{TWICE}"
    outcome = narrow_opt("--split-input-file", stdin=source)
    outcome.failed_with("<stdin>:8:")
    assert outcome.out.count("func.func @f") == outcome.out.count("// -----") == 2


def test_a_failure_leaves_the_output(narrow_opt):
    Path("out.mlir").write_text("earlier")
    narrow_opt("--split-input-file", "-o", "out.mlir", stdin=f"{TWICE}// -----\n(").failed_with()
    assert Path("out.mlir").read_text() == "earlier"


def test_bytecode_round_trip(narrow_opt):
    narrow_opt("--emit-bytecode", "-o=a.mlirbc", stdin=TWICE).succeeded()
    assert Path("a.mlirbc").read_bytes().startswith(b"ML\xefR")
    assert narrow_opt("a.mlirbc").succeeded() == narrow_opt(stdin=TWICE).out


def test_each_stage_is_printed_and_timed(narrow_opt):
    flags = ["--cse", "--narrow-lower", "--mlir-print-ir-after-all", "--mlir-timing"]
    outcome = narrow_opt(*flags, stdin=TWICE)
    dumps, times = outcome.err.split("Execution time report")
    assert outcome.succeeded().strip() in dumps
    for name in ["cse", *(stage.name for stage in PASSES["narrow-lower"]().stages())]:
        assert f"IR Dump After {name} " in dumps
        assert f"  {name}\n" in times


def test_printing_around_named_passes(narrow_opt):
    flags = ["--cse", "--narrow-lower", "--verify-each=0", "--mlir-print-ir-before=cse"]
    first = PASSES["narrow-lower"]().stages()[0].name
    outcome = narrow_opt(*flags, f"--mlir-print-ir-after=narrow-lower,{first}", stdin=TWICE)
    titles = re.findall(r"IR Dump (\w+ \S+)", outcome.err)
    assert titles == ["Before cse", f"After {first}", "After narrow-lower"]
    assert outcome.err.strip().endswith(outcome.succeeded().strip())


def test_printing_around_a_pass_that_does_not_run(narrow_opt):
    outcome = narrow_opt("--cse", "--mlir-print-ir-after=csee", stdin=TWICE)
    outcome.failed_with("'csee', which does not run; the passes that run are cse")


def test_help_lists_every_pass(narrow_opt):
    text = narrow_opt("--help").succeeded()
    assert [name for name in PASSES if f"--{name}\n" not in text] == [], "run `make docs`"
    assert "target=<str>" in text


def test_the_irdl_definition(narrow_opt):
    assert "irdl.operation @convert" in narrow_opt("--print-irdl").succeeded()
