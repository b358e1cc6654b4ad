"""A checkpoint's sharded tensors: a folder with one safetensors file from each process.

The files are those of torch.distributed.checkpoint's safetensors storage, whose own writer would
hold two more copies of them in memory. The folder counts only once the checkpoint's own file, with
its index, exists.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

import torch
from safetensors import safe_open
from torch import Tensor

from runner.common.files.atomic import PARTIAL, sync, writing
from runner.store.owned_folder import remove
from runner.store.tensor_files import utf8_name
from runner.store.weights import write_tensors

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Gather = Callable[[tuple[str, str]], list[tuple[str, str]]]
EmptyShard = Callable[[list[int], torch.dtype, int | None], Tensor]
_PLACES = "DCP_SHARDING_INFO"


class Index(TypedDict):
    files: dict[str, str]
    """Each file's checksum."""
    tensors: dict[str, tuple[list[int], str, int | None]]
    """Each tensor's shape, its type, and the dimension along which it is cut."""


def write(folder: Path, tensors: dict[str, Tensor], rank: int, gather: Gather) -> Index:
    """Every process calls this. When it returns in the first, the folder is whole and in place."""
    partial = folder.with_name(f".{folder.name}{PARTIAL}")
    own = partial / f"rank-{rank:05d}.safetensors"
    parts = {name: _own_part(tensor) for name, tensor in tensors.items()}
    places = {name: {"saved_offsets": offsets} for name, (_, offsets) in parts.items()}
    header = {"format": "pt", "DCP_VERSION": "1.0", _PLACES: json.dumps(places)}
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            write_tensors(
                own, {name: part.contiguous() for name, (part, _) in parts.items()}, header
            )
            digest = _digest(own)
        files = dict(gather((own.name, digest)))
    except BaseException:
        remove(own)  # Only its own: the others' writes must not fail in turn, and hide why.
        with suppress(OSError):
            partial.rmdir()
        raise
    if rank == 0:
        with writing(folder):
            sync(partial)
            remove(folder)  # From a damaged checkpoint of this step, if there at all.
            partial.replace(folder)
            sync(folder.parent)
    described = {
        name: (list(t.shape), str(t.dtype).removeprefix("torch."), _cut_along(t))
        for name, t in tensors.items()
    }
    return {"files": files, "tensors": described}


def are_whole(folder: Path, index: Index) -> bool:
    return {path.name: _digest(path) for path in folder.glob("*.safetensors")} == index["files"]


def read(folder: Path, index: Index, empty_shard: EmptyShard | None) -> dict[str, Tensor]:
    """Whole tensors, or the shards that `empty_shard` makes, however many processes wrote them."""
    tensors = {}
    for name, (shape, kind, dim) in index["tensors"].items():
        dtype = getattr(torch, kind)
        tensors[name] = (
            empty_shard(shape, dtype, dim) if empty_shard else torch.empty(shape, dtype=dtype)
        )
    for file in index["files"]:
        path = folder / Path(file).name
        with utf8_name(path) as known_as, safe_open(known_as, "pt", backend="pread") as stored:
            for name, place in json.loads(stored.metadata()[_PLACES]).items():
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
    """What this process holds of it, and where that begins. Shards are cut as by `torch.chunk`."""
    offsets = [0] * tensor.dim()
    if not hasattr(tensor, "to_local"):
        return tensor, offsets
    shard = cast("DTensor", tensor)
    if (dim := _cut_along(shard)) is not None:
        mesh, length = shard.device_mesh, shard.shape[dim]
        offsets[dim] = min(length, mesh.get_local_rank() * -(-length // mesh.size()))
    return shard.to_local(), offsets


def _cut_along(tensor: Tensor) -> int | None:
    return getattr(cast("DTensor", tensor).placements[0], "dim", None)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
