"""Fine-tuning on Banking77, against transformers' Trainer, as whole processes.

    python scripts/bench_language.py banking_train.csv [--rows 2400] [--batch-size 32] [--repeats 3]

The file has the columns `text` and `category`. Each contender trains for one epoch on the same
random rows, clips at 1, validates nothing, and saves a checkpoint. The median is shown.
"""

import argparse
import csv
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import RUNNER, Measured, measure

TRAINER = [sys.executable, Path(__file__).with_name("benchmarks") / "hf_trainer.py"]
WORKLOADS = {
    "classifier": ("sentence-transformers/all-MiniLM-L6-v2", 1e-4, []),
    "lora": (
        "distilbert/distilgpt2",
        1e-3,
        ["task=causal_lm", "data.prompt=text", "model.lora.r=8"],
    ),
}


def contenders(workload: str, file: Path, batch_size: int) -> dict[str, list[object]]:
    name, rate, more = WORKLOADS[workload]
    ours = [RUNNER, "train", "model=hf", f"model.name={name}", "data=table", f"data.path={file}"]
    ours += ["data.target=category", "split.val=0", "trainer.epochs=1", "trainer.clip_norm=1"]
    ours += [f"loader.batch_size={batch_size}", f"optimizer.lr={rate}", "scheduler=cosine", *more]
    theirs = [*TRAINER, workload, name, file, batch_size, rate]
    return {"runner": [*ours], "Trainer": theirs, "Trainer, grouped": [*theirs, "grouped"]}


def write_sample(source: Path, rows: int, file: Path) -> None:
    with source.open(newline="", encoding="utf-8") as opened:
        header, *all_rows = csv.reader(opened)
    with file.open("w", newline="", encoding="utf-8") as opened:
        csv.writer(opened).writerows([header, *random.Random(0).sample(all_rows, rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=2400)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print("workload    contender          wall s   CPU s  peak MB  runner is faster by")
    with tempfile.TemporaryDirectory() as name:
        write_sample(options.file, options.rows, file := Path(name, "rows.csv"))
        for workload in options.workloads:
            commands = contenders(workload, file, options.batch_size)
            found: dict[str, list[Measured]] = {contender: [] for contender in commands}
            for _ in range(options.repeats):  # In turns, so that a busy minute hits them alike.
                for contender, words in commands.items():
                    with tempfile.TemporaryDirectory() as folder:
                        cold = {"RUNNER_CACHE": f"{folder}/cache"}
                        found[contender].append(measure(words, Path(folder), cold))
            ours = statistics.median(each.seconds for each in found["runner"])
            for contender, runs in found.items():
                wall, cpu, peak = (statistics.median(run[n] for run in runs) for n in range(3))
                print(
                    f"{workload:<11} {contender:<17} {wall:>7.1f} {cpu:>7.1f} {peak / 1e6:>8.0f}"
                    f" {wall / ours:>10.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
