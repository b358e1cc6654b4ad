"""How much training `sweep.sampler=auto` saves: on LCBench's surrogate, and in real sweeps.

    python scripts/bench_search.py lcbench FOLDER [--budgets 5 8] [--seeds 2] [--methods auto tpe]
    python scripts/bench_search.py real --table CSV --target COLUMN --text TXT [--jobs mlp cnn]

FOLDER is `lcbench` of github.com/slds-lmu/yahpo_data, and needs onnxruntime. There, runner's own
schedulers choose the jobs, and the surrogate stands in for training. The method `syne` needs the
package syne-tune. The real sweeps are whole commands, which take turns.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import optuna

from runner.common.status import Status
from runner.sweep.automatic import Automatic
from runner.sweep.scheduler import Halving, Limits, Scheduler
from runner.sweep.search import Search
from runner.sweep.space import Interval, Space, params_of

EPOCHS = 50
TPE_TRAININGS = 40
SPACE = [  # In the order of the surrogate's inputs.
    Interval("", "batch_size", 16, 512, log=True, step=1),
    Interval("", "learning_rate", 1e-4, 0.1, log=True),
    Interval("", "momentum", 0.1, 0.99),
    Interval("", "weight_decay", 1e-5, 0.1),
    Interval("", "num_layers", 1, 5, step=1),
    Interval("", "max_units", 64, 1024, log=True, step=1),
    Interval("", "max_dropout", 0.0, 1.0),
]
RATE = "optimizer.lr=tag(log,interval({},{}))"
DECAY, DROPOUT = "optimizer.weight_decay=tag(log,interval(1e-4,1))", "model.dropout=interval(0,0.6)"
JOBS = {
    "mlp": f"model.hidden=[128],[256,256] trainer.epochs=40 {RATE.format(1e-4, 0.3)} {DROPOUT}",
    "cnn": f"model=cnn optimizer=sgd {RATE.format(1e-3, 1)} optimizer.momentum=interval(0,0.95) "
    f"{DROPOUT}",
    "table": "data=table data.path={table} data.target={target} task=regression model=mlp "
    f"model.hidden=[64,64] trainer.epochs=60 {RATE.format(1e-4, 0.3)} {DROPOUT}",
    "gpt": "data=text data.path={text} data.context=32 model.width=32 model.depth=1 "
    "loader.batch_size=16 trainer.steps=400 hooks.evaluate.unit=step hooks.evaluate.every=20 "
    f"hooks.evaluate.batches=4 {RATE.format(1e-4, 0.3)} scheduler.warmup=interval(0.01,0.3)",
}


class Task:
    """One of LCBench's data sets. Its epochs 2 to 51 count as a training."""

    def __init__(self, predict: Callable[..., list[np.ndarray]], code: int) -> None:
        self.predict, self.code = predict, code
        columns, draws = [], np.random.default_rng(0)
        for each in SPACE:
            margin = 0.5 if each.step and not each.log else 0
            ends = (each.low - margin, each.high + margin)
            values = (
                np.exp(draws.uniform(*np.log(ends), 4000))
                if each.log
                else draws.uniform(*ends, 4000)
            )
            columns.append(values.round() if each.step else values)
        self.best = max(self.accuracy(np.c_[[n] * 4000, *columns]).max() for n in (20, 51))

    def accuracy(self, rows: np.ndarray) -> np.ndarray:
        codes = np.full((len(rows), 1), self.code, np.int32)
        return self.predict({"x_cat": codes, "x_cont": rows.astype(np.float32)})[0][:, 1]

    def regrets(self, params: Mapping[str, object]) -> list[float]:
        """After each epoch, the points of accuracy below the best of 4,000 random settings."""
        rows = [[epoch, *(params[each.key] for each in SPACE)] for epoch in range(2, 2 + EPOCHS)]
        return (self.best - self.accuracy(np.array(rows))).tolist()


def simulate(scheduler: Scheduler, task: Task) -> float:
    """Run the jobs that the scheduler asks for. Returns the best finished setting's regret."""
    epochs = 0
    while (job := scheduler.next_job()) is not None:
        curve = list(accumulate(task.regrets(params_of(job.combination)), min))
        start, point = round(job.kept * EPOCHS), scheduler.pause_point(job)
        pauses = (n for n in range(start + 1, EPOCHS) if point and point.is_reached(n, n / EPOCHS))
        end = next(pauses, EPOCHS)
        epochs += end - start
        job.curve = [(n / EPOCHS, loss) for n, loss in enumerate(curve[:end], 1)]
        job.status = Status.FINISHED if end == EPOCHS else Status.PAUSED
        job.spent += (end - start) / EPOCHS
        job.kept, job.loss = end / EPOCHS, curve[end - 1]
        for each in scheduler.expendable():
            each.kept = 0
    assert epochs <= scheduler.limits.budget * EPOCHS
    return min(each.loss for each in scheduler.contenders if each.status == Status.FINISHED)


def runner_auto(task: Task, seed: int, budgets: list[int]) -> list[float]:
    return [simulate(Automatic([], Limits(n), Space(SPACE), seed, {}), task) for n in budgets]


def runner_asha(task: Task, seed: int, budgets: list[int]) -> list[float]:
    searches = (Search(Space(SPACE), "tpe", seed) for _ in budgets)
    return [simulate(Halving([], Limits(n), next(searches).draw), task) for n in budgets]


def optuna_tpe(task: Task, seed: int, budgets: list[int], prunes: bool = False) -> list[float]:
    """As for Syne Tune, any epoch's value counts, even of a trial that didn't finish."""
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(n_startup_trials=8, seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
    )
    distributions, seen = Search(Space(SPACE), "tpe", 0).distributions, []
    while len(seen) < max(budgets) * EPOCHS:
        trial = study.ask(distributions)
        regrets = task.regrets(trial.params)
        for epoch, regret in enumerate(regrets, 1):
            seen.append(regret)
            if prunes and epoch < EPOCHS:
                trial.report(regret, epoch)
                if trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break
        else:
            study.tell(trial, min(regrets))
    return [min(seen[: n * EPOCHS]) for n in budgets]


def syne_tune(task: Task, seed: int, budgets: list[int]) -> list[float]:
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    kinds = {(0, 0): "uniform", (0, 1): "randint", (1, 0): "loguniform", (1, 1): "lograndint"}
    space = {d.key: getattr(config_space, kinds[d.log, d.step or 0])(d.low, d.high) for d in SPACE}
    scheduler, seen = ASHACQR(space, "regret", "epoch", EPOCHS, random_seed=seed), []
    for number in count():
        if len(seen) >= max(budgets) * EPOCHS:
            break
        trial = Trial(number, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        for epoch, regret in enumerate(task.regrets(trial.config), 1):
            seen.append(regret)
            if scheduler.on_trial_result(trial, {"regret": regret, "epoch": epoch}) == "STOP":
                break
        scheduler.on_trial_remove(trial)
    return [min(seen[: n * EPOCHS]) for n in budgets]


METHODS = {
    "auto": ("`sweep.sampler=auto`", runner_auto),
    "asha": ("`sweep.sampler=tpe sweep.pruner=asha`", runner_asha),
    "tpe": ("Optuna's TPE", optuna_tpe),
    "pruned": ("Optuna's TPE with successive halving", partial(optuna_tpe, prunes=True)),
    "syne": ("Syne Tune's ASHA with CQR", syne_tune),
}


def lcbench(options: argparse.Namespace) -> None:
    import onnxruntime

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(options.folder / "model.onnx"), settings)
    listed = json.loads((options.folder / "encoding.json").read_text())["OpenML_task_id"]
    codes = sorted(code for name, code in listed.items() if name not in ("#na#", "167083"))
    tuned_on, held_out = codes[::2], codes[1::2]
    halves = {"tuned": tuned_on, "held-out": held_out, "all": codes}
    tasks = [Task(partial(session.run, None), code) for code in halves[options.tasks]]
    print("| Method | Trainings | Regret, held-out tasks | Regret, all tasks run | CPU seconds |")
    print("|---|---|---|---|---|")
    for name, method in map(METHODS.__getitem__, options.methods):
        budgets = [*options.budgets, *([20, TPE_TRAININGS] if method is optuna_tpe else [])]
        began = time.process_time()
        runs = [(task, 100 * n + task.code) for task in tasks for n in range(options.seeds)]
        regrets = np.array([method(task, seed, budgets) for task, seed in runs])
        is_held_out = [task.code in held_out for task, _ in runs]
        seconds = time.process_time() - began
        for budget, column in zip(budgets, regrets.T, strict=True):
            means = " | ".join(map(with_error, (column[is_held_out].tolist(), column.tolist())))
            print(f"| {name} | {budget} | {means} | {seconds:.0f} |", flush=True)


def with_error(values: list[float]) -> str:
    if len(values) < 2:
        return "-"
    return f"{fmean(values):.2f} ± {stdev(values) / len(values) ** 0.5:.2f}"


def sweep(words: list[str]) -> tuple[dict, float]:
    """A whole command's sweep.json, and its seconds. A trial that diverges makes it exit with 1."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", "sweep", *words, "--json"]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode > 1:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout), seconds


def real(options: argparse.Namespace) -> None:
    print("| Job | Seed | Search | Best val/loss | Steps | Seconds | TPE's trials to match |")
    print("|---|---|---|---|---|---|---|")
    files = {name: getattr(options, name) for name in ("table", "text")}
    named = {name: path and path.resolve() for name, path in files.items()}
    for job in options.jobs:
        if not files.get({"gpt": "text"}.get(job, job), True):
            print(f"Leaving out {job}, whose file wasn't given.", file=sys.stderr)
            continue
        words = [word.format(target=options.target, **named) for word in JOBS[job].split()]
        words += ["scheduler=cosine", f"sweep.jobs={options.parallel}"]
        words += [] if job == "cnn" else [DECAY]
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            common = [*words, f"sweep.seed={seed}"]
            tpe = sweep([*common, "sweep.sampler=tpe", f"sweep.trials={3 * options.budget}"])
            auto = sweep([*common, "sweep.sampler=auto", f"sweep.budget={options.budget}"])
            values = [trial["value"] or math.inf for trial in tpe[0]["trials"]]
            as_good = (n for n, value in enumerate(values, 1) if value <= auto[0]["best"]["value"])
            match = next(as_good, f"over {len(values)}")
            for (found, seconds), last in ((tpe, ""), (auto, match)):
                figures = f"{found['best']['value']:.4f} | {found['steps_trained']} | {seconds:.1f}"
                print(f"| {job} | {seed} | {found['sampler']} | {figures} | {last} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    simulated, commanded = commands.add_parser("lcbench"), commands.add_parser("real")
    simulated.set_defaults(run=lcbench)
    simulated.add_argument("folder", type=Path)
    simulated.add_argument("--budgets", type=int, nargs="+", default=[8])
    simulated.add_argument("--seeds", type=int, default=2)
    simulated.add_argument("--tasks", choices=["all", "tuned", "held-out"], default="all")
    simulated.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS)[:-1])
    commanded.set_defaults(run=real)
    commanded.add_argument("--table", type=Path, help="A table with a number to predict.")
    commanded.add_argument("--target", help="The table's column to predict.")
    commanded.add_argument("--text", type=Path)
    commanded.add_argument("--jobs", choices=JOBS, nargs="+", default=list(JOBS))
    commanded.add_argument("--budget", type=int, default=10, help="TPE gets three times as much.")
    commanded.add_argument("--seeds", type=int, default=1)
    commanded.add_argument("--first-seed", type=int, default=0)
    commanded.add_argument("--parallel", default="auto", help="sweep.jobs")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
