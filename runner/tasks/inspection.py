"""What the rest of runner finds out about a task: which methods it overrides, and what it holds.

Besides `Task`'s members and those of the mixin `SplitEvents`, runner looks for these optional ones,
and no others. The first two let the trial of a new model check more. The first three hold for a
subclass until it overrides a method that they describe.

standard_batches = True
    The class's own `process`, `fit_batch`, `evaluate_batch` or `fit_step` keeps no state that a
    trial couldn't restore, and (`fit_step` aside) scores each row's output on that row's target.
takes_logits = True
    The class's loss and metrics read the model's output as logits.
predicts_without_state = True
    The class's `predict`, `scores` and decoder read nothing that training changes in the task, so
    they suit the weights of any step.
counts_outputs = False
    The labels don't tell `facts.outputs`, as the model has a vocabulary of its own.
has_class_ids = True
    Targets index the data's `classes`, and inputs don't. By default, only for `Targets.CLASS`.
has_positive_class = True
    There are two classes. Readers may give the rare one the id 1, and results name it.
class_axis, predicted_class_axis(output)
    The axis of the classes: in the model's output, for exports, and in what `predict` returns.
log_scale
    runner sets it to `data.target_transform`, which a task without this attribute can't have.
mean, std, scaled(target)
    The model is to give `scaled(target)`. An export's user undoes that by `output * std + mean`.
show_row(row, splits)
    A static method. One row of a batch as a `ShownRow`, for `runner preview`.
fill_defaults(config)
    Called once the task is built, to read from the run what its option would have passed: a
    subclass may have a constructor, or an option, of its own.
takes_callbacks = True
    The task, or its plug-in, builds and calls the config's `callbacks`.
model_arguments(config, data)
    Values for the model's required arguments that the config omits. `data` is None after training.
moves_batches(config)
    A static method. Whether loaders leave the batches on the host, for the task to move.
wanted_settings
    Values of `monitor` and `hooks.checkpoint`, by dotted key, that the built model asks for.
weights_to_keep()
    If not None, gives the model's state dict for the best and last weights. Its hooks may change
    the weights between steps, and as training ends.
make_step(parts)
    Returns a `TrainStep` with its own `make_updates`, for more control than `fit_step` gives.
model_inputs(batch)
    The inputs that an export takes, if a training batch has them in another form.
before_scoring(model, loader, precision, limit)
    Called in every process before a held-out set, or its first `limit` batches, is scored.
trial_batch(model, batch)
    Takes the place of `evaluate_batch` in the trial of smaller passes, and has no outside effects.
trial_totals()
    What that trial's passes have added up outside the task and the model, by name.
use_run_folder(folder)
    Outside training, tells the task where its run is, so that it finds what its hooks wrote there.
restore_model(hooks_state)
    Outside training, gives the model what `own_hooks` saved of it besides the weights, and returns
    whether there is any. `hooks_state()` reads the hooks' state from the latest checkpoint.
"""

import math
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.types import ModelOutput
from runner.data.targets import Targets
from runner.tasks.base import SplitEvents, Task, held_by
from runner.tasks.batches import DeferredChecks

_BATCH_METHODS = ("fit_batch", "fit_step", "evaluate_batch", "process")


def overrides(task: Task, *methods: str, base: type = Task) -> bool:
    """Whether the task's class has its own version of any of these methods of `base`."""
    return any(getattr(type(task), name) is not getattr(base, name, None) for name in methods)


def has_fit_step(task: Task) -> bool:
    """Whether the task makes the updates itself, in `fit_step` or in a step of its own."""
    return overrides(task, "fit_step") or hasattr(task, "make_step")


def has_only_fit_step(task: Task) -> bool:
    """Whether the task overrides `fit_step` but defines no loss for held-out data."""
    scores_batches = overrides(task, "fit_batch", "evaluate_batch", "process", "compare")
    return overrides(task, "fit_step") and not scores_batches


def can_evaluate(task: Task, split: str | None = None) -> bool:
    """Whether the task can score `val` or `test`, or with None, either of them."""
    if isinstance(task, SplitEvents) and not task.can_evaluate(split):
        return False
    return not has_only_fit_step(task)


def evaluates_by_fit_batch(task: Task) -> bool:
    """Whether held-out batches go through a subclass's `fit_batch`."""
    has_own_way = overrides(task, "evaluate_batch") or task.val_loss is not None
    return overrides(task, "fit_batch") and not has_own_way


def has_own_batch_code(task: Task) -> bool:
    """Whether the task overrides a batch method without declaring `standard_batches`."""
    is_declared = _declares(task, "standard_batches", *_BATCH_METHODS)
    return overrides(task, *_BATCH_METHODS) and not is_declared


def takes_logits(task: Task) -> bool:
    return _declares(task, "takes_logits", *_BATCH_METHODS, "compare", "scores")


def predicts_without_state(task: Task) -> bool:
    methods = ("predict", "scores", "make_decoder")
    return not overrides(task, *methods) or _declares(task, "predicts_without_state", *methods)


def _declares(task: Task, attribute: str, *methods: str) -> bool:
    """Whether a class of the task sets `attribute`, and no subclass overrides these methods."""
    declaring = (kind for kind in type(task).__mro__ if attribute in vars(kind))
    is_kept = any(not overrides(task, *methods, base=kind) for kind in declaring)
    return is_kept and getattr(task, attribute) is True


def stratifies(kind: type[Task]) -> bool:
    """Whether targets are class ids, whose proportions each split should keep."""
    return kind.targets == Targets.CLASS


def has_class_ids(task: Task) -> bool:
    """Whether other data's targets can be renumbered to the classes of the run."""
    return bool(getattr(task, "has_class_ids", task.targets == Targets.CLASS))


def counts_outputs(kind: type[Task]) -> bool:
    return bool(getattr(kind, "counts_outputs", True))


def outputs_for(kind: type[Task], target: Tensor) -> int | None:
    """How many outputs a batch of targets implies. None means one for each class."""
    one_each = kind.targets in (Targets.NUMBERS, Targets.LABELS)
    return math.prod(target.shape[1:]) if one_each else None


def validation_model(task: Task, model: nn.Module) -> nn.Module:
    """The model that is evaluated and saved: the trained one, or the task's `val_model`."""
    return model if task.val_model is None else task.val_model.module


def task_parameters(task: Task, model: nn.Module) -> dict[str, nn.Parameter]:
    """The task's own parameters, named like `task.loss.scale`.

    Modules in evaluation mode, such as a teacher, are left out. So are parameters that the task
    updates with an optimizer that it holds.
    """
    held = {name: value for name, value in held_by(task).items() if name != "val_model"}
    taken: set[Tensor] = set(model.parameters())
    for optimizer in (part for part in held.values() if isinstance(part, Optimizer)):
        taken.update(weight for group in optimizer.param_groups for weight in group["params"])
    found: dict[nn.Parameter, str] = {}
    for key, part in held.items():
        if isinstance(part, nn.Parameter):
            found.setdefault(part, key)
        for path, module in part.named_modules(prefix=key) if isinstance(part, nn.Module) else ():
            for name, weight in module.named_parameters(path, False) if module.training else ():
                found.setdefault(weight, name)
    return {f"task.{name}": weight for weight, name in found.items() if weight not in taken}


def deferred_checks(task: Task) -> DeferredChecks:
    return task._deferred_checks


def watch_outputs(task: Task, watcher: Callable[[ModelOutput, Tensor], None] | None) -> None:
    """Have `Task.process` call `watcher` with each model output and its target. None stops that."""
    task._on_model_output = watcher
