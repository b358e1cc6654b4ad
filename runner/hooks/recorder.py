"""What training leaves in the run folder: metrics, artefacts, timing and the result."""

import math
from functools import cached_property
from typing import Protocol, cast, runtime_checkable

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
from runner.store.timing import PHASES, Timing, read_timing, write_timing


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
    if halved := trainer.step.halved():
        result["passes"] = halved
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


class Timer(Hook):
    """Writes a line of timing.jsonl with each row of metrics, and with each result.

    A resume goes on from the line of its checkpoint, so steps that a kill has lost don't count.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.timing
        self._trainer: Trainer | None = None
        self._before: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer) -> None:
        self._trainer, counter = trainer, trainer.counter
        kept = [row for row in read_timing(self.path) if counter.step >= max(1, row["step"])]
        write_timing(self.path, kept, "w")
        self._before = cast(dict[str, float], dict(kept[-1]) if kept else {})
        # If the checkpoint has no line, as in an old run, the counter still knows the duration.
        self._before["seconds"] = max(self._before.get("seconds", 0), counter.minutes * 60)

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._write(trainer)

    def add_to_result(self, result: Result) -> None:
        if self._trainer is not None:
            result["seconds"] = self._write(self._trainer)["seconds"]

    def _write(self, trainer: Trainer) -> Timing:
        clock, before = trainer.step.meter.clock, self._before
        clock.switch("hooks")  # Brings its totals up to date.
        phases = {phase: before.get(phase, 0) + clock.seconds[phase] for phase in PHASES}
        samples = round(before.get("samples", 0) + clock.samples * trainer.ranks.size)
        values = {
            "step": trainer.counter.step,
            "seconds": before["seconds"] + sum(clock.seconds.values()),
            "samples": samples,
            "samples_per_second": samples / (phases["loading"] + phases["compute"] or math.inf),
        }
        row = cast(Timing, {key: round(v, 4) for key, v in (*values.items(), *phases.items())})
        write_timing(self.path, [row], "a")
        return row
