"""Separate random streams, so that no part of a run can disturb the draws of another."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive(*keys: object) -> int:
    """A 63-bit seed that depends on all of `keys`, alike in every process."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*keys: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*keys))


def seed_host(seed: int) -> None:
    """Seed the global generators of torch (CPU), NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    # torch and NumPy share an algorithm; the same number would give them the same draws.
    np.random.seed((seed ^ (seed >> 31) ^ 0x9E3779B9) & 0xFFFFFFFF)
    random.seed(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    seed_host(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def capture(device: torch.device | None = None) -> dict[str, Any]:
    state: dict[str, Any] = {
        "torch": torch.default_generator.get_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    torch.default_generator.set_state(state["torch"])
    numpy = state["numpy"]
    if isinstance(key := numpy["state"].get("key"), np.ndarray):  # It reads a list faster.
        numpy = numpy | {"state": numpy["state"] | {"key": key.tolist()}}
    np.random.set_state(numpy)
    random.setstate(state["python"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def aside(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Whatever is drawn inside leaves the generators outside as they were."""
    outside = capture(device)
    try:
        if seed is not None:
            seed_all(seed, device)
        yield
    finally:
        restore(outside, device)
