"""The small data sets that come with scikit-learn.

The files are read directly, as importing scikit-learn takes longer than training on them.
"""

import gzip
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from runner.common.types import Data
from runner.data import inherited
from runner.data.array_data import ArrayData
from runner.data.arrays.preprocessing import ArrayPreprocessing
from runner.data.preprocessing import Inputs
from runner.data.splits import Origins, SplitOptions, SplitPlan, Splits
from runner.data.targets import Targets
from runner.errors import DataError


@dataclass
class ScaledArrays(ArrayPreprocessing):
    """Inputs become (x - mean) / std. New arrays are given in the data's own units."""

    kind = "scaled_arrays"

    mean: float | list[float] = 0.0
    std: float | list[float] = 1.0

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        mean, std = (torch.tensor(values).to(x.device) for values in (self.mean, self.std))
        return (x.float() - mean) / std

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        for batch in super().inputs(path, batch_size):
            yield Inputs(self.apply(batch.values), batch.keys)

    def labelled(self, path: Path) -> ArrayData:
        data = super().labelled(path)
        data.transform = self.apply
        return data


def _read(name: str, delimiter: str | None = None, skiprows: int = 0) -> np.ndarray:
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise DataError("This data comes with scikit-learn. Install it: pip install scikit-learn")
    path = Path(package.origin).parent / "datasets" / "data" / name
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return np.loadtxt(file, delimiter=delimiter, skiprows=skiprows)


def digit_images() -> tuple[np.ndarray, np.ndarray]:
    """Images (N, 1, 8, 8) with values from 0 to 16, and their digits."""
    table = _read("digits.csv.gz", delimiter=",")
    return table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int64)


def digits(split: SplitOptions | None = None) -> Splits:
    """1,797 handwritten digits of 8x8 pixels. `split` is the config's section, here and below."""
    return _scaled(*digit_images(), split, [str(digit) for digit in range(10)])


def breast_cancer(split: SplitOptions | None = None) -> Splits:
    """569 tumours with 30 measurements, each malignant or benign."""
    table = _read("breast_cancer.csv", delimiter=",", skiprows=1)
    return _scaled(table[:, :-1], table[:, -1].astype(np.int64), split, ["malignant", "benign"])


def diabetes(split: SplitOptions | None = None) -> Splits:
    """442 patients with 10 measurements, and how far the disease progressed in a year."""
    progression = _read("diabetes_target.csv.gz").astype(np.float32).reshape(-1, 1)
    return _scaled(_read("diabetes_data_raw.csv.gz"), progression, split, None)


def _scaled(
    x: np.ndarray, y: np.ndarray, split: SplitOptions | None, classes: list[str] | None
) -> Splits:
    parts = SplitPlan.of(split).split(len(x), y if classes else None, inputs=[x])
    task, outputs = (Targets.CLASS, len(classes)) if classes else (Targets.NUMBERS, y.shape[1])
    axis = 0 if x.ndim == 2 else None  # Columns are scaled one by one, and an image as a whole.
    mean, std = x[parts["train"]].mean(axis), x[parts["train"]].std(axis)
    scaling = ScaledArrays(x.shape[1:], "float32", task, outputs)
    scaling.mean, scaling.std = mean.tolist(), np.where(std > 0, std, 1.0).tolist()
    if (old := inherited.preprocessing(ScaledArrays)) and old.input_shape == scaling.input_shape:
        scaling.mean, scaling.std = old.mean, old.std
    inputs, targets = scaling.apply(torch.from_numpy(x)), torch.from_numpy(y)
    sets: dict[str, Data] = {name: ArrayData((inputs[i], targets[i])) for name, i in parts.items()}
    splits = Splits(
        **sets,
        outputs=outputs,
        classes=classes,
        preprocessing=scaling,
        val_origins=Origins("row", parts.get("val", [])),
        vouched=list(parts),
        positive_chosen=True,
    )
    if classes is None:
        known = y[parts["train"]].astype(np.float64)
        splits.target_mean, splits.target_std = known.mean(0).tolist(), known.std(0).tolist()
    return splits
