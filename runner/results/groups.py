"""Runs that repeat one setting with other seeds or folds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from runner.common.trees import is_within
from runner.errors import UserError, did_you_mean
from runner.results.compare import differing_settings, keys_of
from runner.results.entries import RunEntry
from runner.results.measures import at_best
from runner.results.metric_names import is_of_optimizer
from runner.results.provenance import code_of
from runner.results.ranking import COMPLETE, has_moved_on
from runner.results.settings import Settings, SettingsReader
from runner.results.uncertainty import Repeat, Sample, Split, averaged
from runner.store.metrics import finite
from runner.store.records import Metrics
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord

REPEAT_KEYS = ("seed", "split.seed", "split.fold")
_WRONG_SHAPE = (LookupError, TypeError, AttributeError)


class Member:
    """A run as one of several repeats. With `trial`, it is what its sweep made of it."""

    def __init__(
        self, run: RunEntry, label: str, trial: TrialRecord | None = None, metric: str | None = None
    ) -> None:
        self.run, self.label = run, label
        code = code_of(run)
        self.settings: Settings = {"name": run.name, "tag": run.tags or None, "code": code or None}
        self.settings |= run.settings | run.options
        self.left_out = "" if run.status in COMPLETE else str(run.status)
        """Why the numbers in the run's folder don't count, if they don't."""
        self.recorded: Metrics = {}
        """The value that its sweep recorded, which counts in any case."""
        self.has_moved_on = trial is not None and has_moved_on(run, trial)
        if trial is None:
            return
        if not run.settings:
            self.settings |= trial["params"]
        if self.has_moved_on:
            self.left_out = "trained further"
            self.settings |= _before_resumes(run)
        elif trial["status"] not in COMPLETE:
            self.left_out = str(trial["status"])
        elif not run.path.exists():
            self.left_out = "deleted"
        if metric and trial["status"] in COMPLETE:
            self.recorded = {metric: finite(trial["value"])}

    @cached_property
    def measured(self) -> Metrics:
        """Of its best weights; and the last values of the other metrics, such as training's."""
        last = {name: v for name, v in self.run.metrics.items() if not is_of_optimizer(name)}
        return {} if self.left_out else last | at_best(self.run)

    def value(self, metric: str) -> float | None:
        return (self.recorded if metric in self.recorded else self.measured).get(metric)

    @cached_property
    def repeat(self) -> Repeat:
        seed, get = str(self.settings.get("seed")), self.settings.get
        folds, val, test = (finite(get(f"split.{key}")) or 0 for key in ("folds", "val", "test"))
        if folds > 1:
            name = f"{get('split.seed')} {get('split.fold')}/{folds}"
            return Repeat(seed, Split(name, 1 / (folds - 1), "fold"))
        overlap = max(val, test) / max(1 - val - test, 1e-9)
        return Repeat(seed, Split(str(get("split.seed")), overlap))


class Group(NamedTuple):
    settings: Settings
    """What tells it from the other groups."""
    members: list[Member]

    @property
    def counted(self) -> list[Member]:
        return [member for member in self.members if not member.left_out]

    def without_doubles(self) -> list["Group"]:
        """A second run with the same seed and fold is no repeat, so it starts another group."""
        seen: Counter[Repeat] = Counter()
        parts: dict[int, list[Member]] = defaultdict(list)
        for member in self.members:
            parts[0 if member.left_out else seen[member.repeat]].append(member)
            seen[member.repeat] += not member.left_out
        return [Group(self.settings, members) for members in parts.values()]

    def sample(self, metric: str) -> Sample:
        values = ((member.repeat, member.value(metric)) for member in self.members)
        return averaged((repeat, value) for repeat, value in values if value is not None)


def varied_settings(runs: Sequence[RunEntry]) -> list[str]:
    """The keys on which the runs disagree, but for those that only make a repeat."""
    ignored = set(REPEAT_KEYS)
    for run in runs:
        with suppress(*_WRONG_SHAPE):
            references = run.record["references"]
            following = (r for r in references if r["expression"] == "${seed}")
            ignored |= {".".join(map(str, reference["key"])) for reference in following}
    return [key for key in keys_of(differing_settings(runs, brief=True)) if key not in ignored]


def group_by(members: Sequence[Member], keys: Sequence[str]) -> list[Group]:
    """A group for each combination of the keys' values, in the order of their first runs."""
    groups: list[Group] = []
    for member in members:
        settings = {key: member.settings.get(key) for key in keys}
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := Group(settings, []))
        group.members.append(member)
    return groups


def check_keys(keys: Sequence[str], members: Sequence[Member]) -> None:
    known = dict.fromkeys(key for member in members for key in member.settings)
    for key in (key for key in keys if key not in known):
        inner = [each for each in known if is_within(each, key)]
        advice = did_you_mean("" if inner else key, inner or known)
        raise UserError(f"These runs have no setting '{key}' to group by. {advice}")


def setting_groups(sweep: SweepRecord, settings: Sequence[SettingRecord]) -> list[Group]:
    reader, groups = SettingsReader(), []
    for setting in settings:
        trials = [sweep["trials"][number] for number in setting["trials"]]
        members = [
            Member(RunEntry(Path(t["dir"]), reader), f"trial {t['number']}", t, sweep["metric"])
            for t in trials
        ]
        # A trial whose folder is gone had the split of the others.
        folds = len({str(trial["params"].get("split.fold")) for trial in trials})
        known = next((m.run.settings for m in members if m.run.settings), {"split.folds": folds})
        for member in members:
            member.settings = known | member.settings
        groups.append(Group(dict(setting["params"]), members))
    return groups


def _before_resumes(run: RunEntry) -> Settings:
    """The values that resumes have replaced."""
    before: Settings = {}
    with suppress(*_WRONG_SHAPE):
        for resume in reversed(run.record["resumes"]):
            before |= {key: change["from"] for key, change in resume["changed"].items()}
    return before
