"""Removing runs, sweeps, their checkpoints and cached data. Links are never followed."""

import os
import re
import shutil
import stat
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from runner.common.files.json_files import read_json
from runner.common.files.locks import LOCK_FILE, FolderLock, is_in_use
from runner.common.files.paths import cache_folder, size_of
from runner.common.status import Status
from runner.common.words import argument
from runner.errors import RunnerError, StoreError, UserError
from runner.store.places import folders_under, is_run_or_sweep, is_sweep
from runner.store.records import RunRecord

_NAME = re.compile(r"((.+)-[0-9a-f]{32})(\.partial)?")
_RECORDS = ("run.json", "sweep.json")
_TRIAL = re.compile(r"\d{3,}|\.replaced/\d+-\d+")
_CHECKPOINT = re.compile(r"step-\d+\.(safetensors|shards)|\.step-.*")
_ONLY_IN_TRAINING = re.compile(r"code(-\d+)?/.*\.py|(csv|pretrained)/.*")
_OWN_FOLDER = re.compile(
    r"weights|init_from|csv|tensorboard|\.replaced|(weights|checkpoints)/[^/]*(\.shards|\.partial)"
    r"|(artefacts|checkpoints|code(-\d+)?|pretrained|wandb|\.conf|\.code|\.slurm|\.shared)(/.*)?"
)
OWN_FILE = re.compile(
    r"(run|sweep|result|graph|explanation|labels|scores|trace)\.json|config\.yaml"
    r"|(metrics|timing|artefacts/media)\.jsonl|metrics\.csv|splits\.npz|(train|output|\d+)\.log"
    r"|(init_from/)?(preprocessing\.json|trained_rows\.npz)"
    r"|optuna\.journal.*|\.(runner\.(lock|lease.*)|metrics\.jsonl\.copy|\d+\.reply.*)|(.*/)?\..*\.partial"
    r"|weights/(initial|last|best(-\d+)?)\.(safetensors|shards/.*)"
    rf"|checkpoints/({_CHECKPOINT.pattern})(/.*)?"
    r"|artefacts/.*/\d{8,}(-\d+)?\.(png|txt)|code(-\d+)?/.*\.pyc?|csv/.*\.csv"
    r"|tensorboard/(events\..*|sent\.json)|(pretrained|wandb|\.conf|\.code|\.slurm|\.shared)/.*"
)


@dataclass(frozen=True)
class Removal:
    """A plan of what to remove from one run or sweep."""

    folder: Path
    checkpoints: list[Path] | None
    """The only files to remove, or None for the whole folder."""
    size: int
    stamp: list[tuple[int, int]]
    kept: list[Path]
    """The files and folders that the user has added, which stay."""

    @classmethod
    def plan(cls, folder: Path, only_checkpoints: bool) -> Self:
        """Work out what to remove. Raises a `UserError` if the folder must stay."""
        if any(each.resolve().is_relative_to(folder.resolve()) for each in folder.parents):
            folder = folder.resolve()  # The path a/weights/.. would vanish along with weights.
        if FolderLock(folder).is_held():
            raise UserError(f"{folder} is running. Stop it first.")
        _check_removable(folder, only_checkpoints)
        checkpoints = _checkpoints(folder) if only_checkpoints else None
        kept = [] if only_checkpoints else list(_added_by_user(folder))
        size = sum(map(size_of, [folder] if checkpoints is None else checkpoints))
        return cls(folder, checkpoints, size - sum(map(size_of, kept)), _stamp(folder), kept)

    def carry_out(self) -> None:
        """Remove the files under the folder's lock, so no resume starts in a half-removed run."""
        lock = FolderLock(self.folder)
        try:
            if _stamp(self.folder) != self.stamp or not lock.acquire():
                raise UserError(f"{self.folder} has changed since it was listed, so it stays.")
            _check_removable(self.folder, self.checkpoints is not None)
            if self.checkpoints is not None:
                for path in self.checkpoints:
                    _delete(path)
                return
            kept = {*self.kept, *_added_by_user(self.folder)}
            around = {folder for path in kept for folder in path.parents}
            # run.json or sweep.json goes last, so that a removal which fails can be repeated.
            for path in sorted(self.folder.iterdir(), key=lambda path: path.name in _RECORDS):
                if path != lock.path:
                    _delete(path, kept, around)
            if os.name != "posix":
                lock.release()  # Windows doesn't remove a file that is open.
            lock.path.unlink()
            lock.release()  # NFS doesn't remove a folder with an open file.
            if not kept:
                self.folder.rmdir()
        except OSError as error:
            raise StoreError(f"Can't remove all of {self.folder}: {error.strerror}.") from None
        finally:
            lock.release()


@dataclass
class CacheEntry:
    """A folder of arrays that `data.cache` has prepared."""

    path: Path
    kind: str
    size: int
    lock_file: Path
    """The file that a process locks while it prepares the entry."""

    @property
    def name(self) -> str:
        return self.path.name

    def in_use(self) -> bool:
        if self.path.suffix == ".partial":
            return is_in_use(self.lock_file)
        return any(map(is_in_use, self.path.glob("*.npy")))

    def remove_unless_used(self) -> bool:
        from filelock import FileLock, Timeout  # Slow to import, and `rm` needs none of it.

        try:
            with FileLock(self.lock_file, timeout=0):
                if any(map(is_in_use, self.path.glob("*.npy"))):
                    return False
                (self.path / "index.json").unlink(missing_ok=True)  # So no run starts using it.
                shutil.rmtree(self.path)
        except Timeout:
            return False
        except FileNotFoundError:
            pass  # Another prune was quicker.
        except OSError as error:
            raise StoreError(f"Can't remove {self.path}: {error.strerror}.") from None
        return True


def cache_entries() -> list[CacheEntry]:
    """The entries, largest first. Anything else that lies in the folder is not ours."""
    found = [
        CacheEntry(path, name[2], size_of(path), path.with_name(f"{name[1]}.lock"))
        for path in (cache_folder() / "prepared").glob("*")
        if (name := _NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()
    ]
    return sorted(found, key=lambda entry: -entry.size)


def _added_by_user(folder: Path) -> Iterator[Path]:
    """The files and folders that have no name of runner's, and that training didn't write.

    A hook's or library's file is known by its timestamp: between the run's last start and its end.
    """
    began, ended, is_done = 0.0, 0.0, False
    with suppress(RunnerError, OSError, KeyError, TypeError, ValueError):
        record = read_json(folder / "run.json", RunRecord)
        created = datetime.fromisoformat(record["created"])
        resumed = [datetime.fromisoformat(each["time"]) for each in record["resumes"]]
        began = max([created, *resumed]).timestamp()
        # In a copy of a run, the times are those of copying.
        if (folder / LOCK_FILE).stat().st_mtime <= created.timestamp() + 0.001:
            ended = (folder / "result.json").stat().st_mtime
            is_done = Status(str(read_json(folder / "result.json")["status"])).is_done
    is_of_sweep, queue = is_sweep(folder), sorted(folder.iterdir())
    for path in queue:
        name, about = path.relative_to(folder).as_posix(), path.lstat()
        is_folder = stat.S_ISDIR(about.st_mode)
        is_from_training = began <= about.st_mtime and about.st_ctime <= ended
        is_late = is_done and about.st_mtime > ended and _ONLY_IN_TRAINING.fullmatch(name)
        if path.is_symlink():
            continue
        if is_folder and is_of_sweep and _TRIAL.fullmatch(name):
            yield from _added_by_user(path)
        elif is_folder and (is_from_training or _OWN_FOLDER.fullmatch(name)):
            queue += sorted(path.iterdir())
        elif is_folder or is_late or not (is_from_training or _is_own_file(path, name)):
            yield path


def _is_own_file(path: Path, name: str) -> bool:
    if name.startswith("artefacts/") and name.endswith(".json"):
        with path.open("rb") as file:
            return file.read(16).startswith(b'{\n  "format"')
    return bool(OWN_FILE.fullmatch(name))


def _check_removable(folder: Path, only_checkpoints: bool) -> None:
    real = folder.resolve()
    if not _is_ours(folder):
        raise UserError(f"{folder} is not a run or sweep that runner made.")
    if folder.is_symlink() and not only_checkpoints:
        raise UserError(f"{folder} is a link. To remove the run: runner rm {argument(real)}")
    if is_sweep(real.parent) and FolderLock(real.parent).is_held():
        raise UserError(f"{folder} is a trial of a sweep that is running. Stop that first.")
    if is_sweep(real.parent) and real.name.isdecimal() and not only_checkpoints:
        raise trial_error(folder, real.parent)
    if Path.cwd().is_relative_to(real) and not only_checkpoints:
        raise UserError(f"The working folder is in {real}. Leave it first.")
    for place, _, names in os.walk(real):
        inner = Path(place)
        if inner == real or not {LOCK_FILE, *_RECORDS}.intersection(names):
            continue
        if FolderLock(inner).is_held():
            raise UserError(f"{inner} is running. Stop it first.")
        is_trial = inner.parent == real and is_sweep(real) and inner.name.isdecimal()
        if _is_ours(inner) and not (is_trial or only_checkpoints):
            raise UserError(f"{folder} holds another run, {inner}. Move or remove that first.")


def trial_error(trial: Path, sweep: Path) -> UserError:
    return UserError(
        f"{trial} is a trial, which its sweep's leaderboard counts on. Remove only its "
        f"checkpoints with --checkpoints, or the whole sweep: runner rm {argument(sweep)}"
    )


def _is_ours(folder: Path) -> bool:
    """Whether runner made the folder. Other tools write a run.json or a metrics.jsonl too."""
    for name in _RECORDS:
        with suppress(RunnerError):
            if {"id", "name", "created"} <= read_json(folder / name).keys():
                return True
    return (folder / LOCK_FILE).is_file() and is_run_or_sweep(folder)


def _checkpoints(folder: Path) -> list[Path]:
    trials = (trial for trial in folders_under(folder, 1) if not trial.is_symlink())
    places = [run / "checkpoints" for run in (trials if is_sweep(folder) else [folder])]
    if linked := next((place for place in places if place.is_symlink()), None):
        raise UserError(f"{linked} is a link to {linked.resolve()}. Remove those files yourself.")
    found = (path for place in places for path in place.glob("*"))
    shared = folder.glob(".shared") if is_sweep(folder) else ()
    return sorted([*shared, *(path for path in found if _CHECKPOINT.fullmatch(path.name))])


def _stamp(folder: Path) -> list[tuple[int, int]]:
    """A value that changes when the run is resumed, or another takes its place."""
    found = []
    for name in (*_RECORDS, "result.json"):
        with suppress(OSError):
            about = (folder / name).stat()
            found.append((about.st_ino, about.st_mtime_ns))
    return found


def _delete(path: Path, kept: Set[Path] = frozenset(), around: Set[Path] = frozenset()) -> None:
    """Delete `path`, except for what is `kept`. `around` are the parents of the kept paths."""
    if path in kept:
        return
    if path in around:
        for inner in list(path.iterdir()):
            _delete(inner, kept, around)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
