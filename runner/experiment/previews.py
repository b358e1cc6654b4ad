"""Trying a config out without making a run."""

from runner.common.graph_record import Graph
from runner.config import Config
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.engine.hook_set import HookSet
from runner.experiment.build.training import as_given, build_training
from runner.experiment.first_step import explaining, one_batch_each
from runner.experiment.header import show_header
from runner.hooks import Evaluate, Log, Summary
from runner.hooks.recorder import result_of
from runner.hooks.summary import graph_of
from runner.store.records import Result


def summarise_model(config: Config) -> Graph:
    as_built = config.changed({"init_from": None, "trainer.channels_last": False})
    training = build_training(as_built, with_hooks=False)
    task, model = training.components.task, training.components.model
    task.prepare(model, training.components.device)
    with explaining(training.data):
        return graph_of(model, task, training.data.loaders["train"])


def dry_run(config: Config, output: Output) -> Result:
    """Build everything, take one step and score one batch. Users' hooks are built, but not run."""
    training = build_training(config)
    HookSet(training.hooks)  # Checks them.
    summary = {name: hook for name, hook in training.hooks.items() if isinstance(hook, Summary)}
    hooks = {"evaluate": Evaluate(), "log": Log(), "display": TrainingDisplay(output), **summary}
    trainer = training.trainer(hooks)
    show_header(output, training, "Dry run")
    with explaining(training.data):
        val = as_given(one_batch_each(training.val_sets))
        trainer.fit(training.data.loaders["train"], val, steps=1)
    output.note("The config, the data and one step work. Nothing was written.")
    return result_of(trainer, None, trainer.status)
