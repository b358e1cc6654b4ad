"""What a run writes to its folder and prints as it starts. Only the main process does this."""

from typing import cast

import numpy as np

from runner.common.files.atomic import replacing
from runner.common.files.json_files import write_json
from runner.common.status import Status
from runner.common.trees import lookup
from runner.common.words import counted
from runner.data.trained_rows import TrainedRows
from runner.display.artefacts import render_artefact
from runner.display.board import settings_table
from runner.display.output import Output
from runner.engine.state import TrainerState
from runner.experiment import damage
from runner.experiment.assembly.classes import positive_class
from runner.experiment.assembly.training import Training
from runner.experiment.assembly.warm_start import WarmStart
from runner.experiment.model_files import describe_inputs, keep_pretrained
from runner.experiment.provenance import changes, environment, record, versions
from runner.experiment.provenance.fingerprint import weights_digest
from runner.experiment.provenance.same_data import reproducibility_warnings
from runner.experiment.saved import Job, SavedRun
from runner.store.records import Result, Resume, Runtime


def write_start(
    job: Job, training: Training, state: TrainerState | None, keeper: versions.Keeper
) -> None:
    """Bring the folder up to date before the first step. `state` is the checkpoint, if any."""
    run, runtime = job.run, training.components.runtime
    run.folder.remove_partial_files()
    if state is None:
        run.record["versions"] = record.versions()
        _write_data_description(run, training)
        # The file's name would give away a value from the environment.
        if training.initial and "init_from" not in environment.keys_from_environment(run.config):
            file = training.initial.absolute()
            digest = weights_digest(file, training.ranks.sharded)
            run.record["initial_weights"] = {"file": str(file), "digest": digest}
    record.add_source_files(run, training.data.splits.source_files)
    if sealed := environment.seal(run.config):
        run.record["environment"] = sealed
    else:
        run.record.pop("environment", None)
    keeper.keep(state["counter"]["step"] if state else 0)
    if not job.is_new:
        _record_resume(job, state, runtime)
    run.record = {**run.record, **runtime}
    if job.origin:
        doubts = reproducibility_warnings(job.origin, run.record, training.data)
        run.record["rerun"]["doubts"] += doubts
    run.write()


def show_start(
    job: Job, training: Training, state: TrainerState | None, decisions: list[str], output: Output
) -> None:
    """Print how the run begins, the table of its main settings, and the data reader's tables."""
    shown = job.run.folder.shown
    if job.origin:
        for doubt in job.run.record["rerun"]["doubts"]:
            output.warn(f"The same bits can't be promised. {doubt}")
    if state is not None:
        output.note(f"Resuming {shown} from step {state['counter']['step']}.")
    elif not job.is_new:
        output.note(f"{shown} was stopped before its first checkpoint, so it starts over.")
    if job.changed:
        output.note(f"Changed:\n{changes.describe(job.changed)}")
    rows = _header(training)
    if decisions:
        rows["decided"] = [output.hide("\n".join(decisions))]
    output.show(settings_table(shown, {key: ", ".join(row) for key, row in rows.items() if row}))
    if state is None:
        for name, table in training.data.splits.tables.items():
            output.show(render_artefact(name, table))


def _record_resume(job: Job, state: TrainerState | None, runtime: Runtime) -> None:
    run, folder = job.run, job.run.folder
    so_far = Result.empty(str(folder.path), Status.INTERRUPTED)
    if state is not None:
        so_far.steps, so_far.epochs = state["counter"]["step"], state["counter"]["epoch"]
    # Written before the config, so that a run with a longer budget never reads as finished.
    write_json(folder.result, so_far, durable=job.was_done)
    resume: Resume = {
        "time": record.now(),
        "command": record.command_line(),
        "step": so_far.steps,
        "changed": {key: {"from": old, "to": new} for key, (old, new) in job.changed.items()},
        "versions": record.versions(),
    }
    different = {key: new for key, new in runtime.items() if run.record.get(key, new) != new}
    run.record["resumes"].append(cast(Resume, {**resume, **different}))


def _write_data_description(run: SavedRun, training: Training) -> None:
    """Write what resume, eval, predict and `init_from` need to know of a new run's data."""
    data, folder = training.data, run.folder
    if old := WarmStart.of(training.config):
        old.copy_into(folder)
    if rows := TrainedRows.of(data.splits, old.rows if old else None):
        rows.write(folder.trained_rows)
    described = describe_inputs(training.config, data.splits, training.components.task, data.sample)
    write_json(folder.preprocessing, described, durable=False)
    run.remember()  # At once, so that a kill leaves the run trusted.
    run.record["inputs_digest"] = damage.digest_of(described)
    keep_pretrained(training.config, data.splits, training.components.model, folder)
    folder.split_rows.unlink(missing_ok=True)
    run.record.pop("split_digest", None)
    if data.rows:
        run.record["split_digest"] = damage.split_digest(data.rows)
        with replacing(folder.split_rows) as partial, partial.open("wb") as file:
            np.savez(file, **data.rows)  # type: ignore[arg-type]
    for title, table in data.splits.tables.items():
        folder.write_artefact(f"data/{title}", table)


def _header(training: Training) -> dict[str, list[str]]:
    """The parts of each row of the table of settings."""
    config, data, components = training.config, training.data, training.components
    settings, trainer, runtime = config.settings, config.settings.trainer, components.runtime

    def shown(key: str) -> str:
        """The setting's value, or its `${...}` if the value comes from the environment."""
        return str(lookup(config.shown, key, None))

    weights = list(components.model.parameters())
    parameters = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    model = [config.label("model"), f"{parameters:,} parameters"]
    if trained < parameters:
        model.append(f"{trained:,} to train")

    units = {"epoch": trainer.epochs, "step": settings.facts.total_steps}
    budget = [counted(count, unit) for unit, count in units.items() if count]
    loader = data.loaders["train"]
    size = getattr(loader.options if loader.source is None else loader.source, "batch_size", None)
    if size and not loader.is_blank:
        times = f" x {shown('trainer.accumulate')}" if trainer.accumulate != 1 else ""
        budget.append(f"batches of {size}{times}")

    device = [runtime["device"], counted(runtime["threads"], "thread"), shown("trainer.precision")]
    if runtime["processes"] > 1:
        device.append(f"{runtime['processes']} processes ({shown('trainer.strategy')})")
    device += components.transform_notes
    if trainer.compile:
        device.append("compiled")

    sizes = [f"{loader.rows:,} {name}" for name, loader in data.loaders.items() if loader.rows]
    positive = positive_class(config, components.task, data.splits.classes)
    optimizer = [config.label("optimizer"), f"lr {shown('optimizer.lr')}"]
    return {
        "model": model,
        "data": [config.label("data"), *sizes],
        "task": [config.label("task"), *(n for n, node in settings.evaluators.items() if node)],
        "positive": [positive] if positive else [],
        "optimizer": optimizer if settings.optimizer else [],
        "optimizers": [f"{n} (lr {shown(f'optimizers.{n}.lr')})" for n in settings.optimizers],
        "scheduler": [config.label("scheduler")] if settings.scheduler else [],
        "budget": [*budget, f"seed {shown('seed')}"],
        "device": device,
        "allow": settings.allow,
    }
