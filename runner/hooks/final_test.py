"""Scoring the test split."""

from collections.abc import Mapping
from contextlib import ExitStack

from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.hooks.checkpoint import Checkpoint
from runner.loading import Loader


class FinalTest(Hook):
    """Scores the test split when training is done, with the best weights, or else the last."""

    stage = Stage.EVALUATE

    def __init__(
        self, loaders: Mapping[str, Loader], saver: Checkpoint, batches: int | None = None
    ) -> None:
        self.loaders, self.saver, self.batches = loaders, saver, batches

    def on_train_end(self, trainer: Trainer) -> None:
        if not trainer.status.is_done:
            return
        with ExitStack() as stack, self.saver.best_in_place(trainer):
            for loader in self.loaders.values():
                stack.callback(loader.close)
            found = trainer.score(self.loaders, self.batches)
        trainer.record(found.metrics)
        for name, artefact in found.artefacts.items():
            trainer.publish(name, artefact)
        trainer.flush()
