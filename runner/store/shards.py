"""A checkpoint's sharded tensors: a folder with one safetensors file from each process.

torch.distributed.checkpoint cuts and joins them, through its safetensors storage, as its default
one keeps a pickle. The folder counts only once the checkpoint's own file, with its index, exists.
"""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from runner.common.files import PARTIAL, sync, writing
from runner.store.owned_folder import remove
from runner.store.tensor_files import utf8_name

Gather = Callable[[tuple[str, str]], list[tuple[str, str]]]
EmptyShard = Callable[[list[int], torch.dtype, int | None], Tensor]


class Index(TypedDict):
    files: dict[str, str]
    """Each file's checksum."""
    tensors: dict[str, tuple[list[int], str, int | None]]
    """Each tensor's shape, its type, and the dimension along which it is cut."""


def write(folder: Path, tensors: dict[str, Tensor], rank: int, gather: Gather) -> Index:
    """Every process calls this. When it returns in the first, the folder is whole and in place."""
    partial = folder.with_name(f".{folder.name}{PARTIAL}")
    own = partial / f"rank-{rank:05d}.safetensors"
    scratch = own.with_suffix("")  # torch would give every process's file the same name.
    try:
        with writing(folder), _without_collectives():
            scratch.mkdir(parents=True, exist_ok=True)
            storage = dcp.HuggingFaceStorageWriter(str(scratch), save_distributed=True)
            storage.per_thread_copy_ahead = 0  # Or its thread opens a CUDA context on GPU 0.
            dcp.save(tensors, storage_writer=storage, no_dist=True)
            next(scratch.glob("*.safetensors")).replace(own)
            remove(scratch)
            sync(own)
            digest = _digest(own)
        files = dict(gather((own.name, digest)))
    except BaseException:
        remove(scratch)  # Only its own: the others' writes must not fail in turn, and hide why.
        remove(own)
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
    with _without_collectives(), utf8_name(folder) as name:
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(name), no_dist=True)
    return tensors


def _cut_along(tensor: Tensor) -> int | None:
    return getattr(cast(DTensor, tensor).placements[0], "dim", None)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _without_collectives() -> Iterator[None]:
    """Each process does its own part without collectives, and so gets its own error."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
