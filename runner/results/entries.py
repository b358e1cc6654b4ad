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

from runner.common.files.addresses import address_of
from runner.common.files.json_files import read_json
from runner.common.files.locks import FolderLock
from runner.common.status import Direction, Status
from runner.common.types import Json
from runner.errors import RunnerError, StoreError
from runner.results.metrics import is_of_optimizer
from runner.results.settings import Settings, SettingsReader
from runner.store.damage import damaged_files, lost_history
from runner.store.labels import Labels, read_labels
from runner.store.media import MediaFiles
from runner.store.metrics import finite, row_at
from runner.store.migrations import budget_was_changed
from runner.store.places import folders_under, is_sweep
from runner.store.records import Best, CodeVersion, KeptWeights, Metrics, Result, RunRecord
from runner.store.scores import SavedScores, read_scores, weights_id
from runner.store.timing import PHASES, Timing, last_timing

if TYPE_CHECKING:
    from runner.common.artefacts import Artefact, Frame, Graph
    from runner.store.sweep_records import Entrant, SweepRecord, TrialRecord

Kind = Literal["run", "sweep"]
SHORT_DIGEST = 8
"""How many characters of a digest are shown."""
COMPLETE = (Status.FINISHED, Status.EARLY_STOPPED)
"""The statuses of a run whose numbers count in a mean."""
DAMAGE_ERRORS = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError
"""What code raises when it reads a JSON file that has the wrong shape."""
_MOST_CHECKED = 200
"""In a longer list, only the newest runs have their other files checked, to keep it quick."""
_GROUPS = ("experiment", "model", "data", "task", "optimizer", "scheduler", "evaluators")


class Entry:
    """What runs and sweeps share. It reads only run.json or sweep.json. Times are Unix time."""

    def __init__(self, path: Path, kind: Kind | None = None) -> None:
        self.path = path
        self.kind: Kind = kind or ("sweep" if is_sweep(path) else "run")
        self.notes: list[str] = []
        """A line for each damaged file that has been met so far."""
        self._record = record = self._read(f"{self.kind}.json")
        self.id = _text(record.get("id"))
        self.name = _text(record.get("name")) or path.absolute().name
        self.created = _time(record.get("created"))
        if not self.created:
            with suppress(OSError):
                self.created = path.stat().st_mtime
        self.resumed = [_time(_dict(each).get("time")) for each in _list(record.get("resumes"))]
        self.settings: Settings = {}
        self.seconds: float | None = None
        """The run's duration, or the sum of a sweep's trials'."""
        self.timing: Timing | None = None
        self.passes: dict[str, int] = {}

    @property
    def costs(self) -> Metrics:
        """The duration, the samples a second and the seconds of each phase, where recorded."""
        timing = self.timing
        rate = timing["samples_per_second"] if timing else None
        phases = {f"{phase}_seconds": timing[phase] if timing else None for phase in PHASES}
        return {"seconds": self.seconds, "samples_per_second": rate} | phases

    @property
    def tags(self) -> list[str]:
        """The config's `run.tags`, as `runner tag` has changed them."""
        given = self._configured("run.tags")
        tags = given if isinstance(given, list) else [] if given is None else [given]
        return self._labels.tags_given(map(str, tags))

    @property
    def note(self) -> str:
        """The user's own note, or "". Not to be confused with `notes`, which report damage."""
        return self._labels.note_given(self.configured_note)

    @property
    def allowed(self) -> list[str]:
        """The checks that the config's `allow` waives."""
        given = self._configured("allow")
        return list(map(str, given if isinstance(given, list) else [given] if given else []))

    @property
    def configured_note(self) -> str:
        given = self._configured("run.note")
        return "" if given is None else str(given)

    @cached_property
    def code_versions(self) -> list[CodeVersion]:
        """The recorded versions of the user's code that trained the run, oldest first."""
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
    def code(self) -> str:
        """The versions of code in one text, as in `1a2b3c4d > 5e6f7a8b`."""
        return " > ".join(version["digest"][:SHORT_DIGEST] for version in self.code_versions)

    @property
    def labels(self) -> dict[str, object]:
        """The tags, note, versions of code and allowed checks, for a JSON document."""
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
        """Skip the rest of the block, with a note, if the file has the wrong shape."""
        try:
            yield
        except DAMAGE_ERRORS:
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
    """A run's record, result and settings, and whether it counts in a mean over repeats."""

    def __init__(self, path: Path, reader: SettingsReader) -> None:
        super().__init__(path, "run")
        # Check the lock first: a run that ends between the two reads must not seem interrupted.
        is_locked = FolderLock(path).is_held()
        result = self._read("result.json")
        self.status = self._current_status(result.get("status"), is_locked)
        self.steps, self.epochs = _count(result.get("steps")), _count(result.get("epochs"))
        self.metrics: Metrics = {k: finite(v) for k, v in _dict(result.get("metrics")).items()}
        self.best = _best(result)
        self.saved = self._current_scores()
        """What `runner eval --save` has stored for the present weights, by name."""
        self.metrics |= {k: v for k, v in self.saved_metrics.items() if k not in self.metrics}
        self.best_metrics = {k: finite(v) for k, v in _dict(result.get("best_metrics")).items()}
        self.best_weights: list[KeptWeights] = [
            {"step": _count(k.get("step")), "value": finite(k.get("value")), "file": file}
            for k in map(_dict, _list(result.get("best_weights")))
            if (file := _text(k.get("file")))
        ]
        self.timing = last_timing(path / "timing.jsonl")
        self.seconds = finite(result.get("seconds"))
        if self.timing and not self.status.is_done:  # result.json is as old as the last checkpoint.
            self.seconds = self.timing["seconds"]
        self.error = _text(result.get("error")) or None
        self.passes = {use: _count(rows) for use, rows in _dict(result.get("passes")).items()}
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
        """`chosen`, and the `_target_` of each group that was given one in place of an option."""
        self.label = self.name
        """The name that tells the run from the others with which it is shown."""
        self.left_out = "" if self.status in COMPLETE else str(self.status)
        """Why the numbers in the run's folder don't count in a mean, if they don't."""
        self.trial: TrialRecord | None = None
        self.entrant: Entrant | None = None
        """How the trial's setting stands, if its sweep has `sweep.seeds=auto`."""
        self.trained_further = False
        """Whether the run is a trial that has been trained beyond what its sweep planned."""
        self.recorded: Metrics = {}
        """The value that the run's sweep recorded, which counts even if the run is left out."""

    def _current_scores(self) -> dict[str, SavedScores]:
        try:
            saved = read_scores(self.path)
        except RunnerError as error:
            self.notes.append(" ".join(str(error).splitlines()))
            return {}
        for name, scores in list(saved.items()):
            # Where the weights were deleted to save space, their step tells if they were replaced.
            step = self.best["step"] if self.best and scores["weights"] == "best" else self.steps
            found = weights_id(self.path, scores["weights"])
            if found != scores["weights_id"] if found else step != scores["step"]:
                del saved[name]
                self.notes.append(
                    f"{self.path} no longer has the weights that {name}/ scored, so that is left "
                    "out. Repeat its `runner eval --save`."
                )
        return saved

    @property
    def saved_metrics(self) -> Metrics:
        sets = ((name, scores["metrics"]) for name, scores in self.saved.items())
        return {f"{name}/{key}": finite(v) for name, values in sets for key, v in values.items()}

    @property
    def scored_once(self) -> tuple[str, ...]:
        """The prefixes of the metrics that were measured just once, on the best weights."""
        is_best = {"best": True, "last": not self.best or self.best["step"] == self.steps}
        return "test/", *(f"{name}/" for name, s in self.saved.items() if is_best[s["weights"]])

    def as_trial(self, trial: TrialRecord | None, sweep: SweepRecord) -> RunEntry:
        """A copy that knows what its sweep recorded, if anything. Use it inside `noting_damage`."""
        if trial is None:
            return self
        settings = self.group_settings | ({} if self.settings else trial["params"])
        run, status = copy.copy(self), trial["status"]
        run.trial, run.group_settings, metric = trial, settings, sweep["metric"]
        if "verdict" in sweep:
            run.entrant = sweep["settings"][trial["setting"]].get("race")
        if source := trial.get("init_from"):  # Repeats start from different trials of one sweep.
            run.group_settings["init_from"] = source
        if status in (*COMPLETE, Status.PRUNED) and self.status is not Status.DAMAGED:
            has_moved_on = self.steps != trial["steps"] or not self.status.is_done
            run.trained_further = has_moved_on or budget_was_changed(self.record)
        if run.trained_further:
            run.left_out = "trained further"
            with suppress(*DAMAGE_ERRORS):  # Group the trial by its settings before any resume.
                for resume in reversed(self.record["resumes"]):
                    run.group_settings |= {k: v["from"] for k, v in resume["changed"].items()}
        elif status not in COMPLETE:
            run.left_out = str(status)
        elif not self.path.exists():
            run.left_out = "deleted"
        if metric and status in COMPLETE:
            run.recorded = {metric: finite(trial["value"])}
        return run

    @cached_property
    def group_settings(self) -> Settings:
        """The run's value of every key that `--group-by` can name."""
        labels: Settings = {"name": self.name, "tag": self.tags or None, "code": self.code or None}
        return labels | self.settings | self.options

    def metrics_at_best(self) -> Metrics:
        """The metrics of the best weights, or else the last. A metric not measured then is None."""
        held_out = ("val/", *self.scored_once)
        values = {name: v for name, v in self.metrics.items() if name.startswith(held_out)}
        if self.best is None:
            return values
        if self.best["step"] != self.steps:
            row = row_at(self.path / "metrics.jsonl", self.best["step"])
            # The test's metrics stay: it is run last, but on the best weights.
            values |= {name: finite(row.get(name)) for name in values if name.startswith("val/")}
        return values | {self.best["metric"]: self.best["value"]}

    @cached_property
    def counted_metrics(self) -> Metrics:
        """What goes into means: `metrics_at_best`, and the last values of the other metrics."""
        if self.left_out:
            return self.recorded
        last = {name: v for name, v in self.metrics.items() if not is_of_optimizer(name)}
        measured = last | self.metrics_at_best()
        return self.recorded | {k: v for k, v in measured.items() if k not in self.recorded}

    def check_other_files(self, closely: bool) -> None:
        """Check the weights, checkpoints and history by length, or `closely` by checksum."""
        is_live = self.status is Status.RUNNING
        self.notes += damaged_files(self.path, closely and not is_live)
        if not (is_live or address_of(self.path)):  # `ls` doesn't fetch a bucket's history.
            self.notes += lost_history(self.path, closely and (self.path / "weights").is_dir())

    @property
    def record(self) -> RunRecord:
        """run.json, unchecked: use it inside `noting_damage`."""
        return cast(RunRecord, self._record)

    @property
    def result(self) -> Result:
        result = Result(dir=str(self.path.absolute()), status=self.status.value, steps=self.steps)
        result.update(epochs=self.epochs, metrics=self.metrics, best=self.best, error=self.error)
        optional: dict[str, object] = {"best_metrics": self.best_metrics}
        optional |= {"best_weights": self.best_weights, "saved": self.saved}
        optional |= {"seconds": self.seconds, "passes": self.passes}
        result.update(self.labels | {key: value for key, value in optional.items() if value})
        return result

    @property
    def monitored(self) -> str:
        """The metric that chooses the best step."""
        return self.best["metric"] if self.best else _text(self.settings.get("monitor.metric"))

    @property
    def value(self) -> float | None:
        """What a sweep ranks the run by: the monitored metric's best value, or else its last."""
        return self.best["value"] if self.best else self.metrics.get(self.monitored)

    def direction(self, metric: str) -> Direction | None:
        """Whether min or max is better, as the run's evaluators and monitor declared."""
        declared, name = _dict(self._record.get("directions")), metric.partition("/")[2]
        if saved := self.saved.get(metric.partition("/")[0]):
            return _direction(saved["directions"].get(name))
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

    def read_artefacts(self) -> dict[str, Artefact]:
        """The artefacts by name: validation's first, then the test's, and the data's last."""
        found = {}
        for file in sorted((self.path / "artefacts").rglob("[!.]*.json")):
            artefact = self._read(str(file.relative_to(self.path)))
            if not _is_rectangular(artefact):
                self.notes.append(f"{file} is damaged: its rows don't fit its columns.")
            elif artefact:
                found[_text(artefact.get("name")) or file.stem] = cast("Artefact", artefact)
        media, histories = MediaFiles(self.path), defaultdict(list)
        published = media.frames()
        self.notes += [note for note in media.notes if note not in self.notes]
        if published and not (self.path / published[-1]["file"]).exists():
            published.pop()  # The last file is being written, or was when the run was killed.
        for frame in published:
            histories[frame["name"], frame["kind"]].append(frame)
        for (name, kind), frames in histories.items():
            last = cast("Artefact", {**frames[-1], "history": frames})
            if kind == "text":
                last["text"] = (self.read_frame(frames[-1]) or last).get("text", "")
            found[f"{name} ({kind})" if name in found else name] = last
        order = {"val": 0, "test": 1, "data": 3}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0].split("/")[0], 2)))

    def read_frame(self, frame: Frame) -> Artefact | None:
        """One step's picture or text, from an artefact's `history`."""
        try:
            return MediaFiles(self.path).read(frame)
        except StoreError as error:
            self.notes.append(str(error))
            return None


class SweepEntry(Entry):
    """A sweep, as its sweep.json describes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "sweep")
        self.status = self._current_status(self._record.get("status"), FolderLock(path).is_held())
        self.best = _best(self._record)
        self.best_folder = self._trial_folder(_dict(self._record.get("best")).get("dir"))
        self.mode = _direction(self._record.get("mode"))
        trials = [each for each in _list(self._record.get("trials")) if isinstance(each, dict)]
        self.trial_count = len(trials)
        self.seconds = sum(finite(trial.get("seconds")) or 0 for trial in trials) or None
        waiting = (Status.PENDING, Status.INTERRUPTED)
        self.trials_done = sum(trial.get("status") not in waiting for trial in trials)
        self.swept_keys = list(dict.fromkeys(k for t in trials for k in _dict(t.get("params"))))
        self.running: dict[str, RunEntry] = {}
        """The running trials by their folders' names, from `update_running_trials`."""

    @property
    def result(self) -> Result:
        """The sweep in the form of a run's result, so that a list of both has one shape."""
        result = Result(dir=str(self.path.absolute()), status=self.status.value, steps=0, epochs=0)
        return Result(result, metrics={}, best=self.best, error=None, **self.labels)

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
                    if run := self.running.get(folder.name):
                        trial["steps"], trial["epochs"] = run.steps, run.epochs
                        trial["value"] = run.value
            if sweep["best"] and self.best_folder:
                sweep["best"]["dir"] = str(self.best_folder.absolute())
            for setting in sweep["settings"]:
                setting["mean"] = finite(setting["mean"])
                setting["params"] = dict(setting["params"])
                if Status.RUNNING in [sweep["trials"][n]["status"] for n in setting["trials"]]:
                    setting["status"] = Status.RUNNING
                    if len(setting["trials"]) == 1:
                        setting["mean"] = finite(sweep["trials"][setting["trials"][0]]["value"])
            return sweep
        except DAMAGE_ERRORS:
            note = f"{self.path / 'sweep.json'} is damaged: parts of it are missing."
            self.notes = self.notes or [note]
            return None

    def read_trials(self) -> list[RunEntry]:
        """The trials that have started, in order, even if sweep.json is damaged."""
        folders = sorted(folders_under(self.path, 1), key=lambda p: (len(p.name), p.name))
        return [entry for entry in read_entries(folders) if isinstance(entry, RunEntry)]

    def _trial_folder(self, stored: Json) -> Path | None:
        """Use only the path's last part, so that a sweep can move and can't point outside."""
        name = PureWindowsPath(_text(stored)).name  # Splits at either slash.
        return self.path / name if name not in ("", "..") and "\0" not in name else None


RunOrSweep = RunEntry | SweepEntry


def read_entries(folders: Iterable[Path], check_alone: bool = True) -> list[RunOrSweep]:
    """Read each folder. With `check_alone`, a single run's files are checked by their checksums."""
    reader = SettingsReader()
    entries = [SweepEntry(path) if is_sweep(path) else RunEntry(path, reader) for path in folders]
    runs = (entry for entry in entries if isinstance(entry, RunEntry))
    for run in sorted(runs, key=lambda run: run.created)[-_MOST_CHECKED:]:
        run.check_other_files(closely=check_alone and len(entries) == 1)
    return entries


def _best(content: dict[str, Json]) -> Best | None:
    """The `best` of result.json, or of sweep.json, where it has neither step nor metric."""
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
