"""Checkpoints: a safetensors file whose header has the state's JSON, a checksum and a version.

Sharded tensors lie in a folder beside it, with one file from each process. Those files have the
layout of torch.distributed.checkpoint, whose own writer would hold two more copies in memory.
The folder counts only once the checkpoint's own file, with its index, exists.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

import torch
from safetensors import SafetensorError
from torch import Tensor

from runner.common.files.atomic import PARTIAL, sync, writing
from runner.common.files.json_files import NewerFormatError, check_format
from runner.common.types import StateDict
from runner.errors import StoreError, UserError, warn
from runner.store.bucket import fetch_tensors
from runner.store.run_folder import remove
from runner.store.snapshot import Snapshot, is_shard
from runner.store.weights import checksum, opened, read_header, read_tensors, write_tensors

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Gather = Callable[[tuple[str, str]], list[tuple[str, str]]]
EmptyShard = Callable[[list[int], torch.dtype, int | None], Tensor]
_OFFSETS_KEY = "DCP_SHARDING_INFO"
FORMAT = 2
"""Format 1 had one optimizer, without a name. `migrations.upgraded_checkpoint` reads that too."""
_NAME = re.compile(r"step-(\d+)\.safetensors")


class DamagedError(Exception):
    """A checkpoint can't be used. The message says why, as the end of a sentence."""


class ShardIndex(TypedDict):
    files: dict[str, str]
    """Each file's checksum."""
    tensors: dict[str, tuple[list[int], str, int | None]]
    """Each tensor's shape, its type, and the dimension along which it is cut."""


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def saved_steps(folder: Path) -> list[int]:
    found = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)


def write_shards(folder: Path, step: int, snapshot: Snapshot, rank: int, gather: Gather) -> None:
    """Move the sharded tensors to disk. All processes call this; then the first calls `write`."""
    cut = {name: tensor for name, tensor in snapshot.tensors.items() if is_shard(tensor)}
    shards = path_for(folder, step).with_suffix(".shards")
    partial = shards.with_name(f".{shards.name}{PARTIAL}")
    own = partial / f"rank-{rank:05d}.safetensors"
    parts = {name: _own_part(tensor) for name, tensor in cut.items()}
    places = {name: {"saved_offsets": offsets} for name, (_, offsets) in parts.items()}
    header = {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS_KEY: json.dumps(places)}
    try:
        with writing(shards):
            partial.mkdir(parents=True, exist_ok=True)
            write_tensors(own, {name: t.contiguous() for name, (t, _) in parts.items()}, header)
            digest = _digest(own)
        files = dict(gather((own.name, digest)))
    except BaseException:
        remove(own)  # Removing the folder would fail the other ranks' writes, hiding the cause.
        with suppress(OSError):
            partial.rmdir()
        raise
    if rank == 0:
        with writing(shards):
            sync(partial)
            remove(shards)  # A damaged checkpoint of this step may have left shards.
            partial.replace(shards)
            sync(folder)
    described = {
        name: (list(t.shape), str(t.dtype).removeprefix("torch."), _cut_along(t))
        for name, t in cut.items()
    }
    snapshot.shard_index = json.dumps(ShardIndex(files=files, tensors=described))
    snapshot.tensors = {name: t for name, t in snapshot.tensors.items() if name not in cut}


def write(
    folder: Path, step: int, snapshot: Snapshot, keep: int | None = None, durable: bool = True
) -> None:
    tree = json.dumps(snapshot.tree, separators=(",", ":"))
    index = snapshot.shard_index
    header = {"format": str(FORMAT), "state": tree} | ({"shards": index} if index else {})
    header["sha256"] = checksum(tree + index, snapshot.tensors)
    write_tensors(path_for(folder, step), snapshot.tensors, header, durable)
    # Prune only now that the new checkpoint is safe. Those of later steps are damaged: skip them.
    older = [saved for saved in saved_steps(folder) if saved <= step]
    for old in older[:-keep] if keep else ():
        remove(path_for(folder, old))
    for cut in folder.glob("step-*.shards"):  # A save that was cut short leaves shards too.
        if not cut.with_suffix(".safetensors").exists():
            remove(cut)


def read(path: Path, empty_shard: EmptyShard | None = None, check_shards: bool = True) -> Snapshot:
    """Read and verify a checkpoint. Sharded tensors come whole, unless `empty_shard` is given."""
    try:
        path.open("rb").close()
    except FileNotFoundError:
        raise DamagedError("it is missing") from None
    except OSError as error:  # An I/O error is not damage, so don't fall back to an older one.
        raise StoreError(f"Can't read {path}: {error.strerror}.") from None
    try:
        check_format(read_header(path)["format"], path, FORMAT)
        tensors, header = read_tensors(path)
        if checksum(header["state"] + header.get("shards", ""), tensors) != header["sha256"]:
            raise DamagedError("its checksum doesn't match")
        if "shards" in header:
            folder, index = path.with_suffix(".shards"), json.loads(header["shards"])
            files = folder.glob("*.safetensors")
            if check_shards and {file.name: _digest(file) for file in files} != index["files"]:
                raise DamagedError(f"a file in {folder.name} is missing or changed")
            tensors |= _read_shard_files(folder, index, empty_shard)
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
            warn(f"The checkpoint {path.name} is damaged: {error}.{then}")
    if steps:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one from a backup, "
            "or delete that folder to start the run over."
        )
    return None


def _read_shard_files(
    folder: Path, index: ShardIndex, empty_shard: EmptyShard | None
) -> dict[str, Tensor]:
    """Whole tensors, or the shards that `empty_shard` makes, however many processes wrote them."""
    tensors = {}
    for name, (shape, kind, dim) in index["tensors"].items():
        dtype = getattr(torch, kind)
        tensors[name] = (
            empty_shard(shape, dtype, dim) if empty_shard else torch.empty(shape, dtype=dtype)
        )
    for file in index["files"]:
        with opened(folder / Path(file).name, "pread") as stored:
            for name, place in json.loads(stored.metadata()[_OFFSETS_KEY]).items():
                own, own_offsets = _own_part(tensors[name])
                offsets, shape = place["saved_offsets"], stored.get_slice(name).get_shape()
                there = _overlap(offsets, shape, own_offsets, own.shape)
                if (here := own[_overlap(own_offsets, own.shape, offsets, shape)]).numel():
                    here.copy_(stored.get_tensor(name)[there])
    return tensors


def _overlap(
    offsets: Sequence[int], shape: Sequence[int], others: Sequence[int], other_shape: Sequence[int]
) -> tuple[slice, ...]:
    """The indices of one part of a tensor that another part has too."""
    return tuple(
        slice(max(0, other - start), max(0, min(size, other + other_size - start)))
        for start, size, other, other_size in zip(offsets, shape, others, other_shape, strict=True)
    )


def _own_part(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """This process's part of a tensor, and its offsets. Shards are cut as by `torch.chunk`."""
    offsets = [0] * tensor.dim()
    if not is_shard(tensor):
        return tensor, offsets
    shard = cast("DTensor", tensor)
    if (dim := _cut_along(shard)) is not None:
        mesh, length = shard.device_mesh, shard.shape[dim]
        offsets[dim] = min(length, mesh.get_local_rank() * -(-length // mesh.size()))
    return shard.to_local(), offsets


def _cut_along(tensor: Tensor) -> int | None:
    return getattr(cast("DTensor", tensor).placements[0], "dim", None)


def _digest(path: Path) -> str:
    with fetch_tensors(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
