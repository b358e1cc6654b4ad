"""What all trackers share: a thread, catching up on resume, and a warning in place of errors."""

import heapq
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, cast

from runner.common.artefacts import MEDIA, Artefact, Cell, Frame
from runner.common.files import read_json, write_json
from runner.common.status import Status
from runner.common.trees import flatten
from runner.engine.hook import Hook, RunInfo, Stage
from runner.engine.trainer import Trainer
from runner.errors import RunnerError, RunnerWarning, StoreError
from runner.store.media import MediaFiles
from runner.store.metrics import read_rows
from runner.store.run_folder import RunFolder, new_id

Row = tuple[int, Mapping[str, float | None]]
"""A step, and its line of metrics.jsonl."""

_SECONDS_BETWEEN_ROWS = 1.0
_SECONDS_BETWEEN_ARTEFACTS = 60.0
_ROWS_AT_ONCE = 500
_PATIENCE = 60.0
"""How long a tracker may keep the start or the end of training waiting without progress."""


class Published(NamedTuple):
    """A picture or text. These go among the rows, in order, as W&B can't go back a step."""

    step: int
    name: str
    artefact: Artefact


@dataclass(frozen=True)
class TrackedRun(RunInfo):
    step: int
    """Where training starts from."""

    @property
    def sweep(self) -> str | None:
        """The name and id of the sweep of which it is a trial."""
        with suppress(StoreError):
            sweep = read_json(self.folder.parent / "sweep.json")
            return f"{sweep.get('name')}-{sweep.get('id')}"
        return None

    @property
    def settings(self) -> Mapping[str, object]:
        return flatten(self.config, keep_empty=False)

    @property
    def title(self) -> str:
        return f"{self.name}-{self.folder.name}" if self.sweep else self.name


class Tracker(Hook):
    """A subclass writes `open`, `send_rows`, `send_artefact`, `send_media` and `close`.

    They all run on the tracker's thread, so a step pays only for putting its row in a queue.
    """

    title: str
    stage = Stage.CHECKPOINT  # Last, to get what other hooks publish as training ends.

    def __init__(self) -> None:
        self._rows: deque[Row | Published] = deque()
        self._sent_media: list[Published] = []  # Those of the last step that has any.
        self._artefacts: dict[str, tuple[Artefact, int]] = {}
        self._thread: threading.Thread | None = None
        self._opened, self._ending = threading.Event(), threading.Event()
        self._progress_at = 0.0
        self._status = Status.RUNNING
        self._failure: str | None = None
        self._is_off = False

    def open(self, run: TrackedRun) -> int:
        """Begin or continue the run. Returns the step from which earlier rows are wanted."""
        raise NotImplementedError

    def send_rows(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None: ...

    def send_media(self, name: str, artefact: Artefact, step: int) -> None:
        """Gets every picture and text, where `send_artefact` gets only the newest tables."""

    def close(self, status: Status | None) -> None:
        """Also after a failure, even of `open`; the status is then None."""

    def on_train_start(self, trainer: Trainer) -> None:
        info, step, history = trainer.run, trainer.counter.step, 0
        if info is None:  # A Trainer that was made by hand has no run folder.
            identifier = new_id()
            info = RunInfo(identifier, type(trainer.model).__name__, Path("logs", identifier), {})
        with suppress(OSError):  # The recorder has cut the file back to the checkpoint.
            history = RunFolder(info.folder).metrics.stat().st_size
        run = TrackedRun(info.id, info.name, info.folder, info.config, step)
        frames = MediaFiles(run.folder).frames()
        self._failure, self._is_off, self._progress_at = None, False, time.monotonic()
        self._opened, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(
            None, self._work, self.title, (run, history, frames), daemon=True
        )
        self._thread.start()
        # Libraries import and draw random numbers as they start. Here that can't disturb training.
        while not (self._opened.wait(0.05) or trainer.signal or self._is_stuck()):
            pass
        self._warn_if_failed()

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._warn_if_failed()
        if not self._is_off:
            self._rows.append((int(row["step"]), dict(row)))

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        if artefact.get("kind") not in MEDIA:
            self._artefacts[name] = (artefact, trainer.counter.step)  # Only the newest is sent.
        elif not self._is_off:
            self._rows.append(Published(trainer.counter.step, name, artefact))

    def on_train_end(self, trainer: Trainer) -> None:
        if self._thread is None:
            return
        self._status, self._progress_at = trainer.status, time.monotonic()
        self._ending.set()
        while self._thread.is_alive() and not self._is_stuck():
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._failure = self._failure or f"no answer in {_PATIENCE:.0f} s"
        self._thread = None
        self._warn_if_failed()

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._progress_at > _PATIENCE

    def _warn_if_failed(self) -> None:
        if self._failure is not None and not self._is_off:
            self._is_off = True
            self._rows.clear()
            message = (
                f"{self.title} failed, and gets no more of this run ({self._failure}). "
                "Training is not affected."
            )
            warnings.warn(message, RunnerWarning, stacklevel=1)

    def _work(self, run: TrackedRun, history: int, frames: list[Frame]) -> None:
        try:
            wanted = self.open(run)
            self._opened.set()
            # A killed process may not have sent the last rows before its checkpoint.
            earlier = read_rows(RunFolder(run.folder).metrics, size=history, from_step=wanted)
            rows = ((int(row["step"] or 0), row) for row in earlier)
            media = _read_media(run.folder, [each for each in frames if each["step"] >= wanted])
            self._send(heapq.merge(media, rows, key=lambda each: each[0]))
            self._send_until_the_end()
            self.close(self._status)
        except BaseException as error:  # A library may well call sys.exit.
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
            kind = "" if isinstance(error, RunnerError) else type(error).__name__
            self._failure = ": ".join(filter(None, (kind, reason)))
            self._opened.set()
            with suppress(BaseException):
                self.close(None)

    def _send_until_the_end(self) -> None:
        artefacts_at = 0.0
        while True:
            is_last = self._ending.wait(_SECONDS_BETWEEN_ROWS)
            self._send(self._rows.popleft() for _ in range(len(self._rows)))
            if self._artefacts and (is_last or time.monotonic() > artefacts_at):
                for name in list(self._artefacts):
                    self.send_artefact(name, *self._artefacts.pop(name))
                    self._progress_at = time.monotonic()
                artefacts_at = time.monotonic() + _SECONDS_BETWEEN_ARTEFACTS
            if is_last:
                return

    def _send(self, items: Iterable[Row | Published]) -> None:
        for is_media, alike in groupby(items, key=lambda item: isinstance(item, Published)):
            while batch := list(islice(alike, 1 if is_media else _ROWS_AT_ONCE)):
                if isinstance(batch[0], Published):
                    self._send_once(batch[0])
                else:
                    self.send_rows(cast(list[Row], batch))
                self._progress_at = time.monotonic()

    def _send_once(self, item: Published) -> None:
        """What is published as training starts is both in the run's folder and in the queue."""
        step, name, artefact = item
        item = Published(step, name, artefact | {"quiet": False})
        self._sent_media = [each for each in self._sent_media if each.step == step]
        if item not in self._sent_media:
            self._sent_media.append(item)
            self.send_media(name, artefact, step)


def _read_media(folder: Path, frames: list[Frame]) -> Iterator[Published]:
    for frame in frames:
        with suppress(StoreError):  # The user may have removed it.
            yield Published(frame["step"], frame["name"], MediaFiles(folder).read(frame))


@dataclass
class Bookmark:
    """Notes, beside a tracker's files in `folder`, the first step that they may lack."""

    folder: Path

    def read(self) -> int:
        with suppress(StoreError):
            if isinstance(step := read_json(self.folder / "sent.json").get("step"), int):
                return step
        return 0

    def write(self, step: int) -> None:
        write_json(self.folder / "sent.json", {"step": step}, durable=False)


def values_in(row: Mapping[str, float | None]) -> dict[str, float]:
    """Without the step, and without what is undefined."""
    return {k: v for k, v in row.items() if k != "step" and v is not None and v == v}


def as_table(artefact: Artefact) -> tuple[list[str], Sequence[Sequence[Cell]]] | None:
    """The columns and rows of a table, a matrix, or the counts of the graph summary."""
    if artefact.get("kind") == "table":
        return list(map(str, artefact["columns"])), artefact["rows"]
    if artefact.get("kind") == "matrix":
        labels = list(map(str, artefact.get("labels") or range(len(artefact["rows"]))))
        rows = [[label, *row] for label, row in zip(labels, artefact["rows"], strict=True)]
        return ["true / predicted", *labels], rows
    if artefact.get("kind") == "graph":
        graph = artefact["graph"]
        rows = [[name, "operator", count] for name, count in graph["operators"].items()]
        rows += [[name, "layer", count] for name, count in graph["layers"].items()]
        return ["name", "type", "count"], [*rows, ["parameters", "total", graph["parameters"]]]
    return None
