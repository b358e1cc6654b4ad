"""A config's model, without making a run."""

from runner.common import findings
from runner.common.graph_record import Graph
from runner.config import Config
from runner.experiment.assembly.training import build_training
from runner.experiment.first_step import explaining
from runner.hooks.summary import graph_of


def summarise_model(config: Config) -> Graph:
    as_built = config.changed(
        {"init_from": None, "trainer.channels_last": False, "loader.pack": False}
    )
    with findings.recording():  # A summary has no score to get wrong.
        training = build_training(as_built, with_hooks=False)
    task, model = training.components.task, training.components.model
    task.prepare(model, training.components.device)
    with explaining(training.data):
        return graph_of(model, task, training.data.loaders["train"])
