"""The table of a run's main settings that is printed before it trains."""

from runner.common.trees import lookup
from runner.common.words import counted
from runner.display.artefacts import render_artefact
from runner.display.board import settings_table
from runner.display.output import Output
from runner.experiment.assembly.classes import positive_class
from runner.experiment.assembly.training import Training
from runner.loading.base import BlankLoader


def show_header(
    output: Output, training: Training, title: str, decisions: list[str], with_data: bool = True
) -> None:
    config, data, runtime = training.config, training.data, training.components.runtime
    settings, trainer = config.settings, config.settings.trainer

    def shown(key: str) -> str:
        """Not the value itself, if that is a secret from the environment."""
        return str(lookup(config.shown, key, None))

    rows = [f"{loader.rows:,} {name}" for name, loader in data.loaders.items() if loader.rows]
    units = {"epoch": trainer.epochs, "step": settings.facts.total_steps}
    budget = [counted(count, unit) for unit, count in units.items() if count]
    batch = f"batches of {data.loaders['train'].options.batch_size}"
    batch += f" x {shown('trainer.accumulate')}" if trainer.accumulate != 1 else ""
    has_data = not isinstance(data.loaders["train"], BlankLoader)
    device = [runtime["device"], counted(runtime["threads"], "thread"), shown("trainer.precision")]
    if runtime["processes"] > 1:
        device.append(f"{runtime['processes']} processes ({shown('trainer.strategy')})")
    device += training.components.transform_notes
    weights = list(training.components.model.parameters())
    parameters = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    positive = positive_class(config, training.components.task, data.splits.classes)
    lines = {
        "model": [
            config.label("model"),
            f"{parameters:,} parameters",
            *[f"{trained:,} to train"] * (trained < parameters),
        ],
        "data": [config.label("data"), *rows],
        "task": [config.label("task"), *(n for n, node in settings.evaluators.items() if node)],
        "positive": [positive] if positive else [],
        "optimizer": [config.label("optimizer"), f"lr {shown('optimizer.lr')}"]
        if settings.optimizer
        else [],
        "optimizers": [
            f"{name} (lr {shown(f'optimizers.{name}.lr')})" for name in settings.optimizers
        ],
        "scheduler": [config.label("scheduler")] if settings.scheduler else [],
        "budget": [*budget, *[batch] * has_data, f"seed {shown('seed')}"],
        "device": device + ["compiled"] * bool(trainer.compile),
        "allow": settings.allow,
        "decided": [output.hide("\n".join(decisions))] if decisions else [],
    }
    output.show(settings_table(title, {key: ", ".join(v) for key, v in lines.items() if v}))
    for name, table in data.splits.tables.items() if with_data else ():
        output.show(render_artefact(name, table))
