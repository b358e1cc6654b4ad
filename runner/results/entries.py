"""Runs and sweeps as they stand on disk. Damage becomes a note, and the rest is still read.

Nothing that their files name is imported, run or resolved.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Literal, cast

from runner.common.files.atomic import read_json
from runner.common.status import Status
from runner.common.types import Json
from runner.errors import RunnerError, StoreError
from runner.results.settings import Settings, SettingsReader
from runner.store.damage import damaged_files, lost_history
from runner.store.explanation import EXPLANATION_FILE, Explanation
from runner.store.labels import Labels, read_labels
from runner.store.lock import FolderLock
from runner.store.media import MediaFiles
from runner.store.metrics import finite
from runner.store.places import folders_under, is_sweep
from runner.store.records import (
    Best,
    CodeVersion,
    Direction,
    KeptWeights,
    Metrics,
    Result,
    RunRecord,
)

if TYPE_CHECKING:
    from runner.common.artefacts import Artefact, Frame
    from runner.common.graph_record import Graph
    from runner.store.sweep_records import SweepRecord

Kind = Literal["run", "sweep"]
SHORT_DIGEST = 8
"""How many characters of a version of code are shown."""
_MOST_CHECKED = 200
"""Of a longer list only the newest runs have their other files checked, to keep it quick."""
_WRONG_SHAPE = (LookupError, TypeError, ValueError, AttributeError)
_GROUPS = ("experiment", "model", "data", "task", "optimizer", "scheduler", "evaluators")


class Entry:
    """What names a run or a sweep, which is enough to find it. Times are Unix times."""

    def __init__(self, path: Path, kind: Kind | None = None) -> None:
        self.path = path
        self.kind: Kind = kind or ("sweep" if is_sweep(path) else "run")
        self.notes: list[str] = []
        self._record = record = self._read(f"{self.kind}.json")
        self.id = _text(record.get("id"))
        self.name = _text(record.get("name")) or path.absolute().name
        self.created = _time(record.get("created")) or _modified(path)
        self.resumed = [_time(_dict(each).get("time")) for each in _list(record.get("resumes"))]
        self.settings: Settings = {}

    @property
    def tags(self) -> list[str]:
        """The config's `run.tags`, as `runner tag` has changed them."""
        given = self._configured("run.tags")
        tags = given if isinstance(given, list) else [] if given is None else [given]
        return self._labels.tags_given(map(str, tags))

    @property
    def note(self) -> str:
        """The user's own note, or "". It has nothing to do with `notes`, which tell of damage."""
        return self._labels.note_given(self.configured_note)

    @property
    def allowed(self) -> list[str]:
        """The checks that its config's `allow` went past."""
        given = self._configured("allow")
        return list(map(str, given if isinstance(given, list) else [given] if given else []))

    @property
    def configured_note(self) -> str:
        given = self._configured("run.note")
        return "" if given is None else str(given)

    @cached_property
    def code_versions(self) -> list[CodeVersion]:
        """Each state of the user's code that has trained it, oldest first, if that was recorded."""
        return [
            {
                "digest": _text(version.get("digest")),
                "step": _count(version.get("step")),
                "folder": _text(version.get("folder")),
                "files": {name: _text(sha) for name, sha in _dict(version.get("files")).items()},
            }
            for version in map(_dict, _list(self._record.get("code")))
        ]

    @property
    def labels(self) -> dict[str, object]:
        """Its tags, note, versions of code and allowed checks, for a JSON document."""
        code = [{"digest": each["digest"], "step": each["step"]} for each in self.code_versions]
        labels = {"tags": self.tags, "note": self.note, "code": code, "allow": self.allowed}
        return {key: value for key, value in labels.items() if value}

    @cached_property
    def _labels(self) -> Labels:
        try:
            return read_labels(self.path)
        except RunnerError as error:
            self.notes.append(" ".join(str(error).splitlines()))
            return Labels()

    def _configured(self, key: str) -> object:
        return self.settings.get(key)

    @contextmanager
    def noting_damage(self, file: str) -> Iterator[None]:
        """Inside, a file that is JSON but has the wrong shape costs only its own part."""
        try:
            yield
        except (*_WRONG_SHAPE, ArithmeticError, RecursionError):
            self.notes.append(f"{self.path / file} is damaged, so it is left out.")

    def _read(self, file: str) -> dict[str, Json]:
        try:
            return read_json(f"{self.path}/{file}")
        except RunnerError as error:
            self.notes.append(" ".join(str(error).splitlines()))
        return {}

    def _current_status(self, stored: Json, is_locked: bool) -> Status:
        """A killed process can't update its status, so the lock tells whether it is running."""
        status = Status.DAMAGED
        if self._record:
            with suppress(ValueError):
                status = Status(_text(stored))
        if status is Status.DAMAGED and not self.notes:
            file = "result.json" if self.kind == "run" else "sweep.json"
            self.notes.append(f"{self.path / file} is damaged: its status is missing.")
        if is_locked and status in (Status.INTERRUPTED, Status.DAMAGED, Status.FAILED):
            return Status.RUNNING
        return Status.INTERRUPTED if status is Status.RUNNING and not is_locked else status


class RunEntry(Entry):
    """A run's record, result and settings."""

    def __init__(self, path: Path, reader: SettingsReader) -> None:
        super().__init__(path, "run")
        # Before the result: a run that ends between the two must not read as interrupted.
        is_locked = FolderLock(path).is_held()
        result = self._read("result.json")
        self.status = self._current_status(result.get("status"), is_locked)
        self.steps, self.epochs = _count(result.get("steps")), _count(result.get("epochs"))
        self.metrics: Metrics = {k: finite(v) for k, v in _dict(result.get("metrics")).items()}
        self.best = _best(result)
        self.best_metrics = {k: finite(v) for k, v in _dict(result.get("best_metrics")).items()}
        self.best_weights: list[KeptWeights] = [
            {"step": _count(k.get("step")), "value": finite(k.get("value")), "file": file}
            for k in map(_dict, _list(result.get("best_weights")))
            if (file := _text(k.get("file")))
        ]
        self.error = _text(result.get("error")) or None
        self.overrides = list(map(str, _list(self._record.get("overrides"))))
        choices = _dict(self._record.get("choices"))
        try:
            self.settings = reader.read(f"{path}/config.yaml")
        except StoreError as error:
            self.notes.append(str(error))
        self.chosen: Settings = {g: choices[g] for g in _GROUPS if choices.get(g) is not None}
        """The option chosen in each config group."""
        targets = {g: target for g in _GROUPS if (target := self.settings.get(f"{g}._target_"))}
        self.options: Settings = targets | self.chosen
        """Those, and the `_target_` of each group that was given one in place of an option."""

    def check_other_files(self, closely: bool) -> None:
        """Weights, checkpoints and the history: by their lengths, or `closely` by checksums."""
        is_live = self.status is Status.RUNNING
        self.notes += damaged_files(self.path, closely and not is_live)
        if not is_live:
            self.notes += lost_history(self.path, closely and (self.path / "weights").is_dir())

    @property
    def record(self) -> RunRecord:
        """run.json, unchecked: use it inside `noting_damage`."""
        return cast(RunRecord, self._record)

    @property
    def result(self) -> Result:
        result = Result(dir=str(self.path.absolute()), status=self.status.value, steps=self.steps)
        result.update(epochs=self.epochs, metrics=self.metrics, best=self.best, error=self.error)
        result.update(self.labels)
        if self.best_metrics:
            result["best_metrics"] = self.best_metrics
        if self.best_weights:
            result["best_weights"] = self.best_weights
        return result

    @property
    def monitored(self) -> str:
        """The metric that chooses its best step."""
        return self.best["metric"] if self.best else _text(self.settings.get("monitor.metric"))

    def direction(self, metric: str) -> Direction | None:
        """Whether min or max is better, as the run's evaluators and monitor declared."""
        declared, name = _dict(self._record.get("directions")), metric.partition("/")[2]
        if metric.startswith(("val/", "test/")) and f"val/{name}" not in declared:
            name = name.partition("/")[2] or name  # One of several sets: val/noisy/loss.
        found = _direction(declared.get(metric) or declared.get(f"val/{name}"))
        return found or ("min" if name == "loss" else None)

    def derived_keys(self) -> Iterator[str]:
        """Keys such as model.features, which the data decides, and the data's copy of `split`."""
        for reference in map(_dict, _list(self._record.get("references"))):
            if _text(reference.get("expression")).startswith(("${facts.", "${split")):
                yield ".".join(map(str, _list(reference.get("key"))))

    def read_graph(self) -> Graph | None:
        """graph.json, unchecked: use it inside `noting_damage`."""
        content = self._read("graph.json") if (self.path / "graph.json").exists() else {}
        return cast("Graph", content) or None

    def read_explanation(self) -> Explanation | None:
        """Unchecked, as the graph is."""
        content = self._read(EXPLANATION_FILE) if (self.path / EXPLANATION_FILE).exists() else {}
        return cast("Explanation", content) or None

    def read_artefacts(self) -> dict[str, Artefact]:
        """By name: validation's first, then the test's, and the data's last."""
        found = {}
        for file in sorted((self.path / "artefacts").rglob("[!.]*.json")):
            artefact = self._read(str(file.relative_to(self.path)))
            if not _is_rectangular(artefact):
                self.notes.append(f"{file} is damaged: its rows don't fit its columns.")
            elif artefact:
                found[_text(artefact.get("name")) or file.stem] = cast("Artefact", artefact)
        for (name, kind), frames in self._read_histories().items():
            last = cast("Artefact", {**frames[-1], "history": frames})
            if kind == "text":
                last["text"] = (self.read_frame(frames[-1]) or last).get("text", "")
            found[f"{name} ({kind})" if name in found else name] = last
        order = {"val": 0, "test": 1, "data": 3}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0].split("/")[0], 2)))

    def _read_histories(self) -> dict[tuple[str, str], list[Frame]]:
        media, found = MediaFiles(self.path), defaultdict(list)
        frames = media.frames()
        self.notes += [note for note in media.notes if note not in self.notes]
        if frames and not (self.path / frames[-1]["file"]).exists():
            frames.pop()  # It is being written, or was when the run was killed.
        for frame in frames:
            found[frame["name"], str(frame["kind"])].append(frame)
        return found

    def read_frame(self, frame: Frame) -> Artefact | None:
        """One step's picture or text, from an artefact's `history`."""
        try:
            return MediaFiles(self.path).read(frame)
        except StoreError as error:
            self.notes.append(str(error))
            return None


class SweepEntry(Entry):
    """What sweep.json says."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "sweep")
        self.status = self._current_status(self._record.get("status"), FolderLock(path).is_held())
        self.best = _best(self._record)
        self.best_folder = self._trial_folder(_dict(self._record.get("best")).get("dir"))
        self.mode = _direction(self._record.get("mode"))
        trials = [each for each in _list(self._record.get("trials")) if isinstance(each, dict)]
        self.trial_count = len(trials)
        waiting = (Status.PENDING, Status.INTERRUPTED)
        self.trials_done = sum(trial.get("status") not in waiting for trial in trials)
        self.swept_keys = list(dict.fromkeys(k for t in trials for k in _dict(t.get("params"))))

    @property
    def result(self) -> Result:
        """With the keys of a run's result, so that a list of both has one shape."""
        folder, status = str(self.path.absolute()), self.status.value
        result = Result(dir=folder, status=status, steps=0, epochs=0, metrics={}, best=self.best)
        result.update(error=None, **self.labels)
        return result

    def _configured(self, key: str) -> object:
        return None if key in self.swept_keys else self._first_trials_settings.get(key)

    @cached_property
    def _first_trials_settings(self) -> Settings:
        for folder in folders_under(self.path, 1):
            with suppress(StoreError):
                return SettingsReader().read(folder / "config.yaml")
        return {}

    def direction(self, metric: str) -> Direction | None:
        return self.mode if metric == self._record.get("metric") else None

    def current_record(self) -> SweepRecord | None:
        """sweep.json with its folders where they are now, and what is running marked so."""
        labels = {key: value for key, value in self.labels.items() if key != "code"}
        sweep = cast("SweepRecord", copy.deepcopy(self._record) | labels)
        sweep["dir"], sweep["status"] = str(self.path.absolute()), self.status
        try:
            for trial in sweep["trials"]:
                if folder := self._trial_folder(trial.get("dir")):
                    trial["dir"] = str(folder.absolute())
                    if trial.get("status") == Status.INTERRUPTED and FolderLock(folder).is_held():
                        trial["status"] = Status.RUNNING
            if sweep["best"] and self.best_folder:
                sweep["best"]["dir"] = str(self.best_folder.absolute())
            for setting in sweep["settings"]:
                setting["mean"] = finite(setting["mean"])
                setting["params"] = dict(setting["params"])
                if Status.RUNNING in [sweep["trials"][n]["status"] for n in setting["trials"]]:
                    setting["status"] = Status.RUNNING
            return sweep
        except _WRONG_SHAPE:
            note = f"{self.path / 'sweep.json'} is damaged: parts of it are missing."
            self.notes = self.notes or [note]
            return None

    def read_trials(self) -> list[RunEntry]:
        """Those that have started, in order. They are found even if sweep.json is damaged."""
        folders = sorted(folders_under(self.path, 1), key=lambda p: (len(p.name), p.name))
        return [entry for entry in read_entries(folders) if isinstance(entry, RunEntry)]

    def _trial_folder(self, stored: Json) -> Path | None:
        """Only the last part counts, so that a sweep can be moved and leads nowhere outside."""
        name = PureWindowsPath(_text(stored)).name  # Splits at either slash.
        return self.path / name if name not in ("", "..") and "\0" not in name else None


RunOrSweep = RunEntry | SweepEntry


def read_entries(folders: Iterable[Path], check_alone: bool = True) -> list[RunOrSweep]:
    """A run that is asked for alone has its files checked closely."""
    reader = SettingsReader()
    entries = [SweepEntry(path) if is_sweep(path) else RunEntry(path, reader) for path in folders]
    runs = (entry for entry in entries if isinstance(entry, RunEntry))
    for run in sorted(runs, key=lambda run: run.created)[-_MOST_CHECKED:]:
        run.check_other_files(closely=check_alone and len(entries) == 1)
    return entries


def _best(content: dict[str, Json]) -> Best | None:
    """A sweep's best has no step, and its metric stands beside it."""
    best = _dict(content.get("best"))
    if (value := finite(best.get("value"))) is None:
        return None
    metric = _text(best.get("metric")) or _text(content.get("metric"))
    return {"step": _count(best.get("step")), "metric": metric, "value": value}


def _is_rectangular(artefact: dict[str, Json]) -> bool:
    kind, rows = artefact.get("kind"), artefact.get("rows")
    if kind not in ("matrix", "table"):
        return True
    heads = (artefact.get("labels") or rows) if kind == "matrix" else artefact.get("columns")
    if not (isinstance(rows, list) and isinstance(heads, list)):
        return False
    if not all(isinstance(row, list) and len(row) == len(heads) for row in rows):
        return False
    cells = (cell for row in rows for cell in _list(row))
    return kind == "table" or (len(rows) == len(heads) and None not in map(finite, cells))


# Each of these gives a stored value if it has the right type, and otherwise an empty one.


def _dict(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def _list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _count(value: Json) -> int:
    return value if isinstance(value, int) else 0


def _direction(value: Json) -> Direction | None:
    return "min" if value == "min" else "max" if value == "max" else None


def _time(value: Json) -> float:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(_text(value)).timestamp()
    return 0.0


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0
