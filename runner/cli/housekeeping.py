"""runner tag, note, rm and cache"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.command import Debug, Json, Reporter, Run, reporting

if TYPE_CHECKING:
    from runner.results.entries import RunOrSweep
    from runner.store.removal import Removal

_SHORTEST_ID = 4


def tag(
    words: Annotated[
        list[str], typer.Argument(metavar="RUN... TAG", help="Runs or sweeps, and then one tag.")
    ],
    remove: Annotated[bool, typer.Option("--remove", help="Take the tag off.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from runner.errors import UserError
        from runner.results.entries import read_entries
        from runner.results.find import locate_all
        from runner.store.labels import changing_labels, check_tag
        from runner.store.places import is_run_or_sweep

        *names, word = words
        if not names or ("/" in word and is_run_or_sweep(word)):
            raise UserError("Give the runs and then a tag, as in: runner tag last baseline")
        if not remove:
            check_tag(word)
        folders = locate_all(names)
        for entry in read_entries(folders, check_alone=False):
            if remove and word not in entry.tags:
                report.output.warn(f"{entry.path} has no tag '{word}'.")
                continue
            with changing_labels(entry.path) as labels:
                (labels.remove if remove else labels.add)(word)
        entries = read_entries(folders, check_alone=False)
        for entry in entries:
            report.output.line(f"{entry.path}: {', '.join(entry.tags) or 'no tags'}")
        report.document([_labelled(entry) for entry in entries])


def note(
    run: Run,
    text: Annotated[
        str | None, typer.Argument(help="It replaces the note; '' removes it. Without: print it.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from runner.results.entries import read_entries
        from runner.results.find import locate
        from runner.store.labels import changing_labels, check_note

        [entry] = read_entries([locate(run)], check_alone=False)
        if text is not None:
            check_note(text)
            if entry.note not in ("", text):
                report.output.line(f"It was: {entry.note}")
            with changing_labels(entry.path) as labels:
                labels.note, labels.instead_of = text, entry.configured_note
            [entry] = read_entries([entry.path], check_alone=False)
        report.output.line(f"{entry.path}: {entry.note or 'no note'}")
        report.document(_labelled(entry))


def _labelled(entry: "RunOrSweep") -> dict[str, object]:
    folder = str(entry.path.absolute())
    return {"id": entry.id, "dir": folder, "tags": entry.tags, "note": entry.note}


def rm(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN_OR_SWEEP]...", help="Folders, names or ids, or `last`."),
    ] = None,
    status: Annotated[
        list[str] | None,
        typer.Option(help="Those with this status, of the runs named or else of all here."),
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Remove only checkpoints; keep the weights.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from rich.filesize import decimal

        from runner.display.housekeeping import show_removals
        from runner.errors import RunnerError

        planned = _plan_removals(report, runs or [], status or [], checkpoints)
        if planned:
            show_removals(report.output, planned)
        is_agreed = bool(planned) and (yes or _agrees())
        removed = []
        for _, removal in planned if is_agreed else ():
            try:
                removal.carry_out()
                removed.append(removal)
            except RunnerError as error:
                report.error(error)
        freed = sum(removal.size for removal in removed)
        nothing = "Nothing was removed." if planned else "There is nothing to remove."
        report.output.line(f"Removed {decimal(freed)}." if removed else nothing)
        listed = [{"dir": str(each.folder.absolute()), "bytes": each.size} for each in removed]
        document = {"removed": listed, "only_checkpoints": checkpoints, "bytes": freed}
        kept = [str(path.absolute()) for each in removed for path in each.kept]
        report.document(document | ({"kept": kept} if kept else {}))
        raise typer.Exit(int(len(removed) < len(planned)))


def _plan_removals(
    report: Reporter, names: list[str], status: list[str], checkpoints: bool
) -> list[tuple["RunOrSweep", "Removal"]]:
    """One that must stay stops the command if it was named, and is skipped if it was matched."""
    from runner.errors import UserError
    from runner.results import query
    from runner.results.entries import read_entries
    from runner.store import places
    from runner.store.removal import Removal

    if not (names or status):
        raise UserError("Name the runs to remove, or give a status: runner rm --status failed")
    conditions = query.status_conditions(status)
    folders = [each for name in names for each in _named(name, may_hold_runs=bool(status))]
    if status:
        folders = list(map(_unlinked, folders if names else places.folders_here()))
    folders = places.distinct(folders)
    entries = query.select(read_entries(folders, check_alone=False), conditions)
    chosen = {entry.path.resolve() for entry in entries}
    planned = []
    for entry in entries:
        if entry.path.resolve().parent in chosen and places.is_sweep(entry.path.resolve().parent):
            continue  # It goes with its sweep.
        try:
            removal = Removal.plan(entry.path, checkpoints)
        except UserError as error:
            if not status:
                raise UserError(f"{error}\nNothing was removed.") from None
            report.output.warn(f"Left out: {error}")
        else:
            planned += [(entry, removal)] if removal.checkpoints != [] else []
    return planned


def _unlinked(folder: Path) -> Path:
    """A link such as runs/latest may have been listed in place of the run beside it."""
    real = folder.resolve()
    return (
        folder.with_name(real.name)
        if folder.is_symlink() and real.parent == folder.parent.resolve()
        else folder
    )


def _named(name: str, may_hold_runs: bool) -> list[Path]:
    """Stricter than other commands, where a wrong guess costs nothing."""
    from runner.common.files.atomic import local_path
    from runner.errors import UserError
    from runner.results.entries import Entry
    from runner.results.find import locate
    from runner.store.places import RUNS, folders_under, is_run_or_sweep

    path = local_path(name, "The run")
    if name not in ("", "last") and os.path.lexists(path) and not is_run_or_sweep(path):
        inside = list(folders_under(path))
        if inside and may_hold_runs:
            return inside
        advice = " Name the runs in it, or choose among them with --status." if inside else ""
        raise UserError(f"{name} is not a run or sweep.{advice}")
    found = locate(name)
    is_exact = found in (path, RUNS / path) or name in (found.name, Entry(found).name)
    if len(name) < _SHORTEST_ID and not is_exact:
        raise UserError(f"To remove a run by its id, give at least {_SHORTEST_ID} characters.")
    return [found]


def _agrees() -> bool:
    from runner.errors import UserError

    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("There is no terminal to ask on, so nothing was removed. Add --yes.")
    typer.echo("Remove for good? [y/N] ", nl=False, err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the prepared data that no live run uses.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        from rich.filesize import decimal

        from runner.common.files.atomic import cache_folder, size_of
        from runner.display.text import one_line
        from runner.store.cache_entries import cache_entries

        listed, kept, freed = [], 0, 0
        for entry in cache_entries():
            removed = prune and entry.remove_unless_used()
            in_use = not removed if prune else entry.in_use()
            state = "removed" if removed else "in use" if in_use else ""
            line = f"{decimal(entry.size):>10}  {entry.path.name}  {state}"
            report.output.line(one_line(line.rstrip()))
            about = {"dir": str(entry.path), "kind": entry.kind, "bytes": entry.size}
            listed.append(about | {"in_use": in_use, "removed": removed})
            kept, freed = (kept, freed + entry.size) if removed else (kept + entry.size, freed)
        folder, downloads = cache_folder(), size_of(cache_folder() / "downloads")
        if prune:
            report.output.line(f"Removed {decimal(freed)}.")
        report.output.line(f"{folder} holds {decimal(kept)} of prepared data.")
        if downloads:
            report.output.line(f"Its downloads, which --prune leaves, take {decimal(downloads)}.")
        sizes = {"bytes": kept, "removed_bytes": freed, "download_bytes": downloads}
        report.document({"dir": str(folder), **sizes, "entries": listed})
