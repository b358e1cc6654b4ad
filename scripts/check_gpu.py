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
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import Distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = {
    "tests": ("Device tests", 330),
    "differential": ("Differential test", 330),
    "resume": ("Kill and resume", 330),
    "steps": ("Step benchmark", 230),
}
"""Each part's title, and the seconds after which it is stopped. All but the last run at once."""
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
    tests = [
        "-q",
        "--tb=short",
        "--show-capture=stderr",
        "-pno:cacheprovider",
        "tests/devices/test_cuda.py",
    ]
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
        print(printed[-20_000:], file=sys.stderr, flush=True)
    figures = step_rows(printed) if part == "steps" else []
    if figures and has_passed:
        return figures
    last = printed.rpartition("\n")[2].replace("|", "/")[:100]
    detail = f"{last} ({time.monotonic() - began:.0f} s)"
    return [*figures, (title, "passed" if has_passed else "FAILED", detail)]


def require_packages() -> None:
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split("[<>=]", each)[0] for each in (*needed, "pytest")]
    if missing := " ".join(name for name in names if not any(Distribution.discover(name=name))):
        sys.exit(
            f"{sys.executable} lacks packages. Run: pip install -c pins.txt {missing}\nWithout a "
            "network, bring them in a folder that PYTHONPATH names: see docs/hardware.md."
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="try this script without a GPU")
    parser.add_argument("parts", nargs="*", help="by default, all")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part '{min(unknown)}'. Choose from {', '.join(PARTS)}.")
    require_packages()
    import torch

    if not (options.stand_in or torch.cuda.is_available()):
        sys.exit(
            f"There is no GPU to check: torch {torch.__version__}, under {sys.executable}, finds "
            "no CUDA device.\nLook at nvidia-smi and CUDA_VISIBLE_DEVICES, and at whether that "
            "torch is built for CUDA."
        )
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "RUNNER_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        environment["PYTHONUNBUFFERED"] = "1"  # Or a part that is stopped would show nothing.
        if options.stand_in:
            sys.path.insert(0, str(ROOT / "tests/devices"))
            import stand_in

            environment |= stand_in.environment(folder)
        paths = filter(None, (environment.get("PYTHONPATH"), str(ROOT)))  # It may not be installed.
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        parts, words = options.parts or PARTS, commands(options.stand_in)
        with ThreadPoolExecutor() as pool:
            checks = [pool.submit(check, p, words[p], environment) for p in parts if p != "steps"]
        rows = [row for each in checks for row in each.result()]
        rows += check("steps", words["steps"], environment) if "steps" in parts else []
    name = "The stand-in device, no GPU" if options.stand_in else torch.cuda.get_device_name()
    for row in [(f"{name}, torch {torch.__version__}", "Outcome", "Detail"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(row)} |")
    return int(any(outcome == "FAILED" for _, outcome, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
