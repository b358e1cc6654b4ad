"""Uploading a run or a sweep while it goes on, so that the bucket can be resumed at any moment.

Files go up in the order in which they depend on one another, and a checkpoint's own file comes
after all that it needs. They are opened in the opposite order, so none is older than one that
relies on it, and the run may prune them meanwhile.
"""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from runner.common.files.locks import LEASE_FILE, LOCK_FILE
from runner.common.status import Status
from runner.errors import StoreError, UserError
from runner.store.bucket.copies import RECORDS, Copy, Listing, by_folder, refresh
from runner.store.bucket.lease import Lease, LeaseLostError, read_lease
from runner.store.bucket.objects import (
    Objects,
    UnreachableError,
    etag_of,
    in_parallel,
    lease_seconds,
)
from runner.store.bucket.process import say
from runner.store.damage import read_metadata

LOCAL_ONLY = re.compile(  # Half-written files, and what means something only on this machine.
    r"(.*/)?\.[^/]*\.(partial|copy|reply)(/.*)?|\.(shared|slurm)/.*|(weights|checkpoints)/\..*"
)
_UNFIT = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_CHECKPOINT = re.compile(r"checkpoints/step-\d+\.safetensors")
_SHARD = re.compile(r"(checkpoints/step-\d+)\.shards/.*")
_RESULT, _RESTORED = "result.json", ("weights/best.safetensors", "weights/last.safetensors")
PATIENCE = 20
"""For how many of the lease's periods a run that has ended waits for a failing store."""
Opened = dict[str, tuple[BinaryIO, os.stat_result]]


class Uploader:
    """The one writer of an address. `kind` is run or sweep. The local folder is locked already."""

    def __init__(self, address: str, kind: str) -> None:
        self.address, self.kind = address, kind

    def open(self, patience: float) -> None:
        """Take the lease, bring the local folder up to date, and start uploading its changes."""
        self.objects = Objects(self.address, patience)
        self.copy, self.lease = Copy(self.objects, "work"), Lease(self.objects)
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._give_up_at, self._patience = math.inf, math.inf
        self._sent: set[str] = set()
        self._left_out: set[str] = set()
        files, folders = self.objects.children()
        names, record = sorted(files + folders), f"{self.kind}.json"
        if names and not ({record, LEASE_FILE} & {*files} and {*RECORDS} & {*files} <= {record}):
            raise UserError(
                f"{self.address} holds other files ({', '.join(names[:3])}), and is not a "
                f"{self.kind}. Choose a new or empty folder for {self.kind}.dir."
            )
        self.lease.acquire(dead=self.copy.writers, before=self._note_writer)
        threading.Thread(target=self._keep_lease, daemon=True).start()
        try:
            self._pull()
        except BaseException:
            with suppress(StoreError):
                self.lease.release()
            raise
        self.objects.patience = Objects.patience
        threading.Thread(target=self._keep_uploading, daemon=True).start()

    def _pull(self) -> None:
        record = f"{self.kind}.json"
        runs = by_folder(self.address, self.objects.listed())
        listing = runs.pop(self.address)
        self._is_new = not any(name == record or "/" in name for name in listing) and not runs
        self._drop_stray_shards(listing)
        is_ahead = bool(self.copy.writers)
        for name in self._checkpoints() if is_ahead else ():
            if name not in listing and self._shards_elsewhere(name):  # It can't become whole.
                (self.copy.path / name).unlink()
                shutil.rmtree((self.copy.path / name).with_suffix(".shards"), ignore_errors=True)
        own = {name: each for name, each in listing.items() if not name.startswith(LEASE_FILE)}
        self.copy.pull(own, lambda _: True, is_ahead)
        self.copy.writers = [self.lease.record["writer"]]
        self.copy.save()
        if self.kind == "sweep":
            for trial in () if is_ahead else self.copy.path.glob("[0-9][0-9][0-9]*/"):
                if f"{self.address}/{trial.relative_to(self.copy.path).as_posix()}" not in runs:
                    shutil.rmtree(trial)  # Of a sweep that has been removed from the bucket.
            refresh(runs, "curves", "work")

    def _note_writer(self, last: str | None) -> None:
        """The local folder is ahead of the bucket only if nobody else has written there since."""
        is_ours = last is not None and last in self.copy.writers
        self.copy.writers = [str(last), self.lease.record["writer"]] if is_ours else []
        self.copy.save()

    def flush(self, patience: float = PATIENCE, drop_all: bool = False) -> None:
        """Return once every file is in the bucket. `drop_all` lets its last checkpoint go too."""
        self._patience = patience * lease_seconds()
        self._give_up_at, has_warned = time.monotonic() + self._patience, False
        try:
            while True:
                try:
                    with self._turn:
                        return self._finish(drop_all)
                except UnreachableError as error:
                    if time.monotonic() > self._give_up_at:
                        raise StoreError(
                            f"{error} Not all files were uploaded. They are in this machine's "
                            "cache, and the same command here sends them."
                        ) from None
                    if not has_warned:
                        say(f"Warning: {error} Trying again for {self._patience:.0f} s.")
                    has_warned = True
                    time.sleep(1)
        finally:
            self._give_up_at = self._patience = math.inf

    def _finish(self, drop_all: bool) -> None:
        # A write of an earlier holder, or one of ours that had timed out, may have landed late.
        listing = self.objects.listed() if self._sent and self.kind == "run" else None
        for name in self._sent & self.copy.files.keys() if listing else ():
            if listing and (name not in listing or listing[name].etag != self.copy.files[name][0]):
                del self.copy.files[name]
        self._sent.clear()
        while self._round():
            pass
        self._prune(drop_all)

    def close(self, is_discarded: bool) -> None:
        """Upload the last lines of the log, or take back a run that never began, and let go."""
        self._closed.set()
        self._give_up_at = self._patience = 0  # A round may be waiting for another machine.
        with self._turn:
            has_trained = any(map(_is_tensors, self.copy.files))
            if self._is_new and (is_discarded or not self.copy.files) and not has_trained:
                self.lease.confirm()
                self.objects.delete(self.copy.files)
                return self.objects.delete([LEASE_FILE])
        with suppress(StoreError, OSError):
            self.flush(patience=0)
        return self.lease.release()

    def _has_record(self) -> bool:
        return (self.copy.path / f"{self.kind}.json").exists()

    def _keep_lease(self) -> None:
        while self.lease.record["seconds"]:
            time.sleep(lease_seconds() / 5)
            try:
                self.lease.renew()
            except LeaseLostError:
                self._closed.set()
                # Every process of the run checks that file before it writes.
                (self.copy.path / LOCK_FILE).unlink(missing_ok=True)
                return
            except StoreError:
                continue

    def _keep_uploading(self) -> None:
        """A new checkpoint goes up at once, and other changes now and then."""
        due_at, is_failing = 0.0, False
        while not self._closed.wait(lease_seconds() / 20):
            if time.monotonic() > due_at or self._unsent_checkpoint():
                try:
                    with self._turn:
                        if not self._closed.is_set() and self._round():
                            self._prune(drop_all=False)
                    is_failing = False
                except (StoreError, OSError) as error:
                    if not (is_failing or isinstance(error, LeaseLostError)):
                        say(f"Warning: {error} The {self.kind} goes on, and uploads are retried.")
                    is_failing = True
                due_at = time.monotonic() + lease_seconds() / 3

    def _checkpoints(self) -> list[str]:
        names = (f"checkpoints/{path.name}" for path in self.copy.path.glob("checkpoints/step-*"))
        return sorted(filter(_CHECKPOINT.fullmatch, names), key=_step)

    def _unsent_checkpoint(self) -> str | None:
        """The newest that isn't uploaded. A slow store thus skips some, and falls no further."""
        for name in reversed(self._checkpoints()):
            with suppress(FileNotFoundError):
                if not self.copy.is_unchanged(name, (self.copy.path / name).stat()):
                    return name
        return None

    def _round(self) -> bool:
        """Upload what has changed, with one checkpoint at most. Returns whether there was one."""
        if not self._has_record():
            return False
        with ExitStack() as held:
            held.callback(self.copy.save)
            result, restored = self._open([_RESULT], held), self._open(_RESTORED, held)
            name = self._unsent_checkpoint()
            shards = [f"{name}".replace(".safetensors", f".shards/{n}") for n in self._shards(name)]
            needed, checkpoint = self._open(shards, held), self._open([name] if name else [], held)
            elsewhere = [each for each in shards if each not in needed]
            ranked = [
                n for n in self.copy.scan() if n.startswith("weights/") and n not in _RESTORED
            ]
            needed |= self._open(ranked, held)
            record, config = self._open(RECORDS, held), self._open(["config.yaml"], held)
            if (record or config) and _is_going_on(latest := self._open([_RESULT], held)):
                self._send(latest)  # An earlier outcome must not pass for that of a new config.
                result = {}
            special = {_RESULT, *RECORDS, "config.yaml"}
            rest = [n for n in self.copy.scan() if n not in special and not _is_tensors(n)]
            in_parallel(self._open_and_send, rest)
            if checkpoint and elsewhere:
                self.lease.record.update({"wants": name, "keeps": self._checkpoints()})
                self.lease.renew()
            for files in (config, record, needed):
                self._send(files)
            if checkpoint and elsewhere:
                self._await(elsewhere)
            for files in (checkpoint, restored, result):
                self._send(files)
            return bool(checkpoint)

    def _open(self, names: Iterable[str], held: ExitStack) -> Opened:
        """Those of the files that exist, and have changed."""
        opened = {}
        for name in (name for name in names if not LOCAL_ONLY.fullmatch(name)):
            with suppress(FileNotFoundError):
                if not self.copy.is_unchanged(name, (self.copy.path / name).stat()):
                    file: BinaryIO = held.enter_context((self.copy.path / name).open("rb"))
                    opened[name] = file, os.fstat(file.fileno())
        return opened

    def _open_and_send(self, name: str) -> None:
        with ExitStack() as held:
            if not _UNFIT.search(name):
                self._send(self._open([name], held))
            elif name not in self._left_out:  # It must not keep the checkpoints back.
                self._left_out.add(name)
                say(f"Warning: No bucket takes the name {name!a}, so that file isn't uploaded.")

    def _send(self, files: Opened) -> None:
        for name, (file, about) in files.items():
            self.lease.confirm()
            etag = etag_of(self.objects.upload(name, file, about.st_size))
            self.copy.files[name] = etag, about.st_size, about.st_mtime_ns, about.st_ino or 1
            self._sent.add(name)
            self._give_up_at = time.monotonic() + self._patience

    def _shards(self, checkpoint: str | None) -> list[str]:
        header = read_metadata(self.copy.path / checkpoint) if checkpoint else None
        return list(json.loads(header["shards"])["files"]) if header and "shards" in header else []

    def _shards_elsewhere(self, checkpoint: str) -> bool:
        folder = (self.copy.path / checkpoint).with_suffix(".shards")
        return not all((folder / name).exists() for name in self._shards(checkpoint))

    def _await(self, shards: list[str]) -> None:
        while not self.objects.listed("checkpoints").keys() >= set(shards):
            if time.monotonic() > self._give_up_at:
                raise UnreachableError("Another machine hasn't uploaded its part of a checkpoint.")
            self.lease.confirm()
            time.sleep(lease_seconds() / 80)

    def _prune(self, drop_all: bool) -> None:
        """Delete what the run has deleted. A checkpoint goes only once a later one is whole."""
        gone = {name for name in self.copy.files if not os.path.lexists(self.copy.path / name)}
        # If somebody is emptying the cache, the bucket must not follow.
        if not (gone and self._has_record() and (self.copy.path / LOCK_FILE).exists()):
            return
        if not drop_all:
            stored = sorted(filter(_CHECKPOINT.fullmatch, self.copy.files), key=_step)
            if self._unsent_checkpoint() or not self._checkpoints():
                # The last one may still need the ranked weights and the images of its time.
                gone &= set(stored[:-1])
            gone -= {*stored[-1:], _RESULT, "config.yaml", "metrics.jsonl"}
        gone = {name for name in gone if not _SHARD.fullmatch(name)}
        self.lease.confirm()
        self.objects.delete(gone)
        for name in gone:
            del self.copy.files[name]
        if any(map(_SHARD.fullmatch, self.copy.files)):
            self._drop_stray_shards(self.objects.listed("checkpoints"))
        self.copy.save()

    def _drop_stray_shards(self, listing: Listing) -> None:
        """Shards without their checkpoint's file must not pass for those of a later attempt."""
        for name in (strays := [n for n in listing if _is_stray(n, listing)]):
            del listing[name]
            self.copy.files.pop(name, None)
        self.objects.delete(strays)


class ShardUploader:
    """On a machine other than the first process's: uploads its shards, as the lease asks."""

    def __init__(self, address: str) -> None:
        self.address = address

    def open(self) -> None:
        self.objects = Objects(self.address, patience=1)
        self.copy, lease = Copy(self.objects, "work"), read_lease(self.objects)
        self.copy.writers = []
        listing = {n: each for n, each in self.objects.listed().items() if n != LEASE_FILE}
        self.copy.pull(listing, lambda _: True, is_ahead=False)
        self._writer, self._give_up_at = lease and lease[0]["writer"], math.inf
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Wait until the first process has let go, since it may want the last shards."""
        self._give_up_at = time.monotonic() + lease_seconds()
        self._thread.join()

    def _follow(self) -> None:
        sent, renewals = set[Path](), 0
        while time.monotonic() < self._give_up_at:
            with suppress(UnreachableError, FileNotFoundError):
                found = read_lease(self.objects)
                if not found or found[0]["writer"] != self._writer or not found[0]["seconds"]:
                    return
                lease = found[0]
                if lease["renewals"] != renewals:
                    renewals = lease["renewals"]
                    self._give_up_at = max(self._give_up_at, time.monotonic() + lease["seconds"])
                wanted, kept = _step(lease["wants"] or "0"), list(map(_step, lease["keeps"]))
                for folder in list(self.copy.path.glob("checkpoints/.step-*.shards*")):
                    if (step := _step(folder.name)) == wanted and folder not in sent:
                        in_parallel(self._send, list(folder.glob("rank-*")))
                        sent.add(folder)
                    elif step < max(kept, default=0) and step not in (wanted, *kept):
                        shutil.rmtree(folder)
            time.sleep(lease_seconds() / 40)

    def _send(self, path: Path) -> None:
        name = f"checkpoints/{path.parent.stem.lstrip('.')}/{path.name}"
        with path.open("rb") as file:
            self.objects.upload(name, file, path.stat().st_size)


def _step(name: str) -> int:
    return int(re.findall(r"\d+", name)[0])


def _is_tensors(name: str) -> bool:
    return bool(name.startswith("weights/") or _CHECKPOINT.fullmatch(name) or _SHARD.match(name))


def _is_stray(name: str, listing: Iterable[str]) -> bool:
    return (
        shard := _SHARD.fullmatch(name)
    ) is not None and f"{shard[1]}.safetensors" not in listing


def _is_going_on(result: Opened) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return json.load(result[_RESULT][0])["status"] == Status.INTERRUPTED
    return False
