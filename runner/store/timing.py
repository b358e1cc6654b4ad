"""timing.jsonl: the time that a run has taken by each step. Nothing here imports torch."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypedDict, cast, get_args

from runner.common.files.json_files import to_json
from runner.common.files.locks import check_claims
from runner.store.metrics import MetricsReader, finite

Phase = Literal["loading", "compute", "evaluation", "hooks"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_TAIL_BYTES = 1024
_BOTTLENECK_SHARE, _BOTTLENECK_SECONDS = 1 / 3, 2.0


class Timing(TypedDict):
    """A line of the file. Its values are totals from the run's first step, over all resumes."""

    step: int
    seconds: float
    samples: int
    """The training rows of all processes."""
    samples_per_second: float
    """During `loading` and `compute`, so that the evaluation's schedule doesn't change it."""
    loading: float
    compute: float
    evaluation: float
    hooks: float


def read_timing(path: Path, last_bytes: int = 0) -> list[Timing]:
    """The readable lines, in the order of their steps. A step may have several."""
    rows = []
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - last_bytes) if last_bytes else 0)
        for _, row in MetricsReader(path).rows_in(file.read()):
            values = (finite(row.get(name)) for name in Timing.__annotations__)
            if all(value is not None and value >= 0 for value in values):
                rows.append(cast(Timing, row))
    return rows


def last_timing(path: Path) -> Timing | None:
    """The run's totals, or None if it has none. Only the end of the file is read."""
    return next(reversed(read_timing(path, _TAIL_BYTES)), None)


def write_timing(path: Path, rows: Iterable[Timing], mode: Literal["a", "w"]) -> None:
    """Append or replace lines. A run doesn't fail for want of them."""
    with suppress(OSError):
        check_claims(path)
        with path.open(mode, encoding="utf-8") as file:
            file.writelines(to_json(row, indent=None) + "\n" for row in rows)


def loading_advice(timing: Timing | None) -> str | None:
    """What to do, if waiting for batches is the run's bottleneck."""
    if not timing or timing["loading"] < _BOTTLENECK_SECONDS:
        return None
    if (share := timing["loading"] / sum(timing[phase] for phase in PHASES)) < _BOTTLENECK_SHARE:
        return None
    return (
        f"Loading is the bottleneck: {share:.0%} of the time went to waiting for batches. Raise "
        "loader.workers (your own DataLoader's num_workers), or prepare the samples in advance."
    )
