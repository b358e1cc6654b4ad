"""A run's task and model with its saved weights, built without its training data."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from runner.common import findings
from runner.common.counter import Counter
from runner.common.types import StateDict
from runner.common.words import argument
from runner.config import Config
from runner.errors import ConfigError, UserError
from runner.experiment import damage
from runner.experiment.assembly.model import components_for_weights
from runner.experiment.assembly.warm_start import load_weights
from runner.experiment.model_files import InputsRecord, from_run_folder
from runner.experiment.saved import SavedRun
from runner.store import checkpoints
from runner.store.migrations import predates_checks
from runner.store.weights import weights_conventions, weights_of_task, weights_step
from runner.tasks import Task
from runner.tasks.base import RestoresModel, stateful_parts
from runner.tasks.inspection import task_parameters, validation_model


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
    inputs: InputsRecord
    """The content of preprocessing.json."""
    notes: list[str]
    """What the user should know of these weights."""

    @property
    def title(self) -> str:
        return f"{self.weights} (step {self.step:,})"


def load(run: SavedRun, config: Config, weights: str | None, scoring: bool = False) -> Trained:
    """`weights` is best or last. None takes the best, or the last if the run has no best."""
    which, notes = _choose_weights(run, weights)
    inputs = damage.read_inputs(run.folder, run.record)
    config = from_run_folder(run.reachable(config), run.folder)
    path = run.folder.weights(which)
    counter = _counter_at(run, _step_of(path))
    with findings.recording():  # Training has judged this model.
        built = components_for_weights(config, counter, path, run.record)
    device = built.device
    built.task.prepare(built.model, device)
    model = validation_model(built.task, built.model).eval()
    step = _load(model, path)
    built.task.conventions = {**built.task.conventions, **weights_conventions(path)}
    trained = weights_of_task(path)
    latest = cache(lambda: checkpoints.read_latest(run.folder.checkpoints))
    holder: object = None
    if _restore_task(built.task, latest, trained.keys()) and (
        scoring or _predicts_itself(built.task)
    ):
        holder = built.task
    is_old = predates_checks(config.edition)  # Such a run answers as it did.
    if (
        not is_old
        and isinstance(built.task, RestoresModel)
        and built.task.restore_model(lambda: (latest() or {}).get("hooks", {}))
    ):
        holder = model
    if holder is not None and (latest() or {}).get("counter", {}).get("step") != step:
        with findings.allow(*[findings.ALL] if is_old else []):
            findings.fail(
                "task_state",
                f"{type(holder).__name__} has state of its own, and the run keeps none from "
                f"the step of its {which} weights. Use --weights last. To keep a value with any "
                "weights, make it a buffer of the model.",
            )
    for name, weight in task_parameters(built.task, built.model).items():
        weight.detach().copy_(trained.get(name, weight))
    return Trained(run, config, built.task, model, device, which, step, inputs, notes)


def _choose_weights(run: SavedRun, asked: str | None) -> tuple[str, list[str]]:
    if asked not in (None, "best", "last"):
        raise ConfigError(f"weights must be best or last, not {asked!r}.")
    folder, running = run.folder, run.folder.lock.is_held()
    saved = [which for which in ("best", "last") if folder.weights(which).is_file()]
    if not saved:
        advice = f"To train it: runner resume {argument(folder.shown)}"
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
    elif (result := run.result()) and not (status := result.status).is_done:
        notes.append(f"The run did not finish ({status}). These are the weights that it saved.")
    return asked or saved[0], notes


def _step_of(path: Path) -> int:
    try:
        return weights_step(path)
    except (SafetensorError, ValueError):
        raise damage.damaged(path, "it is not the weights that runner wrote") from None


def _load(model: nn.Module, path: Path) -> int:
    """Gives the weights' step. A run that is still training may replace the file meanwhile."""
    advice = "The model's code or settings must be those that the run was trained with."
    while True:
        file = path.stat().st_ino
        load_weights(model, path, advice=advice)
        step = weights_step(path)
        if path.stat().st_ino == file:
            return step


def _counter_at(run: SavedRun, step: int) -> Counter:
    loader, trainer = run.config.settings.loader, run.config.settings.trainer
    per_epoch = None
    if (total := run.config.settings.facts.total_steps) and trainer.epochs:
        per_epoch = total // trainer.epochs  # A DataLoader has its own batch size.
    elif rows := run.record["data"]["rows"]["train"]:
        batches = rows // loader.batch_size if loader.drop_last else -(-rows // loader.batch_size)
        per_epoch = -(-batches // trainer.accumulate)
    counter = Counter(per_epoch, epochs=trainer.epochs, steps=trainer.steps)
    epoch = step // per_epoch if per_epoch else 0
    state = counter.state_dict()
    state.update({"step": step, "epoch": epoch, "epoch_began_at": epoch * (per_epoch or 0)})
    counter.load_state_dict(state)
    return counter


def _restore_task(task: Task, latest: Callable[[], StateDict | None], in_weights: Set[str]) -> bool:
    """Whether the task has state of its own, which only the latest checkpoint holds."""
    # The weights file holds the averaged model, and torch's losses keep only their arguments.
    fixed = {
        name for name, part in vars(task).items() if type(part).__module__ == nn.L1Loss.__module__
    }
    fixed |= {
        name
        for name, state in task.state_dict().items()
        if isinstance(state, dict) and {f"task.{name}.{key}" for key in state} <= in_weights
    }
    if not (own := task.state_dict().keys() - fixed - {"val_model"}):
        return False
    if (state := latest()) is None:
        return True
    saved, parts = state["task"], stateful_parts(task)
    changed = [name for name in own if not _is_unchanged(parts.get(name), saved.get(name))]
    task.load_state_dict({k: v for k, v in saved.items() if k != "val_model"})
    return bool(changed)


def _is_unchanged(part: object, saved: object) -> bool:
    """Whether training has left a module as it is built, as it does a teacher."""
    if not (isinstance(part, nn.Module) and isinstance(saved, dict)):
        return False
    return all(
        isinstance(value, torch.Tensor) and key in saved and value.cpu().equal(saved[key].cpu())
        for key, value in part.state_dict().items()
    )


def _predicts_itself(task: Task) -> bool:
    """Whether the user's code, which may read that state, makes the predictions."""
    methods = (getattr(type(task), name) for name in ("predict", "scores", "make_decoder"))
    return not all(method.__module__.startswith("runner.") for method in methods)
