"""Checks of a batch's values that don't wait for the device."""

from torch import Tensor

from runner.errors import DataError


class DeferredChecks:
    """Keeps a flag on the device for each check, until the losses are fetched anyway."""

    def __init__(self) -> None:
        self._failed: dict[str, Tensor] = {}

    def refuse(self, wrong: Tensor, message: str) -> None:
        """If any of `wrong` is true, `raise_failed` will raise this message."""
        failed = wrong.any()
        self._failed[message] = (
            failed | self._failed[message] if message in self._failed else failed
        )

    def raise_failed(self) -> None:
        pending, self._failed = self._failed, {}
        for message, failed in pending.items():
            if failed:
                raise DataError(message)
