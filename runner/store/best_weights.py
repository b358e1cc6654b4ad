"""Which of a run's evaluations have their weights kept, as weights/best-<step>.safetensors."""

import math
from pathlib import Path

from runner.common.status import Direction


class Ranking:
    """The `count` best values with their steps. With 1, best.safetensors is all that is needed."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count if count > 1 else 0
        self.entries: list[tuple[float, int]] = []
        self._in_checkpoint: list[tuple[float, int]] = []

    def add(self, value: float, step: int, direction: Direction) -> bool:
        """Returns whether it is among the best. Of equal values, the earlier wins."""
        if math.isfinite(value):
            sign = -1 if direction == "max" else 1
            ranked = sorted({*self.entries, (value, step)}, key=lambda e: (sign * e[0], e[1]))
            self.entries = ranked[: self._count]
        return (value, step) in self.entries

    def load(self, entries: list[tuple[float, int]]) -> None:
        self.entries = entries[: self._count]

    def checkpointed(self) -> None:
        self._in_checkpoint = self.entries

    def needed(self) -> set[int]:
        """The steps that are ranked now, or would be after a resume from the last checkpoint."""
        return {step for _, step in (*self.entries, *self._in_checkpoint)}

    def remove_others(self, steps: set[int]) -> None:
        for path in self._folder.glob("best-*.safetensors") if self._count else ():
            if (step := path.stem.removeprefix("best-")).isdigit() and int(step) not in steps:
                path.unlink(missing_ok=True)
