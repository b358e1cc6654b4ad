"""A run's task and model with its saved weights, built without its training data."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Real
from pathlib import Path
from typing import TypeGuard

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import nn

from runner.common import findings
from runner.common.counter import Counter
from runner.common.failures import user_frames
from runner.common.types import StateDict
from runner.common.words import argument
from runner.config import Config
from runner.data.arrays.preprocessing import ArrayPreprocessing, SeveralArrays
from runner.data.preprocessing import Preprocessing, load_preprocessing
from runner.display.output import Output
from runner.distributed.ranks import Ranks
from runner.engine.attributes import ROOT, ModelAttributes, unpacked
from runner.errors import ConfigError, DataError, UserError
from runner.experiment import damage
from runner.experiment.assembly.classes import positive_class, positive_id
from runner.experiment.assembly.model import build_components, set_up_device
from runner.experiment.assembly.transforms import EarlierRun
from runner.experiment.assembly.warm_start import load_weights
from runner.experiment.model_files import InputsRecord, TensorSpec, from_run_folder
from runner.experiment.saved import SavedRun
from runner.inference.reopen import Reopened
from runner.store import checkpoints
from runner.store.migrations import predates_checks, upgraded_runtime
from runner.store.weights import weights_conventions, weights_of_task, weights_step
from runner.tasks import Decoder, Task
from runner.tasks.base import stateful_parts
from runner.tasks.inspection import predicts_without_state, task_parameters, validation_model

_TORCH_LOSSES = {
    kind for kind in vars(nn).values() if isinstance(kind, type) and kind.__name__.endswith("Loss")
}


@dataclass
class Trained:
    """A reopened run whose model is built, and has its weights."""

    opened: Reopened
    config: Config
    """The config that built the model. Its paths work here, and point to the run's kept files."""
    task: Task
    model: nn.Module
    """The model that validation used: with EMA, the averaged one."""
    device: torch.device
    weights: str
    step: int
    inputs: InputsRecord
    """The content of preprocessing.json."""
    notes: list[str]
    """Caveats about these weights, to show to the user."""

    @property
    def run(self) -> SavedRun:
        return self.opened.run

    @property
    def classes(self) -> list[str] | None:
        return self.inputs["classes"]

    @property
    def title(self) -> str:
        return f"{self.weights} (step {self.step:,})"

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """The run's stored preprocessing, or None for a run on a plain Dataset."""
        try:
            return load_preprocessing(self.inputs, self.run.folder.pretrained)
        except (LookupError, TypeError, AttributeError, ValidationError) as error:
            if user_frames(error):
                raise
            problem = "'settings' is not what runner wrote"
            raise damage.damaged(self.run.folder.preprocessing, problem) from None

    def file_reader(self, purpose: str) -> Preprocessing:
        """The run's preprocessing, or else a reader of arrays shaped as its Dataset's samples."""
        if self.preprocessing:
            return self.preprocessing
        specs, by_keyword = self.model_inputs(purpose)
        task, outputs = self.inputs["task"], self.config.settings.facts.outputs
        collate, parts = self.config.settings.loader.collate, {}
        for name, spec in specs.items():
            # With a collate function, other batches may have other lengths than the first.
            shape = spec["shape"] if collate is None else [None] * len(spec["shape"])
            parts[name] = ArrayPreprocessing(shape, spec["dtype"], task, outputs, self.classes)
        return parts["x"] if _is_spec(self.inputs["inputs"]) else SeveralArrays(parts, by_keyword)

    def model_inputs(self, purpose: str) -> tuple[dict[str, TensorSpec], bool]:
        """The tensors by name (a lone one is x, a tuple's x0, x1...), and if they go by keyword.

        `purpose` names the command, for the error if the model takes anything but tensors.
        """
        stored: object = self.inputs["inputs"]
        if isinstance(stored, list):
            named = {f"x{number}": spec for number, spec in enumerate(stored)}
        else:
            named = stored if isinstance(stored, dict) and not _is_spec(stored) else {"x": stored}
        if not named or not all(map(_is_spec, named.values())):
            raise DataError(
                f"{purpose} needs a model that takes a tensor, or a tuple or dict of tensors, and "
                "batches of (inputs, target). This run's are of another kind. Load its weights "
                f"into the model yourself: {self.run.folder.weights(self.weights)}"
            )
        return named, named is stored

    def make_decoder(self, threshold: float | None = None) -> Decoder:
        names = self.preprocessing.target_names if self.preprocessing else None
        decoder = self.task.make_decoder(self.classes, names)
        if threshold is not None:
            if decoder.kind not in ("classes", "labels"):
                raise ConfigError("--threshold is for two classes, or for task=multilabel.")
            decoder.threshold = checked_threshold(threshold)
            decoder.positive = positive_id(self.config)
        return decoder

    def decision_rows(self, threshold: float | None) -> dict[str, str]:
        """The rows of a summary that name the positive class and the threshold, if any."""
        positive = positive_class(self.config, self.task, self.classes)
        rows = {"positive": positive} if positive else {}
        return rows if threshold is None else rows | {"threshold": f"{threshold:g}"}

    def show_notes(self, output: Output, threshold_unused: bool = False) -> None:
        """With `threshold_unused`, also say if an evaluator had a threshold of its own."""
        for note in self.notes:
            output.note(note)
        thresholds = self.opened.evaluator_thresholds if threshold_unused else {}
        if key := next((key for key, value in thresholds.items() if value != 0.5), None):
            advice = f"For that, add --threshold {thresholds[key]}."
            output.note(f"{key} doesn't apply to predictions. {advice}")


def load(
    opened: Reopened, changes: Mapping[str, object] | None = None, scoring: bool = False
) -> Trained:
    """Build the run's model and task, and give them their saved state.

    `changes` are settings by dotted key, besides the user's overrides. With `scoring`, the task
    will compute its loss, which may depend on any of its state.
    """
    run, config = opened.run, opened.config.changed(changes) if changes else opened.config
    which, notes = choose_weights(run, opened.weights)
    inputs = damage.read_inputs(run.folder, run.record)
    config = from_run_folder(run.reachable(config), run.folder)
    path = run.folder.weights(which)
    try:
        step = weights_step(path)
    except (SafetensorError, ValueError):
        raise damage.damaged(path, "it is not the weights that runner wrote") from None
    # Reuse training's threads per process, which comes closest to the logged values.
    earlier = EarlierRun({"threads": 1, **upgraded_runtime(run.record), "processes": 1})
    with findings.recording():  # Training has run the model's checks already.
        device = set_up_device(config, Ranks())
        built = build_components(config, device, _counter_at(run, step), Ranks(), path, earlier)
    task = built.task
    task.prepare(built.model, device)
    if use_run_folder := getattr(task, "use_run_folder", None):
        use_run_folder(run.folder.path)
    model = validation_model(task, built.model).eval()
    step = _load_weights(model, path)
    stored = weights_conventions(path)
    if changed := unpacked({key: stored.pop(key) for key in [*stored] if key.startswith(ROOT)}):
        given = tuple(key[key.rfind(".") :] for key in opened.overridden if key.startswith(ROOT))
        ModelAttributes(model).set({k: v for k, v in changed.items() if not k.endswith(given)})
    task.conventions = {**task.conventions, **stored}
    trained = Trained(opened, config, task, model, device, which, step, inputs, notes)
    task_weights = weights_of_task(path)
    _restore_checkpoint_state(trained, task_weights.keys(), scoring)
    for name, weight in task_parameters(task, built.model).items():
        weight.detach().copy_(task_weights.get(name, weight))
    return trained


def checked_threshold(value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise ConfigError(f"--threshold is a probability, from 0 to 1, but is {value!r}.")


def _is_spec(value: object) -> TypeGuard[TensorSpec]:
    spec = value if isinstance(value, dict) else {}
    return isinstance(spec.get("dtype"), str) and isinstance(spec.get("shape"), list)


def choose_weights(run: SavedRun, asked: str | None) -> tuple[str, list[str]]:
    if asked not in (None, "best", "last"):
        raise ConfigError(f"weights must be best or last, not {asked!r}.")
    folder, running = run.folder, run.folder.lock.is_held()
    saved = [which for which in ("best", "last") if folder.weights(which).is_file()]
    if not saved:
        advice = f"To train it: runner resume {argument(folder.shown)}"
        advice = "It is still training, so try again soon." if running else advice
        raise UserError(f"{folder.shown} has saved no weights. {advice}")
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


def _load_weights(model: nn.Module, path: Path) -> int:
    """Load the weights and return their step. Retry if a live run replaces the file meanwhile."""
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


def _restore_checkpoint_state(trained: Trained, in_weights: Set[str], scoring: bool) -> None:
    """Restore what only the latest checkpoint holds. Fail if needed state is of another step."""
    task, folder = trained.task, trained.run.folder
    latest = cache(lambda: checkpoints.read_latest(folder.checkpoints) or {})
    holder: object = None
    if _restore_task(task, latest, in_weights) and (scoring or not predicts_without_state(task)):
        holder = task
    if predates_checks(trained.config.edition):  # An older run must predict as it always did.
        return
    restore_model = getattr(task, "restore_model", None)
    if restore_model and restore_model(lambda: latest().get("hooks", {})):
        holder = trained.model
    if holder is not None and latest().get("counter", {}).get("step") != trained.step:
        findings.fail(
            "task_state",
            f"{type(holder).__name__} has state of its own, and the run keeps none from the "
            f"step of its {trained.weights} weights. Use --weights last. To keep a value with "
            "any weights, make it a buffer of the model.",
        )


def _restore_task(task: Task, latest: Callable[[], StateDict], in_weights: Set[str]) -> bool:
    """Load the task's state. Return whether training changed any that the weights file lacks."""
    # The weights file holds the averaged model, and torch's losses keep only their arguments.
    fixed = {name for name, part in vars(task).items() if type(part) in _TORCH_LOSSES}
    fixed |= {
        name
        for name, state in task.state_dict().items()
        if isinstance(state, dict) and {f"task.{name}.{key}" for key in state} <= in_weights
    }
    if not (own := task.state_dict().keys() - fixed - {"val_model"}):
        return False
    if not (state := latest()):
        return True
    saved, parts = state["task"], stateful_parts(task)
    has_changed = not all(_is_unchanged(parts.get(name), saved.get(name)) for name in own)
    task.load_state_dict({k: v for k, v in saved.items() if k != "val_model"})
    return has_changed


def _is_unchanged(part: object, saved: object) -> bool:
    """Whether a module, such as a frozen teacher, was saved just as it is built."""
    if not (isinstance(part, nn.Module) and isinstance(saved, dict)):
        return False
    return all(
        isinstance(value, torch.Tensor) and key in saved and value.cpu().equal(saved[key].cpu())
        for key, value in part.state_dict().items()
    )
