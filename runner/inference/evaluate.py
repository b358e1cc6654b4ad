"""runner eval: a run's weights, scored on one of its splits or on other data."""

import math
from collections.abc import Sequence

from runner.common.artefacts import with_labels
from runner.common.files.atomic import strict
from runner.common.status import Status
from runner.common.types import Batch
from runner.data.splits import Splits
from runner.display.artefacts import render_artefact
from runner.display.board import settings_table
from runner.display.output import Output
from runner.display.text import number
from runner.distributed.ranks import Ranks
from runner.engine import evaluation
from runner.engine.evaluation import Scores
from runner.errors import ConfigError, DataError
from runner.experiment.assembly.classes import positive_class
from runner.experiment.assembly.data import make_loaders
from runner.experiment.assembly.training import build_evaluators, check_arguments
from runner.inference.eval_data import EvalData, choose_data
from runner.inference.load import Trained, load
from runner.inference.reopen import Reopened
from runner.inference.thresholds import threshold_changes
from runner.store.metrics import read_rows
from runner.store.records import Best, Metrics, Result
from runner.tasks import batches
from runner.tasks.inspection import can_evaluate
from runner.tasks.losses import ignored_label

_SAME_VALUES = ("evaluators", "data", "loader.workers")
"""Overrides that leave the run's own metrics as they were logged."""


def evaluate(
    opened: Reopened,
    output: Output,
    split: str | None,
    weights: str | None,
    threshold: float | None = None,
) -> Result:
    if split not in (None, "val", "test"):
        raise ConfigError(f"split must be val or test, not {split!r}.")
    if threshold is not None:
        changes = threshold_changes(opened.config, threshold)
        opened = Reopened(
            opened.run, opened.config.changed(changes), [*opened.overridden, *changes]
        )
    trained = load(opened.run, opened.config, weights, scoring=True)
    if not can_evaluate(trained.task):
        raise ConfigError(
            f"{type(trained.task).__name__} has a fit_step but no evaluate_batch, so there is "
            "nothing to score. Add that method."
        )
    config = trained.config
    check_arguments(config, ("evaluators",))
    scores = Scores(
        build_evaluators(config), ignored_label(trained.task), trained.inputs["classes"]
    )
    scored = choose_data(opened, trained, split)
    held_out = Splits(None, **{scored.split: scored.data})
    loaders = make_loaders(held_out, config, trained.device, Ranks())
    loader, precision = next(iter(loaders.values())), config.settings.trainer.precision
    try:
        found = evaluation.evaluate(trained.model, trained.task, loaders, scores, precision)
    except RuntimeError:
        _refuse_other_shape(loader.sample()[0], trained)
        raise
    finally:
        for each in loaders.values():
            each.close()
    metrics: Metrics = strict({**found.metrics})
    logged = list(read_rows(opened.run.folder.metrics))
    for note in trained.notes:
        output.note(note)
    for name, artefact in found.artefacts.items():
        labelled = with_labels(artefact, trained.inputs["classes"])
        output.show(render_artefact(name, labelled))
    rows = {"run": opened.run.folder.shown, "weights": trained.title}
    count = sum(each.rows or 0 for each in loaders.values())
    rows["data"] = scored.title + (f", {count:,} rows" if count else "")
    if positive := positive_class(config, trained.task, trained.inputs["classes"]):
        rows["positive"] = positive
    if threshold is not None:
        rows["threshold"] = f"{threshold:g}"
    rows |= {name: number(value) for name, value in metrics.items()}
    output.show(settings_table("Evaluation", rows))
    stored = opened.run.config.settings
    limit = stored.hooks.evaluate and stored.hooks.evaluate.batches
    if scored.is_own and scored.split == "val" and (limit or stored.trainer.overfit_batches):
        output.note("The run validated on only a few batches, so it logged other values.")
    elif scored.is_own and all(key.startswith(_SAME_VALUES) for key in opened.overridden):
        loss = f"{scored.split}/loss"  # Under another evaluator, a name may mean something else.
        compared = {k: v for k, v in metrics.items() if k == loss or not opened.overridden}
        if verdict := _compare(compared, _logged_for(trained, scored, logged), trained):
            output.note(verdict)
    result = Result.empty(str(opened.run.folder.path), Status.FINISHED)
    epochs = [int(row["epoch"] or 0) for row in logged if row["step"] == trained.step]
    counter = trained.task.counter
    result.steps, result.epochs = trained.step, max(epochs, default=counter.epoch if counter else 0)
    result.metrics, result.best = metrics, _best(trained, logged)
    return result


def _refuse_other_shape(batch: Batch, trained: Trained) -> None:
    """Called only after a failure, since many models take several shapes."""
    first, known = batches.first_tensor(batch), trained.config.settings.facts.input_shape
    if first is not None and known is not None and list(first.shape[1:]) != known:
        raise DataError(
            f"A sample of this data has shape {tuple(first.shape[1:])}, but the model was trained "
            f"on {tuple(known)}, and fails on it."
        ) from None


def _logged_for(trained: Trained, scored: EvalData, rows: Sequence[Metrics]) -> Metrics:
    """What was logged for these very weights. Test values come last, but are of the best."""
    if scored.split == "val":
        rows = [row for row in rows if row["step"] == trained.step]
    elif trained.weights == "last" and trained.run.folder.weights("best").exists():
        return {}
    return next((row for row in reversed(rows) if f"{scored.split}/loss" in row), {})


def _compare(metrics: Metrics, logged: Metrics, trained: Trained) -> str | None:
    shared = [name for name in metrics if name in logged]
    different = [name for name in shared if metrics[name] != logged[name]]
    what = f"{shared[0]} is" if len(shared) == 1 else "These are"
    if not different:
        return f"{what} exactly what the run logged." if shared else None
    record = trained.run.record
    if all(_nearly_equal(metrics[name], logged[name]) for name in different):
        where = "on several processes" if record.get("processes", 1) > 1 else "on another setup"
        return f"{what} what the run logged, but for rounding: it was scored {where}."
    name = different[0]
    return (
        f"The run logged {name} {number(logged[name])}. Its code, the libraries or the device "
        "may have changed since."
    )


def _nearly_equal(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8)


def _best(trained: Trained, logged: Sequence[Metrics]) -> Best | None:
    """The run's own best. In a run that was killed, the weights may be newer than result.json."""
    metric, result = trained.config.settings.monitor.metric, trained.run.result()
    best = result.best if result else None
    if trained.weights != "best" or (best and best["step"] == trained.step):
        return best
    values = (row[metric] for row in logged if row["step"] == trained.step and metric in row)
    return {"step": trained.step, "metric": metric, "value": next(values, None)}
