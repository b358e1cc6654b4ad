"""Separate random streams, so that no part of a run can disturb the draws of another."""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from runner.common.types import StateDict


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).toreadonly()


class NumpyState:
    """A spare normal draw isn't in the memory that is read, so a state with one isn't reused."""

    _TWISTER_BYTES = 4 * 625

    def __init__(self) -> None:
        self._watched: tuple[object, memoryview] = (None, memoryview(b""))
        self._known: tuple[bytes, StateDict] | None = None

    def _memory(self) -> bytes:
        source, watched = np.random.get_bit_generator(), self._watched  # type: ignore[attr-defined]
        if source is not watched[0]:
            size = self._TWISTER_BYTES if type(source) is np.random.MT19937 else 0
            watched = self._watched = source, _view(source.ctypes.state_address, size)
        return watched[1].tobytes()

    def get(self) -> StateDict:
        memory = self._memory()
        if (known := self._known) is None or known[0] != memory:
            known = memory, np.random.get_state(legacy=False)
            self._known = known if memory and not known[1]["has_gauss"] else None
        return known[1]

    def set(self, state: StateDict) -> None:
        if (known := self._known) and known[1] is state and known[0] == self._memory():
            return
        if state["has_gauss"]:
            self._known = None
        if isinstance(key := state["state"].get("key"), np.ndarray):  # NumPy reads a list faster.
            state = state | {"state": state["state"] | {"key": key.tolist()}}
        np.random.set_state(state)


class PythonState:
    """CPython keeps the Mersenne Twister in the fields of `random.Random`'s base class."""

    def __init__(self) -> None:
        self._source = random.getstate.__self__  # type: ignore[attr-defined]
        start, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._twister = _view(id(self._source) + start, end - start)
        self._known = self._memory(), random.getstate()

    def _memory(self) -> tuple[bytes, float | None]:
        return self._twister.tobytes(), self._source.gauss_next

    def get(self) -> tuple[object, ...]:
        if (known := self._known)[0] != (memory := self._memory()):
            known = self._known = memory, random.getstate()
        return known[1]

    def set(self, state: tuple[object, ...]) -> None:
        if (known := self._known)[1] is not state or known[0] != self._memory():
            random.setstate(state)


def derive_seed(*keys: object) -> int:
    """A 63-bit seed that depends on all of `keys`, and is the same in every process."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*keys: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


def _seed_numpy(seed: int) -> None:
    # torch and NumPy share an algorithm; the same number would give them the same draws.
    np.random.seed((seed ^ (seed >> 31) ^ 0x9E3779B9) & 0xFFFFFFFF)


SEEDERS: dict[str, Callable[[int], object]] = {
    "torch": torch.default_generator.manual_seed,
    "numpy": _seed_numpy,
    "python": random.seed,
}


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python, and that of `device`."""
    for seeder in SEEDERS.values():
        seeder(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


_numpy, _python = NumpyState(), PythonState()
STATE_GETTERS: dict[str, Callable[[], object]] = {"numpy": _numpy.get, "python": _python.get}
"""If two calls return the same object (by `is`), that generator hasn't moved between them."""


def get_state(device: torch.device | None = None) -> StateDict:
    """The states of the generators that `seed_all` seeds."""
    state = {
        "torch": torch.default_generator.get_state(),
        "numpy": _numpy.get(),
        "python": _python.get(),
    }
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: StateDict, device: torch.device | None = None) -> None:
    torch.default_generator.set_state(state["torch"])
    _numpy.set(state["numpy"])
    _python.set(state["python"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def fork_rng(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Draws inside leave the generators outside as they were. They start from `seed`, if given."""
    outside = get_state(device)
    try:
        if seed is not None:
            seed_all(seed, device)
        yield
    finally:
        set_state(outside, device)
