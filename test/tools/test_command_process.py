"""What shows only when a command is a process of its own."""

import re
import signal
import subprocess
import sys

import pytest

import narrowfloat as nf

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def command_doing(body):
    script = f"""
import ctypes, os, signal, sys, time
from narrowfloat.tools.command import run_command
signal.signal(signal.SIGINT, signal.default_int_handler)
def work(argv, sources):
    {body}
sys.exit(run_command("tool", work, None))"""
    return subprocess.Popen([sys.executable, "-c", script], **PIPES)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("os.abort()", "stopped on this input (Abort"),
        ("ctypes.string_at(0)", "stopped on this input (Segmentation fault"),
        ("bytearray(1 << 60)", "out of memory"),
        ("open('')", "tool: error: [Errno 2]"),
        ("{}['key']", "internal error: KeyError"),
    ],
)
def test_any_fault_is_one_line_and_status_1(body, message):
    process = command_doing(body)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert line.startswith("tool: error: ")
    assert message in line


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_work_quietly(number):
    process = command_doing("print('ready', flush=True); time.sleep(60)")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    assert process.communicate(timeout=30) == ("", "")
    assert process.returncode == -number


def test_a_closed_pipe_is_quiet():
    with command_doing("while True: print('line')") as process:
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize("module", ["narrow", "narrow_opt"])
def test_help_imports_nothing_heavy(module):
    script = (
        f"import sys; from narrowfloat.tools.{module} import main; main(['--help']); "
        "print('heavy:', *{'mlir', 'numpy', 'llvmlite'} & set(sys.modules))"
    )
    text = subprocess.run([sys.executable, "-c", script], check=True, **PIPES).stdout
    assert text.startswith("usage: narrow")
    assert text.endswith("heavy:\n")


def test_version(narrow, narrow_opt):
    text = narrow("--version").succeeded()
    assert re.match(r"narrowfloat \d.*\nMLIR 22\.\d+\.\d+\nLLVM \d+\.\d+\.\d+", text)
    assert narrow_opt("--version").succeeded() == text
    assert text.startswith(f"narrowfloat {nf.__version__}\n")


def test_lowering_spares_the_slow_import_of_ml_dtypes(tmp_path):
    source = tmp_path / "cast.mlir"
    source.write_text(
        "func.func @f(%x: tensor<?xf32>) -> tensor<?xf8E4M3FNUZ> {\n"
        "  %y = arith.truncf %x : tensor<?xf32> to tensor<?xf8E4M3FNUZ>\n"
        "  return %y : tensor<?xf8E4M3FNUZ>\n}"
    )
    script = (
        "import sys; from narrowfloat.tools.narrow_opt import main; "
        "main([sys.argv[1], '--narrow-lower=target=gfx942']); "
        "sys.exit('ml_dtypes' in sys.modules)"
    )
    assert b"gpu.launch_func" in subprocess.check_output([sys.executable, "-c", script, source])


def test_a_dtype_name_is_known_before_anything_imports_ml_dtypes():
    script = "import narrowfloat as nf; print(nf.cast([1.0], 'bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "bfloat16\n"
