"""Checkpoints: a safetensors file whose header has the state's JSON, a checksum and a version."""

import hashlib
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.errors import RunnerWarning, UserError
from runner.store.files import FORMAT, NewerFormatError, check_format
from runner.store.run_folder import remove
from runner.store.snapshot import Snapshot
from runner.store.weights import read_tensors, write_tensors

_NAME = re.compile(r"step-(\d+)\.safetensors")


class DamagedError(Exception):
    pass


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def saved_steps(folder: Path) -> list[int]:
    found = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)


def checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(folder: Path, step: int, snapshot: Snapshot, keep: int | None = None) -> None:
    tree = json.dumps(snapshot.tree, separators=(",", ":"))
    header = {"format": str(FORMAT), "state": tree, "sha256": checksum(tree, snapshot.tensors)}
    write_tensors(path_for(folder, step), snapshot.tensors, header)
    # Only now that the new one is safe. Any later ones were found damaged, and don't count.
    older = [saved for saved in saved_steps(folder) if saved <= step]
    for old in older[:-keep] if keep else ():
        remove(path_for(folder, old))
        remove(path_for(folder, old).with_suffix(".shards"))


def read(path: Path) -> Snapshot:
    try:
        with safe_open(path, "pt") as file:
            check_format(file.metadata()["format"], path)
        tensors, header = read_tensors(path)
        if checksum(header["state"], tensors) != header["sha256"]:
            raise DamagedError("its checksum doesn't match")
        return Snapshot(json.loads(header["state"]), tensors)
    except NewerFormatError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        raise DamagedError("it is cut off or unreadable") from None


def read_latest(folder: Path) -> dict[str, Any] | None:
    """The state in the newest checkpoint that is whole, or None if none was ever written."""
    steps = saved_steps(folder)
    for step in reversed(steps):
        path = path_for(folder, step)
        try:
            return read(path).state()
        except DamagedError as error:
            then = " Going back to the one before it." if step != steps[0] else ""
            message = f"The checkpoint {path.name} is damaged: {error}.{then}"
            warnings.warn(message, RunnerWarning, stacklevel=1)
    if steps:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one from a backup, "
            "or delete that folder to start the run over."
        )
    return None
