"""The models and data that every contender trains."""

import gzip
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset


@dataclass(frozen=True)
class Workload:
    title: str
    batch_size: int
    epochs: int
    """Timed, after one more to warm up."""
    arrays: str
    model: Callable[[], nn.Module]
    by_row: bool = False
    """Whether a Dataset serves the arrays row by row."""
    needs_gpu: bool = False


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def _vgg() -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in pairwise((1, 64, 128, 256, 512)):
        for width in (a, b):
            layers += [nn.Conv2d(width, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


class _Transformer(nn.Module):
    """Reads an image as 49 patches."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(16, 384), nn.Linear(384, 10)
        self.positions = nn.Parameter(0.02 * torch.randn(49, 384))
        layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.reshape(-1, 7, 4, 7, 4).transpose(2, 3).reshape(-1, 49, 16)
        return self.head(self.layers(self.embed(patches) + self.positions).mean(1))


_DIGITS = ("digits", partial(_mlp, 64, 64, 10))
_FASHION = ("fashion_mlp", partial(_mlp, 784, 256, 128, 10))
WORKLOADS = {
    "digits": Workload("Digits, MLP 64-64-10, batch 32", 32, 20, *_DIGITS),
    "tiny": Workload("The digits MLP, in four steps", 1024, 2, *_DIGITS),
    "fashion_mlp": Workload("Fashion-MNIST, MLP 784-256-128-10, batch 64", 64, 2, *_FASHION),
    "fashion_cnn": Workload(
        "Fashion-MNIST, convolutions of 16 and 32, batch 64", 64, 1, "fashion_cnn", _small_cnn
    ),
    "own": Workload("The digits MLP, on a Dataset that only indexes", 32, 10, *_DIGITS, True),
    "augmented": Workload(
        "The Fashion MLP, on a Dataset that shifts, flips and erases", 64, 1, *_FASHION, True
    ),
    "vgg": Workload(
        "Fashion-MNIST, 8 convolutions of 64 to 512 with batch norm, batch 256",
        *(256, 3, "fashion_cnn", _vgg),
        needs_gpu=True,
    ),
    "transformer": Workload(
        "Fashion-MNIST, a transformer of 6 layers and width 384, batch 256",
        *(256, 1, "fashion_cnn", _Transformer),
        needs_gpu=True,
    ),
}
_FASHION_ROWS = 16_000


class Rows(Dataset[tuple[Tensor, Tensor]]):
    """A user's own data set. Its augmentation draws from torch, NumPy and Python, as theirs do."""

    def __init__(self, x: Tensor, y: Tensor, augment: bool) -> None:
        self.x, self.y, self.augment = x, y, augment

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not self.augment:
            return self.x[index], self.y[index]
        top, left = torch.randint(5, (2,)).tolist()
        image = nn.functional.pad(self.x[index].view(28, 28), (2, 2, 2, 2))
        image = image[top : top + 28, left : left + 28]
        image = image.flip(1) if random.random() < 0.5 else image.clone()
        top, left = np.random.randint(20, size=2)
        image[top : top + 8, left : left + 8] = 0
        return image.reshape(-1), self.y[index]


def datasets(name: str) -> dict[str, Dataset[tuple[Tensor, ...]]]:
    with np.load(f"{WORKLOADS[name].arrays}.npz") as arrays:
        x, y, x_val, y_val = map(torch.from_numpy, arrays.values())
    if not WORKLOADS[name].by_row:
        return {"train": TensorDataset(x, y), "val": TensorDataset(x_val, y_val)}
    return {"train": Rows(x, y, name == "augmented"), "val": Rows(x_val, y_val, False)}


def model(name: str) -> nn.Module:
    return WORKLOADS[name].model()


def write_arrays(folder: Path, fashion: Path | None) -> None:
    """One .npz file for each workload, with a fifth of the rows for validation.

    Without `fashion`, random images stand in for those, as a step takes as long on any.
    """
    from runner.data.bundled import digit_images

    def idx(name: str, header: int) -> np.ndarray:
        if not (fashion / name).exists():
            sys.exit(f"No {fashion / name}. Install dataset-fashion-mnist, or give --fashion DIR.")
        return np.frombuffer(gzip.decompress((fashion / name).read_bytes()), "uint8", offset=header)

    digits, digit_labels = digit_images()
    if fashion is None:
        draws = np.random.default_rng(0)
        images = draws.random((_FASHION_ROWS, 1, 28, 28), "float32")
        labels = draws.integers(10, size=_FASHION_ROWS)
    else:
        images = idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)[:_FASHION_ROWS] / 255
        labels = idx("train-labels-idx1-ubyte.gz", 8)[:_FASHION_ROWS]
    sets = {
        "digits": (digits.reshape(-1, 64) / 16, digit_labels),
        "fashion_mlp": (images.reshape(-1, 784), labels),
        "fashion_cnn": (images, labels),
    }
    for name, (x, y) in sets.items():
        x, y, cut = x.astype("float32"), y.astype("int64"), len(x) // 5
        np.savez(folder / f"{name}.npz", x=x[cut:], y=y[cut:], x_val=x[:cut], y_val=y[:cut])
