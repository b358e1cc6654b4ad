"""runner beside other ways to train. Prints Markdown tables.

    python scripts/bench.py [steps] [compiled] [process] [long] [checkpoint] [busy]

Repeats are interleaved, so that a noisy machine hurts every contender alike; figures are medians.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import workloads
from benchmarks.processes import RUNNER, measure

HERE = Path(__file__).resolve().parent / "benchmarks"
CONTENDERS = ("runner", "Lightning", "Ignite", "Accelerate", "Plain loop", "Hand-tuned", "Floor")
# Whoever tunes by hand tries both, and keeps the better.
TUNED_THREADS = sorted({1, os.cpu_count() or 1})


def steps(options: argparse.Namespace) -> None:
    workloads.write_arrays(Path(), None if options.random_images else options.fashion)
    timings: dict[tuple[str, str], dict[object, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    with Path("contenders.log").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        command = [sys.executable, HERE / "contenders.py"]
        os.environ.pop("GOMP_SPINCOUNT", None)  # Importing runner set it. Peers must not get it.
        processes = {
            name: subprocess.Popen([*command, *_words(name, options.device)], **pipes)
            for name in options.contenders
        }

    def ask(name: str, workload: str, threads: object) -> float:
        print(workload, threads, file=processes[name].stdin, flush=True)
        if not (answer := processes[name].stdout.readline()):
            sys.exit(f"{name} failed:\n{Path('contenders.log').read_text()[-3000:]}")
        return float(answer)

    for name in processes:
        ask(name, options.workloads[0], "default")  # Until every import is over, nothing is timed.
    for _ in range(options.repeats):
        for workload in options.workloads:
            for name in processes:
                is_tuned = name in ("Hand-tuned", "Floor") and options.device == "cpu"
                for threads in TUNED_THREADS if is_tuned else ["default"]:
                    timings[workload, name][threads].append(ask(name, workload, threads))
    for process in processes.values():
        process.communicate()
    medians = {key: min(map(statistics.median, by.values())) for key, by in timings.items()}
    _table(["µs a step (time / runner's)", *processes])
    for workload in options.workloads:
        ours = medians[workload, options.contenders[0]]
        found = [medians[workload, name] for name in processes]
        _row([workloads.WORKLOADS[workload].title, *(f"{t:,.0f} ({t / ours:.2f})" for t in found)])
    log = Path("contenders.log").read_text()
    if fell_back := re.search(".*(runs eagerly|without a CUDA graph).*", log):
        sys.exit(fell_back[0])  # Its figure is not that of the compiled step.


def busy(options: argparse.Namespace) -> None:
    """The default threads against one, while other processes keep the cores busy."""
    chosen = {"contenders": ["runner", "runner trainer.threads=1"]}
    chosen["workloads"] = ["fashion_mlp", "fashion_cnn"]
    with contextlib.ExitStack() as stack:
        for _ in range(options.load):
            other = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            stack.callback(other.kill)
        steps(argparse.Namespace(**vars(options) | chosen))


def _words(contender: str, device: str) -> list[str]:
    words = contender.split()
    return [" ".join(w for w in words if "=" not in w), device, *(w for w in words if "=" in w)]


def compiled(options: argparse.Namespace) -> None:
    """The digits MLP: a step by itself, then whole processes, of which the first compiles anew."""
    with tempfile.TemporaryDirectory() as cache:
        rare = [f"hooks.{name}.every=500" for name in ("evaluate", "checkpoint")]
        both = ["runner", "runner trainer.compile=step"]
        for names in ([*both, "Plain loop, compiled"], [" ".join([n, *rare]) for n in both]):
            chosen = {"contenders": names, "workloads": ["digits"]}
            steps(argparse.Namespace(**vars(options) | chosen))
            print()
        train = [RUNNER, "train", "trainer.steps=360000", f"trainer.device={options.device}", *rare]
        _table(["360,000 steps", "Seconds", "µs a step, of the whole"])
        ways = {"Eager": "false", "Compiled, cold cache": "step", "Compiled, warm cache": "step"}
        for title, way in ways.items():
            # Inductor keeps its precompiled headers apart, among the temporary files.
            folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
            seconds = measure([*train, f"trainer.compile={way}"], None, folders).seconds
            _row([title, f"{seconds:.0f}", f"{seconds / 0.36:.0f}"])


def process(options: argparse.Namespace) -> None:
    commands = {
        "`runner train`": [RUNNER, "train"],
        "The same job in Hydra + Lightning": [sys.executable, HERE / "hydra_lightning.py"],
        "`runner --help`": [RUNNER, "--help"],
        "`import typer, rich`": [sys.executable, "-c", "import typer, rich"],
    }
    measured = defaultdict(list)
    for _ in range(options.repeats):
        for title, words in commands.items():
            found = measure(words)
            measured[title].append((found.seconds, found.peak_bytes / 2**20))
    _table(["Whole process", "Seconds", "Peak memory, MiB"])
    for title, runs in measured.items():
        seconds, memory = map(statistics.median, zip(*runs, strict=True))
        _row([title, f"{seconds:.2f}", f"{memory:.0f}"])


def _table(heads: list[str]) -> None:
    _row(heads)
    print("|" + "---|" * len(heads))


def _row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["steps", "compiled", "process", "long", "checkpoint"]
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="processes for `busy`")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--contenders", nargs="+", default=CONTENDERS, help="also as 'runner key=value ...'"
    )
    parser.add_argument("--workloads", nargs="+", choices=list(workloads.WORKLOADS))
    debian = "/usr/share/datasets/fashion-mnist"
    parser.add_argument("--fashion", type=lambda text: Path(text).resolve(), default=debian)
    parser.add_argument("--random-images", action="store_true", help="in place of Fashion-MNIST")
    options = parser.parse_args()
    options.workloads = options.workloads or [
        name
        for name, workload in workloads.WORKLOADS.items()
        if name != "tiny" and (options.device != "cpu" or not workload.needs_gpu)
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for part in options.parts:
            if measure_part := {f.__name__: f for f in (steps, compiled, process, busy)}.get(part):
                measure_part(options)
            else:
                subprocess.run([sys.executable, HERE / "endurance.py", part], check=True)
            print(flush=True)


if __name__ == "__main__":
    main()
