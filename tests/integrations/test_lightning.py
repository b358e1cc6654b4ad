import importlib
import json
import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import load_file

import runner

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
LIGHTNINGS = {"accumulate": "accumulate_grad_batches", "clip_norm": "gradient_clip_val"}
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.fixture
def lab(project, monkeypatch):
    project.write("lab.py", Path(__file__).with_name("lightning_lab.py").read_text())
    monkeypatch.syspath_prepend(project.path)
    return importlib.import_module("lab")


def words(model, *more, run="run"):
    target = f"model._target_={model if '.' in model else f'lab.{model}'}"
    fixed = ["task=lightning", "data._target_=lab.Points", "trainer.device=cpu", "trainer.epochs=3"]
    return [*fixed, target, f"run.dir={run}", *more]


def train(model, *more, run="run"):
    return runner.train(words(model, *more, run=run), quiet=True)


def fit_with_lightning(kind, arguments, data, **options):
    torch.manual_seed(0)
    module = kind(**arguments)
    package = pl if isinstance(module, pl.LightningModule) else pytorch_lightning
    fixed = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    trainer = package.Trainer(accelerator="cpu", **QUIET, **fixed, **options)
    data.setup("fit")
    trainer.fit(module, data.train_dataloader(), data.val_dataloader())
    return module, trainer


def assert_weights(module, run="run", tolerance=0):
    saved = load_file(f"{run}/weights/last.safetensors")
    torch.testing.assert_close(saved, dict(module.state_dict()), rtol=0, atol=tolerance)


def last_values(project, run="run"):
    return {name: value for row in project.rows(run) for name, value in row.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments", "settings"),
    [
        ("Older", {"form": "epoch"}, {}),
        ("Classifier", {"form": "cycle"}, {"accumulate": 2, "clip_norm": 0.1}),
        ("Classifier", {"form": "seldom"}, {}),
        ("Classifier", {"form": "seldom"}, {"accumulate": 3}),
        ("Classifier", {"form": "val_loss"}, {}),
        ("Classifier", {"form": "train_acc"}, {}),
        ("Classifier", {"form": "lbfgs"}, {}),
        ("Hooked", {}, {}),
        ("Hooked", {}, {"accumulate": 2}),
        ("GAN", {}, {}),
    ],
)
def test_weights_equal_lightnings(lab, model, arguments, settings):
    given = [f"model.{name}={value}" for name, value in arguments.items()]
    train(model, *given, *(f"trainer.{name}={value}" for name, value in settings.items()))
    options = {LIGHTNINGS[name]: value for name, value in settings.items()}
    assert_weights(fit_with_lightning(getattr(lab, model), arguments, lab.Points(), **options)[0])


@pytest.mark.parametrize("sets", [1, 2])
def test_logged_values_equal_lightnings(project, lab, sets):
    train("Classifier", f"data.val_sets={sets}")
    module, trainer = fit_with_lightning(lab.Classifier, {}, lab.Points(val_sets=sets))
    theirs = {name: float(value) for name, value in trainer.callback_metrics.items()}
    theirs |= trainer.test(module, lab.Points(), verbose=False)[0]
    ours = last_values(project)
    del theirs["train_size"]  # It is train_size_epoch again.
    for name, value in theirs.items():
        name, _, number = name.partition("/dataloader_idx_")
        here = name.replace("_", f"/{number}/" if number else "/", 1)
        assert ours[here] == pytest.approx(value, rel=1e-6), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        ("Classifier", "model.form=val_loss", "model.dropout=0.3"),
        ("Hooked", "model.form=epoch"),
        ("GAN", "model.noise=1.0"),
    ],
)
@pytest.mark.parametrize("at", [5, 8])
def test_resume_is_exact(project, lab, given, at):
    given = (*given, "data.shuffle=true", "hooks.checkpoint.every=1", "hooks.checkpoint.unit=step")
    train(*given, run="straight")
    with pytest.raises(OSError, match="interrupted"):
        train(*given, "hooks.cut._target_=lab.Interrupt", f"hooks.cut.at={at}")
    runner.resume("run", quiet=True)
    assert project.weights("run") == project.weights("straight")
    timeless = [
        [{k: v for k, v in row.items() if not k.startswith("time")} for row in project.rows(run)]
        for run in ("run", "straight")
    ]
    assert timeless[0] == timeless[1]


@pytest.mark.slow
def test_eval_predict_and_export(project, lab):
    train("Classifier")
    logged = last_values(project)
    scored = runner.evaluate("run", split="val", weights="last", quiet=True).metrics
    assert [scored[n] for n in ("val/loss", "val/acc")] == [logged["val/loss"], logged["val/acc"]]
    module, x = lab.Classifier(), torch.randn(5, 4)
    module.load_state_dict(load_file("run/weights/best.safetensors"))

    np.save("x.npy", x.numpy())
    runner.predict("run", "x.npy", "y.jsonl", quiet=True)
    written = [json.loads(line)["prediction"] for line in Path("y.jsonl").read_text().splitlines()]
    torch.testing.assert_close(torch.tensor(written), module(x))
    runner.export("run", "model.pt2", quiet=True)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), module(x))


@pytest.mark.slow
def test_init_from_a_checkpoint_imports_nothing_that_it_names(project, lab):
    module, trainer = fit_with_lightning(
        lab.Classifier, {"optimizer": partial(torch.optim.Adam, eps=1e-6)}, lab.Points()
    )
    project.write("gone.py", "open('imported', 'w').close()\nclass Settings(dict): ...")
    gone = importlib.import_module("gone")
    module.hparams.update(own=gone.Settings(a=1), tree=OmegaConf.create({"a": [1, {"b": "${a}"}]}))
    trainer.save_checkpoint("last.ckpt")
    Path("imported").unlink()
    del sys.modules["gone"]
    train("Classifier", "init_from=last.ckpt", "model.lr=0")
    assert_weights(module)
    assert not Path("imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Classifier", "GAN"])
@pytest.mark.slow
def test_two_processes_give_the_weights_of_one(project, lab, model):
    project.run("train", *words(model, "trainer.devices=2"))
    assert_weights(fit_with_lightning(getattr(lab, model), {}, lab.Points())[0], tolerance=1e-5)


@pytest.mark.slow
def test_a_sweep_ranks_by_a_logged_value(project, lab):
    given = [word for word in words("Classifier") if not word.startswith("run.dir")]
    done = project.run("sweep", *given, "model.lr=0,0.3", "sweep.dir=s", "--json")
    assert "model.lr=0.3" in json.dumps(done.json["best"])


def test_it_gets_its_task_unless_the_user_chose_one(project, lab):
    def untyped(run, *more):
        given = [word for word in words("Classifier", run=run) if word != "task=lightning"]
        runner.train([*given, "trainer.epochs=1", *more], quiet=True)
        return " ".join(Path(run, "train.log").read_text().replace("│", "").split())

    train("Classifier", "trainer.epochs=1")
    assert "so it trains with task=lightning" in untyped("untyped")
    assert project.weights("untyped") == project.weights("run")
    assert "only the forward is used" in untyped("chosen", "task=classification")
    project.write("conf/config.yaml", "defaults:\n  - task: classification\n")
    assert "only the forward is used" in untyped("in-file")


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("def training_epoch_end(self): ...", [], "training_epoch_end: since Lightning 2"),
        ("def training_step(self, dataloader_iter): ...", [], "takes dataloader_iter"),
        ("...", ["optimizer=sgd"], "configure_optimizers makes them"),
        ("...", ["trainer.compile=true"], "trainer.compile can't be used"),
    ],
)
def test_what_is_not_supported_is_named_before_training(project, lab, body, more, message):
    project.write("odd.py", f"import lab\nclass Odd(lab.Classifier):\n    {body}")
    with pytest.raises(ValueError, match=message):
        train("odd.Odd", *more)
    assert not Path("run").exists()


SIGNED = """
import lightning, torch

class Signed(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.sign = torch.nn.Parameter(torch.ones(())), -1

    def training_step(self, batch, index):
        self.sign = 1
        return self.weight**2

    def validation_step(self, batch, index):
        self.log("val_loss", self.sign * self.weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["sign"] = self.sign

    def on_load_checkpoint(self, checkpoint):
        self.sign = checkpoint["sign"]
"""


def test_eval_restores_what_on_save_checkpoint_added(project, lab):
    project.write("signed.py", SIGNED)
    trained = train("signed.Signed", "monitor.mode=max").metrics["val/loss"]
    assert runner.evaluate("run", weights="last", quiet=True).metrics["val/loss"] == trained > 0
    first = project.rows("run")[0]["val/loss"]
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == first > trained


def callback_words(**callbacks):
    """Overrides for callbacks that are given as (class, arguments)."""
    return [
        f"callbacks.{name}.{key}={value}"
        for name, (target, arguments) in callbacks.items()
        for key, value in ({"_target_": target} | arguments).items()
    ]


STOCK = "lightning.pytorch.callbacks."
STOP = {"monitor": "val_loss", "patience": 1, "min_delta": 9.0}
CALLBACKS = {
    "ema": ("Normed", STOCK + "EMAWeightAveraging", {"decay": 0.8}),
    "swa": (
        "Normed",
        STOCK + "StochasticWeightAveraging",
        {"swa_lrs": 0.03, "swa_epoch_start": 1, "annealing_epochs": 2},
    ),
    "backbone": ("Normed", STOCK + "BackboneFinetuning", {"unfreeze_backbone_at_epoch": 1}),
    "own swa": ("Normed", "lab.OwnSWA", {"swa_lrs": 0.03, "swa_epoch_start": 2}),
    "thaw": ("Normed", "lab.Thaw", {}),
    "stop": ("Older", "pytorch_lightning.callbacks.EarlyStopping", STOP),
    "own": ("Older", "lab.Nudge", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_gives_lightnings_weights_also_when_resumed(project, lab, name):
    model, target, arguments = CALLBACKS[name]
    given = [*callback_words(one=(target, arguments)), "hooks.checkpoint.unit=step"]
    train(model, *given, run="straight")
    callbacks = [resolve_name(target)(**arguments)]
    module = fit_with_lightning(getattr(lab, model), {}, lab.Points(), callbacks=callbacks)[0]
    assert_weights(module, "straight")
    for at in (5, 8):
        with pytest.raises(OSError, match="interrupted"):
            train(model, *given, "hooks.cut._target_=lab.Interrupt", f"hooks.cut.at={at}", run=at)
        runner.resume(str(at), quiet=True)
        assert project.weights(str(at)) == project.weights("straight")
        assert project.rows(str(at)) == project.rows("straight")


@pytest.mark.slow
@pytest.mark.parametrize("ema", [CALLBACKS["ema"][1:], ("lab.Swap", {})])
def test_the_best_weights_are_the_average_that_was_validated(project, lab, ema):
    monitor = "monitor.metric=val_size", "monitor.mode=min"  # A hook records this name.
    best = train("Normed", *callback_words(ema=ema), *monitor).best["value"]
    assert runner.evaluate("run", split="val", quiet=True).metrics["val/size"] == best


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Average", "ForTest", "Flip"])
def test_the_test_has_the_callbacks_of_the_best_step(project, lab, name):
    given = [*callback_words(one=(f"lab.{name}", {})), "monitor.mode=max"]
    with pytest.raises(OSError, match="interrupted"):
        train("Classifier", *given, "hooks.cut._target_=lab.Interrupt", "hooks.cut.at=12")
    result = runner.resume("run", quiet=True)
    callbacks = [getattr(lab, name)(), pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")]
    trainer = pl.Trainer(**QUIET, max_epochs=3, num_sanity_val_steps=0, callbacks=callbacks)
    torch.manual_seed(0)
    trainer.fit(module := lab.Classifier(), data := lab.Points())
    theirs = trainer.test(module, data, "best", verbose=False, weights_only=False)[0]["test_loss"]
    assert (result.best["step"], result.metrics["test/loss"]) == (5, pytest.approx(theirs))

    score = partial(runner.evaluate, "run", split="test", quiet=True)
    if name != "ForTest":
        assert score().metrics["test/loss"] == pytest.approx(theirs)
    if name == "Flip":
        assert runner.load("run").predict(np.ones((1, 4), "f"))[0]["prediction"] == [0, 0, 0]
    else:
        with pytest.raises(runner.errors.UserError, match="on_test_start may change"):
            score(weights="last" if name == "Average" else "best")


@pytest.mark.slow
def test_the_average_of_swa_is_the_best_weights(project, lab):
    result = train("Normed", *callback_words(swa=CALLBACKS["swa"][1:]), "monitor.mode=max")
    best, last = (load_file(f"run/weights/{which}.safetensors") for which in ("best", "last"))
    torch.testing.assert_close(best, last, rtol=0, atol=0)
    for split, value in (("val", result.best["value"]), ("test", result.metrics["test/loss"])):
        assert runner.evaluate("run", split=split, quiet=True).metrics[f"{split}/loss"] == value


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_call_is_in_lightnings_order(lab, accumulate):
    given = callback_words(stop=("lab.TracedStop", STOP), one=("lab.Tracer", {}))
    train("Traced", *given, "data._target_=lab.TracedData", f"trainer.accumulate={accumulate}")
    ours, lab.CALLS[:] = list(lab.CALLS), []
    fixed = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    callbacks = [lab.TracedStop(**STOP), lab.Tracer()]
    trainer = pl.Trainer(**QUIET, **fixed, callbacks=callbacks, accumulate_grad_batches=accumulate)
    torch.manual_seed(0)
    trainer.fit(module := lab.Traced(), data := lab.TracedData())
    trainer.test(module, data, verbose=False)
    assert ours == lab.CALLS


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["list", "min_size", "max_size"])
def test_several_training_loaders(project, lab, mode):
    given = ["data._target_=lab.Pairs", f"data.mode={mode}"]
    logged = train("Paired", *given, run="ordered").metrics["val/loss"]
    module, trainer = fit_with_lightning(lab.Paired, {}, lab.Pairs(mode))
    assert_weights(module, "ordered")
    assert logged == pytest.approx(float(trainer.callback_metrics["val_loss"]))
    given += ["data.shuffle=true", "hooks.checkpoint.unit=step"]
    train("Paired", *given, run="straight")
    with pytest.raises(OSError, match="interrupted"):
        train("Paired", *given, "hooks.cut._target_=lab.Interrupt", "hooks.cut.at=3")
    runner.resume("run", quiet=True)
    assert project.weights("run") == project.weights("straight") != project.weights("ordered")


@pytest.mark.slow
def test_a_module_has_its_data_module_also_when_reopened(project, lab):
    tested = train("Needy", "data._target_=lab.Scaled").metrics["test/loss"]
    torch.manual_seed(0)
    module = lab.Needy(data := lab.Scaled())
    fixed = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    pl.Trainer(**QUIET, **fixed).fit(module, data)
    assert_weights(module)
    assert runner.evaluate("run", split="test", quiet=True).metrics["test/loss"] == tested == 2
    x = torch.randn(2, 4)
    labels = module(2 * x).argmax(1).tolist()
    rows = runner.load("run", weights="last").predict(x.numpy())
    assert [(row["label"], row["name"]) for row in rows] == [(labels[0], "r0"), (labels[1], "r1")]


@pytest.mark.slow
def test_predict_step_may_take_bare_inputs(lab):
    train("Bare")
    loaded, x = runner.load("run"), torch.randn(33, 4)
    rows, expected = loaded.predict(x.numpy()), loaded.model.predict_step(x, 0)
    for name, part in zip(("prediction", "prediction_1"), expected, strict=True):
        torch.testing.assert_close(torch.tensor([row[name] for row in rows]), part)
    with pytest.raises(runner.errors.UserError, match="forward without predict_step"):
        runner.export("run", "model.pt2", quiet=True)


@pytest.mark.slow
def test_what_a_logger_is_given_reaches_the_run(project, lab):
    monitor = (STOCK + "LearningRateMonitor", {"logging_interval": "epoch"})
    train("Showy", "model.form=epoch", *callback_words(rates=monitor))
    rows = project.rows("run")
    assert [row["lr-SGD"] for row in rows if "lr-SGD" in row] == [0.1, 0.05, 0.025]
    assert [last_values(project)[name] for name in ("both/a", "size", "at_last")] == [1.5, 2.5, 7]
    for name, count in (("red", 1), ("shot", 1), ("pair", 2)):
        files = [file for file in Path("run").rglob("*.png") if name in str(file)]
        pixels = np.asarray(Image.open(files[0]).convert("RGB"))
        assert (len(files), (pixels == (255, 0, 0)).all(2).sum()) == (3, 24 * count)
    texts = sorted(file.read_text().strip() for file in Path("run").rglob("*.txt"))
    assert texts == ["epoch 0", "epoch 1", "epoch 2"]
    assert json.loads(next(Path("run").rglob("said.json")).read_text())["rows"] == [["a", "b"]]


@pytest.mark.slow
def test_a_modules_checkpoint_callback_chooses_the_best_weights(project, lab):
    project.write(
        "own.py",
        "import lab\nfrom lightning.pytorch import callbacks as c\nclass Own(lab.Classifier):\n"
        "    def configure_callbacks(self):\n"
        "        best = c.ModelCheckpoint(monitor='val_acc', mode='max', save_top_k=2)\n"
        "        return [best, c.RichProgressBar(), c.ModelSummary()]",
    )
    best = train("own.Own").best
    assert best["metric"] == "val/acc"
    assert best["value"] == max(row.get("val/acc", 0) for row in project.rows("run"))
    assert len(list(Path("run/weights").glob("best-*"))) == 2
    assert runner.resume("run", ["trainer.epochs=4"], quiet=True).best["metric"] == "val/acc"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (callback_words(a=(STOCK + "LearningRateFinder", {})), "runner sweep model.lr"),
        (callback_words(a=("lab.Interrupt", {"at": 1})), "goes under `hooks`"),
        ([*callback_words(a=("lab.Nudge", {})), "task=classification"], "calls no `callbacks`"),
    ],
)
def test_no_callback_is_dropped(lab, more, message):
    with pytest.raises(runner.errors.UserError, match=message):
        train("Classifier", *more)


def test_only_a_validation_step_runs_under_autocast(project, lab):
    project.write(
        "cast.py",
        "import lab, torch\nclass Cast(lab.Classifier):\n"
        "    def on_validation_batch_start(self, batch, *_):\n"
        "        self.log('val_hook', self(batch[0]).element_size())\n"
        "    def validation_step(self, batch):\n"
        "        self.log('val_loss', self(batch[0]).element_size())\n"
        "    on_validation_epoch_end = None",
    )
    metrics = train("cast.Cast", "trainer.precision=bf16", "trainer.epochs=1").metrics
    assert (metrics["val/hook"], metrics["val/loss"]) == (4, 2)


def test_a_set_that_returns_no_loss_has_none(lab):
    metrics = train("Banked", "data.val_sets=2", "trainer.epochs=1").metrics
    assert (metrics["val/loss"], metrics["val/1/loss"], "val/0/loss" in metrics) == (3, 3, False)
