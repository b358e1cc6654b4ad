"""The files of one run. Nothing here imports torch."""

import re
import secrets
from datetime import datetime
from pathlib import Path

from runner.common.artefacts import Artefact, plain
from runner.common.files.atomic import PARTIAL, read_json, write_json, writing
from runner.store.media import safe_path
from runner.store.owned_folder import OwnedFolder, remove
from runner.store.records import Result, RunRecord


def new_id() -> str:
    return secrets.token_hex(4)


def default_path(parent: str, name: str, identifier: str) -> Path:
    slug = re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "run"
    return Path(parent) / f"{datetime.now():%Y%m%d-%H%M%S}-{slug}-{identifier}"


class RunFolder(OwnedFolder):
    kind = "run"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.config = self.path / "config.yaml"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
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

    def _has_begun(self) -> bool:
        return self.is_run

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
