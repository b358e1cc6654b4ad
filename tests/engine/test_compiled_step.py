"""trainer.compile=step, against eager steps.

Inductor takes seconds for each graph, so most of these run the traced graph as it is.
"""

import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.engine import compiled_graph
from runner.errors import DataError, RunnerWarning
from runner.optim.fused import fastest

pytestmark = pytest.mark.slow


@pytest.fixture
def graph_calls(monkeypatch):
    calls = []

    def as_it_is(traced, inputs):
        def run(*given):
            calls.append(traced)
            with torch.no_grad():
                return traced(*given)

        return run

    monkeypatch.setattr(compiled_graph, "compiled_graph", as_it_is)
    return calls


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head, self.unused, self.scale = nn.Linear(8, 3), nn.Linear(2, 2), 1.0

    def forward(self, x):
        return self.head(self.body(x).tanh()) * self.scale


class Sharp(torch.optim.SGD):
    """Steps on the gradient at other weights, by a closure that it doesn't insist on."""

    @torch.no_grad()
    def step(self, closure=None):
        self.param_groups[0]["params"][0].add_(0.1)
        closure()
        super().step()


def train(compile, factory=torch.optim.AdamW, settings=None, kind=Net, labels=3, **options):
    """Three epochs of four whole batches and a short one, at a rate that falls at each step."""
    torch.manual_seed(0)
    data, model = TensorDataset(torch.randn(36, 5), torch.arange(36) % labels), kind()
    factory, settings = fastest(factory, model, {"lr": 0.05} | (settings or {}))
    first, *others = model.parameters()
    optimizer = factory([{"params": [first], "lr": 0.01}, {"params": others}], **settings)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options |= {
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scheduler_unit": "step",
        "device": "cpu",
    }
    trainer = runner.Trainer(model, compile=compile, **options)
    metrics = trainer.fit(data, data, epochs=3, batch_size=8)
    return model.state_dict(), optimizer.state_dict()["state"], metrics


def assert_like_eager(*arguments, **options):
    found, expected = (train(each, *arguments, **options) for each in ("step", False))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("factory", "settings", "options"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.3}, {"clip_norm": 0.3}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {}),
        (torch.optim.RMSprop, {}, {"clip_norm": 0.3}),  # These take their own step.
        (Sharp, {}, {}),
    ],
)
def test_updates_are_the_optimizers_own(graph_calls, factory, settings, options):
    with warnings.catch_warnings(action="error", category=RunnerWarning):
        assert_like_eager(factory, settings, **options)
    assert len(graph_calls) == 11
    assert len(set(graph_calls)) == 1


def test_other_compiled_code_keeps_dynamos_settings(graph_calls):
    config = torch._dynamo.config
    before = config.skip_nnmodule_hook_guards, config.use_numpy_random_stream
    train("step")
    assert graph_calls
    assert (config.skip_nnmodule_hook_guards, config.use_numpy_random_stream) == before
    assert not config.use_numpy_random_stream


def test_what_a_hook_changes_takes_effect(graph_calls):
    class Meddle(runner.Hook):
        def on_step_start(self, trainer):
            step, model = trainer.counter.step, trainer.model
            model.scale = 1.0 if step < 3 else 2.0
            model.head.weight.requires_grad_(step < 6)
            if step == 8:
                trainer.optimizer.state[model.body[0].weight]["exp_avg"] = torch.ones(8, 5)
            if step == 12:
                trainer.optimizer.state.clear()
            if step == 10:
                model.head.register_forward_hook(lambda _, __, output: -output)

    task = runner.tasks.Classification(evaluate_training=True)
    assert_like_eager(
        hooks=[Meddle()], task=task, evaluators=[runner.evaluators.ClassificationError()]
    )
    assert (len(graph_calls), len(set(graph_calls))) == (11, 4)


class Branches(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counts(Net):
    def forward(self, x):
        self.scale += 0.1 * self.training
        return super().forward(x)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": Branches}, r"Data-dependent.*test_compiled_step.py, line"),
        ({"kind": Counts}, "keeps changing"),
        ({"accumulate": 2}, "trainer.accumulate"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly(graph_calls, options, reason):
    with pytest.warns(RunnerWarning, match=f"runs eagerly.*{reason}"):
        assert_like_eager(**options)


def test_a_label_out_of_range_is_reported(graph_calls):
    labels = torch.tensor([0] * 8 + [-1] * 8)
    trainer = runner.Trainer(Net(), compile="step", device="cpu")
    with pytest.raises(DataError, match="out of range"):
        trainer.fit(
            TensorDataset(torch.randn(16, 5), labels), epochs=1, batch_size=8, shuffle=False
        )
    assert graph_calls


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_compiled_code_follows_eager_and_resumes_to_its_own_bits(project, own):
    # Under Adam, the bias before batch norm would follow its gradient's rounding errors.
    words = [*own, "optimizer=sgd", "scheduler=cosine", "trainer.clip_norm=1"]
    eager = runner.train(words, quiet=True)
    words += ["trainer.compile=step"]
    with warnings.catch_warnings(action="error", category=RunnerWarning):
        whole = runner.train([*words, "run.dir=whole"], quiet=True)
    assert whole.metrics == pytest.approx(eager.metrics, rel=1e-4)
    assert project.weights("whole") != project.weights(eager.dir)
    assert [file.name for file in (project.path / "whole/code").rglob("*.py")] == ["own.py"]
    project.run("train", *words, "run.dir=cut", env=project.env | {"AT": "1"}, code=143)
    runner.resume("cut", quiet=True)
    assert project.weights("cut") == project.weights("whole")


@pytest.mark.slow
def test_without_a_compiler_the_run_is_the_eager_one(project):
    project.run("train", "trainer.epochs=1", "run.dir=eager")
    project.env |= {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(project.path / "new")}
    done = project.run("train", "trainer.epochs=1", "trainer.compile=step", "run.dir=step")
    assert "no working C++ compiler" in done.err
    assert project.weights("step") == project.weights("eager")
