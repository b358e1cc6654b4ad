"""Which of a run's weights and checkpoints are damaged. Nothing here imports torch."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.store.tensor_files import damage_in, is_cut_off

LARGEST_CHECKED = 2**28
"""Of a larger file only the length is checked, until it is loaded."""


def damaged_tensor_files(run: Path, thorough: bool) -> Iterator[str]:
    """A sentence for each. Only a `thorough` look compares checksums."""
    for folder in (f"{run}/weights", f"{run}/checkpoints"):
        names = []
        with suppress(OSError):
            names = sorted(os.listdir(folder))  # noqa: PTH208  A Path costs more than the call.
        for name in names:
            if name.endswith(".safetensors") and name[0] != ".":
                yield from _damage(f"{folder}/{name}", thorough)


def _damage(path: str, thorough: bool) -> Iterator[str]:
    try:
        if is_cut_off(path):
            yield f"{path} is damaged: it is cut off or unreadable."
            return
        is_read = thorough and Path(path).stat().st_size <= LARGEST_CHECKED
        if is_read and (problem := damage_in(Path(path))):
            yield f"{path} is damaged: {problem}."
    except FileNotFoundError:
        pass  # The run has pruned it.
    except OSError as error:
        yield f"Can't read {path}: {error.strerror}."
