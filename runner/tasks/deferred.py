"""Checks of a batch's values that don't wait for the device."""

import torch
from torch import Tensor

from runner.errors import DataError


class DeferredChecks:
    """Keeps a flag on the device for each check, until the losses are fetched anyway."""

    def __init__(self) -> None:
        self._failed: dict[str, Tensor] = {}

    def refuse(self, wrong: Tensor, message: str) -> None:
        """If any of `wrong` is true, `raise_failed` will raise this message."""
        self.add({message: wrong.any()})

    def add(self, flags: dict[str, Tensor]) -> None:
        for message, failed in flags.items():
            self._failed[message] = (
                failed | self._failed[message] if message in self._failed else failed
            )

    def take(self) -> dict[str, Tensor]:
        pending, self._failed = self._failed, {}
        return pending

    def raise_failed(self) -> None:
        for message, failed in self.take().items():
            if failed:
                raise DataError(message)


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be looked at now, at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling()
