"""Naming the operation and the rows that made training stop being finite."""

import re
from pathlib import Path

import pytest

import runner
from runner.errors import RunnerError

OWN = """
import math, os, torch.utils.checkpoint, runner
from pathlib import Path
from torch import nn
def data(odd=None):
    x = torch.rand(40, 4, generator=torch.Generator().manual_seed(0)) + 1
    if odd is not None:
        x[17, 2] = float(odd)
    return torch.utils.data.TensorDataset(x, torch.arange(40) % 2)
def both(): return {"train": data(), "val": data(0)}
class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())  # function
        return root
    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])
class Inner(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.scale = kind, nn.Parameter(torch.ones(4))
        self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    def forward(self, x):
        h = x * self.scale.abs()
        scores = h[:, :, None] * h[:, None] + self.mask + torch.ones(4, 4).tril().log()
        h2 = (scores.softmax(-1) @ h[..., None])[..., 0] + torch.empty(4).fill_(0)
        if self.kind == "sqrt":
            return h2 + h.sqrt()  # sqrt
        if self.kind == "log":
            return h2 + torch.log(h)  # log
        if self.kind == "function":
            return h2 + torch.utils.checkpoint.checkpoint(Root.apply, h, use_reentrant=False)
        if self.kind == "where":
            return h2 + torch.where(h > 0, h.log(), 0)  # where
        if self.kind == "masked":
            hidden = h.masked_fill((x == 0).any(1, keepdim=True), -math.inf)
            return h2 + hidden.softmax(1)  # masked
        return h2
class Net(nn.Sequential):
    def __init__(self, kind=""):
        super().__init__(Inner(kind), nn.Dropout(0.1), nn.Linear(4, 2))
class Late(runner.Hook):
    epochs = 0
    def on_epoch_start(self, trainer):
        self.epochs += 1
        if self.epochs == 3 and not os.environ.get("ONCE"):
            trainer.model[0].kind = "sqrt"
    def on_metrics(self, trainer, row):
        with open("sent", "a") as file:
            print(row["step"], file=file)
    def on_train_start(self, trainer):
        if Path("started").exists() and os.environ.get("BREAK"):
            raise SystemExit("no second start")
        Path("started").touch()
"""
WORDS = ["model._target_=own.Net", "data._target_=own.data", "run.dir=run", "loader.batch_size=4"]
WORDS += ["split.val=0", "trainer.epochs=4"]
LATE = ["+hooks.late._target_=own.Late", "data.odd=0", "hooks.log.every=1"]


def failure(project, *words):
    project.write("own.py", OWN)
    with pytest.raises(RunnerError) as raised:
        runner.train([*WORDS, *words], quiet=True)
    assert project.read_json("run/result.json")["error"] == str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "more", "cause"),
    [
        ("sqrt", [], "The backward pass of `sqrt` gave -?inf"),
        ("sqrt", ["trainer.accumulate=3", "split.val=0.1"], "The backward pass of `sqrt`"),
        ("sqrt", ["trainer.precision=fp16", "loader.batch_size=40"], "The backward pass of `sqrt`"),
        ("log", ["trainer.precision=fp16"], "`log` gave -inf"),
        ("function", ["trainer.precision=bf16"], "The backward pass of `RootBackward`"),
        ("where", ["trainer.clip_norm=1"], "`log` gave -inf"),
        ("masked", [], "`softmax` gave nan"),
    ],
)
def test_the_operation_its_line_and_the_row_are_named(project, kind, more, cause):
    message = failure(project, f"model.kind={kind}", "data.odd=0", *more)
    line = next(n for n, text in enumerate(OWN.split("\n"), 1) if text.endswith(f"# {kind}"))
    assert re.search(rf"{cause}.* in Inner\[0\], at .*own.py:{line}\.", message)
    assert re.search(r"Rows at fault.*: 17\.$", message)
    assert "optimizer.lr" not in message and "bf16" not in message


def test_nan_in_the_data_is_blamed_on_its_row(project):
    message = failure(project, "data.odd=nan", "loader.shuffle=true", "allow=[all]")
    assert "The batch holds nan" in message and message.endswith(": 17.")


def test_a_validation_row_is_named_too(project):
    message = failure(project, "data._target_=own.both", "model.kind=log", "allow=[all]")
    assert "validation loss" in message and "`log` gave -inf" in message
    assert message.endswith("in the val set, from 0: 17.")


def test_a_divergence_gets_the_advice_to_lower_the_rate(project):
    message = failure(project, "optimizer=sgd", "optimizer.lr=1e9")
    assert "A replay found the cause" in message and "has diverged. Try a lower" in message


def test_the_users_hooks_are_left_out_of_a_replay(project, monkeypatch):
    monkeypatch.setenv("BREAK", "1")
    message = failure(project, *LATE)
    assert "left out hooks.late" in message and "no operation at fault" in message
    Path("run").rename("first")
    Path("started").unlink()
    assert "of `sqrt` gave" in failure(project, *LATE, "model.kind=sqrt")


def test_a_replay_starts_at_the_checkpoint_and_reports_to_no_hook(project, monkeypatch):
    monkeypatch.setenv("RUNNER_REPLAY_HOOKS", "1")
    message = failure(project, *LATE)
    step = int(re.search(r"cause at step (\d+): The backward pass of `sqrt`", message)[1])
    steps = [*range(1, step + 1)]
    assert step > 20 and Path("sent").read_text().split() == [*map(str, steps)]
    assert [row["step"] for row in project.rows("run")] == steps


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [("BREAK", "1", "no second start"), ("RUNNER_REPLAY_SECONDS", "0", "would take over 0 s")],
)
def test_without_a_replay_the_error_stays(project, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("RUNNER_REPLAY_HOOKS", "1")
    message = failure(project, *LATE)
    assert message.startswith(("The training loss became nan", "By step")) and reason in message


@pytest.mark.slow
@pytest.mark.needs("lightning")
def test_a_lightning_modules_own_step_is_followed(project):
    project.write(
        "lit.py",
        """import lightning, torch
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch, index):
        return (self.net(batch[0]) * batch[0]).abs().sqrt().mean()
    def validation_step(self, batch, index):
        self.log("val_loss", (self.net(batch[0]) / batch[0]).abs().mean())
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
""",
    )
    message = failure(project, "task=lightning", "model._target_=lit.Lit", "data.odd=0")
    assert re.search(r"backward pass of `sqrt`.* in Lit\[model\], at .*lit.py:7", message)
    assert message.endswith(": 17.")
    Path("run").rename("first")
    words = ["task=lightning", "model._target_=lit.Lit", "data._target_=own.both", "allow=[all]"]
    assert re.search(r"(?s)`div` gave .*lit.py:9.*val set, from 0: 17\.$", failure(project, *words))


@pytest.mark.slow
def test_several_processes_say_how_to_get_a_replay(project):
    project.write("own.py", OWN)
    words = [*WORDS, "model.kind=log", "data.odd=0", "trainer.devices=2"]
    assert "resume with trainer.devices=1" in project.run("train", *words, code=1).err
    assert "`log` gave -inf" in project.run("resume", "run", "trainer.devices=1", code=1).err
