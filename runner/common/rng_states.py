"""Getting and setting the states of NumPy's and Python's global generators, quickly.

Their own functions for that take longer than a small batch takes to load. So each class here
reads its generator's memory. While that is unchanged, `get` returns the object that it returned
last, and `set` with that object does nothing.
"""

import ctypes
import random

import numpy as np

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
