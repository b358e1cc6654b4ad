"""sweep.json: the settings, their trials, the status of each, and the leaderboard's caveats."""

import math
import statistics
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self, cast

from runner.common.files.addresses import with_addresses
from runner.common.files.json_files import FORMAT, write_json
from runner.common.status import Direction, Status
from runner.common.words import first_few
from runner.errors import ConfigError, StoreError, warn
from runner.experiment.provenance import trust
from runner.experiment.provenance.changes import affects_result
from runner.results.ranking import front_of, has_rank, losses_of, ranked
from runner.store.migrations import DEFAULTS, bases_of, steps_trained, took_later_figures
from runner.store.records import Outcome, Result
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import BestSetting, SettingRecord, SweepRecord, TrialRecord
from runner.sweep import objectives, space
from runner.sweep.folder import SweepFolder
from runner.sweep.importance import importance
from runner.sweep.plan import Plan, refit_command
from runner.sweep.space import Combination, identity, params_of
from runner.sweep.starts import Starts


class SweepState:
    """Keeps `record` up to date. The trials' own folders prevail, so it may lag without harm."""

    def __init__(self, plan: Plan, folder: SweepFolder, record: SweepRecord) -> None:
        self.plan, self.folder, self.record = plan, folder, record
        self.trials, self.settings = record["trials"], record["settings"]
        self.starts = Starts(plan, record)
        self.known = {identity(setting["overrides"]) for setting in self.settings}

    def add_planned(self) -> None:
        """Add the repeats and the grid's settings that the plan has and the record lacks."""
        plan = self.plan
        new = [each for each in plan.grid if identity(each) not in self.known]
        space.check_trials(len(self.settings) + len(new), plan.options)
        if "verdict" in self.record and plan.options.seeds != "auto":
            self._end_race()
        if plan.options.first_seeds * plan.options.folds > 1:
            for setting in self.settings:
                self.add_repeats(setting)
        for combination in new:
            self.add_setting(combination)

    def _end_race(self) -> None:
        """Go from `sweep.seeds=auto` to a number. That is fair only if all settings get as many."""
        most = max((len(setting["trials"]) for setting in self.settings), default=0)
        if self.plan.options.first_seeds < most:
            raise ConfigError(
                f"sweep.seeds=auto has given a setting {most} seeds. Keep it, or set "
                f"sweep.seeds={most} or more."
            )
        del self.record["verdict"]
        for setting in self.settings:
            setting.pop("race", None)
        for trial in self.trials:
            trial.pop("selected", None)

    def add_setting(self, combination: Combination) -> SettingRecord:
        setting = SettingRecord(
            number=len(self.settings),
            params=params_of(combination),
            overrides=list(map(str, combination)),
            trials=[],
            status=Status.PENDING,
            mean=None,
            spread=None,
        )
        self.settings.append(setting)
        self.known.add(identity(combination))
        self.add_repeats(setting)
        return setting

    def add_repeats(self, setting: SettingRecord, seeds: int | None = None) -> None:
        combination = self.plan.parse(setting["overrides"])
        # More seeds only ever add to the end of the repeats.
        for repeat in self.plan.repeats(combination, seeds)[len(setting["trials"]) :]:
            added = {key: value for key, value in params_of(repeat).items() if key != "split.folds"}
            own, source = self.starts.matched((*combination, *repeat))
            trial = TrialRecord(
                number=len(self.trials),
                setting=setting["number"],
                dir=str(self.folder.trial(len(self.trials))),
                overrides=self.plan.train_overrides(own),
                params=setting["params"] | added,
                status=Status.PENDING,
                value=None,
                error=None,
                details=None,
                steps=0,
                epochs=0,
                seconds=0,
                steps_trained=0,
            )
            if source:
                trial["init_from"] = source
            self.trials.append(trial)
            setting["trials"].append(trial["number"])
        self.update_setting(setting)

    def trials_of(self, setting: SettingRecord) -> list[TrialRecord]:
        return [self.trials[number] for number in setting["trials"]]

    def first_turn(self, setting: SettingRecord) -> list[TrialRecord]:
        """The trials by which a search judges the setting: not those that were added after it."""
        trials = self.trials_of(setting)
        return [trial for trial in trials if "selected" in trial] or trials

    @property
    def end_status(self) -> Status:
        failed = any(trial["status"] == Status.FAILED for trial in self.trials)
        return Status.FAILED if failed else Status.FINISHED

    def start_over(self, trial: TrialRecord) -> Path:
        """Set the trial's folder aside, and return where it has gone."""
        trial["steps_trained"] = steps_trained(trial)
        trial.update({"value": None, "steps": 0, "epochs": 0})
        trial.pop("bases", None)
        trial.pop("threads", None)
        return self.folder.set_aside(trial["number"])

    def trials_left(self) -> float:
        """How many trials are still to run. Infinite for a search with no `sweep.trials`."""
        options = self.plan.options
        waiting = [self.settings[t["setting"]] for t in self.trials if not has_ended(t)]
        if options.minutes and self.record["seconds"] >= options.minutes * 60:
            return sum(setting["status"] != Status.PENDING for setting in waiting)
        most = 0 if options.sampler == "grid" else options.trials or math.inf
        to_draw = max(0, min(most, self.plan.space.size) - len(self.settings))
        return len(waiting) + to_draw * options.first_seeds * options.folds

    def read_result(self, trial: TrialRecord) -> Result | None:
        """Bring the trial's figures up to date with its folder, and return its result.json."""
        folder = RunFolder(trial["dir"])
        try:
            result = folder.read_result()
            last = result.metrics.get(self.record["metric"] or "")
            value = result.best["value"] if result.best else last
            steps, epochs, _ = int(result.steps), int(result.epochs), result.status
            trial["value"] = None if value is None else float(value)
        except (StoreError, LookupError, TypeError, ValueError, AttributeError):
            if folder.result.exists():
                warn(
                    f"{folder.result} is damaged, so the sweep goes by its own record of the trial."
                )
            return None
        known = trial["steps"]
        if steps and not known:
            with suppress(StoreError, KeyError, TypeError):
                known = trial["steps_shared"] = int(folder.read_record()["shared"]["steps"])
        trial["steps_trained"] = steps_trained(trial) + max(0, steps - known)
        trial["steps"], trial["epochs"] = steps, epochs
        if result.status.is_done and "threads" not in trial:
            with suppress(StoreError, KeyError):
                trial["threads"] = int(folder.read_record()["threads"])
        return result

    def reset_unfinished(self) -> None:
        """Give every trial that isn't done another turn, failed ones included."""
        for trial in self.trials:
            trial["error"] = trial["details"] = None
            if (changed := changed_settings(trial)) is not None:
                changed.mark(trial)
            elif trial["status"].is_done and "bases" in trial:
                self.read_result(trial.copy())  # Only to warn of damage: the figures are final.
            elif (result := self.read_result(trial)) is not None:
                trial["status"] = result.status if _has_value(result.status) else Status.INTERRUPTED
                if names := foreign_code(trial, self.record):
                    trial["caveat"] = f"ran other code than the sweep's: {', '.join(names)}."
            elif not _has_value(trial["status"]):  # Such a trial's folder may have been deleted.
                trial["status"], trial["value"] = Status.PENDING, None
                trial.pop("bases", None)
        for setting in self.settings:
            self.update_setting(setting)

    def update_setting(self, setting: SettingRecord) -> None:
        """Derive the setting's status and value. While a trial is behind, skip the pending ones."""
        trials = self.trials_of(setting)
        is_behind = any(trial["status"] in (Status.PRUNED, Status.PAUSED) for trial in trials)
        for trial in trials:
            if trial["status"] in (Status.PENDING, Status.SKIPPED):
                trial["status"] = Status.SKIPPED if is_behind else Status.PENDING
        if setting.get("race", {}).get("role", "out") != "out":  # It keeps its rank within a round.
            trials = list(filter(has_ended, trials))
        statuses = {trial["status"] for trial in trials}
        if statuses <= {Status.FINISHED, Status.EARLY_STOPPED}:
            setting["status"] = Status.FINISHED
        elif statuses == {Status.PENDING}:
            setting["status"] = Status.PENDING
        else:
            worst = (s for s in (Status.FAILED, Status.PRUNED, Status.PAUSED) if s in statuses)
            setting["status"] = next(worst, Status.INTERRUPTED)
        values = [t["value"] for t in _counted(trials) if t["value"] is not None]
        setting["mean"] = statistics.fmean(values) if values else None
        setting["spread"] = statistics.stdev(values) if len(values) > 1 else None
        setting.pop("objectives", None)
        if (names := self.record.get("objectives")) and setting["status"] == Status.FINISHED:
            setting["objectives"] = objectives.means_of(trials, names)

    def set_objectives(self, directions: dict[str, Direction]) -> None:
        self.record.pop("objectives", None)
        self.record.pop("front", None)
        if directions:
            self.record["objectives"] = directions
        for setting in self.settings:
            self.update_setting(setting)

    def save(self, durable: bool = False) -> None:
        finished = list(filter(has_rank, ranked(self.record)))
        self.record["best"] = self._best(finished[0]) if finished else None
        means = [each["mean"] or 0 for each in finished]
        self.record["importance"] = importance([each["params"] for each in finished], means)
        self.record["steps_trained"] = sum(map(steps_trained, self.trials))
        if "objectives" in self.record:
            rows = ((each["number"], losses_of(each, self.record)) for each in self.settings)
            self.record["front"] = front_of({number: row for number, row in rows if row})
        self.record["caveats"] = caveats(self.record)
        trust.remember(self.record, trust.sweep_content(self.folder.record, self.record))
        write_json(
            self.folder.record,
            with_addresses(self.record) if self.folder.address else self.record,
            durable,
        )
        if durable:
            self.folder.upload()

    def _best(self, setting: SettingRecord) -> BestSetting:
        scored = [t for t in _counted(self.trials_of(setting)) if t["value"] is not None]
        if has_folds := self.plan.options.folds > 1:
            # The best fold merely has the easiest rows. Split by time, the last trains on most.
            trial = max(scored, key=lambda trial: cast(int, trial["params"].get("split.fold", 0)))
        else:
            choose = max if self.record["mode"] == "max" else min
            trial = choose(scored, key=lambda trial: trial["value"] or 0)
        words = list(trial["overrides"])
        if not any(word.startswith("trainer.threads=") and "auto" not in word for word in words):
            with suppress(StoreError, KeyError):  # The thread count affects a result's last bits.
                threads = trial.get("threads") or RunFolder(trial["dir"]).read_record()["threads"]
                words.append(f"trainer.threads={threads}")
        best = BestSetting(
            setting=setting["number"],
            params=setting["params"],
            value=setting["mean"],
            trial=trial["number"],
            dir=trial["dir"],
            overrides=trial["overrides"],
            command=self.plan.train_command(words),
        )
        if has_folds:
            best["refit"] = refit_command(self.plan, setting, scored)
        return best


class SweepResult(Outcome):
    """The content of sweep.json. `result.best` is the same as `result["best"]`."""

    dir: str
    metric: str | None
    mode: Direction | None
    best: BestSetting | None
    trials: list[TrialRecord]
    settings: list[SettingRecord]

    @classmethod
    def of(cls, record: SweepRecord) -> Self:
        """The record with statuses as plain strings, which any serialiser takes."""
        trials, settings = (
            [{**row, "status": str(row["status"])} for row in rows]
            for rows in (record["trials"], record["settings"])
        )
        return cls(record, status=str(record["status"]), trials=trials, settings=settings)

    @property
    def record(self) -> SweepRecord:
        return cast(SweepRecord, self)

    @property
    def exit_code(self) -> int:
        return super().exit_code or int(self.status == Status.FAILED)


def new_record(folder: SweepFolder, id: str | None, name: str, now: datetime) -> SweepRecord:
    return SweepRecord(
        format=FORMAT,
        dir=str(folder.path),
        id=id,
        name=name,
        created=now.isoformat(timespec="milliseconds"),
        status=Status.INTERRUPTED,
        metric=None,
        mode=None,
        sampler=None,
        seconds=0,
        best=None,
        importance=None,
        trials=[],
        settings=[],
        defaults=DEFAULTS,
        starts={},
    )


def has_ended(trial: TrialRecord) -> bool:
    """Whether the trial needs no process. A scheduler may revive it, and a resume retry it."""
    return _has_value(trial["status"]) or trial["status"] in (Status.SKIPPED, Status.FAILED)


def _has_value(status: Status) -> bool:
    """Whether a trial with this status went as far as the sweep wanted."""
    return status.is_done or status == Status.PAUSED


def _counted(trials: list[TrialRecord]) -> list[TrialRecord]:
    """The trials whose values make their setting's mean."""
    ended = [trial for trial in trials if _has_value(trial["status"])]
    return [trial for trial in ended if "selected" not in trial] or ended


class ChangedSettings(NamedTuple):
    """The other settings that a trial was resumed with, from overrides or an edited config.yaml."""

    step: int
    overrides: str

    @property
    def reason(self) -> str:
        return (
            f"It went on with {self.overrides} before it had finished, so it isn't ranked. "
            "To have the sweep run it again, move its folder away."
        )

    def mark(self, trial: TrialRecord) -> None:
        """Add a caveat to the trial, or fail it if its value came from the changed settings."""
        if trial["status"].is_done and not took_later_figures(trial, self.step):
            trial["caveat"] = (
                f"went on with {self.overrides}. The leaderboard has the value from before, "
                "and the folder has the later weights."
            )
        else:
            trial["status"], trial["value"] = Status.FAILED, None
            trial["error"] = trial["details"] = self.reason


def changed_settings(trial: TrialRecord) -> ChangedSettings | None:
    folder = RunFolder(trial["dir"])
    try:
        changes = [
            (int(resume["step"]), key, change["to"])
            for resume in folder.read_record()["resumes"]
            for key, change in resume["changed"].items()
            if affects_result(key)
        ]
    except (StoreError, LookupError, TypeError, ValueError, AttributeError):
        if folder.record.exists():
            warn(f"{folder.record} is damaged, so the sweep can't check that trial.")
        return None
    last = {key: "null" if value is None else value for _, key, value in changes}
    overrides = " ".join(f"{key}={value}" for key, value in last.items())
    return ChangedSettings(changes[0][0], overrides) if changes else None


def foreign_code(trial: TrialRecord, sweep: SweepRecord) -> list[str]:
    """The files that a trial ran, when resumed by itself, in a version that the sweep never had."""
    kept = [item for basis in sweep.get("bases", ()) for item in basis["code_files"].items()]
    names, digests = {name for name, _ in kept}, {digest for _, digest in kept}
    with suppress(StoreError, LookupError, TypeError, AttributeError):
        versions = RunFolder(trial["dir"]).read_record()["code"]
        ran = (item for version in versions for item in version["files"].items())
        return sorted({name for name, digest in ran if name in names and digest not in digests})
    return []


def caveats(sweep: SweepRecord) -> list[str]:
    """What a reader of the leaderboard must know: which trials are not as the sweep planned."""
    done = [trial for trial in sweep["trials"] if trial["status"].is_done]
    found = []
    for number, basis in list(enumerate(sweep.get("bases", ())))[1:]:
        before = [trial["number"] for trial in done if min(bases_of(trial)) < number]
        after = [trial["number"] for trial in done if max(bases_of(trial)) >= number]
        if before and after:
            found.append(
                f"The trials may not compare. {_named(before)} ran before a change of "
                f"{' and '.join(basis['changed'])}, and {_named(after).lower()} after it."
            )
    by_caveat = defaultdict(list)
    for trial in (trial for trial in done if "caveat" in trial):
        by_caveat[trial["caveat"]].append(trial["number"])
    for name in sweep.get("objectives", ()):
        if lacking := [t["number"] for t in done if t.get("objectives", {}).get(name, 0) is None]:
            found.append(
                f"{_named(lacking)} can't be on the front: {objectives.why_missing(name)}."
            )
    return found + [f"{_named(numbers)} {caveat}" for caveat, numbers in by_caveat.items()]


def _named(numbers: list[int]) -> str:
    noun = "Trials" if len(numbers) > 1 else "Trial"
    return f"{noun} {first_few(map(str, numbers), 10)}"
