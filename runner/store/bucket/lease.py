"""One writer for an address: an object that it keeps rewriting, each time only if unchanged.

A lease that hasn't been rewritten for its `seconds` has lapsed. Only the store's clock tells that.
"""

from __future__ import annotations

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict, cast

from runner.common.files.json_files import FORMAT, check_format
from runner.common.files.locks import LEASE_FILE
from runner.errors import StoreError, UserError
from runner.store.bucket.objects import ConflictError, Objects, Stored, lease_seconds
from runner.store.bucket.process import say

if TYPE_CHECKING:
    from obstore import PutMode


class LeaseLostError(StoreError):
    """Another writer has taken the lease."""


class LeaseRecord(TypedDict):
    format: int
    writer: str
    host: str
    seconds: float
    """0 once it is released."""
    began: float
    """When it was taken, by the store's clock."""
    renewals: int
    """Makes each version's content differ, and so its ETag."""
    wants: str | None
    """The checkpoint whose shards the other machines are to upload."""
    keeps: list[str]
    """The checkpoints that may be wanted later, besides any newer than these."""


class Lease:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.record = LeaseRecord(
            format=FORMAT,
            writer=secrets.token_hex(8),
            host=socket.gethostname(),
            seconds=lease_seconds(),
            began=0,
            renewals=0,
            wants=None,
            keeps=[],
        )
        self._mode: PutMode = "create"
        self._renewed_at = 0.0
        self._turn = threading.RLock()

    def acquire(
        self,
        wait: bool = True,
        dead: Collection[str] = (),
        before: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        """Take the lease once it is free.

        Args:
            wait: Whether to give a holder one period in which to stop, or to prove dead.
            dead: Writers that are known to have ended, if they were on this host.
            before: Called with the last writer, just before each attempt.
        """
        watched: Stored | None = None
        while True:
            record, about = read_lease(self.objects) or (None, None)
            is_dead = record and record["writer"] in dead and record["host"] == self.record["host"]
            if record and about and record["seconds"] and not is_dead:
                left = about.modified + record["seconds"] + 1 - self._now()
                if left > 0:
                    holder = f"{self.objects.address} is in use by a process on {record['host']}."
                    watched = watched or about
                    if not wait or about.modified > watched.modified + record["seconds"]:
                        raise UserError(f"{holder} Wait for it or stop it first.")
                    if watched is about:
                        say(f"{holder} Waiting {left:.0f} s for its lease to lapse.")
                    time.sleep(min(left, record["seconds"] / 10))
                    continue
            before(record["writer"] if record else None)
            self._mode = about.version if about else "create"
            with suppress(LeaseLostError):  # Another process was quicker.
                self.renew()
                return self._require_conditions()

    def renew(self) -> None:
        with self._turn:
            while True:
                began = time.time()  # The monotonic clock stands still in a suspended machine.
                self.record["renewals"] += 1
                with suppress(ConflictError, FileNotFoundError):
                    self._mode = self._write(self._mode)
                    self._renewed_at = began
                    return
                # If an answer was lost, the write that seems to be another's is our own.
                found = read_lease(self.objects)
                if not found or found[0]["writer"] != self.record["writer"]:
                    raise LeaseLostError(
                        f"Another process has taken over {self.objects.address}, or removed it, "
                        "so this one writes nothing more there."
                    )
                self._mode = found[1].version

    def confirm(self) -> None:
        """Call this before a write: it raises unless the lease has half its time left."""
        if not 0 <= time.time() - self._renewed_at < self.record["seconds"] / 2:
            self.renew()

    def release(self) -> None:
        with self._turn:
            self.record["seconds"] = 0
            self.renew()

    def _write(self, mode: PutMode) -> PutMode:
        return self.objects.write(LEASE_FILE, json.dumps(self.record).encode(), mode)

    def _require_conditions(self) -> None:
        """Some stores accept a write whatever its condition, and would let two writers in."""
        self.record["began"] = about.modified if (about := self.objects.about(LEASE_FILE)) else 0
        try:
            self._write({"e_tag": '"0"', "version": "1"})
        except ConflictError:
            return
        self.objects.delete([LEASE_FILE])
        raise UserError(
            f"The store of {self.objects.address} ignores conditional writes, so it can't keep "
            "out a second writer. Upgrade it, or use a local folder."
        )

    def _now(self) -> float:
        name = f"{LEASE_FILE}.clock"
        self.objects.write(name, self.record["writer"].encode())
        about = self.objects.about(name)
        self.objects.delete([name])
        return about.modified if about else self._now()


def read_lease(objects: Objects) -> tuple[LeaseRecord, Stored] | None:
    if (found := objects.read(LEASE_FILE)) is None:
        return None
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(found[0])
        check_format(record["format"], f"{objects.address}/{LEASE_FILE}")
        if record.keys() >= LeaseRecord.__required_keys__:
            return cast(LeaseRecord, record), found[1]
    raise StoreError(f"{objects.address}/{LEASE_FILE} is damaged. If no run is live, delete it.")
