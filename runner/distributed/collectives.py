"""The calls that all of a run's processes make together."""

import json
import os
import re
import socket
import sys
import zlib
from collections import Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.common.files.locks import Claim
from runner.common.tensors.torch_compat import broadcast_all
from runner.common.types import Json
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, StoreError
from runner.store import snapshot
from runner.store.snapshot import Snapshot

T = TypeVar("T")
_MOST_VALUES = 6
_BROKEN_LINK = re.compile(r"gloo[/\\]transport|Connection (closed|reset) by peer")
_SAME_CALLS = (
    "A hook that calls trainer.evaluate, trainer.state_dict or trainer.ranks must do so in every "
    "process, and the data must be the same in each."
)


class OutOfStepError(ConfigError):
    """The processes made different calls, and would have waited for one another for ever."""


def is_broken_link(error: BaseException) -> bool:
    """Whether the error only says that another process is gone."""
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and bool(_BROKEN_LINK.search(str(error)))
    )


def start_group(store: dist.Store, rank: int, size: int) -> None:
    # NCCL connects only once a tensor on a GPU is sent, so a run on CPUs pays nothing for it.
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


class Channels:
    """Process groups on the CPU, so that decisions and Python values never wait for a device."""

    def __init__(self, local_rank: int) -> None:
        self.local_rank = local_rank
        self._groups: list[dist.ProcessGroup] = []
        self.control = self.open()
        self.long_wait = self.open(timedelta(days=1))
        """The group for barriers, at which one process may download or write for hours."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = all_gather((socket.gethostname(), cores), self.control)
        self.local_size = places.count(places[dist.get_rank()])

    def open(self, timeout: timedelta = timedelta(minutes=30)) -> dist.ProcessGroup:
        self._groups.append(dist.new_group(backend="gloo", timeout=timeout))
        return self._groups[-1]

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    @property
    def store(self) -> dist.Store:
        """The store, which still works when a process has broken the groups by leaving."""
        return self.control.get_group_store()


def all_gather(value: T, group: dist.ProcessGroup) -> list[T]:
    own = _Message.pack(value)
    sizes = torch.zeros(group.size(), dtype=torch.int64, device="cpu")
    sizes[dist.get_rank()] = len(own)
    dist.all_reduce(sizes, group=group)
    parts = own.new_empty(group.size(), int(sizes.max()))
    dist.all_gather(list(parts), nn.functional.pad(own, (0, parts.shape[1] - len(own))), group)
    return [cast(T, _Message.unpack(part[:size])) for part, size in zip(parts, sizes, strict=True)]


class _Message(Snapshot):
    """A value on its way to another process, in a checkpoint's form: receiving it runs no code.

    Plain objects, such as a batch of the user's own class, travel as their attributes.
    """

    @classmethod
    def pack(cls, value: object) -> Tensor:
        message = cls.of(value)
        tree = np.frombuffer(json.dumps(message.tree).encode(), np.uint8)
        tensors = {f"/{name}": tensor for name, tensor in message.tensors.items()}
        packed = safetensors.torch.save(tensors | {"tree": torch.from_numpy(tree.copy())})
        return torch.frombuffer(bytearray(packed), dtype=torch.uint8)

    @classmethod
    def unpack(cls, packed: Tensor) -> object:
        tensors = safetensors.torch.load(packed.numpy().tobytes())
        tree = json.loads(tensors.pop("tree").numpy().tobytes())
        return cls(tree, {name[1:]: tensor for name, tensor in tensors.items()}).state()

    def _encode(self, value: object, path: str, is_copy: bool) -> Json:
        if isinstance(value, Claim):
            return {"claim": [value.folder, value.kind, value.token]}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        kind: type = type(value)
        if not _is_plain_class(kind) or snapshot.serialize_record(value):
            return super()._encode(value, path, is_copy)
        # A tokenizer's output keeps its offsets in Rust objects, which no model reads.
        own = {name: part for name, part in vars(value).items() if name != "_encodings"}
        items = dict(value) if isinstance(value, dict) else None
        content = self._encode([None if vars(value) is value else own, items], path, False)
        return {"object": [kind.__module__, kind.__qualname__], "content": content}

    def _encode_other(self, value: object, path: str) -> Json:
        try:
            return super()._encode_other(value, path)
        except StoreError:
            raise ConfigError(
                f"A {type(value).__name__} can't be sent to the other processes, as they unpickle "
                "nothing. Use tensors, arrays, numbers and text, in lists, dicts or dataclasses."
            ) from None

    def _decode(self, node: Json) -> object:
        match node:
            case {"claim": [str(folder), str(holds), str(token)]}:
                return Claim(folder, holds, token)
            case {"range": [int(start), int(stop), int(step)]}:
                return range(start, stop, step)
            case {"object": [str(module), str(name)], "content": list(content)}:
                kind = snapshot.imported_class(module, name)
                if kind is None or not _is_plain_class(kind):
                    raise ConfigError(f"Another process sent a {name}, which is not imported here.")
                attributes, items = cast("list[dict[str, object] | None]", self._decode(content))
                made = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
                if isinstance(made, dict):
                    dict.update(made, items or {})
                object.__setattr__(made, "__dict__", made if attributes is None else attributes)
                return made
        return super()._decode(node)


@cache
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is fully described by its attributes, and runs no code of its own."""
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return (
        (kind is UserDict or not is_standard)
        and kind.__new__ in (object.__new__, dict.__new__)
        and not issubclass(kind, OrderedDict | defaultdict | Counter)
        and kind.__dictoffset__ != 0
        and not {"__del__", "__call__"}.intersection(dir(kind))
        and snapshot.imported_class(kind.__module__, kind.__qualname__) is kind
    )


class Group(Ranks):
    """Several processes, before it is known how they will share the model."""

    def __init__(self, channels: Channels) -> None:
        self.channels = channels
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.local_size = channels.local_rank, channels.local_size

    def checked_barrier(
        self, purpose: str, *values: float, advice: str = _SAME_CALLS
    ) -> tuple[float, ...]:
        """A barrier that raises unless all give the same `purpose`. Returns each value's max.

        Every such message has one size, so a mismatch is an error instead of a hang.
        """
        mark = zlib.crc32(purpose.encode())
        padding = [0] * (_MOST_VALUES - len(values))
        message = torch.tensor([mark, -mark, *values, *padding], dtype=torch.float64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self.channels.control)
        highest, lowest, *largest = message.tolist()
        if highest != -lowest:
            raise OutOfStepError(f"The processes are out of step. {advice}")
        return tuple(largest[: len(values)])

    def all_reduce_max(self, *values: float) -> tuple[float, ...]:
        return self.checked_barrier(f"max of {len(values)}", *values)

    def gather(self, value: T) -> list[T]:
        self.checked_barrier("gather")
        return all_gather(value, self.channels.control)

    def broadcast(self, value: T, source: int) -> T:
        self.checked_barrier("broadcast")
        packed = _Message.pack(value if self.rank == source else None)
        size = torch.tensor(len(packed), device="cpu")
        dist.broadcast(size, source, self.channels.control)
        packed = packed if self.rank == source else packed.new_empty(int(size))
        dist.broadcast(packed, source, self.channels.control)
        return cast(T, _Message.unpack(packed))

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        if values.is_sparse:  # NCCL can't sum these.
            dist.all_reduce(on_host := values.cpu(), group=self.channels.control)
            return on_host.to(values.device)
        dist.all_reduce(values)
        return values

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=self.channels.long_wait)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()
        self.barrier()

    def broadcast_buffers(self, model: nn.Module) -> None:
        self.checked_barrier("buffers")
        broadcast_all(list(model.buffers()))


class TaskWrapper(nn.Module):
    """What DDP or FSDP wraps: a task's whole call, as it may use any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()
