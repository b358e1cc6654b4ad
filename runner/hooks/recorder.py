"""What training leaves in the run folder: metrics, artefacts and the result."""

import math
from functools import cached_property
from typing import Protocol, runtime_checkable

from runner.common.artefacts import MEDIA, Artefact
from runner.common.files.json_files import write_json
from runner.common.status import Status
from runner.common.types import StateDict
from runner.engine.hook import Hook
from runner.engine.trainer import Trainer
from runner.store.media import MediaFiles
from runner.store.metrics import MetricsFile
from runner.store.records import Result
from runner.store.run_folder import RunFolder


@runtime_checkable
class AddsToResult(Protocol):
    """A hook with this method gets to add its keys to the run's result."""

    def add_to_result(self, result: Result) -> None: ...


def result_of(trainer: Trainer, folder: str | None, status: Status) -> Result:
    result, monitor = Result.empty(folder, status), trainer.monitor
    result.steps, result.epochs = trainer.counter.step, trainer.counter.epoch
    result.metrics = {name: v if math.isfinite(v) else None for name, v in trainer.metrics.items()}
    if (step := monitor.best_step) is not None:
        result.best = {"step": step, "metric": monitor.metric, "value": monitor.best_value}
    for hook in trainer.hooks.values():
        if isinstance(hook, AddsToResult):
            hook.add_to_result(result)
    return result


class Recorder(Hook):
    """Writes metrics.jsonl and the artefacts. A resume truncates them to its checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._size = self._media_size = 0
        self._file: MetricsFile | None = None

    @cached_property
    def _media(self) -> MediaFiles:
        """The media index, truncated at first use: a hook may publish before this one starts."""
        media = MediaFiles(self.folder.path)
        media.cut_back(self._media_size)
        return media

    def on_train_start(self, trainer: Trainer) -> None:
        self._media_size = self._media.size
        self._file = MetricsFile(self.folder.metrics, self._size)

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        if self._file is not None:
            self._file.append(row)

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        if artefact.get("kind") == "graph":
            write_json(self.folder.graph, artefact["graph"], durable=False)
        elif artefact.get("kind") in MEDIA:
            self._media.add(name, artefact, trainer.counter.step)
            self._media_size = self._media.size
        else:
            self.folder.write_artefact(name, {**artefact, "step": trainer.counter.step})

    def on_train_end(self, trainer: Trainer) -> None:
        if self._file is not None:
            self._file.close()

    def state_dict(self) -> StateDict:
        size = self._size if self._file is None else self._file.size
        return {"size": size, "media": self._media_size}

    def load_state_dict(self, state: StateDict) -> None:
        self._size, self._media_size = state["size"], state.get("media", 0)
