"""Removing and moving runs and sweeps in a bucket, under their leases, and removing copies."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runner.common.files.addresses import address_of, copies_folder, local_copy
from runner.common.files.locks import LEASE_FILE, LOCK_FILE, FolderLock, is_in_use
from runner.common.files.paths import size_of
from runner.errors import UserError
from runner.store.bucket.copies import RECORDS, Copy, Listing, by_folder
from runner.store.bucket.lease import Lease, read_lease
from runner.store.bucket.objects import Objects, in_parallel
from runner.store.bucket.process import call_apart
from runner.store.bucket.upload import LOCAL_ONLY
from runner.store.places import folders_under
from runner.store.removal import OWN_FILE, CacheEntry, Removal, trial_error

_TRAINING_ONLY = re.compile(r"checkpoints/.*")
_ARTEFACT = re.compile(r"artefacts/.*\.json")


@dataclass(frozen=True)
class BucketRemoval(Removal):
    names: list[str]
    """The objects to delete. A record comes last, so that a removal which fails can be repeated."""
    writer: str | None

    @classmethod
    def plan(cls, folder: Path, only_checkpoints: bool) -> Self:
        return call_apart(cls._plan, folder, only_checkpoints)

    def carry_out(self) -> None:
        call_apart(BucketRemoval._delete, self)
        if self.checkpoints is None:
            for use in ("work", "view"):
                shutil.rmtree(local_copy(str(address_of(self.folder)), use), ignore_errors=True)

    @classmethod
    def _plan(cls, folder: Path, only_checkpoints: bool) -> Self:
        objects = Objects(address := str(address_of(folder)))
        parent = Objects(address.rpartition("/")[0])
        if folder.name.isdecimal() and address.count("/") > 2 and parent.about("sweep.json"):
            if not only_checkpoints:
                raise trial_error(folder, folder.parent)
            if (lease := read_lease(parent)) and lease[0]["seconds"]:
                raise UserError(
                    f"{folder} is a trial of a sweep that hasn't ended. Name the sweep."
                )
        sizes: dict[str, int] = {}
        kept = []
        for inner, listing in by_folder(address, objects.listed()).items():
            prefix = f"{inner}/".removeprefix(f"{address}/")
            if FolderLock(folder / prefix).is_held():
                raise UserError(f"{inner} is running. Stop it first.")
            if prefix and not (folder / "sweep.json").exists():
                raise UserError(f"{folder} holds another run, {inner}. Remove that first.")
            own = _own_names(Objects(inner), listing)
            kept += [folder / prefix / name for name in listing.keys() - own]
            own = set(filter(_TRAINING_ONLY.fullmatch, own)) if only_checkpoints else own
            sizes |= {prefix + name: listing[name].size for name in own}
        names = sorted(sizes.keys() - {LEASE_FILE}, key=lambda name: name in RECORDS)
        checkpoints = [folder / name for name in names] if only_checkpoints else None
        writer = lease[0]["writer"] if (lease := read_lease(objects)) else None
        kept = [] if only_checkpoints else sorted(kept)
        return cls(folder, checkpoints, sum(sizes.values()), [], kept, names, writer)

    def _delete(self) -> None:
        def require_unchanged(writer: str | None) -> None:
            if writer != self.writer:
                raise UserError(f"{self.folder} has changed since it was listed, so it stays.")

        lease = Lease(objects := Objects(str(address_of(self.folder)), patience=1))
        lease.acquire(wait=False, before=require_unchanged)
        others = [name for name in self.names if name not in RECORDS]
        for start in range(0, len(others), 100):
            lease.confirm()
            objects.delete(others[start : start + 100])
        objects.delete(self.names[len(others) :])
        lease.release() if self.checkpoints is not None else objects.delete([LEASE_FILE])


def _own_names(objects: Objects, listing: Listing) -> set[str]:
    """What has a name of runner's, or was uploaded under the last lease, as a hook's files are."""
    record, about = read_lease(objects) or (None, None)
    began, ended = (record["began"], about.modified) if record and about else (0, 0)
    return {
        name
        for name, each in listing.items()
        if OWN_FILE.fullmatch(name) or _ARTEFACT.fullmatch(name) or began <= each.modified <= ended
    }


@dataclass
class CachedCopy(CacheEntry):
    """Copies of what is in buckets. A run's own copy stays until all of it is uploaded."""

    @property
    def name(self) -> str:
        return address_of(self.path) or f"{'data' if self.kind == 'data' else 'runs'} from buckets"

    def in_use(self) -> bool:
        if self.kind != "work":
            return is_in_use(self.lock_file)
        folders = (lock.parent for lock in self.path.rglob(LOCK_FILE))
        return any(FolderLock(each).is_held() or _has_unsent_files(each) for each in folders)

    def remove_unless_used(self) -> bool:
        if is_free := not self.in_use():
            shutil.rmtree(self.path, ignore_errors=True)
        return is_free


def cached_copies() -> list[CacheEntry]:
    root = copies_folder()
    places = [(root / use, use) for use in ("view", "data") if (root / use).exists()]
    places += [(path, "work") for path in folders_under(root / "work", depth=20)]
    return [CachedCopy(path, use, size_of(path), root / f"{use}.lock") for path, use in places]


def _has_unsent_files(folder: Path) -> bool:
    copy = Copy(Objects(str(address_of(folder))), "work")
    files = (each for each in copy.scan().items() if not LOCAL_ONLY.fullmatch(each[0]))
    return bool(copy.writers) and not all(copy.is_unchanged(*each) for each in files)


def move(address: str, to: str) -> None:
    """Rename a run. Its copy on this machine is the caller's to move."""
    lease = Lease(source := Objects(address, patience=1))
    lease.acquire()
    names = sorted(source.listed().keys() - {LEASE_FILE})
    in_parallel(lambda name: source.copy(name, Objects(to)), names)
    lease.confirm()
    source.delete(names)
    source.delete([LEASE_FILE])
