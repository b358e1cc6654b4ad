"""A run's folder, and what it shares with a sweep's. Nothing here imports torch."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from runner.common.artefacts import Artefact, plain
from runner.common.files.addresses import address_of, copies_folder, is_address, local_copy
from runner.common.files.atomic import PARTIAL, writing
from runner.common.files.json_files import read_json, write_json
from runner.common.files.locks import LOCK_FILE, Claim, FolderLock, FolderLostError, check_claims
from runner.errors import UserError
from runner.store.media import safe_path
from runner.store.records import Result, RunRecord

if TYPE_CHECKING:
    from runner.store.bucket.writer import Uploads

_MARKS = {"run": ("run.json", "config.yaml"), "sweep": ("sweep.json",)}
"""The files that a folder of each kind has from its start."""


class OwnedFolder:
    """`with folder:` creates the folder, locks it and claims it.

    For an address, `path` is a local copy. The block then holds the lease too, and uploads it.
    """

    kind: ClassVar[Literal["run", "sweep"]]

    def __init__(self, path: str | Path) -> None:
        self.address = address_of(path)
        self.shown = self.address or str(path)
        """The path as the user knows it."""
        local = local_copy(path, "work") if is_address(path) else Path(path)
        self.path = local.expanduser().absolute()
        self.record = self.path / f"{self.kind}.json"
        self.lock = FolderLock(self.path)
        self._made: list[Path] = []
        self._claim: Claim | None = None
        self._uploads: Uploads | None = None

    def check_usable(self) -> None:
        key = f"{self.kind}.dir"
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.shown} is a file. Choose another {key}.")
        names = sorted(path.name for path in self.path.iterdir()) if self.path.exists() else []
        of_other_kind = {"run.json", "sweep.json"}.intersection(names) - {self.record.name}
        has_begun = all((self.path / name).is_file() for name in _MARKS[self.kind])
        # A lock file without a record was left by a runner that was killed as it started.
        if names and not has_begun and (LOCK_FILE not in names or of_other_kind):
            raise UserError(
                f"{self.shown} holds other files ({', '.join(names[:3])}), and is not a "
                f"{self.kind}. Choose a new or empty folder for {key}."
            )
        above = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (above.is_dir() and os.access(above, os.W_OK)):
            reason = os.strerror(errno.EACCES if above.is_dir() else errno.ENOTDIR)
            raise UserError(f"Can't write to {self.shown}: {reason}. Choose another {key}.")

    def __enter__(self) -> Self:
        """Become the folder's one writer. A folder that is refused is left untouched."""
        key = f"{self.kind}.dir"
        if self.address:
            copies_folder().mkdir(0o700, parents=True, exist_ok=True)
        else:
            self.check_usable()
        self._made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        claim = Claim(os.path.normpath(self.path), self.kind)
        try:
            for _ in range(3):  # Another run that failed to start may be removing the parent.
                with suppress(FileNotFoundError):
                    self.path.mkdir(parents=True, exist_ok=True)
            if acquired := self.lock.acquire():
                claim.confirm(self.lock.token())
        except OSError as error:
            claim.release()
            self.lock.release()
            if isinstance(error, FolderLostError):  # The enclosing sweep's folder is lost.
                raise
            message = f"Can't write to {self.shown}: {error.strerror}. Choose another {key}."
            raise UserError(message) from None
        if not acquired:
            claim.release()
            raise UserError(
                f"{self.shown} is in use by another process. Wait for it or stop it first, "
                f"or choose another {key}."
            )
        self._claim = claim
        if self.address:
            from runner.store.bucket.writer import Uploads

            try:
                self._uploads = Uploads(self.address, self.kind)
            except BaseException:
                OwnedFolder.__exit__(self)
                raise
        return self

    def upload(self, is_patient: bool = True) -> None:
        """Return once the bucket, if there is one, has all the files."""
        if self._uploads is not None:
            self._uploads.flush(is_patient)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """For a change to a folder that no process holds. In a bucket, that needs the lease."""
        with self if self.address else nullcontext():
            yield
            if self._uploads is not None:
                self._uploads.flush(drop_all=True)

    def __exit__(self, *_: object) -> None:
        if self._uploads is not None:
            self._uploads.close()
            self._uploads = None
        if self._claim is not None:
            self._claim.release()
            self._claim = None
        self.lock.release()

    def _remove_new(self, *paths: Path) -> None:
        """Remove these paths, and then the folders that were made for them."""
        if self._claim is not None and not self._claim.holds():
            return
        if self._uploads is not None:
            self._uploads.is_discarded = True
        for path in sorted(paths, key=self.lock.path.__eq__):
            if path == self.lock.path and sys.platform == "win32":
                self.lock.release()  # Windows doesn't remove a file that is open.
            remove(path)
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()


class RunFolder(OwnedFolder):
    kind = "run"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.config = self.path / "config.yaml"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
        self.timing = self.path / "timing.jsonl"
        self.graph = self.path / "graph.json"
        self.preprocessing = self.path / "preprocessing.json"
        self.split_rows = self.path / "splits.npz"
        self.trained_rows = self.path / "trained_rows.npz"
        self.init_from = self.path / "init_from"
        self.pretrained = self.path / "pretrained"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self.artefacts = self.path / "artefacts"
        self.code = self.path / "code"

    def weights(self, which: str) -> Path:
        """`which` is best or last."""
        return self.path / "weights" / f"{which}.safetensors"

    @property
    def is_run(self) -> bool:
        return self.record.is_file() and self.config.is_file()

    def read_record(self) -> RunRecord:
        return read_json(self.record, RunRecord)

    def read_result(self) -> Result:
        """result.json, with `dir` where the run is now.

        It says "interrupted" from the start, so it is right if the process is killed outright.
        Whether the run is in fact going on is told by `lock.is_held()`.
        """
        return Result(read_json(self.result), dir=str(self.path))

    def write_artefact(self, name: str, artefact: Artefact) -> None:
        path = self.artefacts / f"{safe_path(name)}.json"
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        content = {key: plain(value) for key, value in artefact.items()}
        write_json(path, {"name": name, **content}, durable=False)

    def remove_partial_files(self) -> None:
        """Remove what a killed process left half-written."""
        ours = (self.checkpoints, self.path / "weights")
        leftovers = [path for folder in ours for path in folder.glob(".*")]
        leftovers += self.artefacts.rglob(f".*{PARTIAL}")
        for leftover in (*leftovers, *self.path.glob(f".*{PARTIAL}")):
            remove(leftover)

    def discard(self) -> None:
        """Remove a new run that an error stopped before its first step."""
        self._remove_new(*self.path.glob("*"))


def remove(path: Path) -> None:
    check_claims(path)
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def new_id() -> str:
    return secrets.token_hex(4)


def default_path(parent: str, name: str, identifier: str) -> Path:
    slug = re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"
    return Path(parent) / f"{datetime.now():%Y%m%d-%H%M%S}-{slug}-{identifier}"
