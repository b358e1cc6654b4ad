"""What the commands that only look have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.common import Report

if TYPE_CHECKING:
    from runner.results.entries import Entry

Runs = Annotated[
    list[str],
    typer.Argument(metavar="RUN_OR_SWEEP...", help="Folders, names or id prefixes, or `last`."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", "-m", help="The curves to draw: val/loss, loss, 'val/*' or '*'."),
]
_MOST_NOTES = 20


def open_entries(names: list[str]) -> list[Entry]:
    """A folder of runs stands for all of them."""
    from pathlib import Path

    from runner.results.find import locate
    from runner.results.read import read_entries
    from runner.store.places import distinct, folders_under, is_run_or_sweep

    folders: list[Path] = []
    for name in names:
        is_parent = name not in ("", "last") and not is_run_or_sweep(name)
        inside = list(folders_under(Path(name))) if is_parent else []
        folders += inside or [locate(name)]
    return read_entries(distinct(folders))


def show_notes(report: Report, entries: Iterable[Entry]) -> None:
    notes = list(dict.fromkeys(note for entry in entries for note in entry.notes))
    for note in notes[:_MOST_NOTES]:
        report.output.warn(note)
    if len(notes) > _MOST_NOTES:
        report.output.warn(f"{len(notes) - _MOST_NOTES:,} more files can't be read.")
