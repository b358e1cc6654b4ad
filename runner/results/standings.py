"""Groups of repeats against one another, metric by metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.results.compare import shared_direction
from runner.results.entries import RunEntry
from runner.results.groups import Group, check_keys, group_by, setting_groups, varied_settings
from runner.results.metrics import by_split, matching, mirrors_accuracy, repeated_names
from runner.results.ranking import has_rank, lag, ranked, varied_keys
from runner.results.uncertainty import Difference, Estimate, Verdict, difference, estimate, mean_of
from runner.store.records import Direction
from runner.store.sweep_records import SweepRecord


class Standing(NamedTuple):
    """How the groups stand on one metric. The lists have an item for each group."""

    metric: str
    mode: Direction | None
    estimates: list[Estimate | None]
    leader: int | None
    """The group against which the others are tested."""
    differences: list[Difference | None]
    """Each group's value less the leader's."""
    is_last: bool
    """Whether these are last values, and not those of the best weights."""

    def is_ahead(self, place: int) -> bool:
        """Whether the group does better than the leader, as it can on a sweep's other metrics."""
        found = self.differences[place]
        return found is not None and (found.mean < 0 if self.mode == "min" else found.mean > 0)


@dataclass
class Standings:
    keys: list[str]
    groups: list[Group]
    sweep: SweepRecord | None = None
    """If given, the groups are this sweep's best settings, and the first leads on every metric."""
    has_baseline: bool = False
    """Whether the user has chosen the first group as the one to test the others against."""

    @classmethod
    def of_sweep(cls, sweep: SweepRecord, top: int | None = None) -> "Standings":
        settings = list(filter(has_rank, ranked(sweep)))
        return cls(varied_keys(settings), setting_groups(sweep, settings[:top]), sweep)

    @classmethod
    def of_runs(
        cls, runs: Sequence[RunEntry], keys: Sequence[str] = (), apart: Sequence[str] = ()
    ) -> "Standings":
        """Without `keys`, the runs that differ only in their seed or fold make a group.

        A group whose runs differ in a key of `apart` is split by it. Without `keys`, so by `code`.
        """
        check_keys(keys, runs)
        found = list(keys) or varied_settings([run for run in runs if not run.trained_further])
        groups = group_by(runs, found)
        for key in apart if keys else (*apart, "code"):
            if any(len({str(run.group_settings[key]) for run in g.counted}) > 1 for g in groups):
                found.append(key)
                groups = group_by(runs, found)
        parts = [part for group in groups for part in group.without_duplicates()]
        if keys or len(parts) == len(groups):
            return cls(found, groups)
        named = [Group(g.settings | {"from": g.runs[0].label}, g.runs) for g in parts]
        return cls(list(dict.fromkeys([*found, "from"])), named)

    @property
    def runs(self) -> list[RunEntry]:
        return [run for group in self.groups for run in group.runs]

    @property
    def contenders(self) -> int:
        """How many groups the leader was picked from."""
        if self.sweep:
            return sum(map(has_rank, self.sweep["settings"]))
        return sum(any(run.recorded or not run.left_out for run in g.runs) for g in self.groups)

    def headline_metrics(self) -> list[str]:
        """Metrics besides a sweep's own: one for each test set, and others up to three in all."""
        once = tuple({prefix for run in self.runs for prefix in run.scored_once})
        names = self.metrics()[1:]
        names.sort(key=lambda name: (name.endswith("/loss"), not name.startswith(once)))
        of_set: dict[str, str] = {}
        for name in (name for name in names if name.startswith(once)):
            of_set.setdefault(name.rpartition("/")[0], name)
        return list(dict.fromkeys([*of_set.values(), *names]))[: max(3, len(of_set))]

    def metrics(self, patterns: Sequence[str] = (), every: bool = False) -> list[str]:
        """The metrics to show, the monitored one first. By default no train/* or error rates."""
        monitored = {name for run in self.runs for name in run.recorded or [run.monitored]}
        names = by_split(name for run in self.runs for name in run.counted_metrics)
        names.sort(key=lambda name: name not in monitored)
        if names and (patterns or every):
            return matching(names, patterns) if patterns else names
        of_weights = [name for name in names if not name.startswith("train/")] or names
        usual = monitored | {name for name in of_weights if not mirrors_accuracy(name, names)}
        usual -= repeated_names(
            [run.counted_metrics for run in self.runs if not run.left_out], monitored
        )
        return [name for name in names if name in usual]

    def on(self, metric: str) -> Standing:
        samples, mode = [group.sample(metric) for group in self.groups], self._mode(metric)
        estimates = [estimate(sample) if sample else None for sample in samples]
        means = {place: each.mean for place, each in enumerate(estimates) if each}
        if self.sweep or self.has_baseline:
            leader = 0 if 0 in means else None
        else:
            sign, lags = 1 if mode == "min" else -1, [lag(g.entrant(metric)) for g in self.groups]
            leader = min(means, key=lambda at: (lags[at], sign * means[at]), default=None)
        among, differences = self.contenders, list[Difference | None]()
        for place, sample in enumerate(samples):
            found = None
            if sample and leader is not None and place != leader:
                pair = self.groups[place], self.groups[leader]
                is_raced = any(run.entrant for group in pair for run in group.runs)
                found = difference(sample, samples[leader], among, self.has_baseline, is_raced)
                found = _as_raced(found, *pair, metric, mode)
            differences.append(found)
        is_monitored = any(run.best and run.best["metric"] == metric for run in self.runs)
        is_held_out = any(metric.startswith(("val/", *run.scored_once)) for run in self.runs)
        is_of_weights = is_monitored or is_held_out
        return Standing(metric, mode, estimates, leader, differences, not is_of_weights)

    def on_each(self, patterns: Sequence[str] = (), every: bool = False) -> list[Standing]:
        return [self.on(metric) for metric in self.metrics(patterns, every)]

    def sort_best_first(self) -> None:
        """Sort by the monitored metric's mean. Groups with runs that were cut short go last."""
        metric = next(iter(self.metrics()), "")
        sign = -1 if self._mode(metric) == "max" else 1

        def order(group: Group) -> tuple[bool, int, float]:
            sample = group.sample(metric)
            is_short = any(run.counted_metrics.get(metric) is None for run in group.runs)
            loss = sign * float(mean_of(sample)) if sample else math.inf
            return is_short, lag(group.entrant(metric)), loss

        self.groups.sort(key=order)

    def _mode(self, metric: str) -> Direction | None:
        if self.sweep and metric == self.sweep["metric"]:
            return self.sweep["mode"]
        return shared_direction(self.runs, metric)


def _as_raced(
    found: Difference, one: Group, other: Group, metric: str, mode: Direction | None
) -> Difference:
    """Between the leader of `sweep.seeds=auto` and another of its settings, its own test holds."""
    first, second = one.entrant(metric), other.entrant(metric)
    if not (first and second and one.runs[0].path.parent == other.runs[0].path.parent):
        return found
    ahead, behind = (first, second) if (found.mean < 0) == (mode == "min") else (second, first)
    if ahead["role"] != "leader" or behind["p"] is None:
        return found
    unclear = Verdict.BORDERLINE if found.verdict is Verdict.CLEAR else found.verdict
    verdict = Verdict.CLEAR if behind["role"] == "dropped" else unclear
    return found._replace(verdict=verdict, p_adjusted=behind["p"])
