"""Ordinary PyTorch code that a trainer's shortcuts get wrong. Tests copy it into a project."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import runner

given = []


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(shape[0]))


def clouds(folder=None):
    given.append(folder)
    return {
        name: TensorDataset(x, x[:, :2].argmax(1))
        for name, x in (("train", normal(32, 4)), ("val", normal(12, 4)))
    }


def rooted(folder):
    return clouds(folder)


def brisk(params, lr=0.3):
    return torch.optim.SGD(params, lr)


def narrow():
    layer = nn.Linear(4, 2, dtype=torch.bfloat16)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return layer


def keep_history(optimizer, *_):
    given.append(
        [weight.detach().float().clone() for weight in optimizer.param_groups[0]["params"]]
    )


def tracks(length: int = 7, void: int | None = None):
    def part(x):
        labels = x.argmax(1)
        return TensorDataset(x, labels if void is None else labels.masked_fill(x[:, 0] > 1, void))

    return {"train": part(normal(32, 3, length)), "val": part(normal(12, 3, length))}


def tagger(outputs: int):
    return nn.Conv1d(3, outputs, 1)


def detections():
    """Lists of images and of annotations, in batches of 3 and 1."""
    rows = [(torch.ones(3, 2 + n), {"area": torch.tensor(10.0**n)}) for n in range(4)]
    loader = DataLoader(rows, 3, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    return {"train": loader, "val": loader}


class MeanArea(runner.Task):
    def fit_batch(self, model, batch):
        return torch.stack([each["area"] for each in batch[1]]).mean() + 0 * model.weight.sum()


def noise_tokens():
    ids = torch.randint(8, (400, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


class Bigram(nn.Embedding):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, input_ids):
        return super().forward(input_ids)


class Ramp(runner.tasks.Classification):
    calls = 0

    def fit_batch(self, model, batch):
        self.calls += 1
        result = super().fit_batch(model, batch)
        result.loss = result.loss * self.calls
        return result


class Jittered(Dataset):
    def __init__(self):
        self.chance = np.random.default_rng()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor(self.chance.normal(size=4)).float(), index % 2


class Halving:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4 >> self.epoch

    def __iter__(self):
        return iter([[2 * n, 2 * n + 1] for n in range(len(self))])


def curriculum():
    data = clouds()
    return data | {"train": DataLoader(data["train"], batch_sampler=Halving())}


class Windows:
    """Each item could be one sequence or a batch."""

    def __iter__(self):
        return iter(tracks()["train"][n][0].T.unbind(1)[:2] for n in range(32))


def windows():
    return {"train": Windows()}


def smoother():
    return nn.Linear(7, 7)
