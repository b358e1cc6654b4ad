"""A LightningModule that runs out of memory, against the same one with room."""

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import MulticlassAccuracy

import runner
from runner.common.failures import summarise
from runner.tasks import LightningTask

pytestmark = pytest.mark.needs("lightning")
DRAWS = torch.Generator().manual_seed(0)
X = torch.randn(60, 4, dtype=torch.float64, generator=DRAWS)
BATCHES = list(zip(X.split(22), torch.randint(3, (60,), generator=DRAWS).split(22), strict=True))


def no_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


class Module(pl.LightningModule):
    def __init__(self, fits=99, where="forward", reduction="mean", also=None):
        super().__init__()
        torch.manual_seed(0)
        self.fits, self.where, self.reduction = fits, where, reduction
        self.net, self.also = torch.nn.Linear(4, 3).double(), also
        self.accuracy, self.held_out = (MulticlassAccuracy(3, average="micro") for _ in range(2))
        self.means, self.most = torch.nn.ModuleList([MeanMetric(), MeanMetric()]), MaxMetric()
        self.backward_passes, self.losses = 0, []

    def step(self, x, y, metric):
        output = self.net(x)
        if len(x) > self.fits and self.where == "backward" and self.training:
            output.register_hook(no_memory)
        elif len(x) > self.fits and self.where != "late":
            no_memory()
        metric(output, y)
        self.log(
            "loss", loss := F.cross_entropy(output, y, reduction=self.reduction), on_epoch=True
        )
        self.log("accuracy", metric, on_epoch=True)
        self.means[self.training](loss)
        self.log("by_batch", self.means[self.training], on_epoch=True)
        self.log("fixed", loss, on_step=False, on_epoch=True, batch_size=22)
        self.log("largest", output.max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("rows", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        if len(x) > self.fits and self.where == "late":
            no_memory()
        return loss

    def training_step(self, batch):
        return self.step(*batch, self.accuracy)

    def validation_step(self, batch, index):
        loss = self.step(*batch, self.held_out)
        self.log("index", float(index))
        if self.also:
            self.also(self, loss, batch[0])

    def on_after_backward(self):
        self.backward_passes += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def train(module, **settings):
    trainer = runner.Trainer(module, task=LightningTask(), device="cpu", **settings)
    return trainer.fit(BATCHES, BATCHES, epochs=2), module.state_dict(), module.backward_passes


@pytest.mark.parametrize(
    ("where", "accumulate"), [("forward", 1), ("backward", 1), ("backward", 2)]
)
def test_weights_logs_and_metrics_are_those_of_whole_batches(where, accumulate):
    split, whole = (train(Module(fits, where), accumulate=accumulate) for fits in (5, 99))
    assert {"train/loss_step", "train/accuracy_epoch", "val/accuracy", "val/rows"} < whole[0].keys()
    assert split[0] == pytest.approx(whole[0], rel=1e-6)
    torch.testing.assert_close(split[1:], whole[1:], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reduction": "sum"}, "training: the loss differs"),
        ({"also": lambda m, _, x: m.log("spread", x.std())}, "evaluation: 'spread' differs"),
        ({"also": lambda m, loss, _: m.log("all", loss, reduce_fx="sum")}, "'all' differs"),
        ({"also": lambda m, loss, _: m.log("top", loss, reduce_fx="max")}, "'top' differs"),
        ({"also": lambda m, loss, _: m.most(loss)}, "model.most differs"),
        ({"also": lambda m, loss, _: m.losses.append(loss)}, "model.losses differs"),
        ({"where": "late"}, "after the step had logged values"),
    ],
)
def test_a_module_that_cannot_be_split_stops(options, cause):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(Module(5, **options))
    assert cause in summarise(caught.value)


def test_a_hook_for_whole_batches_gets_no_pass():
    class Reading(pl.Callback):
        def on_validation_batch_end(self, *_):
            pass

    module = Module(5)
    module.configure_callbacks = Reading
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(module)
    assert "Reading.on_validation_batch_end is for whole batches" in summarise(caught.value)
