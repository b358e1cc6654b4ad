"""Runs, sweeps and data in object storage. All other code works on local copies of their files.

The functions here do nothing for an ordinary path, and import the rest only for an address.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files.addresses import (
    Use,
    address_of,
    copies_folder,
    is_address,
    is_placeholder,
    local_copy,
)
from runner.common.files.locks import mark_in_use
from runner.common.files.paths import local_path

if TYPE_CHECKING:
    from runner.store.bucket.copies import Need


def fetch_runs(places: Sequence[str | Path], need: Need, use: Use = "view") -> list[Path]:
    """Each place, or its fresh copy if it is a run, a sweep or a folder of them in a bucket."""
    addresses = list(map(address_of, places))
    if any(addresses):
        from runner.store.bucket.copies import look
        from runner.store.bucket.process import call_apart

        _keep_from_pruning(copies_folder() / f"{use}.lock")
        call_apart(look, list(dict.fromkeys(filter(None, addresses))), need, use)
    pairs = zip(places, addresses, strict=True)
    return [local_copy(address, use) if address else Path(place) for place, address in pairs]


def fetch_tensors(path: Path) -> Path:
    """Call this before reading a run's weights or checkpoint. A copy gets them only then."""
    if is_placeholder(path) and (address := address_of(path)):
        from runner.store.bucket.copies import fill
        from runner.store.bucket.process import call_apart

        call_apart(fill, address, path)
    return path


def fetch_input(given: str | Path, what: str = "") -> Path:
    """A user's file, folder or pattern, or its fresh copy. `what` is its key or option."""
    if not is_address(given):
        return local_path(given, what)
    from runner.store.bucket.copies import fetch_data
    from runner.store.bucket.process import call_apart

    _keep_from_pruning(copies_folder() / "data.lock")
    call_apart(fetch_data, str(address_of(given)))
    return local_copy(given, "data")


@contextmanager
def publishing(path: Path) -> Iterator[None]:
    """Upload a file that the block adds to a run, unless another command has changed it since."""
    yield
    if address := address_of(path.parent):
        from runner.store.bucket.copies import publish
        from runner.store.bucket.process import call_apart

        call_apart(publish, address, path.name)


@cache
def _keep_from_pruning(mark: Path) -> None:
    """`runner cache --prune` leaves these copies for as long as this process lives."""
    mark.parent.mkdir(0o700, parents=True, exist_ok=True)
    mark_in_use(os.open(mark, os.O_RDWR | os.O_CREAT, 0o600))
