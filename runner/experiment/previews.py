"""Looking at a config's model without making a run."""

from typing import Any

from runner.config import Config
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.engine.hook_set import HookSet
from runner.experiment.build.hooks import build_hooks
from runner.experiment.build.parts import Setup
from runner.experiment.first_step import explaining, one_batch
from runner.experiment.header import show_header
from runner.experiment.outcome import result_of
from runner.hooks import Evaluate, Log, Summary
from runner.hooks.summary import graph_of
from runner.store.records import Result


def summarise_model(config: Config) -> dict[str, Any]:
    setup = Setup(config)
    setup.task.prepare(setup.model, setup.device)
    with explaining(setup):
        return graph_of(setup.model, setup.task, setup.loaders["train"])


def dry_run(config: Config, output: Output) -> Result:
    """Build everything, take one step and score one batch. Users' hooks are built, but not run."""
    setup = Setup(config)
    setup.load_initial_weights()
    choices = setup.tune()
    configured = build_hooks(setup.config, is_main=True)
    HookSet(configured)  # Checks them.
    summary = {name: hook for name, hook in configured.items() if isinstance(hook, Summary)}
    hooks = {"evaluate": Evaluate(), "log": Log(), "display": TrainingDisplay(output), **summary}
    trainer = setup.trainer(hooks)
    show_header(output, setup, choices, "Dry run")
    with explaining(setup):
        trainer.fit(setup.loaders["train"], one_batch(setup), steps=1)
    output.note("The config, the data and one step work. Nothing was written.")
    return result_of(None, trainer.status, trainer)
