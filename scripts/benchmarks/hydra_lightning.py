"""The job of a plain `runner train`, in Hydra and Lightning as their documentation sets them up.

Lightning's defaults validate and save a checkpoint after every epoch, and log every 50 steps.
"""

from dataclasses import dataclass, field

import hydra
import lightning
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Optimizer:
    lr: float = 1e-3


@dataclass
class Config:
    seed: int = 0
    epochs: int = 20
    batch_size: int = 32
    optimizer: Optimizer = field(default_factory=Optimizer)


class Digits(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor], _index: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], _index: int) -> None:
        scores, labels = self.net(batch[0]), batch[1]
        self.log("val/loss", nn.functional.cross_entropy(scores, labels))
        self.log("val/accuracy", (scores.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


ConfigStore.instance().store("config", Config)


@hydra.main(config_name="config", version_base=None)
def main(config: Config) -> None:
    lightning.seed_everything(config.seed)
    x, y = load_digits(return_X_y=True)
    parts = train_test_split((x / 16).astype("float32"), y, test_size=0.2, stratify=y)
    x_train, x_val, y_train, y_val = map(torch.from_numpy, parts)
    train = DataLoader(TensorDataset(x_train, y_train), config.batch_size, shuffle=True)
    val = DataLoader(TensorDataset(x_val, y_val), config.batch_size)
    # Without the progress bar, which costs Lightning time and which runner doesn't draw in a pipe.
    logger = CSVLogger(HydraConfig.get().runtime.output_dir)
    trainer = lightning.Trainer(max_epochs=config.epochs, logger=logger, enable_progress_bar=False)
    trainer.fit(Digits(config.optimizer.lr), train, val)


if __name__ == "__main__":
    main()
