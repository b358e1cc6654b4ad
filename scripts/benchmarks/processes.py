"""Measuring a whole process."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

RUNNER = str(Path(sys.executable).with_name("runner"))
# A small process in between, as a child's peak memory starts from that of its parent.
_METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.run(sys.argv[1:]).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{time.perf_counter() - began} {used.ru_utime + used.ru_stime} {used.ru_maxrss}")
sys.exit(code)
"""


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float
    output: str


def measure(
    words: Sequence[object], folder: Path | None = None, environment: Mapping[str, str] = {}
) -> Measured:
    """Exits with what the process printed, if it fails."""
    command = [sys.executable, "-c", _METER, *map(str, words)]
    variables = {**os.environ, **environment}
    variables.pop("GOMP_SPINCOUNT", None)  # Importing runner sets it, and peers must not get it.
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, cpu_seconds, peak = map(float, figures.split())
    return Measured(seconds, cpu_seconds, peak * (1 if sys.platform == "darwin" else 1024), output)
