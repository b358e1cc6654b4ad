"""Branch points: a trial leaves one where another parts from it, and the other starts there.

A branch point is a folder with a checkpoint, the run's history up to it, and `branch.json`. A trial
takes one only if it finds that it would have come to the same state by itself:

1. Its config is the same, apart from the budget, the schedule and early stopping.
2. Its runtime, its data, and all that its code holds before the first step are the same.
3. Its own schedulers give the same rates up to there, and it wouldn't have stopped by then.

Each trial also leaves one for a longer budget: if it can, links to a checkpoint of its own.
A trial leaves none once its code has read the budget, or changed what no checkpoint holds.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypedDict, cast

from runner.common.counter import Counter
from runner.common.files.json_files import read_json, write_json
from runner.common.status import Status
from runner.common.trees import dotted, flatten, is_within, leaves
from runner.config import Config
from runner.config.schema import GROUPS, SETTINGS
from runner.display.output import Output
from runner.engine.hook import Hook, Stage
from runner.engine.state import ReadOnce, TrainerState
from runner.engine.trainer import Trainer
from runner.errors import RunnerError, StoreError
from runner.experiment.assembly.training import Training
from runner.experiment.provenance import record
from runner.experiment.provenance.changes import NO_WORK, REPORTING_KEYS
from runner.experiment.saved import SavedRun
from runner.experiment.sharing.course import Course, adopt, rates_of
from runner.experiment.sharing.held import held_state, outside_inputs
from runner.experiment.sharing.request import KEPT, Releases, Sharing, may_differ
from runner.hooks.checkpoint import Checkpoint, latest_checkpoint
from runner.loading.indexed import IndexedLoader
from runner.store import checkpoints
from runner.store.bucket import fetch_tensors
from runner.store.run_folder import RunFolder, remove
from runner.store.snapshot import Snapshot
from runner.tasks.inspection import has_fit_step

_LONGER = -1
"""Stands among the relatives for this trial with a longer budget, which a resume may add."""
_LEAST_SHARE, _LEAST_SHARE_TO_KEEP = 0.02, 0.25
"""How far into the budget a branch point is worth writing: for a relative, and for `_LONGER`."""


class Branch(TypedDict):
    """branch.json. An interrupted trial leaves one too, to go on sharing when it is resumed."""

    trial: int
    step: int
    origin: str
    """A digest of the runtime, the data and the code's state before the first step."""
    history: str
    values: list[tuple[int, str]]
    """Each step at which the monitor got a value, and that value as `float.hex`."""
    files: dict[str, int]
    """The size of each file."""
    saved: bool
    """Whether the run's own schedule has a checkpoint at this step."""


class Brancher(Hook):
    """Takes and leaves branch points. Every process runs it, and the main one handles the files."""

    stage = Stage.CHECKPOINT

    def __init__(
        self, sharing: Sharing, run: SavedRun, training: Training, saver: Checkpoint
    ) -> None:
        self.sharing, self.run, self.training, self.saver = sharing, run, training, saver
        self._ranks, self._setup = training.ranks, _setup_of(training.config)
        self._paused = sharing.folder / f"{sharing.number}.paused.json"
        self._releases = Releases(groups={}, obstacle=None)
        self._relatives: dict[int, Course] = {}
        """The courses that have been the same as this trial's so far."""
        self._values: dict[int, float] = {}
        self._is_on = False
        self._strays = False
        """Whether the real rates, or an epoch's length, have ever differed from the course's."""
        self._latest: Path | None = None
        """The last branch point that this trial has taken or left."""
        self._latest_step = 0
        self._is_spare = False
        """Whether that one was left only in case the next evaluation ended a trial."""

    # Before training

    def look_before(self, trainer: Trainer, is_resumed: bool) -> None:
        """Note what the code holds. Samples are read after this, so that their effects show."""
        if is_resumed and not self._ranks.gather(self._paused.exists())[0]:
            self._release_all(None)
            return
        self._counters = [trainer.task.counter]  # The checks before training have used this one.
        reads_command, self._variables = outside_inputs(self.training.config)
        obstacle = "your code may read the command line" if reads_command else None
        if obstacle := self._agreed(obstacle or _obstacle(self.training, trainer)):
            self._release_all(obstacle)
        else:
            self._is_on, self._unsaved = True, held_state(trainer, self.training, unsaved=True)

    def start(
        self, trainer: Trainer, state: TrainerState | None, output: Output
    ) -> TrainerState | None:
        """The state to train from: a resume's own, or else that of the best branch point."""
        if not self._is_on:
            return state
        if state is not None:
            start = self._ranks.gather(self._pause_at(state["counter"]["step"]))[0]
            if start is None:
                self._release_all(None)
                return state
            self._origin = start["origin"]
        else:
            self._origin = _digest(self._ranks.gather(self._describe_origin(trainer)))
            start = self._ranks.gather(self._take(trainer) if self._ranks.is_main else None)[0]
            if start is not None:
                output.note(f"The first {start['step']:,} steps are trial {start['trial']}'s.")
                copied = latest_checkpoint(self.run.folder, self._ranks)
                state = cast(TrainerState, ReadOnce(copied or {}))
                self._ranks.barrier()
                if self._ranks.is_main and not start["saved"]:
                    remove(checkpoints.path_for(self.run.folder.checkpoints, start["step"]))
        self._values = _values_in(start) if start else {}
        self._follow_relatives(trainer, start["step"] if start else 0)
        return state

    def _describe_origin(self, trainer: Trainer) -> list[object]:
        stored, held = self.run.record, held_state(trainer, self.training, unsaved=False)
        weights = stored.get("initial_weights", {"digest": None})["digest"]
        # A task's own step can look into the schedulers.
        schedules = self.saver.extra["settings"] if has_fit_step(trainer.task) else None
        return [self._machine(), held, stored["data"], weights, schedules]

    def _machine(self) -> str:
        versions = {k: v for k, v in record.versions().items() if k != "hydra"}
        return _digest([self._setup, self.training.components.runtime, versions, self._variables])

    def _pause_at(self, step: int) -> Branch | None:
        """What this trial noted as it was stopped, if it goes on from there in the same way."""
        with suppress(StoreError, KeyError):
            noted = read_json(self._paused, Branch)
            if (noted["step"], noted["history"]) == (step, self._machine()):
                return noted
        return None

    def _take(self, trainer: Trainer) -> Branch | None:
        """Copy the latest branch point that is on this trial's course into its folder."""
        if self.run.record.pop("shared", None):  # The trial starts over.
            write_json(self.run.folder.record, self.run.record)
        found: dict[Path, Branch] = {}
        end = self.training.config.settings.facts.total_steps or 0
        for file in (self.sharing.folder / self._setup).glob("*/branch.json"):
            with suppress(StoreError, KeyError, TypeError):
                branch = read_json(file, Branch)
                if branch["origin"] == self._origin and branch["step"] < end:
                    found[file.parent] = branch
        if found and self._changed_holder(trainer):  # The checks before training have changed it.
            return None
        for path, branch in sorted(found.items(), key=lambda item: -item[1]["step"]):
            try:
                if not self._copy_if_on_course(path, branch, trainer):
                    continue
            except (OSError, StoreError, checkpoints.DamagedError, LookupError, ValueError):
                folder = self.run.folder  # The branch point is damaged, or was just removed.
                for copied in (folder.checkpoints, folder.weights("best").parent):
                    remove(copied)
                continue
            self._latest, self._latest_step = path, branch["step"]
            self.run.record["shared"] = {"trial": branch["trial"], "steps": branch["step"]}
            write_json(self.run.folder.record, self.run.record)
            if RunFolder(path).graph.exists():  # Trackers want it too.
                depth = getattr(self.training.config.settings.hooks.summary, "depth", 0)
                graph = read_json(self.run.folder.graph)
                trainer.publish("graph", {"kind": "graph", "depth": depth, "graph": graph})
            return branch
        return None

    def _copy_if_on_course(self, path: Path, branch: Branch, trainer: Trainer) -> bool:
        source, folder = RunFolder(path), self.run.folder
        course, values = Course(self.training.config, self.training, trainer), _values_in(branch)
        states = dict.fromkeys(checkpoints.saved_steps(source.checkpoints), course.state())
        while course.counter.step < branch["step"] and not course.has_stopped:
            course.advance(values.get(course.counter.next_step))
            if course.counter.step in states:
                states[course.counter.step] = course.state()
        is_same = course.history == branch["history"] and not course.has_stopped
        if not is_same or _sizes(path) != branch["files"]:
            return False
        for name in branch["files"]:
            if not (path / name).is_relative_to(source.checkpoints):
                (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path / name, folder.path / name)
        folder.checkpoints.mkdir(exist_ok=True)
        for step, own in states.items():
            checkpoint = checkpoints.read(checkpoints.path_for(source.checkpoints, step)).state()
            adopt(checkpoint, own)
            checkpoints.write(folder.checkpoints, step, Snapshot.of(checkpoint | self.saver.extra))
        return True

    def _follow_relatives(self, trainer: Trainer, step: int) -> None:
        """Bring this trial's course and its relatives' up to the step where training starts."""
        config = self.training.config
        self._own = Course(config, self.training, trainer)
        for number, other in self.sharing.relatives.items():
            with suppress(RunnerError):  # The relative reports its own mistakes.
                other = other.with_facts(**config.facts)
                if _setup_of(other) == self._setup and _has_known_optimizers(other):
                    self._relatives[number] = Course(other, self.training, trainer)
        end = self._own.counter.total_steps or 0
        self._last_save = next(self._saves_among(range(end - 1, 0, -1)), None)
        if (saving := config.settings.hooks.checkpoint) and saving.unit != "never":
            with suppress(RunnerError):
                self._relatives[_LONGER] = Course(config, self.training, trainer, stretch=2)
        self._release({n: str(n) for n in self.sharing.relatives if n not in self._relatives})
        self._release(self._parting())
        while self._relatives and self._own.counter.step < step:
            self._advance()
            self._release(self._parting())
        self._first_step = step + 1

    def _saves_among(self, steps: Iterable[int]) -> Iterator[int]:
        return (step for step in steps if _is_due(self.saver, self._own.counter, step))

    # During training

    def on_train_start(self, trainer: Trainer) -> None:
        if self._relatives:
            trainer.task.counter = trainer.counter.watched()
            self._counters.append(trainer.task.counter)

    def on_step_end(self, trainer: Trainer) -> None:
        if not self._relatives:
            return
        counter, own = trainer.counter, self._own
        if trainer.monitor.step == counter.step:
            self._values[counter.step] = trainer.monitor.value
        self._advance()
        real = rates_of(trainer.step.optimizers), counter.epoch
        self._strays |= real != (own.rates, own.counter.epoch)
        parting = self._parting()
        is_wanted = not trainer.ending and self._wants_branch(trainer, parting)
        # The first check is early, so that relatives don't wait in vain.
        is_checked = is_wanted or (counter.step == self._first_step and self.sharing.relatives)
        if is_checked and (obstacle := self._agreed(self._obstacle_so_far(trainer))):
            self._release_all(obstacle)
            return
        if is_wanted:
            self._leave(trainer)
        self._release(parting)
        if trainer.ending:
            self._release_all(None)

    def _wants_branch(self, trainer: Trainer, parting: Iterable[int]) -> bool:
        """Whether a relative parts here, or may: after an early stop, it would be too late."""
        counter, evaluate = trainer.counter, trainer.hooks.get("evaluate")
        if any(each.may_stop for each in (self._own, *self._relatives.values())):
            if self._relatives.keys() == {_LONGER}:  # It isn't worth writing another checkpoint.
                is_last_chance = _is_due(self.saver, counter, counter.step)
            else:
                is_last_chance = _is_due(evaluate, counter, counter.next_step)
            if is_last_chance:
                return True
        going_on = (n for n in parting if not self._relatives[n].has_stopped)
        shares = (_LEAST_SHARE_TO_KEEP if n == _LONGER else _LEAST_SHARE for n in going_on)
        return any(self._own.counter.fraction >= share for share in shares)

    def on_train_end(self, trainer: Trainer) -> None:
        if not self._relatives or not trainer.between_steps or trainer.status is Status.FAILED:
            return
        if not self._agreed(self._obstacle_so_far(trainer)) and self._ranks.is_main:
            noted = self._branch(trainer) | {"history": self._machine()}
            with suppress(StoreError):
                write_json(self._paused, noted, durable=False)

    def _advance(self) -> None:
        value = self._values.get(self._own.counter.next_step)
        for course in (self._own, *self._relatives.values()):
            course.advance(value)

    def _parting(self) -> dict[int, str]:
        """The relatives that don't share the next step, each with a label for the way it takes."""
        own, step = self._own.next_step, self._own.counter.step
        is_last = self._own.counter.is_last_step
        others = ((number, course.next_step) for number, course in self._relatives.items())
        found = {n: _digest([step, other]) for n, other in others if is_last or other != own}
        # The run keeps this checkpoint anyway, so a branch point here takes no time and no room.
        is_kept = step == self._last_save and _LONGER in self._relatives
        return found | {_LONGER: ""} if is_kept else found

    def _obstacle_so_far(self, trainer: Trainer) -> str | None:
        if any(getattr(each, "has_told_budget", False) for each in self._counters):
            return "the task reads the budget from its counter"
        if self._strays or not self._own.has_settings_of(trainer.step.optimizers):
            return "the optimizer's settings, or the length of an epoch, change in training"
        holder = self._changed_holder(trainer)
        return holder and f"{holder} may change state that no checkpoint holds"

    def _changed_holder(self, trainer: Trainer) -> str | None:
        now = held_state(trainer, self.training, unsaved=True)
        changed = [name for name in now | self._unsaved if now.get(name) != self._unsaved.get(name)]
        changed += (phrase.split()[0] for phrase in trainer.held.unsaved())
        return next(iter(changed), None)

    def _agreed(self, obstacle: str | None) -> str | None:
        return next(filter(None, self._ranks.gather(obstacle)), None)

    def _branch(self, trainer: Trainer) -> Branch:
        return Branch(
            trial=self.sharing.number,
            step=trainer.counter.step,
            origin=self._origin,
            history=self._own.history,
            values=[(step, value.hex()) for step, value in self._values.items()],
            files={},
            saved=False,
        )

    def _leave(self, trainer: Trainer) -> None:
        """Write a branch point. If the disk has no room for it, the relatives train alone."""
        step, folder = trainer.counter.step, self.run.folder
        path = self.sharing.folder / self._setup / f"{self.sharing.number}-{step}"
        is_saved = _is_due(self.saver, trainer.counter, step)
        snapshot = None if is_saved else self.saver.snapshot(trainer)
        self.saver.wait()
        if not self._ranks.is_main:
            return
        remove(path)
        steps = list(self._saves_among(checkpoints.saved_steps(folder.checkpoints)))
        if keep := self.saver.keep:  # A relative ends with the checkpoints that it would alone.
            courses = (self._own, *self._relatives.values())
            end = min(step if each.can_stop else each.counter.total_steps or 0 for each in courses)
            later = len(list(islice(self._saves_among(range(step + 1, end)), keep))) + 1
            steps = steps[::-1][: max(keep - later, is_saved)]
        files = [checkpoints.path_for(folder.checkpoints, each) for each in steps]
        rewritten = (folder.weights("best"), folder.weights("last"))
        files += [each for each in folder.path.glob("weights/[!.]*") if each not in rewritten]
        try:
            files = [*map(fetch_tensors, files), folder.metrics, folder.timing, folder.graph]
            _link(filter(Path.is_file, [*files, *folder.artefacts.rglob("*")]), folder.path, path)
            if snapshot:
                RunFolder(path).checkpoints.mkdir(parents=True, exist_ok=True)
                checkpoints.write(RunFolder(path).checkpoints, step, snapshot, durable=False)
            branch = self._branch(trainer) | {"files": _sizes(path), "saved": is_saved}
            write_json(path / "branch.json", branch, durable=False)
        except (OSError, StoreError):
            remove(path)
            return
        if self._latest and self._is_spare:
            remove(self._latest)
        self._latest, self._latest_step, self._is_spare = path, step, True

    def _release(self, labels: dict[int, str]) -> None:
        """Stop following these relatives, and let the sweep start them."""
        if not labels:
            return
        longer = self._relatives.get(_LONGER) if _LONGER in labels else None
        self._relatives = {n: each for n, each in self._relatives.items() if n not in labels}
        self._releases["groups"] |= {str(n): label for n, label in labels.items() if n != _LONGER}
        self._is_spare = False
        with suppress(OSError, StoreError):  # They start anyway when this trial ends.
            is_useful = longer and (longer.has_stopped or longer.counter.step == self._latest_step)
            if self._latest and is_useful:
                (self._latest / KEPT).touch()
            if self._ranks.is_main and labels.keys() != {_LONGER}:
                write_json(self.sharing.releases, self._releases, durable=False)

    def _release_all(self, obstacle: str | None) -> None:
        """With an obstacle, the relatives have it too, and needn't wait for one another."""
        self._releases["obstacle"] = obstacle
        waiting = [n for n in self.sharing.relatives if str(n) not in self._releases["groups"]]
        self._release({n: str(n) if obstacle else "" for n in (*waiting, *self._relatives)})


def _obstacle(training: Training, trainer: Trainer) -> str | None:
    """Why this training can't be shown to be the same as another, whatever happens in it."""
    config, loader = training.config, training.data.loaders["train"]
    settings, shown = config.settings.trainer, flatten(config.shown)
    for name, hook in training.hooks.items():
        if hook and not vars(type(hook)).get("shares_steps"):
            return f"the class of the hook '{name}' doesn't set shares_steps = True"
    if hasattr(trainer.task, "make_step") or trainer.task.own_hooks():
        return "the task runs steps or hooks of its own"
    if not (training.optimizers and _has_known_optimizers(config)):
        return "the optimizer or its scheduler is not one of torch's or runner's"
    if settings.compile or settings.profile or training.ranks.sharded:
        return "the run is compiled, profiled or sharded"
    if loader.steps_per_epoch(settings.accumulate) is None and not loader.is_blank:
        return "the length of an epoch is unknown"
    workers = getattr(getattr(loader, "source", None), "num_workers", loader.options.workers)
    if workers and not isinstance(loader, IndexedLoader):
        return "the data's own iterators run in workers, whose state can't be seen"
    free = [key for key in shown if may_differ(key)]
    for key in map(dotted, config.expressions):
        is_unresolved = "${" in str(shown.get(key, "${")) and not _is_outside_setup(key)
        if is_unresolved and config.follows(key, free):
            return f"{key} depends on the budget or the schedule"
    in_folder = (key for key in map(dotted, config.in_folder) if not is_within(key, "loggers"))
    return next((f"{key} names the run's folder" for key in in_folder), None)


def _has_known_optimizers(config: Config) -> bool:
    """Whether the optimizers and schedulers name no code that could have effects of its own."""
    sections = {key: config.values[key] for key in ("optimizer", "optimizers", "scheduler")}
    texts = (v for key, v in leaves(sections, in_lists=True) if "match" not in key)
    names = (each for each in texts if callable(each) or (isinstance(each, str) and "." in each))
    return all(is_within(str(name), "torch.optim", "runner.optim") for name in names)


def _is_outside_setup(key: str) -> bool:
    """A top-level key of the user's own counts only through the keys that refer to it."""
    is_setting = is_within(key, *SETTINGS, *GROUPS, "optimizers", "facts")
    return may_differ(key) or is_within(key, *NO_WORK, *REPORTING_KEYS) or not is_setting


def _setup_of(config: Config) -> str:
    """A digest of the settings that must be the same for two trials to share any step."""
    sections = dict(sorted(config.shown.items(), key=str))  # A resume reorders them.
    shown = flatten(sections, keep_empty=False).items()
    return _digest(
        [item for item in shown if item[1] is not None and not _is_outside_setup(item[0])]
    )


def _is_due(hook: Hook | None, counter: Counter, step: int) -> bool:
    """Whether the hook's schedule has it run after that step. One by the clock can't be told."""
    if hook is None or (schedule := hook.schedule) is None:
        return False
    then = Counter(counter.steps_per_epoch or step + 1, steps=step)
    then.start_at(step=step)
    return schedule.is_due(then)


def _values_in(branch: Branch) -> dict[int, float]:
    return {step: float.fromhex(value) for step, value in branch["values"]}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _sizes(branch: Path) -> dict[str, int]:
    files = (file for file in branch.rglob("*") if file.is_file())
    sizes = {file.relative_to(branch).as_posix(): file.stat().st_size for file in files}
    return {name: size for name, size in sizes.items() if name not in ("branch.json", KEPT)}


def _link(files: Iterable[Path], run: Path, branch: Path) -> None:
    """Give a branch point a run's files. Those that never change in place take no more room."""
    for file in files:
        (target := branch / file.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in (".safetensors", ".png"):
            with suppress(OSError):
                os.link(file, target)
        if not target.exists():
            shutil.copyfile(file, target)
