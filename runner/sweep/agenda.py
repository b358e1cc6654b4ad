"""Which trial starts next. This tells a scheduler what the trials' folders hold, and obeys it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING

from runner.common.files.json_files import write_json
from runner.common.status import Status
from runner.errors import RunnerError, StoreError
from runner.results.ranking import losses_of
from runner.results.settings import SettingsReader
from runner.store.metrics import finite
from runner.store.migrations import steps_trained
from runner.store.records import Result
from runner.store.run_folder import RunFolder, remove
from runner.store.sweep_records import SettingRecord, TrialRecord
from runner.sweep.pause import PausePoint, monitored_rows
from runner.sweep.scheduler import RANDOM_SETTINGS, Contender, Halving, Limits, Median, Scheduler
from runner.sweep.seeds import Race
from runner.sweep.space import MAX_TRIALS
from runner.sweep.state import SweepState, has_ended

if TYPE_CHECKING:
    from runner.sweep.search import Search

_MOST_LISTED = 1000


class Agenda:
    """The trials that are due, in order. A plain grid needs no scheduler, as all of it is due."""

    def __init__(self, state: SweepState) -> None:
        self.state, self.options = state, state.plan.options
        self._sign = -1 if state.record["mode"] == "max" else 1
        self._configs = SettingsReader()
        self._due: deque[TrialRecord] = deque()
        self.scheduler = None if self.options.is_plain_grid else self._new_scheduler()
        self.race = Race(state) if self.options.seeds == "auto" else None
        if self.scheduler is None:
            waiting = (trial for trial in state.trials if not has_ended(trial))
            self._due.extend(sorted(waiting, key=lambda trial: trial["status"] == Status.PENDING))
            return
        for setting in state.settings:
            combination = state.plan.parse(setting["overrides"])
            self.scheduler.contenders.append(Contender(setting["number"], combination))
            self._update(self.scheduler, setting, is_running=False)
            later = state.trials_of(setting)[len(state.first_turn(setting)) :]
            self._due.extend(trial for trial in later if not has_ended(trial))
        state.record["trainings"] = round(self.scheduler.trainings, 3)

    def _new_scheduler(self) -> Scheduler:
        options, space = self.options, self.state.plan.space
        repeats = options.first_seeds * options.folds
        most = min(options.trials or math.inf, MAX_TRIALS // repeats)
        limits = Limits(options.budget or math.inf, most, repeats, options.grace)
        if options.sampler == "auto":
            from runner.sweep.automatic import Automatic

            return Automatic(
                [], limits, space, options.seed, self.state.record.setdefault("model", {})
            )
        draw = None if options.sampler == "grid" else self._new_search().draw
        kinds = {"asha": Halving, "median": Median, None: Scheduler}
        return kinds[options.pruner]([], limits, draw)

    def _new_search(self) -> Search:
        from runner.sweep.search import Search

        modes = list(self.state.record.get("objectives", {}).values())
        return Search(self.state.plan.space, self.options.sampler, self.options.seed, modes)

    def add_first_settings(self) -> None:
        """For a dry run: the settings that a search draws before any result is in."""
        is_random = self.options.sampler == "random" and self.options.trials
        for _ in range(_MOST_LISTED if is_random else RANDOM_SETTINGS):
            if self.scheduler is None or (job := self.scheduler.next_job()) is None:
                return
            self.state.add_setting(job.combination)

    def write_journal(self) -> None:
        if not (
            self.scheduler and (self.options.sampler in ("random", "tpe") or self.options.pruner)
        ):
            return
        curves = {
            contender: [value for _, value in self._values(self._first_trial(contender))]
            for contender in self.scheduler.contenders
            if contender.status != Status.PENDING
        }
        self._new_search().write_journal(self.state.folder.journal, curves, self._sign)

    def next_trial(
        self, seconds: float, is_held: Callable[[TrialRecord], bool]
    ) -> TrialRecord | None:
        """The first due trial that isn't held back. `seconds` is the sweep's time so far."""
        time_used = seconds / 60 / (self.options.minutes or math.inf)
        while True:
            for trial in self._due:
                has_begun = self.state.settings[trial["setting"]]["status"] != Status.PENDING
                is_wanted = time_used < 1 or has_begun or self.scheduler is not None
                if is_wanted and not (has_ended(trial) or is_held(trial)):
                    self._due.remove(trial)
                    return trial
            if self.scheduler and (job := self.scheduler.next_job(time_used)):
                self._take_on(job)
            elif self.race and not self.race.is_waiting and (trials := self.race.next_round()):
                self._due.extend(trials)
            else:
                return None

    def pause_point(self, trial: TrialRecord) -> PausePoint | None:
        if self.scheduler is None or "goal" not in trial:
            return None
        return self.scheduler.pause_point(self.scheduler.contenders[trial["setting"]])

    def retry(self, trial: TrialRecord) -> None:
        self._due.appendleft(trial)

    def ended(self, trial: TrialRecord) -> None:
        """Take note of a trial that has paused, finished or failed."""
        if (scheduler := self.scheduler) is None:
            return
        setting = self.state.settings[trial["setting"]]
        first, *others = self.state.first_turn(setting)
        if trial is first and "goal" in trial:  # It may have ended before its goal.
            self._due.extend(each for each in others if not has_ended(each))
        self._update(scheduler, setting, is_running=True)
        self.state.record["trainings"] = round(scheduler.trainings, 3)
        checkpoint = self.state.plan.config.settings.hooks.checkpoint
        if not checkpoint or checkpoint.keep is not None:
            for contender in scheduler.expendable():
                contender.kept = 0
                _drop_weights(self._first_trial(contender))

    def _take_on(self, job: Contender) -> None:
        state = self.state
        if job.number == len(state.settings):
            for trial in state.trials_of(state.add_setting(job.combination)):
                if RunFolder(trial["dir"]).path.exists():  # Begun just before the sweep was killed.
                    state.folder.set_aside(trial["number"])
        setting = state.settings[job.number]
        first, *others = state.trials_of(setting)
        first.pop("goal", None)
        if first["status"] == Status.PAUSED:
            if not _has_checkpoint(first):
                _forget_progress(first)
            first["status"] = Status.INTERRUPTED
            state.update_setting(setting)
        if job.goal is not None and not has_ended(first):
            first["goal"], others = job.goal, []
        self._due.extend(each for each in (first, *others) if not has_ended(each))

    def _update(self, scheduler: Scheduler, setting: SettingRecord, is_running: bool) -> None:
        """Bring a contender up to date with its trials."""
        contender, trials = scheduler.contenders[setting["number"]], self.state.first_turn(setting)
        first, lengths = trials[0], list(map(self._length, trials))
        contender.goal = first.get("goal")
        values = self._values(first)
        best = accumulate((self._sign * value for _, value in values), min)
        contender.curve = list(zip((step / lengths[0] for step, _ in values), best, strict=True))
        contender.spent = contender.kept = 0
        for trial, length in zip(trials, lengths, strict=True):
            contender.spent += steps_trained(trial) / length
            if trial["status"].is_done:
                contender.kept += 1
            elif _has_checkpoint(trial):
                contender.kept += trial["steps"] / length
        point = scheduler.pause_point(contender)
        if first["status"] == Status.INTERRUPTED and point and contender.loss_at(point) is not None:
            result = self.state.read_result(first)
            if result and result.status != Status.FAILED:  # It was killed as it paused.
                first["status"] = Status.PAUSED
                self.state.update_setting(setting)
        contender.status = Status.FINISHED if "selected" in first else setting["status"]
        # Only a grid lists settings that nothing has asked for yet.
        is_listed = setting["status"] == Status.PENDING and self.options.sampler == "grid"
        if not (is_listed or all(map(has_ended, trials))):
            contender.status = Status.RUNNING if is_running else Status.INTERRUPTED
        contender.loss = math.inf if setting["mean"] is None else self._sign * setting["mean"]
        contender.losses = losses_of(setting, self.state.record)

    def _length(self, trial: TrialRecord) -> float:
        """The steps in the trial's whole budget. Infinite while that is unknown."""
        with suppress(StoreError):
            config = self._configs.read(RunFolder(trial["dir"]).config)
            total, epochs = config.get("facts.total_steps"), config.get("trainer.epochs")
            if isinstance(total, int):
                trial["total_steps"] = total
            elif isinstance(epochs, int) and trial["epochs"]:  # A stream has no known length.
                trial["total_steps"] = trial["steps"] * epochs // trial["epochs"]
        if trial["status"] == Status.FINISHED:
            trial["total_steps"] = trial["steps"]
        return trial.get("total_steps") or math.inf

    def _first_trial(self, contender: Contender) -> TrialRecord:
        return self.state.trials_of(self.state.settings[contender.number])[0]

    def _values(self, trial: TrialRecord) -> list[tuple[float, float]]:
        """The step and the value of each evaluation. An undefined value is the worst."""
        metric, values = self.state.record["metric"] or "", []
        for row in monitored_rows(trial["dir"], metric, trial["steps"]):
            value = finite(row[metric])
            values.append((row["step"] or 0, self._sign * math.inf if value is None else value))
        if not values and trial["value"] is not None:  # Its folder has been deleted.
            values.append((trial["steps"], trial["value"]))
        return values


def trials_left(state: SweepState) -> float:
    """How many trials are still to start or go on. Infinite if that depends on their results."""
    count, options = state.trials_left(), state.plan.options
    agenda = Agenda(state) if state.record["metric"] else None
    if agenda and agenda.scheduler:
        time_used = state.record["seconds"] / 60 / (options.minutes or math.inf)
        count = max(count, 1) if agenda.scheduler.next_job(time_used) else 0
    if agenda and agenda.race and not count:
        count = agenda.race.is_waiting or len(agenda.race.next_round())
    return math.inf if count and options.seeds == "auto" else count


def _has_checkpoint(trial: TrialRecord) -> bool:
    return any(RunFolder(trial["dir"]).checkpoints.glob("[!.]*"))


def _drop_weights(trial: TrialRecord) -> None:
    """Runs are exact, so a trial that earns another turn after all can be trained again."""
    folder = RunFolder(trial["dir"])
    if not folder.lock.is_held():
        with suppress(OSError, RunnerError), folder.editing():
            remove(folder.checkpoints)
            remove(folder.weights("last").parent)


def _forget_progress(trial: TrialRecord) -> None:
    """Count a trial that has no checkpoint from step 0 again."""
    trial["steps"] = trial["epochs"] = 0
    if (folder := RunFolder(trial["dir"])).is_run:
        with folder.editing():
            write_json(folder.result, Result.empty(trial["dir"], Status.INTERRUPTED), durable=False)
