"""The commands `tag`, `note`, `rm` and `cache`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Argument, Option

from runner.cli.command import Debug, Json, Reporter, Run, reporting
from runner.common.files.addresses import address_of
from runner.common.files.paths import cache_folder, local_path, size_of
from runner.common.words import counted, first_few
from runner.display.output import Output
from runner.display.text import one_line
from runner.errors import RunnerError, UserError
from runner.results import query
from runner.results.entries import Entry, RunOrSweep, SweepEntry, read_entries
from runner.results.find import current_folders, locate, locate_all, with_copies
from runner.store import places
from runner.store.bucket.removal import BucketRemoval, cached_copies
from runner.store.labels import changing_labels, check_note, check_tag
from runner.store.places import RUNS, folders_under, is_run_or_sweep
from runner.store.removal import Removal, cache_entries

_SHORTEST_ID = 4


def tag(
    words: Annotated[
        list[str], Argument(metavar="RUN... TAG", help="Runs or sweeps, and then one tag.")
    ],
    remove: Annotated[bool, Option("--remove", help="Take the tag off.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        *names, word = words
        if not names or ("/" in word and is_run_or_sweep(word)):
            raise UserError("Give the runs and then a tag, as in: runner tag last baseline")
        if not remove:
            check_tag(word)
        folders = locate_all(names, "records")
        for entry in read_entries(folders, check_alone=False):
            if remove and word not in entry.tags:
                report.output.warn(f"{entry.path} has no tag '{word}'.")
                continue
            with changing_labels(entry.path) as labels:
                (labels.remove if remove else labels.add)(word)
        entries = read_entries(folders, check_alone=False)
        for entry in entries:
            report.output.line(f"{entry.path}: {', '.join(entry.tags) or 'no tags'}")
        report.document([_labels_document(entry) for entry in entries])


def note(
    run: Run,
    text: Annotated[
        str | None, Argument(help="It replaces the note; '' removes it. Without: print it.")
    ] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        [entry] = read_entries([locate(run, "records")], check_alone=False)
        if text is not None:
            check_note(text)
            if entry.note not in ("", text):
                report.output.line(f"It was: {entry.note}")
            with changing_labels(entry.path) as labels:
                labels.note, labels.instead_of = text, entry.configured_note
            [entry] = read_entries([entry.path], check_alone=False)
        report.output.line(f"{entry.path}: {entry.note or 'no note'}")
        report.document(_labels_document(entry))


def _labels_document(entry: RunOrSweep) -> dict[str, object]:
    folder = str(entry.path.absolute())
    return {"id": entry.id, "dir": folder, "tags": entry.tags, "note": entry.note}


def rm(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="[RUN_OR_SWEEP]...", help="Folders, names or ids, or `last`."),
    ] = None,
    status: Annotated[
        list[str] | None,
        Option(help="Those with this status, of the runs named or else of all here."),
    ] = None,
    checkpoints: Annotated[
        bool, Option("--checkpoints", help="Remove only checkpoints; keep the weights.")
    ] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        planned = _plan_removals(report, runs or [], status or [], checkpoints)
        if planned:
            _show_removals(report.output, planned)
        removed = []
        if planned and (yes or _confirmed()):
            for _, removal in planned:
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
) -> list[tuple[RunOrSweep, Removal]]:
    """A run that can't be removed is an error if it was named, and skipped under `--status`."""
    if not (names or status):
        raise UserError("Name the runs to remove, or give a status: runner rm --status failed")
    conditions = query.status_conditions(status)
    names = with_copies(names, "records")
    folders = [each for name in names for each in _folders_named(name, may_hold_runs=bool(status))]
    if status:
        folders = list(map(_unlinked, folders if names else current_folders()))
    folders = places.distinct(folders)
    entries = query.select(read_entries(folders, check_alone=False), conditions)
    chosen = {entry.path.resolve() for entry in entries}
    planned = []
    for entry in entries:
        if entry.path.resolve().parent in chosen and places.is_sweep(entry.path.resolve().parent):
            continue  # This trial is removed with its sweep.
        try:
            removal = (BucketRemoval if address_of(entry.path) else Removal).plan(
                entry.path, checkpoints
            )
        except UserError as error:
            if not status:
                raise UserError(f"{error}\nNothing was removed.") from None
            report.output.warn(f"Left out: {error}")
        else:
            if removal.checkpoints != []:  # None stands for the whole folder.
                planned.append((entry, removal))
    return planned


def _show_removals(output: Output, planned: list[tuple[RunOrSweep, Removal]]) -> None:
    """Print a line for each removal, never truncated: the user confirms from these lines."""
    for entry, removal in planned:
        about = [str(entry.status)]
        if isinstance(entry, SweepEntry):
            about.append(f"a sweep of {counted(entry.trial_count, 'trial')}")
        if entry.tags:
            about.append(f"tagged {', '.join(entry.tags)}")
        if removal.checkpoints and not entry.status.is_done:
            about.append("a resume would start over")
        what = "" if removal.checkpoints is None else "the checkpoints of "
        line = f"{decimal(removal.size):>10}  {what}{entry.path}  ({'; '.join(about)})"
        output.line(one_line(line))
        if kept := [str(path.relative_to(removal.folder)) for path in removal.kept]:
            output.line(one_line(f"{'':12}but not what was added: {first_few(kept, 10)}"))
    output.line(f"{decimal(sum(removal.size for _, removal in planned)):>10}  in all")


def _unlinked(folder: Path) -> Path:
    """The run itself, for a link such as runs/latest that points to a run beside it."""
    real = folder.resolve()
    is_beside = folder.is_symlink() and real.parent == folder.parent.resolve()
    return folder.with_name(real.name) if is_beside else folder


def _folders_named(name: str, may_hold_runs: bool) -> list[Path]:
    """The folders that a name stands for. Stricter than `locate`, as a wrong guess loses a run."""
    path = local_path(name, "The run")
    if name not in ("", "last") and os.path.lexists(path) and not is_run_or_sweep(path):
        inside = list(folders_under(path))
        if inside and may_hold_runs:
            return inside
        advice = " Name the runs in it, or choose among them with --status." if inside else ""
        raise UserError(f"{name} is not a run or sweep.{advice}")
    found = locate(name, "records")
    is_exact = found in (path, RUNS / path) or name in (found.name, Entry(found).name)
    if len(name) < _SHORTEST_ID and not is_exact:
        raise UserError(f"To remove a run by its id, give at least {_SHORTEST_ID} characters.")
    return [found]


def _confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("There is no terminal to ask on, so nothing was removed. Add --yes.")
    typer.echo("Remove for good? [y/N] ", nl=False, err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def cache(
    prune: Annotated[
        bool, Option("--prune", help="Remove the prepared data that no live run uses.")
    ] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    with reporting(as_json, debug) as report:
        listed, kept, freed = [], 0, 0
        for entry in (*cache_entries(), *cached_copies()):
            removed = prune and entry.remove_unless_used()
            in_use = not removed if prune else entry.in_use()
            state = "removed" if removed else "in use" if in_use else ""
            line = f"{decimal(entry.size):>10}  {entry.name}  {state}"
            report.output.line(one_line(line.rstrip()))
            about = {"dir": str(entry.path), "kind": entry.kind, "bytes": entry.size}
            listed.append(about | {"in_use": in_use, "removed": removed})
            if removed:
                freed += entry.size
            else:
                kept += entry.size
        folder, downloads = cache_folder(), size_of(cache_folder() / "downloads")
        if prune:
            report.output.line(f"Removed {decimal(freed)}.")
        report.output.line(f"{folder} holds {decimal(kept)} of prepared data.")
        if downloads:
            report.output.line(f"Its downloads, which --prune leaves, take {decimal(downloads)}.")
        sizes = {"bytes": kept, "removed_bytes": freed, "download_bytes": downloads}
        report.document({"dir": str(folder), **sizes, "entries": listed})
