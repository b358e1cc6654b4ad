"""Loggers: the base class of all trackers, and the CSV logger.

A tracker has its own thread, catches up after a resume, and warns in place of failing the run.
"""

import csv
import heapq
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Literal, NamedTuple, cast

from runner.common.artefacts import MEDIA, Artefact, Cell, Frame
from runner.common.files.atomic import replacing
from runner.common.files.json_files import read_json, write_json
from runner.common.files.locks import check_claims
from runner.common.files.spreadsheet import cell
from runner.common.secrets import HIDDEN, is_secret
from runner.common.status import Status
from runner.common.trees import Tree, assign, copy_tree, flatten, leaves
from runner.engine.hook import Hook, RunInfo, Stage
from runner.engine.trainer import Trainer
from runner.errors import RunnerError, StoreError, warn
from runner.store.media import MediaFiles
from runner.store.metrics import read_rows
from runner.store.run_folder import RunFolder, new_id

Row = tuple[int, Mapping[str, float | None]]
"""A step, and its line of metrics.jsonl."""
Part = Literal["metrics", "artefacts", "status"]
"""The kind of thing that a call sends to a tracker. The config counts as an artefact."""
_SECONDS_BETWEEN_ROWS = 1.0
_SECONDS_BETWEEN_ARTEFACTS = 60.0
_ROWS_AT_ONCE = 500
_TIMEOUT_SECONDS = 60.0
"""How long a tracker may keep the start or the end of training waiting without progress."""


class Published(NamedTuple):
    """A picture or text. It is queued in order with the rows, as W&B can't go back a step."""

    step: int
    name: str
    artefact: Artefact


@dataclass(frozen=True)
class TrackedRun(RunInfo):
    step: int
    """The step that training starts from."""

    @property
    def sweep(self) -> str | None:
        """The sweep's name and id, if the run is a trial."""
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

    These methods run on the tracker's thread, so a step only puts its row in a queue. If
    `open` fails, nothing is sent. Any other failure costs only what that call was to send.

    Args:
        rows: Whether it gets the tables that hold rows of the data, such as the worst ones.
    """

    title: str
    stage = Stage.CHECKPOINT  # Run last, to get what other hooks publish as training ends.

    def __init__(self, rows: bool = False) -> None:
        self._sends_data_rows = rows
        self._rows: deque[Row | Published] = deque()
        self._sent_media: list[Published] = []  # The media of the last step that has any.
        self._artefacts: dict[str, tuple[Artefact, int]] = {}
        self._thread: threading.Thread | None = None
        self._opened, self._ending = threading.Event(), threading.Event()
        self._progress_at = 0.0
        self._status = Status.RUNNING
        self._is_off = False
        self._warnings: deque[str] = deque()  # Queued for the training thread to show.
        self._failed: dict[Part, float] = {}  # The seconds spent failing since training ended.

    def open(self, run: TrackedRun) -> int:
        """Begin or continue the run. Returns the step from which earlier rows are wanted."""
        raise NotImplementedError

    def send_rows(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None: ...

    def send_media(self, name: str, artefact: Artefact, step: int) -> None:
        """Send a picture or text. All are sent, while `send_artefact` gets the newest tables."""

    def close(self, status: Status) -> None:
        """Called when training has ended, even if `open` failed."""

    @contextmanager
    def attempt(self, part: Part, what: str) -> Iterator[None]:
        """Catch any failure in the block, and warn of the first in each part."""
        began = time.monotonic()
        try:
            yield
            self._progress_at = time.monotonic()
        except BaseException as error:  # A library may well call sys.exit.
            if part not in self._failed and not self._is_off:
                problem = f"{self.title} didn't get {what} ({_failure_text(error)})."
                self._warnings.append(f"{problem} Training and tracking go on.")
            spent = time.monotonic() - began if self._ending.is_set() else 0
            self._failed[part] = self._failed.get(part, 0) + spent

    def on_train_start(self, trainer: Trainer) -> None:
        info, step, history = trainer.run, trainer.counter.step, 0
        if info is None:  # A Trainer that was made by hand has no run folder.
            identifier = new_id()
            info = RunInfo(identifier, type(trainer.model).__name__, Path("logs", identifier), {})
        with suppress(OSError):  # The recorder has cut the file back to the checkpoint.
            history = RunFolder(info.folder).metrics.stat().st_size
        run = TrackedRun(info.id, info.name, info.folder, _without_secrets(info.config), step)
        frames = MediaFiles(run.folder).frames()
        self._failed, self._is_off, self._progress_at = {}, False, time.monotonic()
        self._opened, self._ending = threading.Event(), threading.Event()
        arguments = (run, history, frames)
        self._thread = threading.Thread(None, self._work, self.title, arguments, daemon=True)
        self._thread.start()
        # Wait for `open`, whose imports and random draws would otherwise disturb training.
        while not (self._opened.wait(0.05) or trainer.signal or self._is_stuck()):
            pass
        self._warn()

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._warn()
        if not self._is_off:
            self._rows.append((int(row["step"]), dict(row)))

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        if artefact.get("has_rows") and not self._sends_data_rows:
            return
        if artefact.get("kind") not in MEDIA:
            self._artefacts[name] = (artefact, trainer.counter.step)  # Only the newest is sent.
        elif not self._is_off:
            keys = ("kind", "caption", "text" if artefact["kind"] == "text" else "png")
            content = {k: v for k, v in artefact.items() if k in keys}
            self._rows.append(Published(trainer.counter.step, name, cast(Artefact, content)))

    def on_train_end(self, trainer: Trainer) -> None:
        if self._thread is None:
            return
        self._status, self._progress_at = trainer.status, time.monotonic()
        self._ending.set()
        while self._thread.is_alive() and not self._is_stuck():
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._give_up(f"no answer in {_TIMEOUT_SECONDS:.0f} s")
        self._thread = None
        self._warn()

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._progress_at > _TIMEOUT_SECONDS

    def _warn(self) -> None:
        while self._warnings:
            warn(self._warnings.popleft())

    def _give_up(self, reason: str) -> None:
        if not self._is_off:
            self._is_off = True
            problem = f"{self.title} failed, and gets no more of this run ({reason})."
            self._warnings.append(f"{problem} Training is not affected.")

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
        except BaseException as error:
            self._give_up(_failure_text(error))
            self._opened.set()
            self._ending.wait()  # A run that was half opened still gets its true status.
        with self.attempt("status", "the run's final status"):
            self.close(self._status)

    def _send_until_the_end(self) -> None:
        artefacts_at = 0.0
        while True:
            is_last = self._ending.wait(_SECONDS_BETWEEN_ROWS)
            self._send(self._rows.popleft() for _ in range(len(self._rows)))
            if self._artefacts and (is_last or time.monotonic() > artefacts_at):
                for name in list(self._artefacts):
                    self._send_artefact(name, *self._artefacts.pop(name))
                artefacts_at = time.monotonic() + _SECONDS_BETWEEN_ARTEFACTS
            if is_last:
                return

    def _send(self, items: Iterable[Row | Published]) -> None:
        for is_media, alike in groupby(items, key=lambda item: isinstance(item, Published)):
            while batch := list(islice(alike, 1 if is_media else _ROWS_AT_ONCE)):
                if isinstance(batch[0], Published):
                    self._send_once(batch[0])
                elif self._has_time_for("metrics"):
                    with self.attempt("metrics", f"the metrics of step {batch[0][0]:,}"):
                        self.send_rows(cast(list[Row], batch))

    def _send_once(self, item: Published) -> None:
        """Skip duplicates: media from the start of training is in the folder and in the queue."""
        self._sent_media = [each for each in self._sent_media if each.step == item.step]
        if item not in self._sent_media:
            self._sent_media.append(item)
            self._send_artefact(item.name, item.artefact, item.step)

    def _send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        send = self.send_media if artefact.get("kind") in MEDIA else self.send_artefact
        if self._has_time_for("artefacts"):
            with self.attempt("artefacts", f"the artefact '{name}'"):
                send(name, artefact, step)

    def _has_time_for(self, part: Part) -> bool:
        """Whether to keep sending `part`: slow failures must leave time for the final status."""
        return self._failed.get(part, 0) < _TIMEOUT_SECONDS / 4


class CSV(Tracker):
    """Writes the metrics to one file, and the config and the tables into csv/ beside it.

    `file` gets a line for each row of metrics.jsonl. A relative path is in the run's folder.
    """

    title = "The CSV logger"
    shares_steps = True

    def __init__(self, file: str = "metrics.csv") -> None:
        super().__init__(rows=True)  # The data's rows stay on this machine.
        self.file, self._path = file, Path(file)
        self._columns: list[str] = []

    def open(self, run: TrackedRun) -> int:
        """The file is written afresh, so it never keeps a row that a resume has discarded."""
        self._path, self._columns = run.folder / Path(self.file).expanduser(), ["step", "epoch"]
        _write(self._path, [self._columns])
        with self.attempt("artefacts", "the config"):
            self._write_table("config", ["key", "value"], run.settings.items())
        return 0

    def send_rows(self, rows: list[Row]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(name for _, row in rows for name in row)]))
        if added := [""] * (len(columns) - len(self._columns)):
            _write(self._path, chain([map(cell, columns)], _padded_lines(self._path, added)))
            self._columns = columns
        check_claims(self._path)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([cell(row.get(name)) for name in columns] for _, row in rows)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        if table := as_table(artefact):
            self._write_table(name, *table)

    def _write_table(self, name: str, columns: list[str], rows: Iterable[Iterable[object]]) -> None:
        path = self._path.parent / "csv" / (re.sub(r"[^\w-]+", "_", name) + ".csv")
        _write(path, (map(cell, row) for row in (columns, *rows)))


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
    """A row's metrics, without the step and undefined values."""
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


def _without_secrets(config: Tree) -> Tree:
    """A copy with secrets hidden. A config holds one if the user allowed that."""
    shown = copy_tree(config)
    for path, value in leaves(config, in_lists=True):
        if is_secret(".".join(part for part in path if isinstance(part, str)), value):
            assign(shown, path, HIDDEN)
    return shown


def _failure_text(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300].rstrip(".")
    kind = "" if isinstance(error, RunnerError) else type(error).__name__
    return ": ".join(filter(None, (kind, text)))


def _read_media(folder: Path, frames: list[Frame]) -> Iterator[Published]:
    for frame in frames:
        with suppress(StoreError):  # The user may have removed it.
            yield Published(frame["step"], frame["name"], MediaFiles(folder).read(frame))


def _padded_lines(path: Path, padding: list[str]) -> Iterator[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        yield from (line + padding for line in islice(csv.reader(file), 1, None))


def _write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    check_claims(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as new, new.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
