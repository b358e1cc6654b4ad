"""The models and data that every contender trains."""

import gzip
import random
import sys
from dataclasses import dataclass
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
    arrays: str | None = None
    """The workload whose arrays a Dataset serves, row by row. None for tensors as they are."""


WORKLOADS = {
    "digits": Workload("Digits, MLP 64-64-10, batch 32", 32, 20),
    "fashion_mlp": Workload("Fashion-MNIST, MLP 784-256-128-10, batch 64", 64, 2),
    "fashion_cnn": Workload("Fashion-MNIST, convolutions of 16 and 32, batch 64", 64, 1),
    "own": Workload("The digits MLP, on a Dataset that only indexes", 32, 10, "digits"),
    "augmented": Workload(
        "The Fashion MLP, on a Dataset that shifts, flips and erases", 64, 1, "fashion_mlp"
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
    served = WORKLOADS[name].arrays
    with np.load(f"{served or name}.npz") as arrays:
        x, y, x_val, y_val = map(torch.from_numpy, arrays.values())
    if not served:
        return {"train": TensorDataset(x, y), "val": TensorDataset(x_val, y_val)}
    return {"train": Rows(x, y, name == "augmented"), "val": Rows(x_val, y_val, False)}


def model(name: str) -> nn.Module:
    name = WORKLOADS[name].arrays or name
    if name == "digits":
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if name == "fashion_mlp":
        first = [nn.Linear(784, 256), nn.ReLU()]
        return nn.Sequential(*first, nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def write_arrays(folder: Path, fashion: Path) -> None:
    """One .npz file for each workload, with a fifth of the rows for validation."""
    from runner.data.bundled import digit_images

    def idx(name: str, header: int) -> np.ndarray:
        if not (fashion / name).exists():
            sys.exit(f"No {fashion / name}. Install dataset-fashion-mnist, or give --fashion DIR.")
        return np.frombuffer(gzip.decompress((fashion / name).read_bytes()), "uint8", offset=header)

    digits, digit_labels = digit_images()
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
