"""Finding damage in a run's larger files, such as safetensors. Nothing here imports torch."""

import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.common.files.addresses import is_placeholder
from runner.common.files.json_files import read_json
from runner.errors import RunnerError
from runner.store.metrics import copy_name

_LAST_OFFSET = re.compile(rb'"data_offsets":\[\d+,(\d+)\]\}\} *$')
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_BLOCK_BYTES = 2**22
WEIGHTS_CHECKSUM = "runner_sha256"
_TORCH_TYPES = {"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}
_LARGEST_CHECKED = 2**28
"""A larger file's checksum is checked only when the file is loaded."""


def damaged_files(run: Path, closely: bool) -> Iterator[str]:
    """A sentence for each damaged file. Without `closely`, only lengths are checked."""
    for folder in (f"{run}/weights", f"{run}/checkpoints"):
        with suppress(OSError):
            for name in sorted(os.listdir(folder)):  # noqa: PTH208
                is_here = not is_placeholder(f"{folder}/{name}")
                if name.endswith(".safetensors") and name[0] != "." and is_here:
                    yield from _tensor_file(f"{folder}/{name}", closely)
    if closely:
        yield from _data_files(run)


def lost_history(run: Path, expected: bool) -> Iterator[str]:
    """Notes on an idle run's metrics.jsonl. Rows are `expected` of a run that has trained."""
    path = f"{run}/metrics.jsonl"
    written = _size(f"{run}/{copy_name('metrics.jsonl')}")
    if not (written or expected):
        return
    if (size := _size(path)) is None:
        then = "the run's own copy of it is read" if written else "there are no curves"
        yield f"{path} is missing, so {then}."
    elif size < (written or 0):
        yield f"{path} is damaged or was edited: it is shorter than what the run wrote."


def damage_in(path: Path, largest_read: int) -> str | None:
    """A safetensors file's damage, if any. Over `largest_read` bytes, the checksum is skipped."""
    try:
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(length, size, _LARGEST_HEADER)))
            header = tensors.pop("__metadata__", {})
            ends = (tensor["data_offsets"][1] for tensor in tensors.values())
            if 8 + length + max(ends, default=0) != size:
                return "it is cut off or unreadable"
            if "shards" in header:
                names = json.loads(header["shards"])["files"]
                shards = (path.with_suffix(".shards") / Path(name).name for name in names)
                shards = (shard for shard in shards if not is_placeholder(shard))
                if bad := next((s for s in shards if not s.exists() or _is_cut_off(s)), None):
                    return f"{bad} is missing or cut off"
            expected = header.get("sha256") or header.get(WEIGHTS_CHECKSUM)
            are_known = all(tensor["dtype"] in _TORCH_TYPES for tensor in tensors.values())
            if not (expected and are_known and size <= largest_read):
                return None
            digest = hashlib.sha256(described_by(header).encode())
            for name, tensor in sorted(tensors.items()):
                kind, (start, end) = _TORCH_TYPES[tensor["dtype"]], tensor["data_offsets"]
                digest.update(f"{name} torch.{kind} {tuple(tensor['shape'])}".encode())
                file.seek(8 + length + start)
                for place in range(start, end, _BLOCK_BYTES):
                    digest.update(file.read(min(_BLOCK_BYTES, end - place)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "it is cut off or unreadable"
    return None if digest.hexdigest() == expected else "its checksum doesn't match"


def read_metadata(path: Path) -> dict[str, str] | None:
    """A safetensors file's metadata, or None if the file is absent or unreadable."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return dict(json.loads(file.read(min(length, _LARGEST_HEADER)))["__metadata__"])
    return None


def _is_cut_off(path: str | Path) -> bool:
    """Whether the file ends elsewhere than its header says. This reads only a few bytes."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(size - 8, _LARGEST_HEADER):
            return True
        file.seek(8 + max(0, length - 80))
        last = _LAST_OFFSET.search(file.read(min(length, 80)))
    return last is not None and 8 + length + int(last[1]) > size


def described_by(header: dict[str, str]) -> str:
    """The part of a header that the checksum covers, beside the tensors."""
    keys = ("state", "shards") if "state" in header else ("step", "runner_task", "runner_state")
    return "".join(header.get(key, "") for key in keys)


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116  A Path costs more than the call.
    except OSError:
        return None


def _tensor_file(path: str, closely: bool) -> Iterator[str]:
    try:
        if _is_cut_off(path):
            yield f"{path} is damaged: it is cut off or unreadable."
        elif closely and (problem := damage_in(Path(path), _LARGEST_CHECKED)):
            yield f"{path} is damaged: {problem}."
    except FileNotFoundError:
        pass  # The run has pruned the file meanwhile.
    except OSError as error:
        yield f"Can't read {path}: {error.strerror}."


def _data_files(run: Path) -> Iterator[str]:
    try:
        if (path := run / "preprocessing.json").exists():
            read_json(path)
    except RunnerError as error:
        yield " ".join(str(error).splitlines())
    if (path := run / "splits.npz").exists():
        with suppress(Exception), zipfile.ZipFile(path) as archive:  # Damage can raise any error.
            if archive.testzip() is None:
                return
        yield f"{path} is damaged: it is cut off or unreadable."
