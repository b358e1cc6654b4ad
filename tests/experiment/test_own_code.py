"""Users' models, data, tasks and schedulers, written as they would be for plain torch or Hydra."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import runner
from runner.config import compose
from runner.errors import ConfigError, RunnerWarning, UserError
from runner.experiment.assembly.training import build_training
from runner.hooks import EarlyStop

CODE = """
import dataclasses, enum, pathlib, typing
import numpy as np, runner, torch
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler


class Rows(Dataset):
    def __init__(self, kind="plain"):
        self.x, self.kind, self.epoch = np.random.default_rng(0).normal(size=(40, 4)), kind, 0
        if kind == "named":
            self.targets = ["ab"[int(x[0] > 0)] for x in self.x]
        if kind == "ragged":
            self.targets = [[0] * (1 + i % 2) for i in range(40)]

    def __len__(self):
        return 40

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        x, y = self.x[i].astype("float32") + self.epoch, int(self.x[i, 0] > 0)
        odd = {"double": (self.x[i], y), "list": (x.tolist(), y), "text": (x, "ab"[y])}
        odd |= {"bytes": (x.astype("uint8"), y), "unnamed": {"image": x, "class": y}}
        return (odd | {"index": (x, y, i), "id": {"x": x, "y": y, "id": i}}).get(self.kind, (x, y))


def loaders(weighted):
    rows, source = Rows(), torch.Generator().manual_seed(1)
    sampler = WeightedRandomSampler([1.0] * 40, 40, generator=source) if weighted else None
    train = DataLoader(rows, 8, shuffle=not weighted, sampler=sampler, generator=source)
    return {"train": train, "val": DataLoader(rows, 8, shuffle=True, generator=source)}


class Adapter(nn.Linear):
    '''As LoRA layers do, it folds its update into the weight for evaluation.'''

    def __init__(self):
        super().__init__(4, 2)
        self.update, self.merged = nn.Parameter(torch.zeros(2, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.update.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        assert self.merged != self.training
        return super().forward(x) + (0 if self.merged else x @ self.update.T)


def normed():
    return nn.utils.weight_norm(nn.Linear(4, 2))


@dataclasses.dataclass
class Sizes:
    width: int
    depth: int = 1


Pool = enum.Enum("Pool", {"MEAN": "mean"})


class Typed(nn.Linear):
    def __init__(
        self, sizes: Sizes | None = None, cfg=None, hydra: DictConfig = None, act=nn.ReLU,
        root: pathlib.Path | None = None, pool: Pool = None, mode: typing.Literal["a", "b"] = "a",
    ):
        super().__init__(4, 2)
        self.given = dict(locals())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


class Shake(runner.Hook):
    def __init__(self):
        self.by = torch.rand(())

    def on_step_end(self, trainer):
        next(trainer.model.parameters()).data += self.by


class Noting(runner.tasks.Classification):
    def __init__(self, name="part", shape=(1,)):
        super().__init__()
        self.name, self.shape = name, shape

    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        result.values = {self.name: result.loss.expand(list(self.shape))}
        return result


class Falling(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, total_steps):
        self.total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * (1 - self.last_epoch / self.total_steps) for lr in self.base_lrs]


class Habitual(runner.tasks.Classification):
    def training_step(self, model, batch): ...


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))


def returning(what):
    x, y = torch.ones(9, 4), torch.arange(9)
    sets = [torch.utils.data.TensorDataset(x, y % classes) for classes in (2, 3)]
    rare = {"train": sets[0], "val": sets[1]}
    odd = {"pair": tuple(sets), "unsized": torch.utils.data.Dataset()}
    return {"tuple": {"train": (x, y)}, "list": sets, "rare": rare, **odd}[what]


def halving(step):
    return 0.5**step
"""
BASE = ["data._target_=theirs.Rows", "trainer.epochs=2", "loader.batch_size=8"]
BASE += ["trainer.device=cpu", "hooks.log.every=1"]
TORCH = "torch.optim.lr_scheduler"


@pytest.fixture(autouse=True)
def _code(project):
    project.write("theirs.py", CODE)


def train(run, *overrides):
    return runner.train([*BASE, f"run.dir={run}", *overrides], quiet=True)


def rates(project, run):
    return [row["lr"] for row in project.rows(run)]


@pytest.mark.parametrize(
    "settings",
    [
        "data._target_=theirs.loaders data.weighted=false",
        "data._target_=theirs.loaders data.weighted=true",
        "task.loss._target_=theirs.Tempered +hooks.shake._target_=theirs.Shake",
        "model._target_=theirs.normed task.ema=0.9",
        "model._target_=theirs.lazy task.ema=0.9",
    ],
)
def test_the_same_bits_after_a_resume_and_with_more_evaluations(project, settings):
    train("whole", *settings.split())
    train("halves", *settings.split(), "trainer.epochs=1", "hooks.evaluate.unit=step")
    runner.resume("halves", ["trainer.epochs=2"], quiet=True)
    assert project.weights("whole") == project.weights("halves")


def test_a_model_hears_that_training_goes_on_after_an_evaluation():
    assert train("run", "model._target_=theirs.Adapter").status == "finished"


def test_arguments_come_in_the_form_that_the_constructor_declares():
    words = "model._target_=theirs.Typed model.sizes.width=3 model.cfg.a.b=1 model.hydra.c=2"
    words += " model.act=torch.nn.GELU model.root=here model.pool=mean model._partial_=true"
    given = build_training(compose([*BASE, *words.split()])).components.model.given
    assert (given["sizes"].width, given["sizes"].depth) == (3, 1)
    assert (given["cfg"].a.b, given["cfg"]["a"], given["hydra"].c) == (1, {"b": 1}, 2)
    assert (given["act"], given["root"].name, given["pool"].name) == (nn.GELU, "here", "MEAN")


def _pair(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


PAIR = (
    f"[{{_target_:{TORCH}.LinearLR}},{{_target_:{TORCH}.ExponentialLR,gamma:0.9,_partial_:true}}]"
)


@pytest.mark.parametrize(
    ("name", "arguments", "build"),
    [
        ("SequentialLR", f"schedulers={PAIR} milestones=[3] unit=step",
         lambda o: lr_scheduler.SequentialLR(o, _pair(o), [3])),
        ("ChainedScheduler", f"schedulers={PAIR} unit=step",
         lambda o: lr_scheduler.ChainedScheduler(_pair(o))),
        ("LambdaLR", "lr_lambda=theirs.halving",
         lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.5**n)),
        ("LambdaLR", "lr_lambda._target_=theirs.halving _partial_=true",
         lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.5**n)),
        ("OneCycleLR", "max_lr=0.1", lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=8)),
    ],
)  # fmt: skip
def test_torchs_schedulers_give_torchs_rates(project, name, arguments, build):
    words = [f"scheduler.{word}" for word in arguments.split()]
    train("run", f"scheduler._target_={TORCH}.{name}", *words)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1e-3, momentum=0.9)
    scheduler, expected = build(optimizer), []
    for _ in range(8):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates(project, "run") == expected


def test_a_longer_budget_reaches_a_schedule_that_was_sized_from_it(project):
    train("run", "scheduler._target_=theirs.Falling", "trainer.epochs=1")
    runner.resume("run", ["trainer.epochs=2"], quiet=True)
    assert rates(project, "run")[4:] == [1e-3 * (1 - step / 8) for step in range(4, 8)]


def test_plateau_keeps_its_reductions_when_its_settings_change(project):
    train("run", "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.99")
    runner.resume("run", ["trainer.epochs=4", "scheduler.patience=5"], quiet=True)
    assert rates(project, "run")[8:] == [pytest.approx(1e-4)] * 8


@pytest.mark.parametrize(
    ("optimizer", "setting"), [("adam", "amsgrad=true"), ("rmsprop", "momentum=0.9")]
)
def test_a_setting_that_needs_new_moments_is_refused_on_resume(optimizer, setting):
    train("run", f"optimizer={optimizer}")
    with pytest.raises(ConfigError, match=f"optimizer.{setting.partition('=')[0]} can't be"):
        runner.resume("run", ["trainer.epochs=3", f"optimizer.{setting}"], quiet=True)


@pytest.mark.parametrize("kind", ["named", "ragged"])
def test_a_targets_attribute_that_is_not_class_ids_is_passed_over(kind):
    assert build_training(compose([*BASE, f"data.kind={kind}"])).config.settings.facts.outputs == 2


def test_a_class_that_only_validation_has_is_counted():
    words = ["data._target_=theirs.returning", "data.what=rare", "split.test=0.3"]
    assert build_training(compose([*BASE, *words])).config.settings.facts.outputs == 3


def test_batch_norm_on_a_last_batch_of_one_row_names_the_setting(project):
    with pytest.raises(ValueError, match="more than 1 value"):
        train("run", "model._target_=theirs.lazy", "loader.batch_size=31")
    assert "loader.drop_last=true" in project.read_json("run/result.json")["error"]


def test_a_value_of_one_element_is_logged():
    metrics = train("run", "task._target_=theirs.Noting").metrics
    assert metrics["val/part"] == metrics["val/loss"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.kind=double", "return float32"),
        ("data.kind=bytes model._target_=torch.nn.LazyLinear model.out_features=2", "/ 255"),
        ("data.kind=unnamed", "Name the target one of"),
        ("data.kind=list", "For one input, return a tensor"),
        ("data.kind=id", "Leave that one out"),
        ("data.kind=index", "look like row numbers"),
        ("data.kind=text", "return class ids"),
        ("model._target_=theirs.Typed model.sizes.widht=3", "Did you mean 'model.sizes.width'"),
        ("model._target_=theirs.Typed model.mode=c", "model.mode must be a or b"),
        ("task._target_=theirs.Noting task.name=loss", "can't have the name 'loss'"),
        ("task._target_=theirs.Noting task.shape=[3]", r"one has shape \(3,\)"),
        ("task.loss.reduction=avg", "reduction must be mean, sum or none"),
        ("task.loss._target_=torch.nn.BCELoss", "last sigmoid"),
        ("task=multilabel task.loss=torch.nn.functional.binary_cross_entropy", "last sigmoid"),
        ("task._target_=theirs.Habitual", "Name it fit_batch"),
        ("data._target_=theirs.returning data.what=tuple", "Use TensorDataset"),
        ("data._target_=theirs.returning data.what=list", "Name them"),
        ("data._target_=theirs.returning data.what=pair", "Name them"),
        ("data._target_=theirs.returning data.what=unsized", "needs a __len__"),
        ("optimizer.betas=0.9", "betas must be a list of 2"),
        ("scheduler=plateau scheduler.mode=max", "it follows val/loss"),
        ("scheduler._target_=torch.nn.Identity", "must give a scheduler"),
        ("trainer._target_=mine.Trainer", "no key 'trainer._target_'"),
        ("facts.outputs=7", "read from the data"),
        (f"seed={2**64}", "seed must be below"),
    ],
)
def test_a_slip_is_named(words, message):
    with pytest.raises(UserError, match=message):
        train("run", *words.split())


def test_a_hydra_group_from_a_template_is_read(project):
    project.write("conf/config.yaml", "defaults:\n  - _self_\n  - hydra: default\n")
    logging = "defaults:\n  - override job_logging: colorlog\n"
    project.write("conf/hydra/default.yaml", logging + "run:\n  dir: logs/${seed}\n")
    assert compose().settings.run.dir == "logs/0"


ROWS = TensorDataset(torch.ones(20, 4), torch.arange(20) % 2)


def test_a_sampler_over_part_of_the_data_is_kept():
    trainer = runner.Trainer(nn.Linear(4, 2))
    trainer.fit(DataLoader(ROWS, 4, sampler=RandomSampler(range(8))), epochs=1)
    assert trainer.counter.step == 2


class _Numbering(runner.Hook):
    def on_step_end(self, trainer):
        trainer.record({"step": 0})


def _foreign():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("building", "fitting", "message"),
    [
        ({"optimizer": _foreign()}, {}, "would train nothing"),
        ({"optimizer": torch.optim.SGD}, {}, "instance of Optimizer"),
        ({"scheduler": lr_scheduler.StepLR(_foreign(), 1)}, {}, "another optimizer"),
        ({"task": nn.MSELoss()}, {}, "instance of Task"),
        ({"clip_norm": 0}, {}, "above 0"),
        ({"hooks": [_Numbering()]}, {}, "Record other names"),
        ({}, {"num_workers": 2}, "Did you mean 'workers'"),
        ({}, {"resume": "folder"}, "state_dict"),
        ({}, {"train": [(torch.ones(4), 1)]}, "list of batches"),
    ],
)
def test_a_slip_in_python_is_named(building, fitting, message):
    torch.manual_seed(0)  # All rows are equal, so outputs that happen to sum to 1 look like shares.
    with pytest.raises(UserError, match=message):
        runner.Trainer(nn.Linear(4, 2), **building).fit(**{"train": ROWS, "epochs": 1} | fitting)


def test_early_stopping_without_validation_data_is_warned_of():
    with pytest.warns(RunnerWarning, match="no validation data"):
        runner.Trainer(nn.Linear(4, 2), hooks=[EarlyStop(1)]).fit(ROWS, epochs=1)


def test_a_model_that_wants_more_than_the_sample_has(project):
    code = "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x, hidden): ...\n"
    project.write("recurrent.py", code)
    words = ["model._target_=recurrent.Net", "model.in_features=8", "model.out_features=10"]
    with pytest.raises(ConfigError, match="Give that argument a default"):
        runner.train(words, quiet=True)
