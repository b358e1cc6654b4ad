"""Writing metrics and artefacts into the run folder."""

from typing import Any

from runner.common.files import write_json
from runner.engine.hook import Hook
from runner.engine.trainer import Trainer
from runner.store.metrics import MetricsFile
from runner.store.run_folder import RunFolder


class Recorder(Hook):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._size = 0
        self._file: MetricsFile | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        self._file = MetricsFile(self.folder.metrics, self._size)

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        if self._file is not None:
            self._file.append(row)

    def on_artefact(self, trainer: Trainer, name: str, artefact: dict[str, Any]) -> None:
        if artefact.get("kind") == "graph":
            write_json(self.folder.graph, artefact["graph"], durable=False)
        else:
            self.folder.write_artefact(name, artefact | {"step": trainer.counter.step})

    def on_train_end(self, trainer: Trainer) -> None:
        if self._file is not None:
            self._file.close()

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size if self._file is None else self._file.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size = state["size"]
