"""Ways of training, from a config: each equals a plain loop, and resumes to the same bits."""

import importlib
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.common.findings import CheckError
from runner.errors import ConfigError

BASE = """data._target_=lab.splits model._target_=lab.net loader.batch_size=8 loader.shuffle=false
trainer.epochs=3 trainer.device=cpu hooks.log.every=2 +hooks.stop._target_=lab.Interrupt"""
ADAM = "_target_:torch.optim.Adam,lr:0.01"
GAN = (
    "model._target_=lab.pair task._target_=lab.GAN split.val=0 "
    f"optimizers={{generator:{{{ADAM},match:'generator.*'}},critic:{{{ADAM}}}}}"
)
SGD = "optimizer._target_=torch.optim.SGD optimizer.lr=0.1"
SAM = "optimizer._target_=lab.SAM optimizer.lr=0.1 optimizer.momentum=0.9"
SAM += " optimizer.base_optimizer=torch.optim.SGD"
LBFGS = "optimizer=lbfgs optimizer.max_iter=2 optimizer.lr=0.1 optimizer.line_search_fn=null"
FREE = "optimizer._target_=schedulefree.AdamWScheduleFree optimizer.lr=0.01"
COSINE = f"{SGD} scheduler._target_=lab.CountedCosine"
RECURRENT = f"{SGD} model._target_=lab.Recurrent evaluators=[]"
TWO = f"optimizers={{body:{{{ADAM},match:[0,2]}},head:{{_target_:torch.optim.SGD,lr:0.1,match:4}}}}"


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def two(model):
    return [torch.optim.Adam(model[:4].parameters(), 0.01), sgd(model[4])]


def muon(model):
    hidden = [model[0].weight, model[2].weight]
    rest = [weight for weight in model.parameters() if weight not in set(hidden)]
    settings = {"lr": 0.01, "weight_decay": 0.01}
    first = torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **settings)
    return [first, torch.optim.AdamW(rest, **settings)]


def adafactor(model):
    return pytest.importorskip("transformers").Adafactor(model.parameters())


def schedule_free(model):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 0.01)


WAYS = {
    "gan": (GAN, lambda lab: lab.plain_gan()),
    "wgan-gp": (
        f"{GAN} task.critic_steps=5 task.penalty=1 trainer.clip_norm=0.1",
        lambda lab: lab.plain_gan(5, 1, clip=0.1),
    ),
    "two-on-one-loss": (f"{TWO} trainer.clip_norm=0.1", lambda lab: lab.plain(two, clip=0.1)),
    "lbfgs": (
        LBFGS,
        lambda lab: lab.plain(lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 2), "only"),
    ),
    "sam": (
        f"{SAM} trainer.clip_norm=0.3",
        lambda lab: lab.plain(
            lambda m: lab.SAM(m.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9),
            closure="second",
            clip=0.3,
        ),
    ),
    "muon": ("optimizer=muon optimizer.lr=0.01", lambda lab: lab.plain(muon)),
    "adafactor": (
        "optimizer._target_=transformers.Adafactor optimizer.lr=null",
        lambda lab: lab.plain(adafactor),
    ),
    "schedule-free": (FREE, lambda lab: lab.plain(schedule_free)),
    "counted-epochs": (
        f"{COSINE} scheduler.length=4",
        lambda lab: lab.plain(sgd, scheduler=partial(lab.CountedCosine, length=4)),
    ),
    "counted-steps": (
        f"{COSINE} scheduler.length=20 scheduler.in_epochs=false",
        lambda lab: lab.plain(sgd, scheduler=lambda o: lab.CountedCosine(o, 20, False)),
    ),
    "carried": (f"{RECURRENT} task._target_=lab.Carrying", lambda lab: lab.plain_recurrent()),
    "held": (
        f"{RECURRENT} task._target_=lab.Holding data._target_=lab.only_train split.val=0",
        lambda lab: lab.plain_recurrent(lab.Holding()),
    ),
}
BY_ROWS = [name for name in WAYS if name not in ("carried", "held")]


@pytest.fixture
def lab(project):
    shutil.copy(Path(__file__).with_name("updates_lab.py"), "lab.py")
    sys.path.insert(0, str(project.path))
    return importlib.import_module("lab")


def train(words, folder="run", base=BASE):
    return runner.train([*base.split(), *words.split(), f"run.dir={folder}"], quiet=True)


def assert_equals_plain(plain, lab, folder="run", tolerance=2e-5):
    torch.manual_seed(0)
    found = load_file(f"{folder}/weights/last.safetensors")
    torch.testing.assert_close(found, dict(plain(lab).state_dict()), rtol=0, atol=tolerance)


def assert_resumes(project, monkeypatch, words, base=BASE):
    monkeypatch.setenv("AT", "7")
    with pytest.raises(KeyboardInterrupt):
        train(words, "stopped", base)
    monkeypatch.delenv("AT")
    assert project.read_json("stopped/result.json")["steps"] == 7
    runner.resume("stopped", quiet=True)
    assert project.weights("stopped") == project.weights("run")
    assert project.rows("stopped") == project.rows("run")


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_it_equals_a_plain_loop_and_resumes(project, lab, monkeypatch, way):
    words, plain = WAYS[way]
    words += " hooks.log.grad_norm=true"
    train(words)
    assert_equals_plain(plain, lab)
    assert_resumes(project, monkeypatch, words)


@pytest.mark.parametrize("way", BY_ROWS)
def test_accumulation_gives_the_update_of_one_batch(lab, way):
    words, plain = WAYS[way]
    train(f"{words} loader.batch_size=4 trainer.accumulate=2")
    assert_equals_plain(plain, lab, tolerance=2e-3 if way == "muon" else 1e-4)  # Muon uses bf16.


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wgan-gp", "two-on-one-loss", "lbfgs", "sam", "schedule-free"])
def test_two_processes_give_the_update_of_one(project, lab, way):
    words, plain = WAYS[way]
    project.run("train", *BASE.split(), *words.split(), "trainer.devices=2", "run.dir=run")
    assert_equals_plain(plain, lab, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "precision"),
    [("wgan-gp", "fp16"), ("two-on-one-loss", "fp16"), ("schedule-free", "fp16"), ("sam", "bf16")],
)
def test_mixed_precision_stays_near_and_resumes(project, lab, monkeypatch, way, precision):
    words, plain = WAYS[way]
    train(words := f"{words} trainer.precision={precision}")
    assert_equals_plain(plain, lab, tolerance=0.15)
    assert_resumes(project, monkeypatch, words)


def test_named_updates_are_logged(project, lab):
    train(f"{GAN} hooks.log.grad_norm=true scheduler=cosine +optimizers.critic.scheduler=null")
    row = project.rows("run")[-1]
    assert row["train/loss"] == row["train/generator_loss"] != row["train/critic_loss"]
    assert row["lr/generator"] < 0.001 < row["lr/critic"] == 0.01
    parts = row["grad_norm/critic"], row["grad_norm/generator"]
    assert row["grad_norm"] == pytest.approx(torch.tensor(parts).norm().item())
    assert project.read_json("run/graph.json")["total_layers"] >= 10


def test_an_update_that_reaches_no_parameter_stops(lab):
    with pytest.raises(CheckError, match="update 'generator' doesn't depend on"):
        train(f"{GAN} task._target_=lab.Swapped")


def test_schedule_free_weights_are_evaluated_and_saved_in_evaluation_mode(project, lab):
    train(f"{FREE} split.test=0.2")
    train(f"{FREE} split.test=0.2 hooks.evaluate.unit=step", "often")
    assert project.weights("often") == project.weights("run")
    logged = project.read_json("run/result.json")["metrics"]
    assert (
        runner.evaluate("run", weights="last", quiet=True).metrics["val/loss"] == logged["val/loss"]
    )
    assert (
        runner.evaluate("run", split="test", quiet=True).metrics["test/loss"] == logged["test/loss"]
    )


@pytest.mark.slow
def test_training_without_data(project, lab, monkeypatch):
    base = "data=none trainer.steps=15 hooks.evaluate.every=5 +hooks.stop._target_=lab.Interrupt"
    words = f"{SGD} task._target_=lab.Decay model._target_=lab.net model.inputs=1 model.outputs=1"
    result = train(words, base=base)
    assert_equals_plain(lambda lab: lab.plain_decay(), lab)
    torch.manual_seed(0)
    loss = lab.Decay().fit_batch(lab.plain_decay(), None).item()
    assert result.metrics["val/loss"] == pytest.approx(loss, rel=1e-4)
    assert runner.evaluate("run", weights="last", quiet=True).metrics == {
        "val/loss": result.metrics["val/loss"]
    }
    assert_resumes(project, monkeypatch, words, base)
    with pytest.raises(ConfigError, match="Give the budget as trainer.steps"):
        train(f"{words} trainer.epochs=2", "epochs", "data=none")
    with pytest.raises(ConfigError, match="scheduler would never step"):
        train(f"{words} scheduler=step", "epochs", "data=none")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{LBFGS} trainer.precision=fp16", "LBFGS evaluates the loss itself.*Use bf16"),
        (f"{SAM} trainer.precision=fp16", "SAM evaluates the loss itself.*Use bf16"),
        (TWO.replace("SGD", "LBFGS"), "other optimizers share"),
        ("optimizer._target_=lab.NeedsLoss", "NeedsLoss.step needs loss"),
        ("scheduler._target_=lab.NeedsWeather scheduler.length=1", "step needs weather"),
        ("scheduler._target_=lab.Unstorable scheduler.length=1", "could not be resumed"),
        (f"{TWO} optimizers.head.match='*.bias'", "Both optimizers.body and optimizers.head"),
        (f"{TWO} optimizers.head.match=tail", "optimizers.head.match has 'tail'"),
        (f"{TWO} optimizer.lr=1", "optimizer.lr would have no effect"),
        (f"{TWO} +optimizers.head.momentun=0.9", "Did you mean 'optimizers.head.momentum'"),
        (f"{TWO} optimizers.heads.lr=1", "Did you mean 'optimizers.head'"),
        (GAN.replace("critic:{", "critics:{match:critic,"), "Did you mean 'critics'"),
        ("optimizer=none", "There is no optimizer"),
    ],
)
def test_what_cannot_be_driven_is_refused(lab, words, message):
    with pytest.raises(ConfigError, match=message):
        train(words)
    assert not Path("run").exists()
