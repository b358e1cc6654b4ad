"""LightningModules and a data module, written as for Lightning's own Trainer."""

from functools import partial

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import runner


class Points(pl.LightningDataModule):
    """An epoch is 5 batches, of which the last is short."""

    def __init__(self, batch_size=8, shuffle=False, val_sets=1):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.x = torch.randn(80, 4, generator=torch.Generator().manual_seed(1))
        self.y = self.x[:, :3].argmax(1)

    def loader(self, start, end, shuffle=False):
        rows = TensorDataset(self.x[start:end], self.y[start:end])
        return DataLoader(rows, self.hparams.batch_size, shuffle)

    def train_dataloader(self):
        return self.loader(0, 37, self.hparams.shuffle)

    def val_dataloader(self):
        return [self.loader(37, 54), self.loader(54, 65)][: self.hparams.val_sets]

    def test_dataloader(self):
        return self.loader(65, 80)


class Steps:
    def __init__(self, form="plain", lr=0.1, dropout=0.0, optimizer=SGD):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_acc = self.train_acc.clone()
        self.best = torchmetrics.MaxMetric()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(output := self(batch[0]), batch[1])
        self.train_acc(output, batch[1])
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("train_size", output.abs().mean(), on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = functional.cross_entropy(output := self(batch[0]), batch[1])
        if dataloader_idx == 0:
            self.val_acc.update(output, batch[1])
            self.log("val_acc", self.val_acc, add_dataloader_idx=False)
        self.log_dict({"val_loss": loss, "val_size": output.abs().mean()})
        self.log("val_top", output.max(), reduce_fx="max")
        self.log("val_rows", float(len(output)), reduce_fx=torch.sum)

    def on_validation_epoch_end(self):
        self.best(self.val_acc.compute())
        self.log("val_best", self.best.compute())

    def test_step(self, batch):
        self.log("test_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        form = self.hparams.form
        if form == "lbfgs":
            return torch.optim.LBFGS(self.parameters(), max_iter=2)
        one = self.hparams.optimizer(self.parameters(), lr=self.hparams.lr)
        if form == "epoch":
            return [one], [lr_scheduler.StepLR(one, 1, 0.5)]
        if form == "cycle":
            steps = self.trainer.estimated_stepping_batches
            cycle = lr_scheduler.OneCycleLR(one, 0.5, total_steps=steps)
            return {"optimizer": one, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
        if form == "seldom":
            decay = partial(lr_scheduler.ExponentialLR, one)
            return [one], [
                {"scheduler": decay(0.9), "interval": "step", "frequency": 2},
                {"scheduler": decay(0.5), "frequency": 2},
            ]
        if form.startswith(("val_", "train_")):
            plateau = lr_scheduler.ReduceLROnPlateau(one, factor=0.5, patience=0, threshold=0.5)
            return {"optimizer": one, "lr_scheduler": plateau, "monitor": form}
        return one


class Classifier(Steps, pl.LightningModule): ...


class Older(Steps, pytorch_lightning.LightningModule): ...


class Hooked(Classifier):
    """Each hook moves the weights in a way that depends on all the calls so far."""

    seen = 0

    def note(self, number):
        self.seen = (self.seen * 31 + number + 7 * self.current_epoch + self.global_step) % 1009
        self.net[0].bias.data += self.seen * 1e-5

    def on_train_epoch_start(self):
        self.note(1)

    def on_train_batch_start(self, batch, batch_idx):
        self.note(2 + batch_idx)

    def on_before_zero_grad(self, optimizer):
        self.note(3)

    def on_after_backward(self):
        self.net[0].weight.grad *= 0.5

    def on_before_optimizer_step(self, optimizer):
        self.note(4)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, (self.trainer.global_step + 1) / 4)
        optimizer.step(closure=optimizer_closure)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(5 + int(100 * outputs["loss"]) + self.trainer.is_last_batch)

    def on_validation_epoch_start(self):
        self.note(6)

    def on_validation_end(self):
        self.note(7)

    def on_train_epoch_end(self):
        self.note(8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1), batch[1]


class GAN(pl.LightningModule):
    def __init__(self, noise=0.0):
        super().__init__()
        self.automatic_optimization, self.noise = False, noise
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        real = batch[0]
        z = real.sin() + self.noise * torch.randn_like(real)
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_generator)
        self.manual_backward(g_loss := functional.softplus(-self.critic(self.generator(z))).mean())
        if batch_idx % 2:  # Its gradients add up over two batches.
            for_generator.step()
            for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        for_critic.zero_grad()
        gap = self.critic(self.generator(z).detach()) - self.critic(real)
        self.manual_backward(functional.softplus(gap).mean())
        self.clip_gradients(for_critic, 0.05, "norm")
        for_critic.step()
        self.log("g_loss", g_loss)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        both = [Adam(each.parameters(), 0.01) for each in (self.generator, self.critic)]
        return both, [lr_scheduler.StepLR(both[1], 1, 0.5)]


class Interrupt(runner.Hook):
    def __init__(self, at):
        self.at = at

    def on_step_start(self, trainer):
        if trainer.counter.step == self.at and not (flag := trainer.run.folder / "hit").exists():
            flag.touch()
            raise OSError("interrupted")


CALLS = []
HOOKS = [
    name
    for name in vars(pl.Callback)
    if name.startswith(("on_", "setup", "teardown")) and "checkpoint" not in name
]


def traced(kind, names, label):
    """A subclass that notes each call, with what the trainer says at that moment."""

    def noting(name):
        def method(self, *args, **named):
            trainer = args[0] if isinstance(self, pl.Callback) else self.trainer
            stage = named.get("stage") and f"{named['stage']}".rpartition(".")[2].lower()[:3]
            position = (trainer.current_epoch, trainer.global_step) if label != "data" else ()
            numbers = [each for each in args if type(each) is int]
            CALLS.append((label, name, stage, *position, *numbers))
            return getattr(kind, name)(self, *args, **named)

        return method

    return type(label, (kind,), {name: noting(name) for name in names if hasattr(kind, name)})


Tracer = traced(pl.Callback, HOOKS, "callback")
TracedStop = traced(pl.callbacks.EarlyStopping, HOOKS, "stop")
TracedData = traced(Points, ["setup", "teardown"], "data")
ItsOwn = traced(pl.Callback, HOOKS, "its own")


class Traced(traced(Classifier, HOOKS, "module")):
    def configure_callbacks(self):
        return ItsOwn()


class Normed(Classifier):
    def __init__(self, form="plain", lr=0.1):
        super().__init__(form, lr)
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = SGD(trained, self.hparams.lr, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8)]


class OwnSWA(pl.callbacks.StochasticWeightAveraging): ...


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, train_bn=False)


class Swap(pl.Callback):
    """Validates with other weights, as a hand-written EMA does."""

    def on_validation_start(self, trainer, module):
        module.net[0].weight.data *= 2

    def on_validation_end(self, trainer, module):
        module.net[0].weight.data /= 2


class Average(pl.Callback):
    """A hand-written EMA, which is swapped in for validation and for the test."""

    def on_fit_start(self, trainer, module):
        self.kept = getattr(self, "kept", module.net[0].weight.detach().clone())

    def on_train_batch_end(self, trainer, module, *_):
        self.kept.lerp_(module.net[0].weight.detach(), 0.3)

    def swap(self, trainer, module):
        self.kept, module.net[0].weight.data = module.net[0].weight.data, self.kept

    on_validation_start = on_validation_end = on_test_start = on_test_end = swap

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"].clone()


class ForTest(Average):
    on_validation_start = on_validation_end = lambda *_: None


class Flip(pl.Callback):
    """Changes what is scored and predicted, and has no state."""

    def setup(self, trainer, module, stage):
        module.register_buffer("added", torch.ones(()))

    def on_test_batch_start(self, trainer, module, batch, *_):
        batch[0].neg_()

    def on_predict_batch_end(self, trainer, module, outputs, *_):
        outputs.zero_()


class Nudge(pytorch_lightning.Callback):
    """One count is in its state dict, and one is not."""

    def on_train_start(self, trainer, module):
        self.saved = self.unsaved = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.saved, self.unsaved = self.saved + 1, self.unsaved + batch_idx
        module.net[0].bias.data += 1e-3 * (self.saved + self.unsaved)
        self.log("nudges", float(self.saved), on_step=False, on_epoch=True)
        trainer.should_stop = self.saved >= 12

    def state_dict(self):
        return {"saved": self.saved}

    def load_state_dict(self, state):
        self.saved = state["saved"]


class Pairs(Points):
    """Two loaders, of 5 batches and of 2."""

    def __init__(self, mode="list", shuffle=False):
        super().__init__(shuffle=shuffle)
        self.mode = mode

    def train_dataloader(self):
        both = [super().train_dataloader(), self.loader(20, 36, self.hparams.shuffle)]
        if self.hparams.shuffle:
            both[1] = DataLoader(both[1].dataset, 8, True, generator=torch.Generator())
        return both if self.mode == "list" else CombinedLoader(both, self.mode)

    def val_dataloader(self):
        return CombinedLoader([self.loader(37, 54), self.loader(54, 65)], "min_size")


class Paired(Classifier):
    def training_step(self, batch):
        return sum(functional.cross_entropy(self(x), y) for x, y in filter(None, batch))

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch[0][0]))


class Scaled(Points):
    """Its test stage switches the training set's scaling off, as some do with augmentation."""

    def setup(self, stage):
        if stage == "fit":
            super().setup(stage)
        self.scale = {"fit": 2, "test": 1}[stage]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.scale, batch[1]


class Needy(Classifier):
    def __init__(self, datamodule):
        super().__init__()
        self.source = datamodule

    def setup(self, stage):
        assert self.trainer.datamodule is self.source

    def test_step(self, batch):
        self.log("test_loss", float(self.source.scale * self.trainer.num_test_batches[0]))

    def predict_step(self, batch, batch_idx):
        x, y = batch
        return {"label": self(x).argmax(1), "true": y, "name": [f"r{n}" for n in range(len(x))]}


class Banked(Classifier):
    """Like a nearest-neighbour probe, it has no loss for its first validation set."""

    def validation_step(self, batch, batch_idx, dataloader_idx):
        return torch.tensor(3.0) if dataloader_idx else None

    on_validation_epoch_end = None


class Bare(Classifier):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch).softmax(1), self(batch)[:, 0].squeeze()


class Showy(Classifier):
    def on_validation_epoch_end(self):
        import wandb

        writer, picture = self.logger.experiment, torch.zeros(3, 4, 6)
        picture[0] = 1
        if isinstance(self.logger, pl.loggers.TensorBoardLogger):
            writer.add_image("red", picture.permute(1, 2, 0), self.global_step, dataformats="HWC")
        writer.add_scalars("both", {"a": 1.5}, self.global_step)
        writer.add_text("note", f"epoch {self.current_epoch}", self.global_step)
        writer.log({"size": torch.tensor(2.5), "shot": [wandb.Image(picture * 255, caption="x")]})
        self.loggers[0].log_image(key="pair", images=[picture, picture], caption=["a", "b"])
        self.logger.log_text(key="said", columns=["in", "out"], data=[["a", "b"]])

    def on_test_end(self):
        self.logger.log_metrics({"at_last": 7})
