import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Points(lightning.LightningDataModule):
    def setup(self, stage):
        x = torch.randint(-8, 9, (60, 3)) / 8
        self.parts = [TensorDataset(part, part.argmax(1)) for part in x.split(48)]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3)), 0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        self.seen += 1
        return nn.functional.cross_entropy(self(batch[0]), batch[1]) * (1 + self.seen / 64)

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]
