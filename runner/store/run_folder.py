"""The files of one run. Nothing here imports torch."""

import os
import re
import secrets
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from runner.errors import UserError
from runner.store.files import PARTIAL, read_json, write_json, writing
from runner.store.lock import LOCK_FILE, FolderLock

DONE = ("finished", "early_stopped", "pruned")
"""The statuses of a run that has nothing left to do."""


def new_id() -> str:
    return secrets.token_hex(4)


def default_path(parent: str, name: str, identifier: str) -> Path:
    slug = re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"
    return Path(parent) / f"{datetime.now():%Y%m%d-%H%M%S}-{slug}-{identifier}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.shown = str(path)
        """The path as the user knows it."""
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
        self.graph = self.path / "graph.json"
        self.preprocessing = self.path / "preprocessing.json"
        self.split_rows = self.path / "splits.npz"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self.artefacts = self.path / "artefacts"
        self.code = self.path / "code"
        self.lock = FolderLock(self.path)
        self._made: list[Path] = []

    def weights(self, which: str) -> Path:
        return self.path / "weights" / f"{which}.safetensors"

    @property
    def is_run(self) -> bool:
        return self.record.is_file() and self.config.is_file()

    def read_result(self) -> dict[str, Any]:
        """result.json, with `dir` where the run is now.

        It says "interrupted" from the start, so it is right if the process is killed outright.
        Whether the run is in fact going on is told by `lock.is_held()`.
        """
        return read_json(self.result) | {"dir": str(self.path)}

    def write_artefact(self, name: str, artefact: dict[str, Any]) -> None:
        parts = [re.sub(r"[^\w-]+", "_", part) or "_" for part in name.split("/")]
        path = self.artefacts.joinpath(*parts).with_suffix(".json")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"name": name} | artefact, durable=False)

    def __enter__(self) -> Self:
        """Become the folder's one writer. A folder that is refused is left untouched."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.shown} is a file. Choose another run.dir.")
        names = sorted(os.listdir(self.path)) if self.path.exists() else []  # noqa: PTH208
        if names and not self.is_run and (LOCK_FILE not in names or "sweep.json" in names):
            raise UserError(
                f"{self.shown} holds other files ({', '.join(names[:3])}), and is not a run. "
                "Choose a new or empty folder for run.dir."
            )
        self._made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            for _ in range(3):  # A run that failed to start may be removing the parent just now.
                with suppress(FileNotFoundError):
                    self.path.mkdir(parents=True, exist_ok=True)
            acquired = self.lock.acquire()
        except OSError as error:
            raise UserError(
                f"Can't write to {self.shown}: {error.strerror}. Choose another run.dir."
            ) from None
        if not acquired:
            raise UserError(
                f"{self.shown} is in use by another process. Wait for it or stop it first, "
                "or choose another run.dir."
            )
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def sweep_up(self) -> None:
        """Remove what a killed process left half-written."""
        ours = (self.checkpoints, self.path / "weights")
        leftovers = [path for folder in ours for path in folder.glob(".*")]
        for leftover in (*leftovers, *self.path.glob(f".*{PARTIAL}")):
            remove(leftover)

    def discard(self) -> None:
        """Take back a new run that a mistake stopped before its first step."""
        for path in list(self.path.iterdir()):
            remove(path)
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
