"""What a sweep tells a trial about sharing steps, and what it hears back. No torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from runner.config import Config

BUDGET_KEYS = ("trainer.epochs", "trainer.steps", "facts.total_steps")
KEPT = "kept"
"""The file that marks a branch point as the one from which a longer budget would go on."""


def may_differ(key: str) -> bool:
    """Whether two trials can have steps in common though they differ in this key."""
    parts = key.split(".")
    is_schedule = parts[0] == "scheduler" or parts[::2][:2] == ["optimizers", "scheduler"]
    return key in BUDGET_KEYS or is_schedule or parts[:2] == ["hooks", "early_stop"]


class Releases(TypedDict):
    """The relatives for which a running trial will leave no later branch point."""

    groups: dict[str, str]
    """A label by trial number. Only those with one label can have further steps in common."""
    obstacle: str | None
    """Why the trial can't share, if it can't."""


@dataclass(frozen=True)
class Sharing:
    folder: Path
    """Where the branch points are. It is another for each state of the sweep's code and data."""
    number: int
    relatives: dict[int, Config] = field(default_factory=dict)
    """The trials that wait for this one, as they may begin with the same steps."""

    @property
    def releases(self) -> Path:
        return self.folder / f"{self.number}.releases.json"
