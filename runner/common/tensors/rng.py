"""Separate random streams, so that no part of a run can disturb the draws of another."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from runner.common.types import StateDict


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


def get_state(device: torch.device | None = None) -> StateDict:
    """The states of the generators that `seed_all` seeds."""
    others = {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    return get_torch_state(device) | others


def get_torch_state(device: torch.device | None) -> StateDict:
    """Only torch's generators, which are cheap enough to read at every step."""
    state = {"torch": torch.default_generator.get_state()}
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def rewind_torch(state: StateDict, device: torch.device, *keys: object) -> None:
    """Go back to a `get_torch_state`. The other generators start afresh, from it and `keys`."""
    seed_all(derive_seed(torch.initial_seed(), *keys))
    set_state(get_state() | state, device)


def set_state(state: StateDict, device: torch.device | None = None) -> None:
    torch.default_generator.set_state(state["torch"])
    numpy = state["numpy"]
    if isinstance(key := numpy["state"].get("key"), np.ndarray):  # NumPy reads a list much faster.
        numpy = numpy | {"state": numpy["state"] | {"key": key.tolist()}}
    np.random.set_state(numpy)
    random.setstate(state["python"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def fork_rng(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Restore the generators after the block. In it they start from `seed`, if given."""
    outside = get_state(device)
    try:
        if seed is not None:
            seed_all(seed, device)
        yield
    finally:
        set_state(outside, device)


def generator_state(value: object) -> object:
    """The state of a random generator, or None for any other value."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def set_generator_state(value: object, state: object) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state  # type: ignore[assignment]
    elif type(value) is random.Random:
        value.setstate(state)  # type: ignore[arg-type]
