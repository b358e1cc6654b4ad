"""Processes that load batches."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runner.common.processes import start_loader_worker
from runner.common.signals import signals_held
from runner.errors import DataError
from runner.loading.base import LoadOptions

T = TypeVar("T")


def worker_pool(
    batches: Dataset[T], options: LoadOptions, requests: Iterable[object] | None = None
) -> DataLoader[T]:
    """Workers for a data set whose items are whole batches. `requests` are its indices."""
    # Workers that stay alive have a copy of the data set as it was when they started.
    persistent = requests is not None and options.pool.get(
        "persistent_workers", not options.may_change
    )
    return DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        persistent_workers=persistent,
        timeout=options.pool.get("timeout", 0),
        prefetch_factor=options.pool.get("prefetch_factor"),
        multiprocessing_context=options.pool.get("multiprocessing_context"),
        collate_fn=_unchanged,
        num_workers=options.workers,
        pin_memory=options.device.type == "cuda",
        worker_init_fn=partial(start_loader_worker, os.getpid(), None),
        generator=torch.Generator(),  # Without its own, it draws from the training stream.
    )


def start_workers(pool: DataLoader[T]) -> Iterator[T]:
    with signals_held(), starting_workers(pool):
        return iter(pool)


@contextmanager
def starting_workers(loader: object) -> Iterator[None]:
    """A worker that isn't forked runs the user's script again, unless that is hidden from it."""
    main = sys.modules["__main__"]
    context = getattr(loader, "multiprocessing_context", None)
    method = (context or multiprocessing).get_start_method(allow_none=True)
    if not (
        isinstance(loader, DataLoader)
        and loader.num_workers
        and (method or multiprocessing.get_all_start_methods()[0]) != "fork"
        and (script := Path(getattr(main, "__file__", ""))).is_file()
        and b"__main__" not in script.read_bytes()
    ):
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
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, type | FunctionType) and part.__module__ == "__main__":
                found.append(part.__qualname__)
            return 0 if isinstance(part, Tensor | np.ndarray) else None  # Their bytes don't matter.

    with suppress(Exception), Path(os.devnull).open("wb") as nowhere:  # The loader will say why.
        Finder(nowhere).dump(value)
    return next(iter(found), None)


def _unchanged(item: T) -> T:
    return item
