"""A sweep ranks its trials by one and the same loss."""

import shlex

import pytest

import runner
from runner.errors import UserError

QUICK = ["trainer.steps=5", "hooks.summary=null", "sweep.jobs=1", "sweep.dir=s"]
TASK = """
import runner

class Weighted(runner.tasks.Classification):
    def __init__(self, beta: float, ema=None):
        super().__init__(ema=ema)
        self.beta = beta

    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        result.loss = result.loss + self.beta * result.output.square().mean()
        return result
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "varied",
    [
        ["task.loss.label_smoothing=0.2,0.6"],
        ["data=diabetes", "task.loss._target_=torch.nn.L1Loss,torch.nn.HuberLoss"],
        ["+smoothing=0.2,0.6", "task.loss.label_smoothing=${smoothing}"],
    ],
)
def test_trials_with_the_same_weights_get_the_same_value(project, varied):
    done = project.run("sweep", *QUICK, *varied, "optimizer.lr=0", "--json")
    first, second = (trial["value"] for trial in done.json["trials"])
    assert first == second
    assert "The loss varies" in done.err
    alone = runner.train([*shlex.split(done.json["best"]["command"])[2:]], quiet=True)
    assert alone.best["value"] == first


@pytest.mark.parametrize(
    "varied",
    [
        ["task._target_=mine.Weighted", "task.beta=0,1"],
        ["task.loss.label_smoothing=0,0.5", "monitor.metric=train/loss"],
    ],
)
def test_losses_that_cannot_be_made_alike_stop_the_sweep(project, varied):
    project.write("mine.py", TASK)
    with pytest.raises(UserError, match=r"(?s)don't compare.*monitor.metric.*unlike_losses"):
        runner.sweep.run([*QUICK, *varied], quiet=True)


def test_a_setting_that_leaves_the_loss_alone_is_no_obstacle(project):
    project.write("mine.py", TASK)
    words = ["task._target_=mine.Weighted", "task.beta=1", "task.ema=0.5,0.9", "--dry-run"]
    project.run("sweep", *QUICK, *words)


def test_a_reader_names_its_arguments_that_change_the_loss(project):
    source = "from runner.data.bundled import diabetes\ndef load(scale=1): return diabetes()\n"
    project.write("scaled.py", source + "load.loss_arguments = ['scale']")
    project.write("conf/data/scaled.yaml", "_target_: scaled.load\nscale: 1")
    with pytest.raises(UserError, match=r"differ in data\.scale"):
        runner.sweep.run(["data=scaled", "task=regression", "data.scale=1,2"], quiet=True)
