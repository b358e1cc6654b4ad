"""Mixup, CutMix, layer-wise rate decay and unfreezing, against plain loops."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

import runner
from runner.common.findings import CheckError
from runner.errors import DataError
from runner.experiment.assembly.fine_tuning import layer_ids
from runner.loading import LoadOptions
from runner.loading.mixing import mixed
from runner.tasks import Classification, MultiLabel, Regression

LAB = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.body = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
        self.fixed = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        return self.head(self.body(x) * self.fixed)


def data():
    x = torch.randn(16, 5, generator=torch.Generator().manual_seed(1))
    return {"train": torch.utils.data.TensorDataset(x, torch.arange(16) % 3)}
"""
WORDS = ["model._target_=lab.Net", "data._target_=lab.data", "split.val=0", "trainer.epochs=4"]


@pytest.mark.parametrize("alphas", [(0.8, 0), (0, 1.0), (0.8, 1.0)])
def test_the_loss_is_that_of_soft_labels_in_the_proportions_of_the_pixels(alphas):
    labels = torch.arange(5)
    images = one_hot(labels).float()[..., None, None].expand(5, 5, 8, 6).contiguous()
    model = nn.Sequential(nn.Flatten(), nn.Linear(240, 5))
    task, shares = Classification(nn.CrossEntropyLoss(label_smoothing=0.1)), set()
    for step in range(20):
        batch, _ = mixed(((images, labels), 5), *alphas, LoadOptions(), step)
        inputs = batch.batch[0]
        expected = cross_entropy(model(inputs), inputs.mean((2, 3)), label_smoothing=0.1)
        torch.testing.assert_close(task.fit_batch(model, batch).loss, expected)
        shares.add(float(batch.share))
    assert len(shares) > 5 and images.unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("task", "soft"),
    [
        (Classification(nn.CrossEntropyLoss(torch.arange(1.0, 6)), mixup=1), False),
        (MultiLabel(mixup=1), True),
        (Regression(mixup=1), True),
    ],
)
def test_gradients_are_those_of_the_usual_mixup_loss(task, soft):
    model, targets = nn.Linear(5, 5), torch.eye(5) if soft else torch.arange(5)
    batch, _ = mixed(((torch.eye(5), targets), 5), task.mixup, 0, LoadOptions(), 0)
    output, share = model(inputs := batch.batch[0]), inputs[0, 0]
    own, other = (task.loss(output, each) for each in (targets, targets.roll(1, 0)))
    losses = task.fit_batch(model, batch).loss, share * own + (1 - share) * other
    torch.testing.assert_close(*(torch.autograd.grad(each, model.weight) for each in losses))


def test_what_cannot_be_mixed_stops():
    part = ((torch.eye(2), torch.arange(2)), 2)
    with pytest.raises(DataError, match="batch_size must be above 1"):
        mixed(part, 1, 0, LoadOptions(batch_size=1), 0)
    with pytest.raises(DataError, match="own step must call"):
        _, _ = mixed(part, 1, 0, LoadOptions(), 0)[0]


def test_cutmix_pastes_masks():
    masks = torch.arange(4)[:, None, None].expand(4, 9, 9).contiguous()
    batch, _ = mixed(((masks[:, None].float(), masks), 4), 0, 50.0, LoadOptions(), 0)
    assert torch.equal(batch.batch[0][:, 0], batch.batch[1]) and batch.share == 1
    assert not torch.equal(batch.batch[1], masks)


def test_ids_are_not_mixed():
    data = TensorDataset(torch.arange(8), torch.arange(8) % 2)
    with pytest.raises(DataError, match="one float input"):
        runner.Trainer(nn.Embedding(8, 2), task=Classification(mixup=0.2)).fit(data, epochs=1)


@pytest.mark.slow
def test_decay_and_unfreezing_equal_a_plain_loop_and_resume(project):
    project.write("lab.py", LAB)
    words = [*WORDS, "optimizer.lr=0.01", "optimizer.layer_decay=0.5", "freeze=[body,fixed]"]
    words += ["unfreeze_at=2", "loader.shuffle=false"]
    words += ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.9"]
    runner.train([*words, "run.dir=whole"], quiet=True)
    runner.train([*words, "run.dir=parts", "trainer.epochs=1"], quiet=True)
    for epochs in (2, 3, 4):
        runner.resume("parts", [f"trainer.epochs={epochs}"], quiet=True)
    assert project.weights("parts") == project.weights("whole")

    exec(LAB, lab := {})
    torch.manual_seed(0)
    model, (x, y) = lab["Net"](), lab["data"]()["train"].tensors
    rates = {model.head: 0.01, model.body[3]: 0.005, model.body[:2]: 0.0025}
    optimizer = torch.optim.AdamW([{"params": m.parameters(), "lr": r} for m, r in rates.items()])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for epoch in range(4):
        model.body.requires_grad_(epoch >= 2).train(epoch >= 2)
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()
    trained = runner.load("whole", weights="last").model.state_dict()
    del (
        trained["body.0.bias"],
        (expected := model.state_dict())["body.0.bias"],
    )  # Its gradient is 0.
    del trained["body.1.running_mean"], expected["body.1.running_mean"]
    torch.testing.assert_close(trained, expected)


def test_settings_without_an_effect_stop_the_run(project):
    project.write("lab.py", LAB)
    cycle = ["scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "scheduler.max_lr=0.1"]
    for words in (["unfreeze_at=1"], ["optimizer.layer_decay=0.5", *cycle]):
        with pytest.raises(CheckError, match="has no effect"):
            runner.train([*WORDS, *words], quiet=True)


def test_a_transformers_layers_are_its_stem_blocks_and_head():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.norm = nn.Linear(4, 2), nn.LayerNorm(4)
            block = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
            self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(2))
            self.places, self.tokens = nn.Parameter(torch.ones(3, 4)), nn.Embedding(9, 4)

        def forward(self, ids):
            x = self.tokens(ids).to(self.head.weight.dtype) + self.places
            return self.head(self.norm(self.blocks[1](self.blocks[0](x)))[:, 0])

    ids = layer_ids(Model(), Classification(), (torch.ones(1, 3).long(), torch.ones(1).long()))
    found = {(name[:8] if "blocks" in name else name.split(".")[0], n) for name, n in ids.items()}
    expected = {"tokens": 0, "places": 0, "blocks.0": 1, "blocks.1": 2, "norm": 2, "head": 3}
    assert found == set(expected.items())
