"""explanation.json: what `runner explain` last found. Training never writes it."""

from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from runner.common.files.json_files import read_json
from runner.errors import RunnerError
from runner.store.run_folder import RunFolder

EXPLANATION_FILE = "explanation.json"
Kind = Literal["classes", "labels", "numbers"]
Scores = dict[str, float | None]


class Importance(TypedDict):
    column: str
    increase: float
    """How much the loss grows when the column is shuffled."""
    low: float
    high: float
    """The increase's 95% interval, over the choice of rows."""


class Importances(TypedDict):
    metric: str
    rows: int
    repeats: int
    columns: list[Importance]


class Bin(TypedDict):
    low: float
    high: float
    rows: int
    predicted: float
    observed: float


class Threshold(TypedDict):
    threshold: float
    precision: float | None
    recall: float | None
    f1: float | None
    flagged: float
    """The share of rows at or above the threshold."""


class Segment(TypedDict):
    segment: str
    rows: int
    scores: Scores


class Explanation(TypedDict):
    format: int
    weights: str
    step: int
    data: str
    rows: int
    kind: Kind
    label: str | None
    """The class, label or target that is explained alone. None for all together."""
    scores: Scores
    importance: Importances | None
    calibration: list[Bin]
    thresholds: list[Threshold]
    best_threshold: float | None
    """The threshold with the highest F1."""
    segments: dict[str, list[Segment]]
    notes: list[str]
    shown_with: NotRequired[str]
    """For the mean of a sweep's folds: the trial in whose part of the report it appears."""


def has_named_columns(run: Path) -> bool:
    """Whether the run's preprocessing describes `columns`, which `runner explain` can rank."""
    try:
        settings = read_json(RunFolder(run).preprocessing).get("settings")
    except RunnerError:
        return False
    return isinstance(settings, dict) and bool(settings.get("columns"))
