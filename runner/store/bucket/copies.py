"""Bringing a local copy up to date with the bucket, with no more files than a command needs."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from runner.common.files.addresses import Use, copies_folder, is_placeholder, local_copy
from runner.common.files.locks import LEASE_FILE, LOCK_FILE, FolderLock
from runner.errors import DataError, StoreError
from runner.store.bucket.lease import read_lease
from runner.store.bucket.objects import ConflictError, Objects, Stored, in_parallel
from runner.store.places import MAX_DEPTH, folders_under

Need = Literal["records", "curves", "artefacts", "files"]
Listing = dict[str, Stored]
RECORDS = ("run.json", "sweep.json")
_SMALL = r"(run|sweep|result|labels|scores)\.json|config\.yaml|timing\.jsonl"
_NEEDED: dict[Need, str] = {
    "records": _SMALL,
    "curves": rf"{_SMALL}|metrics\.jsonl|(graph|preprocessing)\.json",
    "artefacts": r"(?!trace\.json)[^/]*\.(jsonl?|yaml|npz|txt)|artefacts/.*",
    # The user's code may read back any file that it wrote, but for trackers' and Lightning's.
    "files": r"(?!(wandb|tensorboard|csv)/|trace\.json|.*\.(ckpt|log)$).*",
}
_ON_DEMAND = re.compile(r"(weights|checkpoints)/.*\.safetensors")
_TRIAL = re.compile(r"\d{3,}|\.replaced/[^/]+")


class Copy:
    """A folder, and its ledger: which version of each object it has, and how that file stood."""

    def __init__(self, objects: Objects, use: Use) -> None:
        self.objects = objects
        self.path = local_copy(objects.address, use)
        self._ledger = _beside(self.path, "json")
        self.files: dict[str, tuple[str, int, int, int]] = {}
        """By name: the ETag, size, time of change, and the inode if the file was uploaded."""
        self.writers: list[str] = []
        """The leases under which this copy was last written."""
        self.load()

    def load(self) -> None:
        with suppress(OSError, ValueError):
            self.files, self.writers = json.loads(self._ledger.read_bytes())

    def save(self) -> None:
        (draft := self._ledger.with_suffix(".new")).write_text(
            json.dumps([self.files, self.writers]), encoding="ascii"
        )
        draft.replace(self._ledger)

    def is_unchanged(self, name: str, now: os.stat_result) -> bool:
        _, size, changed_at, inode = self.files.get(name, ("", -1, -1, -1))
        if inode:
            return (now.st_size, now.st_mtime_ns, now.st_ino) == (size, changed_at, inode)
        return now.st_mtime_ns == changed_at  # Whether it is still a placeholder, or fetched.

    def scan(self) -> dict[str, os.stat_result]:
        """The plain files, without those of trials and other runs inside."""
        found, is_sweep = {}, (self.path / "sweep.json").exists()
        for place, folders, names in os.walk(self.path):
            inner = Path(place).relative_to(self.path).as_posix()
            is_nested = LOCK_FILE in names or LEASE_FILE in names
            if inner != "." and (is_nested or (is_sweep and _TRIAL.fullmatch(inner))):
                folders.clear()
                continue
            for path in (Path(place, name) for name in names if name != LOCK_FILE):
                with suppress(FileNotFoundError):
                    if path.is_file() and not path.is_symlink():
                        found[path.relative_to(self.path).as_posix()] = path.stat()
        return found

    def pull(self, listing: Listing, wanted: Callable[[str], object], is_ahead: bool) -> None:
        """Make the folder match the listing. If it `is_ahead`, its own changes stay."""
        local = self.scan()
        for name, now in list(local.items()):
            if not self.is_unchanged(name, now):
                is_good = is_ahead
            elif name in listing:
                is_good = listing[name].etag == self.files[name][0]
            else:
                is_good = is_ahead and not is_placeholder(self.path / name)
            if not is_good:
                del local[name]
                if not (name in listing and wanted(name)):  # Or it is replaced, for other readers.
                    (self.path / name).unlink(missing_ok=True)
        self.files = {n: each for n, each in self.files.items() if n in local and n in listing}

        def fetch(name: str) -> None:
            is_later = _ON_DEMAND.fullmatch(name)
            if is_later or wanted(name):
                path, about = self.path / name, listing[name]
                if got := _download(self.objects, name, about, path, is_empty=bool(is_later)):
                    self.files[name] = got.etag, got.size, path.stat().st_mtime_ns, 0

        try:
            in_parallel(fetch, [name for name in listing if name not in local and _is_safe(name)])
        finally:
            self.save()


def look(addresses: list[str], need: Need, use: Use = "view") -> None:
    """Refresh the copies of these runs, sweeps or folders. Those inside get curves at most."""
    found: dict[str, Listing] = {}
    for address in addresses:
        found |= _runs_under(Objects(address))
        for folder in (path := local_copy(address, use), *folders_under(path)):
            inner = "/".join([address, *folder.relative_to(path).parts])
            is_run = any((folder / name).exists() for name in RECORDS)
            if use == "view" and is_run and inner not in found:
                shutil.rmtree(folder, ignore_errors=True)
    named = {address: found.pop(address) for address in addresses if address in found}
    refresh(found, "records" if need == "records" else "curves", use)
    refresh(named, need, use)


def refresh(runs: dict[str, Listing], need: Need, use: Use) -> None:
    def wanted(name: str) -> object:
        if name.startswith(LEASE_FILE):
            return use == "view" and name == LEASE_FILE
        is_code = use == "work" and name.startswith("code")  # A sweep judges whether to trust it.
        return is_code or re.fullmatch(_NEEDED[need], name, re.S)

    def pull(address: str) -> None:
        copy = Copy(Objects(address), use)
        with locked(copy.path):
            copy.load()
            if use == "view" or not FolderLock(copy.path).is_held():
                lease = read_lease(copy.objects) if copy.writers else None
                is_ahead = lease is not None and lease[0]["writer"] in copy.writers
                if is_ahead and _has_unsent_outcome(copy):
                    (copy.path / "result.json").unlink()  # The trial gets a turn to upload it.
                copy.pull(runs[address], wanted, is_ahead)

    in_parallel(pull, runs)


def _has_unsent_outcome(copy: Copy) -> bool:
    path = copy.path / "result.json"
    return path.exists() and not copy.is_unchanged(path.name, path.stat())


def by_folder(address: str, listing: Listing) -> dict[str, Listing]:
    """A listing, cut into that of the run or sweep itself and those of the runs inside it."""
    inner = {name.rpartition("/")[0] for name in listing if name.endswith(f"/{LEASE_FILE}")}
    found: dict[str, Listing] = {address: {}}
    for name, about in listing.items():
        parents = (parent.as_posix() for parent in Path(name).parents)
        is_sweep = "sweep.json" in listing
        owner = next((p for p in parents if p in inner or (is_sweep and _TRIAL.fullmatch(p))), "")
        own = found.setdefault(f"{address}/{owner}".removesuffix("/"), {})
        own[name.removeprefix(f"{owner}/") if owner else name] = about
    return found


def _runs_under(top: Objects) -> dict[str, Listing]:
    """Walks level by level, as a bucket may hold millions of other objects."""
    runs: list[Objects] = []
    level = [top]
    for _ in range(MAX_DEPTH + 1):
        children = zip(level, in_parallel(Objects.children, level), strict=True)
        level = []
        for objects, (files, folders) in children:
            if {*RECORDS, LEASE_FILE}.intersection(files):
                runs.append(objects)
            else:
                level += [objects.under(name) for name in folders if not name.startswith(".")]
    parts = in_parallel(lambda each: by_folder(each.address, each.listed()), runs)
    return {address: listing for part in parts for address, listing in part.items()}


def fill(address: str, path: Path) -> None:
    """Replace a placeholder with its object, or remove it if a live run has pruned that."""
    with locked(path):
        if is_placeholder(path):
            objects, known = Objects(address, patience=1), path.stat().st_mtime_ns
            if not ((about := objects.about("")) and _download(objects, "", about, path, known)):
                path.unlink()


def publish(address: str, name: str) -> None:
    copy = Copy(objects := Objects(address), "view")
    now, content = objects.about(name), (copy.path / name).read_bytes()
    with suppress(ConflictError):
        if (now and now.etag) == copy.files.get(name, [None])[0]:
            objects.write(name, content, now.version if now else "create")
            return
    if (found := objects.read(name)) is None or found[0] != content:  # An answer may be lost.
        raise StoreError(f"Another command has just changed {address}/{name}. Repeat this one.")


def fetch_data(address: str) -> None:
    """Refresh the copy of a file, a folder, or what a pattern such as parts/*.csv matches."""
    objects, pattern = Objects(address, patience=1), "**"
    about = objects.about("") if address.count("/") > 2 else None
    listing = {"": about} if about and about.size else objects.listed()
    if not listing and (root := re.sub(r"/[^/]*[*?[].*", "", address)) != address:
        objects, pattern = Objects(root, patience=1), address.removeprefix(f"{root}/")
        listing = objects.listed()
    if not (names := [name for name in listing if _matches(name, pattern) and _is_safe(name)]):
        raise DataError(f"There is nothing at {address}.")
    folder = local_copy(objects.address, "data")

    def fetch(name: str) -> None:
        # Addresses may overlap, so no ledger can own a file. Its time stands for its ETag instead.
        path, about = folder / name, listing[name]
        dated = (zlib.crc32(about.etag.encode()) // 4 + 1) * 10**9
        if not (path.is_file() and path.stat().st_mtime_ns == dated):
            _download(objects, name, about, path, dated)

    with locked(local_copy("/".join(address.split("/")[:3]), "data")):
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            if path.relative_to(folder).as_posix() not in listing:
                path.unlink()
                with suppress(OSError):  # An empty folder would pass for a class of images.
                    os.removedirs(path.parent)
        in_parallel(fetch, names)


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern may match the file, or a folder that it is in."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*").replace("/**", "*") + "*")
    parts, wanted = name.split("/"), pattern.split("/")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _download(
    objects: Objects, name: str, about: Stored, path: Path, dated: int = 0, is_empty: bool = False
) -> Stored | None:
    """Replace `path`, at once and whole. It gets the object's time, or else `dated`."""
    draft = _beside(path, "partial")
    draft.write_bytes(b"")
    if (got := about if is_empty else objects.download(name, about, draft)) is None:
        draft.unlink()
        return None
    dated = dated or int(got.modified * 1e9)
    os.utime(draft, ns=(dated, dated))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)
    return got


def _is_safe(name: str) -> bool:
    """A lock means nothing on another machine, and on Windows a name could lead outside."""
    return Path(name).name != LOCK_FILE and not (Path(name).anchor or ".." in Path(name).parts)


def _beside(path: Path, suffix: str) -> Path:
    """A file that goes with a copy, outside it: a data reader must find only what was fetched."""
    copies_folder().mkdir(0o700, parents=True, exist_ok=True)  # The bucket may be private.
    (folder := copies_folder() / "ledgers").mkdir(exist_ok=True)
    return folder / f"{hashlib.sha256(bytes(path)).hexdigest()[:32]}.{suffix}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    from filelock import FileLock  # Slow to import.

    with FileLock(_beside(path, "lock")):
        yield
