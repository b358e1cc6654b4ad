"""Scoring the test split."""

from contextlib import closing

from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.hooks.checkpoint import Checkpoint
from runner.loading import Loader


class FinalTest(Hook):
    """Once, when training is done, with the best weights; with the last if there are no best."""

    stage = Stage.EVALUATE

    def __init__(self, data: Loader, saver: Checkpoint) -> None:
        self.data = data
        self.saver = saver

    def on_train_end(self, trainer: Trainer) -> None:
        if not trainer.status.is_done:
            return
        with closing(self.data), self.saver.best_in_place(trainer):
            trainer.record(trainer.evaluate(self.data, split="test"))
        for name, artefact in trainer.scores.artefacts().items():
            trainer.publish(f"test/{name}", artefact)
        trainer.flush()
