"""Processes that load batches."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from runner.common.processes import start_loader_worker
from runner.common.signals import signals_held
from runner.loading.base import LoadOptions

T = TypeVar("T")


def worker_pool(
    batches: Dataset[T], options: LoadOptions, requests: Iterable[object] | None = None
) -> DataLoader[T]:
    """Workers for a data set whose items are whole batches. With `requests`, they stay alive."""
    return DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        persistent_workers=requests is not None,
        collate_fn=_unchanged,
        num_workers=options.workers,
        pin_memory=options.device.type == "cuda",
        worker_init_fn=partial(start_loader_worker, os.getpid()),
        generator=torch.Generator(),  # Without its own, it draws from the training stream.
    )


def start_workers(pool: DataLoader[T]) -> Iterator[T]:
    with signals_held():
        return iter(pool)


def _unchanged(item: T) -> T:
    return item
