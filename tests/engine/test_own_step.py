"""A task that makes its own step, through the command."""

import runner

STEPS = """
import runner
from runner.engine.step import TrainStep


class ByHand(TrainStep):
    def make_updates(self):
        (batch,), only, gradients = self.batches, self.optimizers["default"], self.gradients
        loss = self.task.fit_batch(self.model, batch).loss
        gradients.clear(only.parameters())
        gradients.backward(loss * self.task.factor)
        gradients.average(only.parameters())
        gradients.prepare(self.optimizers)
        gradients.step(only.optimizer)
        self.loss = loss.detach(), len(batch[1])


class Task(runner.tasks.Classification):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def make_step(self, parts):
        return ByHand(parts)
"""


def test_a_step_made_of_the_engines_operations_equals_the_usual_one(project):
    project.write("steps.py", STEPS)
    usual = ["trainer.steps=5", "trainer.clip_norm=0.1", "trainer.device=cpu"]
    expected = runner.train([*usual, "run.dir=usual"], quiet=True).metrics
    own = [*usual, "task._target_=steps.Task"]
    assert runner.train([*own, "task.factor=1", "run.dir=own"], quiet=True).metrics == expected
    assert project.weights("own") == project.weights("usual")
    runner.train([*own, "task.factor=-1", "run.dir=uphill"], quiet=True)
    assert project.weights("uphill") != project.weights("usual")
