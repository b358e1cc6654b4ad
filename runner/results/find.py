"""From what a user typed to the folder of a run or sweep.

Every training run imports this module and few call it, so `entries` is imported only when needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common import findings
from runner.common.files.addresses import address_of, is_address, local_copy, with_addresses
from runner.common.files.paths import local_path
from runner.common.words import argument
from runner.errors import RunnerError, StoreError, UserError, closest, warn
from runner.store import places
from runner.store.bucket import fetch_runs
from runner.store.places import RUNS, folders_here, folders_under, is_folder, is_run_or_sweep

if TYPE_CHECKING:
    from runner.results.entries import Entry
    from runner.store.bucket.copies import Need

_MAX_LISTED = 8


def find_folder(name: str, need: Need = "files") -> Path:
    """The run or sweep for a path, `last`, a name, a folder's name or the start of an id."""
    path = locate(name, need)
    if not any((path / marker).is_file() for marker in ("run.json", "sweep.json")):
        raise UserError(f"{path} has no run.json, so it can be shown but not built on.")
    return path


def find_run(name: str, note: Callable[[str], None] = warn) -> Path:
    """As `find_folder`, but a sweep stands for its best trial. `note` reports the choice."""
    path = locate(name, "records")
    [path] = fetch_runs([best_trial(path, note) if places.is_sweep(path) else path], "files")
    return find_folder(str(path))


def best_trial(path: Path, note: Callable[[str], None] = warn) -> Path:
    """The trial that stands for a sweep's best setting. `note` reports the choice."""
    from runner.results.entries import SweepEntry

    sweep = SweepEntry(path)
    ls = f"`runner ls {argument(path)}`"
    if sweep.notes:
        raise UserError(f"{sweep.notes[0]} Name one of the sweep's trials: {ls}.")
    if (best_folder := sweep.best_folder) is None:
        raise UserError(
            f"{path} is a sweep with no best setting, as none has finished with a value. "
            f"Name one of its trials: {ls} lists them."
        )
    if not is_run_or_sweep(best_folder):
        raise UserError(
            f"{best_folder}, the sweep's best trial, is gone. Name another: {ls} lists them."
        )
    best = (record := sweep.current_record()) and record["best"]
    params = best.get("params") if best else None
    values = [f"{key}={value}" for key, value in params.items()] if isinstance(params, dict) else []
    setting = "its best setting" if sweep.status.is_done else "its best setting so far"
    setting += f" ({', '.join(values)})" if values else ""
    note(f"{path} is a sweep. Using trial {best_folder.name}, of {setting}: {best_folder}")
    return best_folder


def find_folds(name: str) -> list[Path]:
    """The trials of a cross-validated sweep's best setting. Empty for anything else.

    The first is the sweep's `best_trial`, which stands for them where there is no mean.
    """
    from runner.results.entries import SweepEntry

    path = locate(name, "records")
    record = SweepEntry(path).current_record() if places.is_sweep(path) else None
    if not (record and (best := record["best"])):
        return []
    own = (trial for trial in record["trials"] if trial["setting"] == best["setting"])
    trials = [trial for trial in own if trial["value"] is not None]
    if len({str(trial["params"].get("split.fold")) for trial in trials}) < 2:
        return []
    folders = sorted((Path(t["dir"]) for t in trials), key=lambda each: each != Path(best["dir"]))
    if gone := [folder.name for folder in folders if not is_run_or_sweep(folder)]:
        findings.fail(
            "missing_folds",
            f"Some folds of {path} are gone, so the average would be another model's: "
            f"{', '.join(gone)}. Put them back, or name one trial.",
        )
    return fetch_runs([folder for folder in folders if folder.name not in gone], "files")


def locate(name: str, need: Need = "curves") -> Path:
    """As `find_folder`, but a damaged run is accepted too. `need` says what to fetch."""
    found = name if is_address(name) else _locate_here(name)
    if (address := address_of(found)) is None or found == local_copy(address, "view"):
        return Path(found)
    [path] = fetch_runs([address], need)
    if not is_run_or_sweep(path):
        raise UserError(with_addresses(_not_found_message(str(path), path, [])))
    return path


def _locate_here(name: str) -> Path:
    from runner.results.entries import Entry

    if not name:
        raise UserError("The run's name is empty. `runner ls` lists the runs here.")
    path = local_path(name, "The run")
    if is_run_or_sweep(path):
        return path
    if name == "last":
        return last_run()
    if is_run_or_sweep(RUNS / path):
        return RUNS / path
    entries = [Entry(folder) for folder in folders_here()]
    trials = (Entry(f) for e in entries if e.kind == "sweep" for f in folders_under(e.path))
    if found := _match(name, entries) or _match(name, list(trials)):
        return found
    raise UserError(_not_found_message(name, path, entries))


def last_run(besides: Path | None = None) -> Path:
    """The run or sweep last started or resumed, other than the run `besides` and its sweep."""
    from runner.results.entries import Entry

    own = besides and besides.resolve()
    others = (f for f in folders_here() if not (own and own.is_relative_to(f.resolve())))
    if not (entries := list(map(Entry, others))):
        raise UserError("There are no runs here yet. Start one with `runner train`.")
    return max(entries, key=lambda entry: max([entry.created, *entry.resumed])).path


def locate_all(names: Sequence[str], need: Need = "curves") -> list[Path]:
    """As `locate`, but a folder of runs stands for all of them."""
    folders: list[Path] = []
    for name in with_copies(names, need):
        is_parent = name not in ("", "last") and not is_run_or_sweep(name)
        folders += (list(folders_under(Path(name))) if is_parent else []) or [locate(name, need)]
    return places.distinct(folders)


def folders_to_list(names: Sequence[str], trials: bool, need: Need = "records") -> list[Path]:
    """What `ls` lists for `names`, or for here. With `trials`, sweeps are replaced by trials."""
    if not names:
        return _with_trials(current_folders(need)) if trials else current_folders(need)
    folders: list[Path] = []
    for name in with_copies(names, need):
        path = Path(name).expanduser() if is_folder(name) else locate(name, need)
        is_named = is_run_or_sweep(path)
        inside = [path] if is_named else list(folders_under(path))
        folders += _with_trials(inside) if trials or is_named else inside
    return places.distinct(folders)


def with_copies(names: Sequence[str], need: Need) -> list[str]:
    """The names, with a fresh local copy in place of each address."""
    copies = iter(fetch_runs(list(filter(is_address, names)), need))
    return [str(next(copies)) if is_address(name) else name for name in names]


def current_folders(need: Need = "records") -> list[Path]:
    """The runs and sweeps of the working folder. Those in buckets are as they are there now."""
    try:
        return [each for each in fetch_runs(folders_here(), need) if is_run_or_sweep(each)]
    except RunnerError as error:  # A list that lacks some runs would give a wrong best or mean.
        raise StoreError(
            f"Some runs that were started here are in a bucket. {error}\n"
            "Name a folder, as in `runner ls runs`, or forget them with `runner cache --prune`."
        ) from None


def _with_trials(folders: list[Path]) -> list[Path]:
    return [each for f in folders for each in (folders_under(f, 1) if places.is_sweep(f) else [f])]


def _match(name: str, entries: list[Entry]) -> Path | None:
    tests: list[Callable[[Entry], bool]] = [
        lambda entry: name in (entry.id, entry.name),
        lambda entry: name == entry.path.name,
        lambda entry: entry.id.startswith(name.lower()),
    ]
    for test in tests:
        matches = sorted(filter(test, entries), key=lambda entry: entry.created, reverse=True)
        if len(matches) == 1:
            return matches[0].path
        if matches:
            lines = [f"  {entry.id:8}  {entry.path}" for entry in matches[:_MAX_LISTED]]
            if len(matches) > _MAX_LISTED:
                lines.append(f"  and {len(matches) - _MAX_LISTED:,} more")
            raise UserError(
                f"'{name}' fits {len(matches):,} runs. Give one's id or folder, newest first:\n"
                + "\n".join(lines)
            )
    return None


def _not_found_message(name: str, path: Path, entries: list[Entry]) -> str:
    if is_folder(name):
        if next(folders_under(path, depth=2), None):
            return f"'{name}' holds runs, but is not one. `runner ls {argument(name)}` lists them."
        if not address_of(path):
            return f"There is no run at '{name}'. `runner ls` lists the runs here."
    if address_of(path):
        return f"There is no run at '{name}', nor under it."
    if path.parent != Path() and is_run_or_sweep(path.parent):
        return f"There is no run at '{name}'. Did you mean its folder, '{path.parent}'?"
    known = {text for entry in entries for text in (entry.name, entry.id, str(entry.path))}
    match = closest(name, [*known, "last"], cutoff=0.7)
    guess = f" Did you mean '{match}'?" if match else ""
    problem = f"There is no run at '{name}', nor one of that name or id."
    return f"{problem}{guess} `runner ls` lists them."
