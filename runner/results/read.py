"""Opening runs and sweeps to look at them. Nothing that they name is imported, run or resolved."""

import copy
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from runner.errors import StoreError
from runner.results.entries import Entry, field_of, finite
from runner.results.settings import SettingsReader
from runner.store.lock import FolderLock
from runner.store.places import folders_under


def read_entries(folders: Iterable[Path]) -> list[Entry]:
    reader = SettingsReader()
    entries = [Entry.identify(folder).load() for folder in folders]
    for entry in entries:
        if entry.kind == "run":
            try:
                entry.settings = reader.read(entry.path / "config.yaml")
            except StoreError as error:
                entry.notes.append(str(error))
    return entries


def trial_folder(sweep: Entry, trial: dict[str, Any]) -> Path | None:
    """By the last part of its `dir`, so that a sweep can be moved, and leads nowhere outside."""
    name = PureWindowsPath(field_of(trial, "dir", str, "")).name  # Splits at either slash.
    return sweep.path / name if name not in ("", "..") and "\0" not in name else None


def read_trials(sweep: Entry) -> list[Entry]:
    """Those that have started, in order. They are found even if sweep.json is damaged."""
    return read_entries(sorted(folders_under(sweep.path, 1), key=lambda p: (len(p.name), p.name)))


def current_sweep(sweep: Entry) -> dict[str, Any] | None:
    """sweep.json with its folders where they are now, and what is running marked so."""
    content = copy.deepcopy(sweep.record)
    try:
        content.update(dir=str(sweep.path.absolute()), status=sweep.status)
        for trial in (*content["trials"], *filter(None, [content["best"]])):
            if folder := trial_folder(sweep, trial):
                trial["dir"] = str(folder.absolute())
                if trial.get("status") == "interrupted" and FolderLock(folder).is_held():
                    trial["status"] = "running"
        for setting in content["settings"]:
            statuses = [content["trials"][number]["status"] for number in setting["trials"]]
            setting.update(mean=finite(setting["mean"]), params=dict(setting["params"]))
            if "running" in statuses:
                setting["status"] = "running"
        return content
    except (LookupError, TypeError, ValueError, AttributeError):
        if not sweep.notes:
            sweep.notes.append(f"{sweep.path / 'sweep.json'} is damaged: parts of it are missing.")
        return None


def ranked_trials(sweep: Entry) -> list[Entry]:
    """The sweep's own choice first, then those that ran to the end, by their best value."""
    chosen = trial_folder(sweep, field_of(sweep.record, "best", dict, {}))

    def order(trial: Entry) -> tuple[bool, bool, bool, float]:
        value = trial.best["value"] if trial.best else 0
        value = -value if sweep.record.get("mode") == "max" else value
        is_whole = trial.status in ("finished", "early_stopped")
        return trial.path != chosen, not is_whole, trial.best is None, value

    return sorted(read_trials(sweep), key=order)
