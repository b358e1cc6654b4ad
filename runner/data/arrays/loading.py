"""`data=arrays`: a .npz file, or a folder of memory-mapped .npy files."""

import hashlib
from pathlib import Path

import numpy as np

from runner.common import checks
from runner.common.targets import Targets
from runner.common.types import Data
from runner.data.arrays.files import Array, ArrayFiles, blocks
from runner.data.arrays.preprocessing import ArrayPreprocessing
from runner.data.arrays.targets import FORMS
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.errors import warn

DTYPES = ("auto", "float32", "float64", "int64", "uint8")


def load_arrays(
    path: str | Path,
    *,
    task: Targets | str = Targets.CLASS,
    dtype: str = "auto",
    split: SplitOptions | None = None,
) -> Splits:
    """No value is scaled or relabelled. Text labels alone become ids, in sorted order.

    Args:
        path: Holds `x`, `y` and perhaps `weights`, and the same with `_val` and `_test`.
        task: The form of target that the task asks for.
        dtype: The type that the model gets. `auto` is int64 for tokens, and else float32.
        split: The config's `split` section.
    """
    dtype = checks.one_of("data.dtype", dtype, DTYPES)
    task = checks.one_of("data.task", task, FORMS)
    form = FORMS[task]
    files = ArrayFiles(Path(str(path)).expanduser())
    parts, unused = {"train": files.split("train")}, list(files.unknown)
    for name in SPLITS[1:]:
        if name == "test" and files.roles.get(name, {}).keys() == {"x"}:
            unused.append(files.roles[name]["x"])  # Unlabelled, as competitions give it.
        elif name in files.roles:
            parts[name] = files.split(name)
    if unused:
        warn(f"These arrays in {files.path} are not used: {', '.join(unused[:10])}.")

    x = parts["train"]["x"]
    roles = ("y", "x") if form.shares_ids_with_inputs else ("y",)
    outputs, classes = form.fit([part[role] for role in roles for part in parts.values()])
    if dtype == "auto":
        dtype = "int64" if form.shares_ids_with_inputs else _as_floats(x)
    shape = x.values.shape[1:] or (1,)
    preprocessing = ArrayPreprocessing(shape, dtype, task, outputs, classes)
    data: dict[str, Data] = {name: preprocessing.dataset(part) for name, part in parts.items()}
    whole = data["train"]
    labels = np.asarray(whole.fields[1]) if classes and whole.fields[1].ndim == 1 else None
    plan = SplitPlan.of(split)
    rows = plan.split(len(whole), labels, has_val="val" in data, has_test="test" in data)
    data |= whole.subsets(rows)
    return Splits(
        **data,
        outputs=outputs,
        classes=classes,
        preprocessing=preprocessing,
        fingerprint=_fingerprint(parts),
    )


def _as_floats(x: Array) -> str:
    if x.values.dtype.kind in "iu" and x.values.itemsize >= 4:
        warn(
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
