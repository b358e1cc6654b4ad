"""Watching a generator: an example of a hook that publishes pictures and records values."""

from typing import cast

import numpy as np
import torch

from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, Schedule, Stage
from runner.engine.trainer import Trainer
from runner.tasks.inspection import validation_model

_JUDGED = 1000
_MOST_REAL = 5000


class Samples(Hook):
    """Publishes `samples`, always from the same noise, and has a classifier judge 1,000 of them.

    The classifier is a logistic regression on the real pictures and their labels. It gives
    `samples/confidence`, its mean probability for the class that it picks; `samples/classes`, how
    many classes get at least a quarter of an equal share; and `samples/score`, the Inception
    score's formula, which rewards both.

    Args:
        count: How many samples the picture has.
        seed: The noise's seed.
    """

    schedule = Schedule(5, "epoch")
    stage = Stage.EVALUATE  # The monitor can then follow the recorded values.
    due_at_end = True
    main_process_only = True
    shares_steps = True

    def __init__(self, count: int = 64, seed: int = 0) -> None:
        self.count, self.seed = count, seed

    def on_train_start(self, trainer: Trainer) -> None:
        from sklearn.linear_model import LogisticRegression

        batches, rows = [], 0
        for batch, size in trainer.train_data.micro_batches(0):
            batches.append(batch[:2])
            if (rows := rows + size) >= _MOST_REAL:
                break
        real, labels = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
        self._range = real.min().item(), real.max().item()
        self._judge = LogisticRegression(max_iter=1000).fit(real.flatten(1).double(), labels)
        if trainer.counter.step == 0:
            trainer.publish("real", {"kind": "image", "image": real[: self.count]})

    def on_due(self, trainer: Trainer) -> None:
        model = validation_model(trainer.task, trainer.model)
        # Use a separate RNG, so that sampling doesn't consume training's random numbers.
        source = torch.Generator().manual_seed(self.seed)
        noise = torch.randn(max(self.count, _JUDGED), cast(int, model.latent), generator=source)
        with evaluating(model):
            fake = model(noise.to(trainer.device)).clamp(*self._range).cpu()
        picture = {"kind": "image", "image": fake[: self.count], "range": self._range}
        trainer.publish("samples", picture | {"caption": f"epoch {trainer.counter.epoch}"})
        trainer.record(_quality(self._judge.predict_proba(fake.flatten(1).nan_to_num().double())))


def _quality(probabilities: np.ndarray) -> dict[str, float]:
    rows, classes = probabilities.shape
    picked = np.bincount(probabilities.argmax(1), minlength=classes)
    logs = np.log(probabilities.clip(1e-30)) - np.log(probabilities.mean(0).clip(1e-30))
    return {
        "samples/score": np.exp((probabilities * logs).sum(1).mean()),
        "samples/confidence": probabilities.max(1).mean(),
        "samples/classes": (picked >= rows / classes / 4).sum(),
    }
