"""`data=arrays`: a .npz file, or a folder of memory-mapped .npy files."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.data.arrays.files import Array, ArrayFiles, blocks
from runner.data.arrays.preprocessing import ArrayPreprocessing
from runner.data.arrays.targets import fit_targets
from runner.data.splits import SPLITS, SplitPlan, Splits
from runner.errors import ConfigError, RunnerWarning, did_you_mean

DTYPES = ("auto", "float32", "float64", "int64", "uint8")
TASKS = ("classification", "regression", "multilabel", "language", "other")


def load_arrays(
    path: str | Path,
    *,
    task: str = "classification",
    dtype: str = "auto",
    split: Mapping[str, Any] | None = None,
) -> Splits:
    """No value is scaled or relabelled. Text labels alone become ids, in sorted order."""
    for key, value, options in (("dtype", dtype, DTYPES), ("task", task, TASKS)):
        if value not in options:
            raise ConfigError(f"data.{key} can't be '{value}'. {did_you_mean(str(value), options)}")
    files = ArrayFiles(Path(str(path)).expanduser())
    parts, unused = {"train": files.split("train")}, list(files.unknown)
    for name in SPLITS[1:]:
        if name == "test" and files.roles.get(name, {}).keys() == {"x"}:
            unused.append(files.roles[name]["x"])  # Unlabelled, as competitions give it.
        elif name in files.roles:
            parts[name] = files.split(name)
    if unused:
        _warn(f"These arrays in {files.path} are not used: {', '.join(unused[:10])}.")

    x = parts["train"]["x"]
    roles = ("y", "x") if task == "language" else ("y",)  # Inputs are in the vocabulary too.
    outputs, classes = fit_targets(task, [part[role] for role in roles for part in parts.values()])
    preprocessing = ArrayPreprocessing(
        x.values.shape[1:] or (1,),
        _fitting_dtype(x, task) if dtype == "auto" else dtype,
        task,
        outputs,
        classes,
    )
    data = {name: preprocessing.dataset(part) for name, part in parts.items()}
    whole = data["train"]
    stratify = task == "classification" and whole.fields[1].ndim == 1
    labels = np.asarray(whole.fields[1]) if stratify else None
    plan = SplitPlan(**(split or {}))
    dealt = plan.split(len(whole), labels, has_val="val" in data, has_test="test" in data)
    data |= {name: whole.subset(torch.from_numpy(rows)) for name, rows in dealt.items()}
    return Splits(
        data["train"],
        data.get("val"),
        data.get("test"),
        outputs=outputs,
        classes=classes,
        preprocessing=preprocessing,
        fingerprint=_fingerprint(parts),
    )


def _fitting_dtype(x: Array, task: str) -> str:
    if task == "language":
        return "int64"
    if x.values.dtype.kind in "iu" and x.values.itemsize >= 4:
        _warn(
            f"{x.where} holds integers, which the model gets as float32. For an embedding's ids, "
            "set data.dtype=int64. Set data.dtype=float32 to confirm floats."
        )
    return "float32"


def _fingerprint(parts: dict[str, dict[str, Array]]) -> str:
    """Of the values, so that compression and the choice of .npz or .npy play no part."""
    digest = hashlib.sha256()
    for name, part in parts.items():
        for role, array in part.items():
            digest.update(f"{name} {role} {array.values.dtype.str} {array.values.shape}".encode())
            for _, block in blocks(array.values):
                digest.update(np.ascontiguousarray(block).view(np.uint8).data)
    return digest.hexdigest()


def _warn(message: str) -> None:
    warnings.warn(message, RunnerWarning, stacklevel=3)
