"""`data=arrays`: a .npz file, or a folder of memory-mapped .npy files."""

import hashlib
from pathlib import Path

import numpy as np

from runner.common import arguments, findings
from runner.common.types import Data
from runner.data import inherited
from runner.data.arrays.files import Array, ArrayFiles, blocks
from runner.data.arrays.preprocessing import ArrayPreprocessing
from runner.data.arrays.scaling import Scaling
from runner.data.arrays.targets import form_of, known_kinds
from runner.data.leaks import as_scores, unlikeness
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.data.targets import Targets
from runner.errors import warn

DTYPES = ("auto", "float32", "float64", "int64", "uint8")
SCALES = ("auto", "true", "false", "inputs", "targets")
_EXACT_OFFSET = 1000
"""Up to this many deviations from 0, float32 rounds by less than 1e-4 of a deviation."""


def load_arrays(
    path: str | Path,
    *,
    task: Targets | str = Targets.CLASS,
    dtype: str = "auto",
    scale: bool | str = "auto",
    split: SplitOptions | None = None,
) -> Splits:
    """Arrays as splits. Class ids are kept, and text labels become ids in sorted order.

    `path` holds `x`, `y` and perhaps `weights`, and the same with `_val` and `_test`. `scale=auto`
    leaves a task of one's own alone, and images or sequences that are scaled already.
    """
    dtype = arguments.one_of("data.dtype", dtype, DTYPES)
    scale = arguments.one_of("data.scale", scale, SCALES)
    task = arguments.one_of("data.task", task, known_kinds())
    form = form_of(task)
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
        dtype = "int64" if form.shares_ids_with_inputs else "float32"
    shape = x.values.shape[1:] or (1,)
    preprocessing = ArrayPreprocessing(shape, dtype, task, outputs, classes)
    encoded = {name: preprocessing.encode(part) for name, part in parts.items()}
    x, y = encoded["train"][:2]
    rows = SplitPlan.of(split).split(
        len(x.values),
        np.asarray(y.values) if classes and y.values.ndim == 1 else None,
        has_val="val" in parts,
        has_test="test" in parts,
        inputs=[x.values],
    )

    if dtype.startswith("float") and len(rows) > 1:
        _check_row_numbers(x, y)
    is_quantity = dtype.startswith("float") and x.values.dtype.kind != "b"
    old, train = inherited.preprocessing(ArrayPreprocessing), rows["train"]
    if is_quantity and not form.shares_ids_with_inputs:
        fits_old = old is not None and old.input_shape == preprocessing.input_shape
        if old and fits_old and (scale == "auto" or (old.scaling and scale in ("true", "inputs"))):
            preprocessing.scaling, preprocessing.measured = old.scaling, old.measured
        # A task of one's own may generate inputs, or use their units in its loss.
        elif scale != "auto" or task != Targets.UNCHANGED:
            preprocessing.scaling, preprocessing.measured = _fit_scaling("inputs", x, train, scale)
    target_scaling = (
        _fit_scaling("targets", y, train, scale)[0] if task == Targets.NUMBERS else None
    )
    if target_scaling:
        offsets = np.abs(target_scaling.mean) / target_scaling.std
        preprocessing.wide_targets = bool(offsets.max() > _EXACT_OFFSET)

    data: dict[str, Data] = {n: preprocessing.from_encoded(each) for n, each in encoded.items()}
    data |= data["train"].subsets(rows)
    return Splits(
        **data,
        outputs=outputs,
        classes=classes,
        target_mean=target_scaling.mean if target_scaling else None,
        target_std=target_scaling.std if target_scaling else None,
        preprocessing=preprocessing.with_source_files(files.files.values() or [files.path]),
        fingerprint=_fingerprint(parts),
        vouched=list(rows),
    )


def _check_row_numbers(x: Array, y: Array) -> None:
    """Fail if a column counts the rows, and the rows' order gives the target away."""
    if x.values.ndim != 2 or x.values.shape[1] < 2 or len(x.values) < 100 or y.values.ndim > 2:
        return
    if len(counters := np.flatnonzero((np.diff(x.values[:100], axis=0) == 1).all(0))) != 1:
        return
    rows = np.arange(len(y.values))[:: 1 + len(y.values) // 2000]
    places = np.arange(len(rows))
    near, far = (np.stack([places, np.roll(places, by)]) for by in (1, len(rows) // 3))
    if np.median(unlikeness(as_scores(np.asarray(y.values[rows])), near, far)) < 0.75:
        findings.fail(
            "row_number",
            f"Column {counters[0]} of {x.where} counts the rows, whose order tells of the target. "
            f"Save np.delete(x, {counters[0]}, axis=1).",
        )


def _fit_scaling(
    role: str, array: Array, rows: np.ndarray, scale: str
) -> tuple[Scaling | None, Scaling | None]:
    """The scaling to apply to the `inputs` or `targets`, or else one that proved needless."""
    if scale not in ("auto", "true", role):
        return None, None
    scaling = Scaling.fit(array.values, rows, channels=role == "inputs")
    is_flat = array.values.ndim <= 2
    if scale == "auto" and not is_flat and scaling.is_slight:
        return None, scaling
    how = "by column" if is_flat else "by channel" if len(scaling.std) > 1 else "as a whole"
    may_be_ids = role == "inputs" and array.values.dtype.kind in "iu" and array.values.itemsize > 1
    findings.decide(
        f"The {role} are scaled {how} (data.scale)."
        + (" If they are ids, set data.dtype=int64." if may_be_ids else "")
    )
    return scaling, None


def _fingerprint(parts: dict[str, dict[str, Array]]) -> str:
    """A digest of the values, so that compression and the file format play no part."""
    digest = hashlib.sha256()
    for name, part in parts.items():
        for role, array in part.items():
            digest.update(f"{name} {role} {array.values.dtype.str} {array.values.shape}".encode())
            for _, block in blocks(array.values):
                digest.update(np.ascontiguousarray(block).view(np.uint8).data)
    return digest.hexdigest()
