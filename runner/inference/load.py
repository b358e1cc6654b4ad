"""A run's task and model with its saved weights, built without its training data."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.common.devices import choose_device
from runner.common.files import read_json
from runner.config import Config
from runner.engine.counter import Counter
from runner.errors import ConfigError, UserError
from runner.experiment.build import model as models
from runner.experiment.pretrained import from_run_folder
from runner.experiment.saved import SavedRun
from runner.store import checkpoints
from runner.store.weights import read_weights, weights_step
from runner.tasks import Task


@dataclass
class Trained:
    run: SavedRun
    config: Config
    task: Task
    model: nn.Module
    """The one that was evaluated: with EMA, the average."""
    device: torch.device
    weights: str
    step: int
    inputs: dict[str, Any]
    """The content of preprocessing.json."""
    notes: list[str]
    """What the user should know of these weights."""

    @property
    def title(self) -> str:
        return f"{self.weights} (step {self.step:,})"

    def logged(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl. The last may be half-written."""
        rows: list[dict[str, Any]] = []
        with suppress(OSError, ValueError), self.run.folder.metrics.open("rb") as file:
            rows.extend(map(json.loads, file))
        return rows


def load(run: SavedRun, config: Config, weights: str | None, device: str | None = None) -> Trained:
    """`weights` is best or last. None takes the best, or the last if the run has no best."""
    which, notes = _choose_weights(run, weights)
    for folder in (run.folder.code, *filter(Path.is_dir, run.folder.code.rglob("*"))):
        sys.path_importer_cache[str(folder)] = FileFinder(str(folder), (_Uncached, [".py"]))
    return _build(run, from_run_folder(run.reachable(config), run.folder), which, device, notes)


class _Uncached(SourceFileLoader):
    """Importing the run's copy of the user's code must not write __pycache__ into the run."""

    def set_data(self, *_: Any, **__: Any) -> None: ...


def _choose_weights(run: SavedRun, asked: str | None) -> tuple[str, list[str]]:
    if asked not in (None, "best", "last"):
        raise ConfigError(f"weights must be best or last, not {asked!r}.")
    folder, running = run.folder, run.folder.lock.is_held()
    saved = [which for which in ("best", "last") if folder.weights(which).is_file()]
    if not saved:
        advice = f"To train it: runner resume {shlex.quote(folder.shown)}"
        raise UserError(
            f"{folder.shown} has saved no weights. "
            + ("It is still training, so try again soon." if running else advice)
        )
    if asked is not None and asked not in saved:
        why = "was never evaluated" if asked == "best" else "has reached no checkpoint"
        raise UserError(
            f"{folder.shown} has no {asked} weights, as it {why}. Use --weights {saved[0]}."
        )
    notes = []
    if asked is None and saved[0] == "last":
        notes.append("The run was never evaluated, so it has no best weights. Using the last.")
    if running:
        notes.append("The run is still training. These are its weights so far.")
    elif (status := _status(run)) in ("interrupted", "failed"):
        notes.append(f"The run did not finish ({status}). These are the weights that it saved.")
    return asked or saved[0], notes


def _status(run: SavedRun) -> str | None:
    return run.folder.read_result()["status"] if run.folder.result.exists() else None


def _build(
    run: SavedRun, config: Config, which: str, device_name: str | None, notes: list[str]
) -> Trained:
    # The threads, the layout and which weights are frozen all affect the last bits.
    device = choose_device(device_name or config["trainer.device"])
    threads = config["trainer.threads"]
    torch.set_num_threads(run.record.get("threads", 1) if threads == "auto" else threads)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if config["trainer.tf32"] else "highest")
    task, model = models.build_task(config), models.build_model(config).to(device)
    path = run.folder.weights(which)
    if models.is_lazy(model):
        model.load_state_dict(read_weights(path), strict=False)
    models.freeze(model, config["freeze"])
    layout = config["trainer.channels_last"]
    if run.record.get("channels_last") if layout == "auto" else layout:
        models.use_channels_last(model)
    task.prepare(model, device)
    model = task.validation_model(model).eval()
    step = _load(model, path)
    notes += _restore_task(run, task, step)
    inputs = read_json(run.folder.preprocessing)
    return Trained(run, config, task, model, device, which, step, inputs, notes)


def _load(model: nn.Module, path: Path) -> int:
    """Gives the weights' step. A run that is still training may replace the file meanwhile."""
    advice = "The model's code or settings must be those that the run was trained with."
    while True:
        file = path.stat().st_ino
        models.load_weights(model, path, advice=advice)
        step = weights_step(path)
        if path.stat().st_ino == file:
            return step


def _counter_at(run: SavedRun, step: int) -> Counter:
    config, rows = run.config, run.record["data"]["rows"]["train"]
    per_epoch = None
    if rows:
        size = config["loader.batch_size"]
        batches = rows // size if config["loader.drop_last"] else -(-rows // size)
        per_epoch = -(-batches // config["trainer.accumulate"])
    counter = Counter(per_epoch, epochs=config["trainer.epochs"], steps=config["trainer.steps"])
    epoch = step // per_epoch if per_epoch else 0
    position = {"step": step, "epoch": epoch, "epoch_began_at": epoch * (per_epoch or 0)}
    counter.load_state_dict(counter.state_dict() | position)
    return counter


def _restore_task(run: SavedRun, task: Task, step: int) -> list[str]:
    """A user's task may read the clock, and may have state of its own."""
    task.counter = _counter_at(run, step)
    if type(task).__module__.startswith("runner.") or not task.state_dict().keys() - {"val_model"}:
        return []
    state = checkpoints.read_latest(run.folder.checkpoints)
    if state is not None:
        task.load_state_dict({k: v for k, v in state["task"].items() if k != "val_model"})
    if state is not None and state["counter"]["step"] == step:
        return []
    return ["The task has state of its own, and the run keeps none from the step of these weights."]
