"""Small models and data, put together from the oddities of real ones. A seed draws one case."""

import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

WIDTH, CLASSES, POSITIONS, BATCH, VOID = 8, 3, 5, 8, 255
Pair = namedtuple("Pair", "left right")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.two.weight = self.one.weight

    def forward(self, x):
        return self.two(self.one(x).tanh())


class Strided(nn.Module):
    """One weight has gaps in memory, and the other is transposed."""

    def __init__(self):
        super().__init__()
        self.down = nn.Parameter((torch.randn(WIDTH, WIDTH) / 3).T[:4])
        self.up = nn.Parameter((torch.randn(4, WIDTH) / 3).T)

    def forward(self, x):
        return x @ self.down.T @ self.up.T


class Views(nn.Module):
    """Two weights in one buffer."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = map(nn.Parameter, torch.rand(2 * WIDTH).split(WIDTH))

    def forward(self, x):
        return x * self.scale + self.shift


class SparseBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", (torch.eye(WIDTH) + torch.eye(WIDTH).roll(1, 0)).to_sparse())

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return torch.sparse.mm(self.links, x.float().T).T


class SparseGradient(nn.Embedding):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, sparse=True)

    def forward(self, x):
        return x + super().forward(torch.full((len(x),), 2, device=x.device))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x.float()) * self.filter)


class ExtraState(nn.Module):
    centre = None

    def get_extra_state(self):
        return {"centre": self.centre}

    def set_extra_state(self, state):
        self.centre = state["centre"]

    def forward(self, x):
        if self.training and self.centre is None:
            self.centre = x.detach().float().mean(0).tolist()
        return x - torch.tensor(self.centre or 0.0, device=x.device)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sizes", torch.zeros(1))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.sizes = torch.empty_like(state[f"{prefix}sizes"])
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        if self.training:
            self.sizes = torch.cat([self.sizes, self.sizes.new_tensor([len(x) / 100])])
        return x + self.sizes.sum() / 10


class Convolution(nn.Module):
    """Channels-last would break a `flatten` that is `view`."""

    def __init__(self, flatten=torch.Tensor.reshape):
        super().__init__()
        self.layers, self.flatten = (
            nn.Sequential(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 2, 3, 1, 1)),
            flatten,
        )

    def forward(self, x):
        return self.flatten(self.layers(x.reshape(-1, 2, 2, 2)), len(x), -1)


class Spare(nn.Module):
    """A weight with no axes, an empty one, and one that gets a gradient only in short batches."""

    def __init__(self):
        super().__init__()
        self.gain, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0))
        self.rare = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x * self.gain + (self.rare if self.training and len(x) < BATCH else 0)


class Double(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)

    def forward(self, x):
        return super().forward(x.double()).float()


LAYERS = {
    "tied": Tied,
    "strided": Strided,
    "views": Views,
    "sparse buffer": SparseBuffer,
    "sparse gradient": SparseGradient,
    "complex": Complex,
    "extra state": ExtraState,
    "growing buffer": Growing,
    "convolution": Convolution,
    "convolution and view": lambda: Convolution(torch.Tensor.view),
    "spare weights": Spare,
    "float64": Double,
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "frozen": lambda: nn.BatchNorm1d(WIDTH).requires_grad_(False).eval(),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "dropout": lambda: nn.Dropout(0.2),
}
LABELS = {  # The output's shape for one row, and the overrides.
    "classes": ((CLASSES,), []),
    "classes first": ((CLASSES, POSITIONS), []),
    "classes last": ((POSITIONS, CLASSES), []),
    "void": ((CLASSES, POSITIONS), [f"task.ignore_index={VOID}"]),
    "one logit": ((), ["task=binary"]),
    "one logit a position": ((POSITIONS,), ["task=binary"]),
    "numbers": ((2,), ["task=regression"]),
}
OPTIMIZERS = {
    "SGD": {"lr": 0.05},
    "SGD momentum": {"lr": 0.02, "momentum": 0.9, "nesterov": True},
    "SGD dampened": {"lr": 0.05, "momentum": 0.9, "dampening": 0.5},
    "Adam": {"lr": 0.01, "eps": 1e-3, "amsgrad": True},
    "AdamW": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.003, "eps": 1e-2},
    "NAdam": {"lr": 0.01, "eps": 1e-3},
}
SAMPLES = ("pair", "dict", "tuple of inputs", "namedtuple", "two inputs", "weighted")
LOADERS = (
    "tensors",
    "rows",
    "getitems",
    "stream",
    "drop last",
    "stateful",
    "counting",
    "shrinking",
)
LOADERS += ("batches", "shuffled", "generator")


@dataclass
class Case:
    layers: list
    labels: str
    sample: str
    loader: str
    optimizer: str
    precision: str
    accumulate: int
    clip_norm: float | None
    decay: float | None
    """Of the learning rate, in each step."""
    ema: float | None
    stop: int
    steps: int = 9

    @property
    def is_random(self):
        """Then only runner's own runs can be compared, as it seeds each batch."""
        return "dropout" in self.layers or self.loader in ("shuffled", "generator")


def draw(seed):
    chance = random.Random(seed)
    case = Case(
        layers=chance.sample(sorted(LAYERS), chance.randint(1, 3)),
        labels=chance.choice(sorted(LABELS)),
        sample=chance.choice(SAMPLES),
        loader=chance.choice(LOADERS),
        optimizer=chance.choice(sorted(OPTIMIZERS)),
        precision=chance.choice(["fp32"] * 4 + ["bf16", "fp16"]),
        accumulate=chance.choice([1, 1, 2, 3]),
        clip_norm=chance.choice([None, None, 0.3]),
        decay=chance.choice([None, 0.9]),
        ema=chance.choice([None, None, 0.8]),
        stop=chance.randint(1, 8),
    )
    # What torch itself can't do.
    if "sparse gradient" in case.layers:
        case.optimizer, case.clip_norm = "SGD", None
    if "complex" in case.layers and case.precision == "fp16":
        case.precision = "bf16"
    if case.sample == "weighted" and LABELS[case.labels][0] not in ((), (CLASSES,)):
        case.sample = "pair"
    return case


class Net(nn.Module):
    def __init__(self, case_seed):
        super().__init__()
        case = draw(case_seed)
        self.shape = LABELS[case.labels][0]
        with torch.random.fork_rng():
            torch.manual_seed(case_seed)
            self.first = nn.Linear(WIDTH, WIDTH)
            self.odd = nn.Sequential(*(LAYERS[name]() for name in case.layers))
            self.head = nn.Linear(WIDTH, int(np.prod(self.shape)))

    def forward(self, left, right=None):
        x = left if right is None else torch.cat([left, right], 1)
        return self.head(self.odd(self.first(x)).tanh()).reshape(len(x), *self.shape)


def tensors(case, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, WIDTH, generator=generator)
    ids = torch.randint(CLASSES, (rows, POSITIONS), generator=generator)
    y = {
        "classes": x[:, :CLASSES].argmax(1),
        "void": ids.masked_fill(x[:, :POSITIONS] > 0.7, VOID),
        "one logit": (x[:, 0] > 0).long(),
        "one logit a position": (x[:, :POSITIONS] > 0).long(),
        "numbers": x[:, :2] * 2,
    }.get(case.labels, ids)
    return x, y, torch.rand(rows, generator=generator) + 0.5


def as_sample(kind, x, y, weight):
    left, right = x.split(WIDTH // 2, -1)
    return {
        "pair": (x, y),
        "dict": {"left": left, "right": right, "label": y},
        "tuple of inputs": ((left, right), y),
        "namedtuple": (Pair(left, right), y),
        "two inputs": (left, right, y),
        "weighted": (x, y, weight),
    }[kind]


def parts(kind, batch):
    """(inputs, target, weights or None)"""
    if kind == "dict":
        return (batch["left"], batch["right"]), batch["label"], None
    if kind == "two inputs":
        return batch[:2], batch[2], None
    inputs = (batch[0],) if isinstance(batch[0], torch.Tensor) else batch[0]
    return inputs, batch[1], batch[2] if kind == "weighted" else None


class Rows(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Together(Rows):
    """Fetching a batch at once gives other rows than fetching them one by one."""

    def __getitems__(self, indices):
        return [self.samples[-1 - index] for index in indices]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Counting:
    """A batch sampler that counts its epochs in a plain attribute."""

    def __init__(self, rows):
        self.rows, self.epochs = rows, 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.epochs += 1
        order = np.random.default_rng(self.epochs).permutation(self.rows)
        return iter([part.tolist() for part in np.split(order, [5, 16, 23])])


class Stateful(Counting):
    def __init__(self, rows):
        self.rows, self._chance = rows, np.random.default_rng(0)

    def __iter__(self):
        for size in (5, 11, 7, 9):
            yield self._chance.choice(self.rows, size, replace=False).tolist()

    def state_dict(self):
        return self._chance.bit_generator.state

    def load_state_dict(self, state):
        self._chance.bit_generator.state = state


class Shrinking(Counting):
    def set_epoch(self, epoch):
        self.epochs = epoch

    def __len__(self):
        return max(2, 4 - self.epochs)

    def __iter__(self):
        return iter([list(range(start, start + 7)) for start in range(0, 7 * len(self), 7)])


def data(case_seed):
    case = draw(case_seed)
    (x, y, weight), held_out = tensors(case, 35, 1), tensors(case, 13, 2)
    samples = [as_sample(case.sample, *row) for row in zip(x, y, weight, strict=True)]
    whole = as_sample(case.sample, x, y, weight)
    is_flat = case.sample in ("pair", "two inputs", "weighted")
    rows = TensorDataset(*whole) if is_flat and case.loader != "rows" else Rows(samples)
    train = {
        "getitems": lambda: DataLoader(Together(samples), BATCH),
        "stream": lambda: DataLoader(Stream(samples), BATCH),
        "drop last": lambda: DataLoader(rows, BATCH, drop_last=True),
        "stateful": lambda: DataLoader(rows, batch_sampler=Stateful(35)),
        "counting": lambda: DataLoader(rows, batch_sampler=Counting(35)),
        "shrinking": lambda: DataLoader(rows, batch_sampler=Shrinking(35)),
        "batches": lambda: Batches(default_collate(samples[n : n + 9]) for n in range(0, 35, 9)),
        "shuffled": lambda: DataLoader(rows, BATCH, shuffle=True),
        "generator": lambda: DataLoader(rows, BATCH, True, generator=torch.Generator()),
    }.get(case.loader, lambda: DataLoader(rows, BATCH))()
    val = [as_sample(case.sample, *row) for row in zip(*held_out, strict=True)]
    return {"train": train, "val": DataLoader(Rows(val), BATCH)}


class Batches:
    def __init__(self, batches):
        self._batches = list(batches)

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        return iter(self._batches)
