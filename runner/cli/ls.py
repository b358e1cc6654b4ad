"""runner ls"""

from __future__ import annotations

import gc
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runner.cli.common import Debug, Json, reporting
from runner.cli.looking import show_notes

if TYPE_CHECKING:
    from runner.results.entries import Entry


def ls(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FOLDER|SWEEP]... [CONDITION]...",
            help="Where to look, and what to keep: model=cnn, 'val/accuracy>0.9', 'name=res*'.",
        ),
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Only runs with this status; several with commas.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option("--where", "--filter", "-w", help="Another condition.")
    ] = None,
    sort: Annotated[
        str, typer.Option("--sort", "-s", help="age, best, name, steps, a metric or a setting.")
    ] = "age",
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="The opposite order.")] = False,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, help="Only the first so many.")
    ] = None,
    trials: Annotated[
        bool, typer.Option("--trials", help="List each sweep's trials in its place.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List runs and sweeps, with the settings that differ."""
    with reporting(as_json, debug) as report:
        from runner.display.listing import show_listing
        from runner.results import query
        from runner.results.compare import differing_settings

        gc.disable()  # All that is read is kept, so a collection would only cost time.
        places = [w for w in words or [] if not query.is_condition(w) or _is_folder(w)]
        conditions = [word for word in words or [] if word not in places] + (where or [])
        every = _entries(places, trials)
        entries = query.select(every, conditions + _status_conditions(status or []))
        entries = query.sort(entries, sort, reverse)[:limit]
        settings = differing_settings(entries, brief=True)
        if as_json:
            report.document([_describe(*pair) for pair in zip(entries, settings, strict=True)])
        elif entries:
            show_listing(report.output, entries, settings, _asked_for(entries, sort, conditions))
        elif every:
            report.output.note(f"None of the {len(every):,} runs here fits.")
        else:
            report.output.note("There are no runs here yet. Start one with `runner train`.")
        show_notes(report, entries)


def _is_folder(word: str) -> bool:
    return len(word) < 255 and Path(word).expanduser().is_dir()


def _entries(places: list[str], trials: bool) -> list[Entry]:
    from runner.results.find import locate
    from runner.results.read import read_entries
    from runner.store.places import distinct, folders_here, folders_under, is_run_or_sweep

    folders = [] if places else folders_here()
    if trials:
        folders = [each for folder in folders for each in _opened(folder)]
    for place in places:
        path = Path(place).expanduser() if _is_folder(place) else locate(place)
        if is_run_or_sweep(path):
            folders += _opened(path)
        else:
            folders += [e for f in folders_under(path) for e in (_opened(f) if trials else [f])]
    return read_entries(distinct(folders) if places else folders)


def _opened(folder: Path) -> list[Path]:
    from runner.store.places import folders_under

    return list(folders_under(folder, 1)) if (folder / "sweep.json").exists() else [folder]


def _status_conditions(asked: list[str]) -> list[str]:
    from runner.errors import UserError, did_you_mean
    from runner.results.entries import STATUSES

    names = [name for each in asked for name in each.split(",")]
    for name in names:
        if name not in STATUSES:
            raise UserError(f"There is no status '{name}'. {did_you_mean(name, STATUSES)}")
    return [f"status={','.join(names)}"] if names else []


def _asked_for(entries: list[Entry], sort: str, conditions: list[str]) -> list[Any]:
    """A column for each metric that the list is sorted or filtered by."""
    from runner.display.text import number

    keys = dict.fromkeys([sort, *(re.split(r"[=!<>]", each)[0].strip() for each in conditions)])
    return [
        (key, [number(entry.metrics.get(key)) for entry in entries])
        for key in keys
        if any(key in entry.metrics for entry in entries)
    ]


def _describe(entry: Entry, settings: dict[str, Any]) -> dict[str, Any]:
    from datetime import datetime

    created = datetime.fromtimestamp(entry.created).astimezone().isoformat(timespec="milliseconds")
    described: dict[str, Any] = {"id": entry.id, "name": entry.name, "kind": entry.kind}
    described |= entry.result | {"created": created, "settings": settings, "notes": entry.notes}
    return described | ({"trials": len(entry.trials)} if entry.kind == "sweep" else {})
