"""Checks of a batch's values that don't wait for the device."""

import torch
from torch import Tensor

from runner.common import findings
from runner.errors import DataError

Flags = dict[tuple[str, str], list[Tensor]]
"""Whether each check failed, by its name and its message."""
_JOIN_EVERY = 256


class DeferredChecks:
    """Keeps a flag on the device for each check, until the losses are fetched anyway."""

    def __init__(self) -> None:
        self._failed: Flags = {}

    def refuse(self, wrong: Tensor, message: str, check: str = "") -> None:
        """If any of `wrong` is true, `raise_failed` reports it. A named `check` can be allowed."""
        self.add({(check, message): [wrong.any()]})

    def add(self, flags: Flags) -> None:
        """Takes the lists over."""
        for key, failed in flags.items():
            failed += self._failed.get(key, [])
            self._failed[key] = [_any(failed)] if len(failed) >= _JOIN_EVERY else failed

    def take(self) -> Flags:
        pending, self._failed = self._failed, {}
        return pending

    def raise_failed(self) -> None:
        for (check, message), failed in self.take().items():
            if not _any(failed):
                continue
            if not check:
                raise DataError(message)
            findings.fail(check, message)


def _any(flags: list[Tensor]) -> Tensor:
    return torch.stack(flags).any()


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be looked at now, at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling()
