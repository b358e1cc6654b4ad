"""A config written for Lightning's Trainer, against that Trainer given the same section."""

import importlib
import json

import hydra
import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.config import compose
from runner.errors import ConfigError, DataError, RunnerWarning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
CODE = """
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Data(L.LightningDataModule):
    def __init__(self, batch_size, root=None):
        super().__init__()
        self.batch_size = batch_size
        x = torch.randn(40, 3, generator=torch.Generator().manual_seed(1))
        self.rows = TensorDataset(x, x.sum(1, keepdim=True))

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size * self.trainer.world_size)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*(each * 2 for each in self.rows.tensors)), 4)

    test_dataloader = val_dataloader


class Net(L.LightningModule):
    def __init__(self, lr, epochs=None):
        super().__init__()
        self.lr, self.net, self.validated = lr, torch.nn.Linear(3, 1), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, index):
        self.log("val/score", -self.training_step(batch, index))

    def test_step(self, batch, index):
        self.log("test/score", -self.training_step(batch, index))

    def on_validation_end(self):
        self.validated.append((self.global_step, self.trainer.callback_metrics["val/score"].item()))

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.LinearLR(sgd, 1, 0.1, steps)
        return [sgd], [{"scheduler": decay, "interval": "step"}]
"""
FILES = {
    "train": """
defaults:
  - _self_
  - datamodule: small
  - callbacks: best
  - logger: null
  - trainer: default
  - experiment: null
  - debug: null
model: {_target_: mine.Net, lr: 0.05, epochs: '${trainer.max_epochs}'}
hydra: {run: {dir: '${oc.env:PROJECT_ROOT}/logs/${task_name}'}, job_logging: {root: {level: 10}}}
extras: {print_config: true}
task_name: fit
tags: [dev]
train: true
test: true
ckpt_path: null
seed: null
""",
    "datamodule/small": "{_target_: mine.Data, batch_size: 4, root: '${oc.env:PROJECT_ROOT}/data'}",
    "callbacks/best": """
best: {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val/score, mode: max}
""",
    "logger/all": """
csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: '${hydra:runtime.output_dir}'}
board: {_target_: lightning.pytorch.loggers.TensorBoardLogger, save_dir: boards}
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: p${datamodule.batch_size}
  offline: true
  log_model: true
""",
    "trainer/default": "{_target_: lightning.Trainer, max_epochs: 2, accelerator: cpu, devices: 1}",
    "experiment/long": "# @package _global_\ntrainer: {max_epochs: 9}\nlogger: {aim: {repo: x}}",
    "debug/quick": "# @package _global_\ntrainer: {max_epochs: 1}\ncallbacks: null\nlogger: null",
}
WHERE = {"config_dir": "configs", "config_name": "train"}
FLAGS = ("--config-dir", "configs", "--config-name", "train")


@pytest.fixture(autouse=True)
def mine(project, monkeypatch):
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    project.env.pop("PROJECT_ROOT", None)
    project.write("mine.py", CODE)
    for name, text in FILES.items():
        project.write(f"configs/{name}.yaml", text)
    monkeypatch.syspath_prepend(project.path)
    return importlib.import_module("mine")


def overrides(arguments):
    return [f"++trainer.{name}={json.dumps(value)}" for name, value in arguments.items()]


@pytest.mark.parametrize(
    "arguments",
    [
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "detect_anomaly": True},
        {"limit_train_batches": 0.35, "limit_val_batches": 1, "gradient_clip_val": 0},
        {"limit_train_batches": 1.0, "limit_val_batches": 0.25, "val_check_interval": 1.0},
        {"val_check_interval": 4, "check_val_every_n_epoch": 2, "max_epochs": 4},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"val_check_interval": 0.4, "accumulate_grad_batches": 2},
        {"max_steps": 13},
        {"max_steps": 13, "max_epochs": -1},
        {"max_steps": 50, "sync_batchnorm": True},
        {"fast_dev_run": 2},
    ],
    ids=str,
)
def test_a_trainer_section_means_what_it_does_to_lightning(project, mine, arguments):
    section = {"_target_": "lightning.Trainer", "max_epochs": 2, "accelerator": "cpu"} | arguments
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = hydra.utils.instantiate(section, num_sanity_val_steps=0, **quiet)
    torch.manual_seed(0)
    trainer.fit(module := mine.Net(0.05), mine.Data(4))

    runner.train(overrides(arguments), quiet=True, **WHERE)
    weights = load_file("logs/fit/weights/last.safetensors")
    torch.testing.assert_close(weights, dict(module.state_dict()), rtol=0, atol=0)
    scores = {r["step"]: r["val/score"] for r in project.rows("logs/fit") if "val/score" in r}
    if trainer.global_step not in dict(module.validated):
        scores.pop(trainer.global_step)  # runner also scores the last weights.
    assert scores == pytest.approx(dict(module.validated))


def test_early_stopping_counts_each_validation_within_an_epoch(project):
    stop = "_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/score,patience:2"
    words = ["+trainer.val_check_interval=2", f"+callbacks.stop={{{stop},min_delta:99}}"]
    assert runner.train(words, quiet=True, **WHERE).steps == 6


def test_the_scripts_keys_and_the_loggers_become_settings(project):
    with pytest.warns(RunnerWarning, match="logger.wandb: log_model"):
        config = compose(["logger=all", "experiment=long", "datamodule.batch_size=8"], **WHERE)
    values = config.values
    assert (values["model"]["epochs"], values["trainer"]["epochs"], values["seed"]) == (9, 9, 0)
    assert values["data"]["root"] == f"{project.path}/data"
    assert (values["run"]["tags"], config.label("data")) == (["dev"], "small")
    assert values["monitor"] == {"metric": "val/score", "mode": "max"}
    assert list(values["loggers"]) == ["csv", "tensorboard", "wandb"]
    assert values["loggers"]["tensorboard"]["dir"] == "boards"
    assert {"project": "p8", "mode": "offline"}.items() <= values["loggers"]["wandb"].items()
    debugging = compose(["logger=all", "experiment=long", "debug=quick"], **WHERE).settings
    assert (debugging.trainer.epochs, debugging.loggers, debugging.callbacks) == (1, {}, {})
    assert compose(["trainer.max_epochs=null"], **WHERE).settings.trainer.epochs == 1000
    assert compose(["trainer.steps=3"], **WHERE).settings.trainer.epochs is None


def test_what_cannot_be_honoured_is_all_named_at_once(project):
    arguments = {
        "gradient_clip_algorithm": "value",
        "val_check_interval": "00:01",
        "devices": [0, 2],
    }
    arguments |= {"strategy": "deepspeed", "precision": 64, "max_epochs": -1, "gpus": 1}
    words = [*overrides(arguments), "train=false", "ckpt_path=old.ckpt"]
    with pytest.raises(ConfigError) as refusal:
        compose([*words, "+logger._target_=lightning.pytorch.loggers.CometLogger"], **WHERE)
    for part in (*arguments, "runner eval", "init_from=old.ckpt", "WandbLogger"):
        assert part in str(refusal.value)


def test_a_run_is_continued_scored_and_swept(project):
    words = ["+trainer.limit_train_batches=6", "test=false", "+hooks.stop._target_=stop.Stop"]
    project.write(
        "stop.py",
        "import os, runner\nclass Stop(runner.Hook):\n    def on_step_end(self, trainer):\n"
        "        if trainer.counter.step == 8 and trainer.run.folder.name == 'cut':\n"
        "            os.kill(os.getpid(), 15)",
    )
    runner.train([*words, "run.dir=whole"], quiet=True, **WHERE)
    assert not any("test/score" in row for row in project.rows("whole"))
    with pytest.raises(KeyboardInterrupt):
        runner.train([*words, "run.dir=cut"], quiet=True, **WHERE)
    runner.train([*words, "ckpt_path=cut/checkpoints/last.ckpt"], quiet=True, **WHERE)
    assert project.weights("cut") == project.weights("whole")
    assert "test/score" in runner.evaluate("cut", split="test", quiet=True).metrics
    swept = project.run("train", *FLAGS, "-m", "model.lr=1e-6,0.05", "sweep.jobs=1", "--json")
    assert json.loads(swept.out)["best"]["trial"] == 1


def test_a_data_module_sees_the_processes_and_gives_the_batches_of_each(project):
    runner.train(["datamodule.batch_size=8", "run.dir=one"], quiet=True, **WHERE)
    project.run("train", *FLAGS, "datamodule.batch_size=2", "trainer.devices=2", "run.dir=two")
    one, two = (load_file(f"{run}/weights/last.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(one, two)


@pytest.mark.parametrize("combined", [False, True])
def test_a_resume_notices_other_rows_in_a_split_tensor(project, combined):
    loader = "DataLoader(random_split(torch.from_numpy(default_rng().random((9, 3))), [8, 1])[0])"
    project.write(
        "unseeded.py",
        "from mine import *\nfrom numpy.random import default_rng\n"
        "from torch.utils.data import random_split\n"
        "class Rows(L.LightningDataModule):\n"
        f"    def train_dataloader(self): return {f'[{loader}] * 2' if combined else loader}\n"
        "class Plain(Net):\n"
        "    def training_step(self, batch, i): return self(batch[0].float()).sum()\n",
    )
    words = ["datamodule._target_=unseeded.Rows", "model._target_=unseeded.Plain", "callbacks=null"]
    runner.train([*words, "model.epochs=null", "run.dir=run"], quiet=True, **WHERE)
    with pytest.raises(DataError, match="data has changed"):
        runner.resume("run", ["trainer.epochs=3"], quiet=True)
