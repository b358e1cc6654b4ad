"""Sweeps over what a user's task or hook brings: optimizers, no data, and the monitored value."""

import optuna
import pytest

import runner
from runner.errors import ConfigError
from runner.sweep.search import STUDY_NAME, storage_at

CODE = """
import torch
import runner
from parts import rows

def several():
    return {"train": rows(), "val": {"clean": rows(), "noisy": rows()}}

class Own(runner.Task):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr = lr

    def own_optimizers(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)

    def fit_batch(self, model, batch):
        return model(torch.ones(2, 4)).square().mean()

class Knn(runner.Hook):
    def __init__(self, score=0):
        self.score = score

    def on_evaluation_end(self, trainer, metrics):
        trainer.record({"val/knn": self.score + trainer.counter.epoch})
"""
ADAM = "_target_:torch.optim.Adam,lr:0.01"
NAMED = f"optimizers={{body:{{{ADAM},match:0}},head:{{{ADAM},match:2}}}}"
NO_DATA = "data=none trainer.steps=4 hooks.evaluate.every=2"


@pytest.fixture(autouse=True)
def code(toy):
    toy.write("own.py", CODE)


def sweep(words):
    return runner.sweep.run([*words.split(), "sweep.dir=s", "sweep.jobs=1"], quiet=True)


@pytest.mark.parametrize(
    "words",
    [
        f"{NAMED} optimizers.head.lr=1e-3,1e-2",
        f"{NO_DATA} task._target_=own.Own optimizer=none task.lr=0.01,0.1",
        "data._target_=own.several monitor.metric=val/noisy/loss optimizer.lr=0.01,0.1",
    ],
)
@pytest.mark.slow
def test_the_best_trial_is_what_train_gives(toy, words):
    toy.write(
        "conf/config.yaml",
        "model: {_target_: parts.Net}\ndata: {_target_: parts.rows}\ntrainer: {epochs: 2}",
    )
    result = sweep(words)
    assert toy.statuses(result) == ["finished"] * 2
    assert result.trials[0]["value"] != result.trials[1]["value"]
    alone = runner.train(result.best["overrides"], quiet=True)
    assert alone.best["metric"] == result.metric
    assert alone.best["value"] == pytest.approx(result.best["value"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizers.head.lr=0.1,fast", "optimizers.head.lr must be a number"),
        ("+optimizers.head.weight_decy=0,1", "Did you mean 'optimizers.head.weight_decay'"),
    ],
)
def test_named_optimizers_are_checked_without_being_built(toy, words, message):
    toy.write("conf/config.yaml", "model: {_target_: parts.Net}\ndata: {_target_: parts.rows}")
    with pytest.raises(ConfigError, match=message):
        sweep(f"{NAMED} {words} launcher.fork=false")
    assert not (toy.path / "s").exists()


@pytest.mark.slow
def test_the_pruner_follows_a_recorded_value(toy):
    words = "+hooks.knn._target_=own.Knn monitor.metric=val/knn monitor.mode=max"
    result = sweep(f"{words} +hooks.knn.score=10,0 sweep.pruner=asha sweep.grace=2")
    assert toy.statuses(result) == ["finished", "paused"]
    study = optuna.load_study(
        study_name=STUDY_NAME, storage=storage_at(toy.path / "s/optuna.journal")
    )
    curves = [trial.intermediate_values for trial in study.trials]
    assert curves == [{1: 11, 2: 12, 3: 13, 4: 14}, {1: 1, 2: 2}]
    assert result.best["value"] == 14
