"""Everything that needs a GPU, in under ten minutes and with no network. Prints one table.

    python scripts/check_gpu.py [tests] [differential] [resume] [steps] [--stand-in]

Each part runs in a process of its own, so a crash or a hang fails only that part. Exits 1 if any
part fails, or if there is no GPU.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PARTS = {
    "tests": ("Device tests", 220),
    "differential": ("Differential test", 70),
    "resume": ("Kill and resume", 80),
    "steps": ("Step benchmark", 210),
}
"""Each part's title, and the seconds after which it is stopped."""
BF16 = "trainer.precision=bf16"
PAIRS = {
    "fp32": ("runner", "Plain loop"),
    "bf16": (f"runner {BF16}", f"Plain loop {BF16}"),
    "compiled step": ("runner trainer.compile=step", "Plain loop"),
}
CONTENDERS = list(dict.fromkeys(name for pair in PAIRS.values() for name in pair))
Row = tuple[str, str, str]


def commands(stand_in: bool) -> dict[str, list[str]]:
    """The stand-in is slow and has no sparse tensors, so it gets the least of each part."""
    on = "--device=standin" if stand_in else "--device=cuda"
    cases, kills, epochs, repeats = ("1", "1", "2", "1") if stand_in else ("24", "3", "10", "3")
    workloads = ["tiny"] if stand_in else ["digits", "augmented", "vgg"]
    tests = ["-q", "--show-capture=stderr", "-pno:cacheprovider", "tests/devices/test_cuda.py"]
    if not stand_in:  # Every built-in task and reader.
        tests += ["tests/devices/test_stand_in.py", "-k", "test_cuda or real"]
    return {
        "tests": ["-m", "pytest", *tests],
        "differential": ["scripts/differential.py", "0", cases, on],
        "resume": ["scripts/chaos.py", "--kills", kills, "--epochs", epochs, on],
        "steps": [
            *("scripts/bench.py", "steps", on, "--random-images", "--repeats", repeats),
            *("--workloads", *workloads, "--contenders", *CONTENDERS),
        ],
    }


def run(words: list[str], environment: dict[str, str], seconds: float) -> tuple[bool, str]:
    """Whether the command succeeded in time, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(
            [sys.executable, *words], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        ending = ""
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            ending = f"\nStopped after {seconds} s."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.wait() == 0, (log.read() + ending).strip()


def step_rows(printed: str) -> list[Row]:
    """A row for each workload and pair in bench.py's table."""
    rows = []
    for line in re.findall(r"^\| .* \([\d.]+\) \|$", printed, re.MULTILINE):
        title, *cells = line.strip("| ").split(" | ")
        numbers = (float(cell.split()[0].replace(",", "")) for cell in cells)
        times = dict(zip(CONTENDERS, numbers, strict=True))
        for way, pair in PAIRS.items():
            ours, plain = (times[name] for name in pair)
            figures = f"{ours:,.0f} µs a step; a plain loop {plain:,.0f} ({plain / ours:.2f} times)"
            rows.append((f"{title}: {way}", "measured", figures))
    return rows


def check(part: str, words: list[str], environment: dict[str, str]) -> list[Row]:
    (title, seconds), began = PARTS[part], time.monotonic()
    print(f"{title}...", file=sys.stderr, flush=True)
    has_passed, printed = run(words, environment, seconds)
    if not has_passed:
        print(printed[-8000:], file=sys.stderr, flush=True)
    figures = step_rows(printed) if part == "steps" else []
    if figures and has_passed:
        return figures
    last = printed.rpartition("\n")[2].replace("|", "/")[:100]
    detail = f"{last} ({time.monotonic() - began:.0f} s)"
    return [*figures, (title, "passed" if has_passed else "FAILED", detail)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="try this script without a GPU")
    parser.add_argument("parts", nargs="*", help="by default, all")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part '{min(unknown)}'. Choose from {', '.join(PARTS)}.")
    if not (options.stand_in or torch.cuda.is_available()):
        sys.exit(
            f"There is no GPU to check: torch {torch.__version__}, under {sys.executable}, finds "
            "no CUDA device.\nLook at nvidia-smi and CUDA_VISIBLE_DEVICES, and at whether that "
            "torch is built for CUDA."
        )
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "RUNNER_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic kernels need it.
        if options.stand_in:
            sys.path.insert(0, str(ROOT / "tests/devices"))
            import stand_in

            environment |= stand_in.environment(folder)
        paths = filter(None, (environment.get("PYTHONPATH"), str(ROOT)))  # It may not be installed.
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        for part in options.parts or PARTS:
            rows += check(part, commands(options.stand_in)[part], environment)
    name = "The stand-in device, no GPU" if options.stand_in else torch.cuda.get_device_name()
    for row in [(f"{name}, torch {torch.__version__}", "Outcome", "Detail"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(row)} |")
    return int(any(outcome == "FAILED" for _, outcome, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
