"""Checkpoints: a safetensors file whose header has the state's JSON, a checksum and a version."""

import json
import re
import warnings
from pathlib import Path

from safetensors import SafetensorError

from runner.common.files.atomic import NewerFormatError, check_format
from runner.common.types import StateDict
from runner.errors import RunnerWarning, StoreError, UserError
from runner.store import shards
from runner.store.owned_folder import remove
from runner.store.shards import EmptyShard, Gather
from runner.store.snapshot import Snapshot
from runner.store.weights import checksum, read_header, read_tensors, write_tensors

FORMAT = 2
"""Format 1 had one optimizer, without a name. `engine.state.upgraded` reads that too."""
_NAME = re.compile(r"step-(\d+)\.safetensors")


class DamagedError(Exception):
    pass


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def saved_steps(folder: Path) -> list[int]:
    found = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)


def write_shards(folder: Path, step: int, snapshot: Snapshot, rank: int, gather: Gather) -> None:
    """Move the sharded tensors to disk. All processes call this, and then the first `write`."""
    cut = {name: tensor for name, tensor in snapshot.tensors.items() if hasattr(tensor, "to_local")}
    index = shards.write(path_for(folder, step).with_suffix(".shards"), cut, rank, gather)
    snapshot.shard_index = json.dumps(index)
    snapshot.tensors = {name: t for name, t in snapshot.tensors.items() if name not in cut}


def write(folder: Path, step: int, snapshot: Snapshot, keep: int | None = None) -> None:
    tree = json.dumps(snapshot.tree, separators=(",", ":"))
    index = snapshot.shard_index
    header = {"format": str(FORMAT), "state": tree} | ({"shards": index} if index else {})
    header["sha256"] = checksum(tree + index, snapshot.tensors)
    write_tensors(path_for(folder, step), snapshot.tensors, header)
    # Only now that the new one is safe. Any later ones were found damaged, and don't count.
    older = [saved for saved in saved_steps(folder) if saved <= step]
    for old in older[:-keep] if keep else ():
        remove(path_for(folder, old))
    for cut in folder.glob("step-*.shards"):  # Also those of a save that was cut short.
        if not cut.with_suffix(".safetensors").exists():
            remove(cut)


def read(path: Path, empty_shard: EmptyShard | None = None, check_shards: bool = True) -> Snapshot:
    """Sharded tensors come whole, unless `empty_shard` makes others to read them into."""
    try:
        path.open("rb").close()
    except FileNotFoundError:
        raise DamagedError("it is missing") from None
    except OSError as error:  # No reason to go back to an older one, or to delete it.
        raise StoreError(f"Can't read {path}: {error.strerror}.") from None
    try:
        check_format(read_header(path)["format"], path, FORMAT)
        tensors, header = read_tensors(path)
        if checksum(header["state"] + header.get("shards", ""), tensors) != header["sha256"]:
            raise DamagedError("its checksum doesn't match")
        if "shards" in header:
            folder, index = path.with_suffix(".shards"), json.loads(header["shards"])
            if check_shards and not shards.are_whole(folder, index):
                raise DamagedError(f"a file in {folder.name} is missing or changed")
            tensors |= shards.read(folder, index, empty_shard)
        return Snapshot(json.loads(header["state"]), tensors)
    except NewerFormatError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        raise DamagedError("it is cut off or unreadable") from None


def read_latest(folder: Path, empty_shard: EmptyShard | None = None) -> StateDict | None:
    """The state in the newest checkpoint that is whole, or None if none was ever written."""
    steps = saved_steps(folder)
    for step in reversed(steps):
        path = path_for(folder, step)
        try:
            return read(path, empty_shard).state()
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
