"""How long a new process takes to return from its first call."""

import os
import subprocess
import sys
import tempfile

_CALLS = {"nf.cast": "nf.cast(x, np.float32)", "nf.matmul": "nf.matmul(x, x.T)"}
_SCRIPT = """
import time
start = time.perf_counter()
import ml_dtypes, numpy as np
x = np.ones((64, 64), ml_dtypes.float8_e4m3fnuz)
ready = time.perf_counter()
import narrowfloat as nf
{call}
print(ready - start, time.perf_counter() - ready)
"""


def _seconds(call: str, cache: str) -> list[float]:
    command = [sys.executable, "-c", _SCRIPT.format(call=call)]
    output = subprocess.check_output(command, env=os.environ | {"NARROWFLOAT_CACHE": cache})
    return list(map(float, output.split()))


def table(rounds: int) -> str:
    lines = [
        "| Seconds | Import NumPy, ml_dtypes | Then import, compile, call | The same, cached |",
        "|---|--:|--:|--:|",
    ]
    for name, call in _CALLS.items():
        runs = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([*_seconds(call, cache), _seconds(call, cache)[1]])
        lines.append(
            f"| first `{name}` | {' | '.join(f'{min(each):.2f}' for each in zip(*runs))} |"
        )
    return "\n".join(lines) + "\n"
