"""Fine-tuning on Banking77, against transformers, trl and sentence-transformers.

    python scripts/bench_language.py banking_train.csv banking_test.csv [--workloads chats ...]

The files have the columns `text` and `category`. Each contender is a whole process that trains for
one epoch on the same random rows, clips at 1, validates nothing, and saves a checkpoint. The median
is shown. Embedders are then scored on the second file, by sentence-transformers.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import RUNNER, Measured, measure

PEERS = Path(__file__).with_name("benchmarks")
MINI_LM, SMOL_LM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are the assistant at the front desk of an online bank. Customers write to you about their "
    "cards, transfers, top-ups, cash withdrawals, exchange rates, fees, refunds and identity "
    "checks. Read each message with care, and decide which team should deal with it. Answer with "
    "the name of exactly one intent from the bank's list, in lower case and with underscores "
    "between its words. Do not greet the customer, do not explain your choice, and never ask for a "
    "password, a PIN or a card number. If several intents could fit, choose the most specific one."
)
Rows = list[dict[str, str]]
Commands = dict[str, list[object]]


class Workload(NamedTuple):
    rows: int
    contenders: Callable[[Rows, Path], Commands]
    """Writes the rows into a folder, and gives the commands. Each peer follows its `runner`."""


def ours(name: str, file: Path, batch_size: int, rate: float, *more: str) -> list[object]:
    words = [RUNNER, "train", "model=hf", f"model.name={name}", "data=table", f"data.path={file}"]
    words += ["split.val=0", "trainer.epochs=1", "trainer.clip_norm=1", "optimizer.weight_decay=0"]
    words += ["scheduler=wsd", "scheduler.warmup=0", "scheduler.decay=0.999"]  # As the peers'.
    return [*words, f"loader.batch_size={batch_size}", f"optimizer.lr={rate}", *more]


def write_csv(file: Path, rows: Rows) -> Path:
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def classifier(rows: Rows, folder: Path) -> Commands:
    given = (MINI_LM, write_csv(folder / "rows.csv", rows), 32, 1e-4)
    theirs = [sys.executable, PEERS / "hf_trainer.py", *given]
    return {
        "runner": ours(*given, "data.target=category"),
        "Trainer": theirs,
        "Trainer, grouped": [*theirs, "grouped"],
    }


def against_trl(kind: str, lines: list[object], folder: Path, size: int, *more: str) -> Commands:
    (file := folder / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    given, commands = (SMOL_LM, file, size, 1e-3), Commands()
    for bits in ("fp32", "bf16"):
        precision = (f"trainer.precision={bits}", f"model.dtype={bits}")
        commands[f"runner, {bits}"] = ours(*given, "model.lora.r=8", *precision, *more)
        commands[f"trl, {bits}"] = [sys.executable, PEERS / "trl_trainer.py", kind, *given, bits]
    return commands


def prompt(row: dict[str, str]) -> Rows:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["text"].strip()}]


def reply(row: dict[str, str]) -> Rows:
    return [{"role": "assistant", "content": row["category"]}]


def chats(rows: Rows, folder: Path) -> Commands:
    lines: list[object] = [{"prompt": prompt(row), "completion": reply(row)} for row in rows]
    columns = ("data.prompt=prompt", "data.target=completion")
    return against_trl("chats", lines, folder, 16, "task=causal_lm", *columns)


def preference(rows: Rows, folder: Path) -> Commands:
    draws, lines = random.Random(0), list[object]()
    for row in rows:
        wrong = draws.choice([each for each in rows if each["category"] != row["category"]])
        lines.append({"prompt": prompt(row), "chosen": reply(row), "rejected": reply(wrong)})
    columns = ("data.prompt=prompt", "data.chosen=chosen", "data.rejected=rejected")
    return against_trl("preference", lines, folder, 8, "task=preference", *columns)


def embedding(rows: Rows, folder: Path) -> Commands:
    given = (MINI_LM, write_csv(folder / "rows.csv", rows), 32, 1e-4)
    theirs = [sys.executable, PEERS / "st_trainer.py", *given, "model"]
    own = ours(*given, "task=embedding", "data.query=text", "data.document=category")
    return {
        "runner, fp32": own,
        "ST, fp32": theirs,
        "ST, any rows": [*theirs, "duplicates"],
        "runner, bf16": [*own, "trainer.precision=bf16"],
        "ST, bf16": [*theirs, "bf16"],
    }


WORKLOADS = {
    "classifier": Workload(2400, classifier),
    "chats": Workload(160, chats),
    "preference": Workload(80, preference),
    "embedding": Workload(2400, embedding),
}


def run_cold(words: list[object], test_file: Path | None) -> Measured:
    """The figures of a run in a new folder. Its `output` is the score on `test_file`, if given."""
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), {"RUNNER_CACHE": f"{name}/cache"}
        found, score = measure(words, folder, cache), ""
        if test_file:
            if words[0] == RUNNER:
                measure([RUNNER, "export", "last", "--format", "hf", "-o", "model"], folder, cache)
            scorer = [sys.executable, PEERS / "st_trainer.py", "model", test_file.absolute()]
            score = measure(scorer, folder).output.splitlines()[0]
        return found._replace(output=score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("test_file", type=Path)
    parser.add_argument("--rows", type=int, help="in place of each workload's own number")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without", default="?", help="leave out contenders so named, as fp32")
    options = parser.parse_args()
    with options.file.open(newline="", encoding="utf-8") as opened:
        all_rows = list(csv.DictReader(opened))
    print("workload    contender          wall s   CPU s  peak MB  runner is faster by")
    for name in options.workloads:
        rows = random.Random(0).sample(all_rows, options.rows or WORKLOADS[name].rows)
        with tempfile.TemporaryDirectory() as folder:
            commands = WORKLOADS[name].contenders(rows, Path(folder))
            commands = {key: words for key, words in commands.items() if options.without not in key}
            # In turns, so that a busy minute hits them alike.
            scored = [options.test_file if name == "embedding" else None]
            scored += [None] * (options.repeats - 1)
            turns = [[run_cold(words, file) for words in commands.values()] for file in scored]
        for contender, runs in zip(commands, zip(*turns, strict=True), strict=True):
            wall, cpu, peak = (statistics.median(run[n] for run in runs) for n in range(3))
            if contender.startswith("runner"):
                own = wall
            figures = f"{wall:>7.1f} {cpu:>7.1f} {peak / 1e6:>8.0f} {wall / own:>10.2f}x"
            print(f"{name:<11} {contender:<17} {figures}  {runs[0].output}", flush=True)


if __name__ == "__main__":
    main()
