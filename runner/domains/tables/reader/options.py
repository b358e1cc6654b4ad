"""The settings of `data=table`, checked and in one spelling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal, TypeAlias

from runner.data.frames.dialect import Dialect
from runner.data.targets import TransformName

Names = str | float | Sequence[str | float] | None
"""One name or several. YAML turns a name such as 2024 into a number."""
ColumnType: TypeAlias = Literal["numeric", "categorical", "date", "text", "id", "empty", "unused"]
"""The last three make no features."""
Policy: TypeAlias = Literal["error", "drop"]
POLICIES: tuple[Policy, ...] = ("error", "drop")


@dataclass
class Options:
    task: str
    target: list[str]
    weight: str | None
    group: str | None
    time: str | None
    features: list[str] | None
    drop: list[str]
    types: dict[ColumnType, list[str]]
    """The columns that the user has declared to be of each type."""
    max_categories: int
    text_features: int | None
    missing_target: Policy
    unseen_label: Policy
    dialect: Dialect
    clip: bool = False
    positive: str | None = None
    rare_positive: bool = False
    target_transform: TransformName | None = None
    revision: int = 1
    """Which rules settle a guess. From 2, labels are ordered without their quotation marks, and
    a header that looks like data is refused. For 3, see `corrects`."""

    @property
    def corrects(self) -> bool:
        """Whether numbers may be read as dates, ids or codes, labels be merged and reordered, and
        recurring names and rare values be kept as categories."""
        return self.revision >= 3

    def as_key(self) -> dict[str, object]:
        """For the fingerprint. It lacks unused defaults, as did those that stored runs have."""
        unused = {f.name for f in fields(self) if getattr(self, f.name) == f.default}
        return {name: value for name, value in asdict(self).items() if name not in unused}
