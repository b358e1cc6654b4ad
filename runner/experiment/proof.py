"""A dry run's proof of a resume: new objects take step 2 again, from step 1's checkpoint."""

import math

import numpy as np
from torch import Tensor

from runner.common import findings
from runner.common.tensors.digests import checksum_of
from runner.common.trees import KeyPath, dotted, leaves
from runner.common.types import StateDict
from runner.common.words import first_few
from runner.store import checkpoints
from runner.store.run_folder import RunFolder, remove

_ROUNDING = 1e-3
"""How far a GPU's nondeterministic kernels may move the loss. Only that is compared there."""


def rewind(folder: RunFolder) -> StateDict | None:
    """Take step 2's checkpoint out of the folder. None if the run has no such step to repeat."""
    if checkpoints.saved_steps(folder.checkpoints) != [1, 2]:
        return None
    unbroken = checkpoints.read_latest(folder.checkpoints)
    remove(checkpoints.path_for(folder.checkpoints, 2))
    return unbroken


def compare(unbroken: StateDict, folder: RunFolder, is_exact: bool) -> bool:
    """Fail, naming what differs, unless the resumed run has come to the same state."""
    one, other = _values(unbroken), _values(checkpoints.read_latest(folder.checkpoints) or {})
    differing = [key for key in one | other if _summary(one.get(key)) != _summary(other.get(key))]
    # Plain numbers may be timers, so alone they prove nothing.
    tensors = {key for key, value in one.items() if isinstance(value, Tensor) and value.numel() > 1}
    trained = [key for key in differing if key in tensors] if is_exact else []
    losses = [float(str(each.get(("metrics", "train/loss"), 0))) for each in (one, other)]
    has_loss = math.isclose(*losses, rel_tol=0 if is_exact else _ROUNDING)
    if trained or not has_loss:
        names = [] if has_loss else ["train/loss ({:.9g} against {:.9g})".format(*losses)]
        names += (_shown(key) for key in differing if key[0] == "held")
        findings.fail(
            "inexact_resume",
            "A resumed run would not go on as the unbroken one does. After step 2, these differ: "
            f"{first_few(dict.fromkeys([*names, *map(_shown, trained)]))}. Look for state that "
            "the model, task and hooks don't hold, such as a global variable, or for draws that "
            "the seed doesn't fix. Make such state an attribute.",
        )
    return has_loss and not trained


def _values(state: StateDict) -> dict[KeyPath, object]:
    parts = {part: state[part] for part in ("model", "task", "step", "held_arrays", "metrics")}
    return dict(leaves(parts | {"held": state["processes"][0]["held"]["objects"]}, in_lists=True))


def _summary(value: object) -> object:
    return checksum_of(value) if isinstance(value, Tensor | np.ndarray) else repr(value)


def _shown(key: KeyPath) -> str:
    """A checkpoint's key as the user knows it, such as `model.head.weight`."""
    if key[0] not in ("held", "held_arrays"):
        return dotted(key[:3] if key[0] == "step" else key).removeprefix("step.")
    name = str(key[1]).partition("@")[0]
    return f"{name}.{key[3]}" if key[2:3] == ("attributes",) else name
