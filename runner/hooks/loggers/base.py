"""What all trackers share: a thread of their own, catching up on resume, and failing softly."""

import json
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from runner.common.files import read_json
from runner.engine.hook import Hook
from runner.engine.trainer import Trainer
from runner.errors import RunnerError, RunnerWarning, StoreError
from runner.store.run_folder import new_id

Row = dict[str, Any]
Artefact = dict[str, Any]

_SECONDS_BETWEEN_ROWS = 1.0
_SECONDS_BETWEEN_ARTEFACTS = 60.0
_ROWS_AT_ONCE = 500
_PATIENCE = 60.0
"""How long a tracker may keep the start or the end of training waiting without progress."""


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    folder: Path
    config: dict[str, Any]
    step: int
    """Where training starts from."""

    @property
    def sweep(self) -> dict[str, Any] | None:
        """The sweep.json of a trial's sweep."""
        with suppress(StoreError):
            return read_json(self.folder.parent / "sweep.json")
        return None

    @property
    def title(self) -> str:
        return f"{self.name}-{self.folder.name}" if self.sweep else self.name


class Tracker(Hook):
    """A subclass writes `open`, `send_rows`, `send_artefact` and `close`.

    All four run on the tracker's thread, so a step pays only for putting its row in a queue.
    """

    title: str
    run: Run

    def __init__(self) -> None:
        self._rows: deque[Row] = deque()
        self._artefacts: dict[str, tuple[Artefact, int]] = {}
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._is_off = False

    def open(self) -> int | None:
        """Begin or continue `self.run`. Returns the step from which earlier rows are wanted."""
        raise NotImplementedError

    def send_rows(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None: ...

    def close(self, status: str | None) -> None:
        """Also after a failure, even of `open`; the status is then None."""

    def on_train_start(self, trainer: Trainer) -> None:
        info, step = trainer.run, trainer.counter.step
        self._history = 0
        if info is None:  # A Trainer that was made by hand has no run folder.
            identifier = new_id()
            self.run = Run(
                identifier, type(trainer.model).__name__, Path("logs", identifier), {}, step
            )
        else:
            self.run = Run(info.id, info.name, info.folder, info.config, step)
            with suppress(OSError):  # The recorder has cut the file back to the checkpoint.
                self._history = (info.folder / "metrics.jsonl").stat().st_size
        self._failure, self._is_off, self._status = None, False, "running"
        self._opened, self._ending = threading.Event(), threading.Event()
        self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name=self.title, daemon=True)
        self._thread.start()
        # Libraries import and draw random numbers as they start. Here that can't disturb training.
        while not (self._opened.wait(0.05) or trainer.signal or self._is_stuck()):
            pass
        self._tell_failure()

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._tell_failure()
        if not self._is_off:
            self._rows.append(dict(row))

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        self._artefacts[name] = (artefact, trainer.counter.step)  # Only the newest is sent.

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
        self._tell_failure()

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._progress_at > _PATIENCE

    def _tell_failure(self) -> None:
        if self._failure is not None and not self._is_off:
            self._is_off = True
            self._rows.clear()
            message = (
                f"{self.title} failed, and gets no more of this run ({self._failure}). "
                "Training is not affected."
            )
            warnings.warn(message, RunnerWarning, stacklevel=1)

    def _work(self) -> None:
        try:
            wanted = self.open()
            self._opened.set()
            if wanted is not None and self._history:
                self._send(row for row in self._earlier_rows() if row["step"] >= wanted)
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

    def _send(self, rows: Iterator[Row]) -> None:
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            self.send_rows(batch)
            self._progress_at = time.monotonic()

    def _earlier_rows(self) -> Iterator[Row]:
        """The rows up to the checkpoint. A killed process may not have sent the last of them."""
        left = self._history
        with (self.run.folder / "metrics.jsonl").open("rb") as file:
            while left > 0 and (line := file.readline()):
                left -= len(line)
                with suppress(ValueError):
                    yield json.loads(line)


def values_in(row: Row) -> dict[str, float]:
    """Without the step, and without what is undefined."""
    return {k: v for k, v in row.items() if k != "step" and v is not None and v == v}


def as_table(artefact: Artefact) -> tuple[list[str], list[list[Any]]] | None:
    """The columns and rows of a table, a matrix, or the counts of the graph summary."""
    if artefact.get("kind") == "table":
        return list(map(str, artefact["columns"])), artefact["rows"]
    if artefact.get("kind") == "matrix":
        labels = list(map(str, artefact.get("labels") or range(len(artefact["rows"]))))
        rows = [[label, *row] for label, row in zip(labels, artefact["rows"], strict=True)]
        return ["true / predicted", *labels], rows
    if artefact.get("kind") == "graph":
        graph, kinds = artefact["graph"], ("operator", "layer")
        counts = [[name, kind, n] for kind in kinds for name, n in graph[f"{kind}s"].items()]
        return ["name", "type", "count"], [*counts, ["parameters", "total", graph["parameters"]]]
    return None
