import io
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from narrowfloat.tools import narrow as narrow_command
from narrowfloat.tools import narrow_opt as narrow_opt_command


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self.out

    def failed_with(self, *phrases):
        assert self.status == 1
        for phrase in ("error: ", *phrases):
            assert phrase in self.err


@pytest.fixture
def in_process(capfd, monkeypatch, tmp_path):
    """Calls a command's `main` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(main, arguments, stdin):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return Outcome(main(list(map(str, arguments))), *capfd.readouterr())

    return call


@pytest.fixture
def narrow(in_process):
    return lambda *arguments, stdin="": in_process(narrow_command.main, arguments, stdin)


@pytest.fixture
def narrow_opt(in_process):
    return lambda *arguments, stdin="": in_process(narrow_opt_command.main, arguments, stdin)


@pytest.fixture
def example():
    return Path(__file__).parents[2] / "examples" / "matmul_fnuz.mlir"
