"""Processes that load batches."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.context import BaseContext
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runner.common.processes.forks import safe_forks
from runner.common.processes.settings import start_loader_worker
from runner.common.processes.signals import signals_held
from runner.common.tensors.devices import has_streams, pinned
from runner.common.types import Sample
from runner.errors import DataError
from runner.loading.base import LoadOptions

T = TypeVar("T")
_MOST_PARTS = 50
"""How many items of a list are searched for loaders. A longer list holds data."""


def worker_pool(
    batches: Dataset[T], options: LoadOptions, requests: Iterable[object] | None = None
) -> DataLoader[T]:
    """Workers for a data set whose items are whole batches. `requests` are its indices."""
    users, pins = options.replaces, has_streams(options.compute_device)
    # Workers that stay alive have a copy of the data set as it was when they started.
    may_stay = getattr(users, "persistent_workers", not options.may_change)
    return DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        persistent_workers=requests is not None and may_stay,
        timeout=getattr(users, "timeout", 0),
        prefetch_factor=getattr(users, "prefetch_factor", None),
        multiprocessing_context=getattr(users, "multiprocessing_context", None) or usual_context(),
        collate_fn=_ToPin if pins else _unchanged,
        num_workers=options.workers,
        pin_memory=pins,
        worker_init_fn=partial(start_loader_worker, os.getpid(), None),
        generator=torch.Generator(),  # By default the loader draws from the training stream.
    )


def start_workers(loader: Iterable[T]) -> Iterator[T]:
    """`iter(loader)`, made safe for a loader that starts workers."""
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return iter(loader)
    if _start_method(loader) == "forkserver":  # Spare each worker the import of torch.
        multiprocessing.set_forkserver_preload(["__main__", __name__])
    with safe_forks(), signals_held(), _script_hidden(loader):
        return iter(loader)


def loaders_with_workers(source: object, depth: int = 3) -> list[DataLoader[Sample]]:
    """The DataLoaders with workers among `source` and what it holds."""
    if isinstance(source, DataLoader):
        return [source] if source.num_workers else []
    if not depth or isinstance(source, type | ModuleType):
        return []
    held = source if isinstance(source, dict | list | tuple) else getattr(source, "__dict__", {})
    parts = islice(held.values() if isinstance(held, dict) else held, _MOST_PARTS)
    return [loader for part in parts for loader in loaders_with_workers(part, depth - 1)]


@contextmanager
def managed_workers(loader: DataLoader[Sample]) -> Iterator[None]:
    """Make workers that start in the block ignore stop signals, and end with the run."""
    own, context = loader.worker_init_fn, loader.multiprocessing_context
    if sys.platform != "linux" or getattr(own, "func", None) is start_loader_worker:
        yield
        return
    loader.worker_init_fn = partial(start_loader_worker, os.getpid(), own)
    loader.multiprocessing_context = context or usual_context()
    try:
        yield
    finally:
        loader.worker_init_fn, loader.multiprocessing_context = own, context


def usual_context() -> BaseContext | None:
    """Fork on Linux, also from Python 3.14 on, unless the user chose another start method."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    # Python's own default reads as chosen once any library has made a lock.
    if sys.platform == "linux" and chosen in (None, multiprocessing.get_all_start_methods()[0]):
        return multiprocessing.get_context("fork")
    return None


def _start_method(loader: DataLoader[Sample]) -> str:
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


@contextmanager
def _script_hidden(loader: DataLoader[Sample]) -> Iterator[None]:
    """Hide the user's script from workers that aren't forked, which would run it again."""
    main = sys.modules["__main__"]
    script, is_forked = Path(getattr(main, "__file__", None) or ""), _start_method(loader) == "fork"
    if is_forked or not script.is_file() or b"__main__" in script.read_bytes():
        yield
        return
    if name := _defined_in_script((loader.dataset, loader.collate_fn, loader.worker_init_fn)):
        raise DataError(
            f"The loader's workers need {name} from {script.name}, so each would run that script "
            'again. Put its training under `if __name__ == "__main__":`, or move that to a module.'
        )
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _defined_in_script(value: object) -> str | None:
    """The name of a class or function of the main script that pickling `value` would need."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, type | FunctionType) and part.__module__ == "__main__":
                found.append(part.__qualname__)
            return 0 if isinstance(part, Tensor | np.ndarray) else None  # Skip arrays' bytes.

    with suppress(Exception), Path(os.devnull).open("wb") as nowhere:  # The loader reports errors.
        Finder(nowhere).dump(value)
    return next(iter(found), None)


@dataclass
class _ToPin:
    """Has a DataLoader's thread pin an item with `pinned`, as its own way can fail."""

    item: object

    def pin_memory(self) -> object:
        return pinned(self.item)


def _unchanged(item: T) -> T:
    return item
