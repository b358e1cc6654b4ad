"""A sweep's folder. Nothing here imports torch or Optuna."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from runner.errors import UserError
from runner.store.files import read_json
from runner.store.lock import LOCK_FILE, FolderLock
from runner.store.run_folder import remove


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.shown = str(path)
        """The path as the user knows it."""
        self.path = Path(path).expanduser().absolute()
        self.record = self.path / "sweep.json"
        self.journal = self.path / "optuna.journal"
        self.conf = self.path / ".conf"
        self.jobs = self.path / ".slurm"
        self.lock = FolderLock(self.path)
        self._made: list[Path] = []

    @property
    def is_sweep(self) -> bool:
        return self.record.is_file()

    def trial(self, number: int) -> Path:
        return self.path / f"{number:03}"

    def read(self) -> dict[str, Any]:
        """sweep.json, with every `dir` where the folder is now."""
        sweep = read_json(self.record)
        sweep["dir"] = str(self.path)
        for row in filter(None, (*sweep["trials"], sweep["best"])):
            row["dir"] = str(self.path / re.split(r"[/\\]", row["dir"])[-1])
        return sweep

    def describe_workdir(self, config_text: str) -> dict[str, Any]:
        """The working folder, with the files in it that the config seems to name."""
        here = Path.cwd()
        same_drive = here.drive == self.path.drive
        names = (path.name for path in here.iterdir() if f"'{path.stem}" in config_text)
        return {
            "path": str(here),
            "from_sweep": os.path.relpath(here, self.path) if same_drive else str(here),
            "holds": sorted(names)[:20],
        }

    def find_workdir(self, described: dict[str, Any]) -> Path:
        """Where relative paths and the user's modules are: moved along, as they were, or here."""
        places = [self.path / described["from_sweep"], Path(described["path"]), Path.cwd()]
        return max(
            filter(Path.is_dir, places),
            key=lambda place: sum((place / name).exists() for name in described["holds"]),
        )

    def __enter__(self) -> Self:
        """Become the folder's one writer. A folder that is refused is left untouched."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.shown} is a file. Choose another sweep.dir.")
        names = sorted(os.listdir(self.path)) if self.path.exists() else []  # noqa: PTH208
        if names and not self.is_sweep and (LOCK_FILE not in names or "run.json" in names):
            raise UserError(
                f"{self.shown} holds other files ({', '.join(names[:3])}), and is not a sweep. "
                "Choose a new or empty folder for sweep.dir."
            )
        self._made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            acquired = self.lock.acquire()
        except OSError as error:
            raise UserError(
                f"Can't write to {self.shown}: {error.strerror}. Choose another sweep.dir."
            ) from None
        if not acquired:
            raise UserError(
                f"{self.shown} is in use by another process. Wait for it or stop it first, "
                "or choose another sweep.dir."
            )
        return self

    def __exit__(self, *_: object) -> None:
        if not self.is_sweep:  # A mistake stopped it before its first trial.
            for path in (self.conf, self.journal, self.jobs, self.lock.path):
                remove(path)
            with suppress(OSError):
                for folder in self._made:
                    folder.rmdir()
        self.lock.release()
