"""Trains a LightningModule on the stand-in device. Prints where its hooks found their tensors."""

import json
import sys

import lightning.pytorch as pl
import stand_in
import torch
from torch.utils.data import DataLoader, TensorDataset

import runner

found = {}


class Points(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(40, 4000)), 8)

    val_dataloader = train_dataloader

    def on_before_batch_transfer(self, batch, dataloader_idx):
        found.setdefault("before", set()).add(batch[0].device.type)
        return batch


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4000, 1)

    def training_step(self, batch):
        found.setdefault("step", set()).add(batch[0].device.type)
        loss = self.net(batch[0]).square().mean()
        self.log_dict({"loss": loss, "number": 0.5, "host": torch.ones(())}, on_epoch=True)
        return loss

    validation_step = training_step

    def on_train_batch_end(self, outputs, batch, index):
        logged = self.trainer.callback_metrics.values()
        found.setdefault("logged", set()).update(each.device.type for each in logged)
        if self.global_step == 2:
            stand_in.waits.clear()
        elif self.global_step == 4:
            found.setdefault("waits", set()).update(stand_in.waits)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-5)


class Manual(Module):
    """Clips gradients that are still scaled for fp16."""

    automatic_optimization = False

    def training_step(self, batch):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


if __name__ == "__main__":
    stand_in.install(sys.argv[1])
    words = ["model._target_=__main__.Module", "data._target_=__main__.Points", "trainer.epochs=2"]
    runner.train([*words, f"trainer.device={stand_in.NAME}", "run.dir=run"], quiet=True)
    runner.resume("run", ["trainer.epochs=3"], quiet=True)
    runner.evaluate("run", [f"trainer.device={stand_in.NAME}"], quiet=True)
    manual = ["model._target_=__main__.Manual", "trainer.precision=fp16", *words[1:]]
    runner.train([*manual, f"trainer.device={stand_in.NAME}"], quiet=True)
    print(json.dumps({name: sorted(places) for name, places in found.items()}))
