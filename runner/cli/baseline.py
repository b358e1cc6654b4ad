"""`compare --baseline`: the group that the others are tested against, and whether any is worse."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runner.common.status import Status
from runner.common.trees import is_within, lookup
from runner.common.words import argument, first_few
from runner.display.standings import group_label
from runner.errors import UserError
from runner.results.compare import labels_of
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry, read_entries
from runner.results.find import locate_all
from runner.results.groups import Group, Selection, repeat_of
from runner.results.standings import Standing, Standings
from runner.results.uncertainty import Verdict
from runner.store.places import is_folder, is_sweep

_LOSS_KEYS = ("data.target_transform", "data.weight", "task.std")


@dataclass(kw_only=True)
class Gate(Standings):
    """Groups of which the first is the baseline, and the verdict on the others."""

    named: list[RunOrSweep]
    """What the user named, including the baseline."""
    selection: Selection
    patterns: Sequence[str]
    has_baseline: bool = True

    @cached_property
    def judged(self) -> list[str]:
        return self.metrics(self.patterns) if self.patterns else self.metrics()[:1]

    @property
    def contenders(self) -> int:
        """A group counts once for each judged metric, as each is a chance of a false alarm."""
        return 1 + (super().contenders - 1) * len(self.judged)

    @cached_property
    def verdict(self) -> tuple[list[str], list[str]]:
        """A sentence for each group that is clearly worse, and for each reason to doubt."""
        worse, doubts = [], list(_unfinished(self.named, self.runs))
        baseline, *others = self.groups
        for standing in map(self.on, self.judged):
            metric = standing.metric
            for place, group in enumerate(others, 1):
                label, tested = group_label(group), standing.differences[place]
                if why := _why_untestable(standing, place, group, baseline):
                    doubts.append(f"{label}, on {metric}: {why}")
                elif tested and tested.verdict is Verdict.CLEAR and not standing.is_ahead(place):
                    worse.append(f"{label} is clearly worse on {metric}.")
            runs = (run for run in self.runs if not run.left_out)
            if names := first_few(r.label for r in runs if r.counted_metrics.get(metric) is None):
                doubts.append(f"{metric} is undefined or missing in {names}.")
        return worse, doubts if self.judged else [*doubts, "No run has a metric."]

    @property
    def exit_code(self) -> int:
        """For `--fail-if-worse`. 2 is taken by a mistake in the command."""
        worse, doubts = self.verdict
        return 1 if worse else 3 if doubts else 0


def against_baseline(
    given: str, named: list[RunOrSweep], keys: Sequence[str], patterns: Sequence[str]
) -> Gate:
    """The runs in groups, of which the first is the baseline. It needn't be among the `named`."""
    folders, known = _baseline_folders(given, named, keys), {e.path.resolve() for e in named}
    added = (f for f in folders if known.isdisjoint([f.resolve(), f.resolve().parent]))
    named = [*read_entries(added), *named]
    selection, places = Selection(named, True, keys), {folder.resolve() for folder in folders}
    runs = selection.runs
    own = [run for run in runs if places & {run.path.resolve(), run.path.resolve().parent}]
    is_one_run = len(folders) == 1 and not is_sweep(folders[0])  # It stands for its repeats too.
    standings = _grouped(runs, named, keys, {} if is_one_run else dict.fromkeys(own, given))
    if not folders:
        found = [group for group in standings.groups if _has_value(group, given)]
    else:  # A sweep's best trial comes first.
        found = [g for g in standings.groups if set(g.runs) & set(own if folders[1:] else own[:1])]
    if len(found) != 1:
        groups = _labels(found or standings.groups)
        raise UserError(f"--baseline {given} fits {len(found)} groups. Name one of: {groups}.")
    if not (others := [group for group in standings.groups if group is not found[0]]):
        raise UserError(f"All these runs are repeats of {given}. Name others to test against it.")
    return Gate(standings.keys, found + others, named=named, selection=selection, patterns=patterns)


def _baseline_folders(given: str, named: Sequence[RunOrSweep], keys: Sequence[str]) -> list[Path]:
    """The runs or the sweep that `--baseline` names. Empty if it is a group's value."""
    groups = _grouped(Selection(named, True, keys).runs, named, keys, {}).groups
    is_named = is_folder(given) and any(
        entry.path.resolve().is_relative_to(Path(given).expanduser().resolve()) for entry in named
    )
    if (fitting := [group for group in groups if _has_value(group, given)]) and not is_named:
        if is_folder(given) and not keys:
            group = argument(group_label(fitting[0]))
            raise UserError(f"{given} is a folder and a group's value. Give ./{given} or {group}.")
        return []
    try:
        return locate_all([given])
    except UserError as error:
        raise UserError(f"{error}\n--baseline also takes a group: {_labels(groups)}.") from None


def _labels(groups: Sequence[Group]) -> str:
    return first_few(map(group_label, groups), 10, "; ")


def _grouped(
    runs: Sequence[RunEntry],
    named: Sequence[RunOrSweep],
    keys: Sequence[str],
    apart: Mapping[RunEntry, str],
) -> Standings:
    """Groups of repeats. Two versions of the code are never one group, nor by default two sweeps.

    `apart` has a name for the runs that are no repeats of the rest.
    """
    sweeps = [entry for entry in named if isinstance(entry, SweepEntry)]
    labels = dict(zip((sweep.path.resolve() for sweep in sweeps), labels_of(sweeps), strict=True))
    for run in runs:
        source = labels.get(run.path.resolve().parent) or apart.get(run, "other runs")
        run.group_settings = run.group_settings | {"from": source}
    return Standings.of_runs(runs, keys, ["from", "code"] if apart or not keys else ["code"])


def _has_value(group: Group, given: str) -> bool:
    """Whether `given` is the group's `0.01`, `optimizer.lr=0.01` or `mlp,optimizer.lr=0.01`."""

    def fits(word: str) -> bool:
        key, has_key, text = word.partition("=")
        values = list(group.settings.values())
        if has_key and key in group.settings:
            values, word = [group.settings[key]], text
        wanted: list[object] = [word]
        for read in (json.loads, float):
            with suppress(ValueError):
                wanted.append(read(word))
        return any(value in wanted for value in values)

    words = given.replace(",", " ").split() or [given]
    return given == group_label(group) or fits(given) or all(map(fits, words))


def _unfinished(named: Sequence[RunOrSweep], runs: Sequence[RunEntry]) -> Iterator[str]:
    for sweep in (entry for entry in named if isinstance(entry, SweepEntry)):
        if sweep.status not in (Status.FINISHED, Status.FAILED):
            yield f"The sweep {sweep.path} has not finished: it is {sweep.status}."
        elif not sweep.best:
            why = f"`runner show {argument(sweep.path)}` says why"
            yield f"No setting of {sweep.path} has finished all its trials with a value: {why}."
    if names := first_few(f"{run.label} ({run.left_out})" for run in runs if run.left_out):
        yield f"Some runs don't count: {names}."
    diverged = (run.label for run in runs if run.metrics.get(run.monitored, 0) is None)
    if names := first_few(diverged):
        yield f"Some runs have diverged, and end without a finite value: {names}."


def _why_untestable(standing: Standing, place: int, group: Group, baseline: Group) -> str | None:
    metric, tested = standing.metric, standing.differences[place]
    if tested is None:
        return f"{'it' if standing.estimates[0] else 'the baseline'} has no value."
    if standing.mode is None:
        return "nothing says whether higher or lower is better. Choose another --metric."
    runs, sides = group.counted + baseline.counted, (group.counted, baseline.counted)
    by_rows = all(lookup(run.record, "data.held_out", None) for run in runs)  # Old runs lack it.
    ours, theirs = ({_scored_data(run, metric, by_rows) for run in side} for side in sides)
    if not (ours <= theirs or theirs <= ours):
        return (
            "it was scored on other data than the baseline, or on another split of it. Score both "
            "on one file, with `runner eval RUN... --all --save NAME data.path=FILE`, and give "
            "--metric NAME/loss or the like."
        )
    losses = {(repeat_of(run).split, _loss_of(run)) for run in runs}
    if metric.endswith("/loss") and len(losses) > len(dict(losses)):
        return "its loss is not the baseline's. Choose another --metric, or set task.val_loss."
    if tested.verdict is Verdict.TOO_FEW:
        return "each side needs two seeds or more that count, as with sweep.seeds=5."
    if tested.verdict is Verdict.NO_SPREAD and tested.mean and not standing.is_ahead(place):
        return "every repeat is worse by the same amount, so there is no noise to test that by."
    return None


def _scored_data(run: RunEntry, metric: str, by_rows: bool) -> str:
    """What the metric was measured on. With `by_rows`, the inputs' preparation plays no part."""
    name = metric.partition("/")[0]
    split = run.saved[name]["data_id"] if name in run.saved else name
    if name in run.saved and split not in ("val", "test"):
        return str(split)
    with run.noting_damage("run.json"):
        data = run.record["data"]
        digest = (by_rows and data["held_out"].get(split)) or data["fingerprint"]
        rows = [count for each, count in data["rows"].items() if each.startswith(split)]
        plan = sorted(item for item in run.settings.items() if is_within(item[0], "split"))
        return repr([split, digest, run.record.get("split_digest"), rows, plan])
    return str(run.path)


def _loss_of(run: RunEntry) -> str:
    """The settings that decide what the held-out loss measures."""
    given = {key: value for key, value in run.settings.items() if value is not None}
    loss = "task.val_loss" if any(is_within(key, "task.val_loss") for key in given) else "task.loss"
    keys = sorted(key for key in given if is_within(key, loss, *_LOSS_KEYS))
    return repr([(key.removeprefix(loss), given[key]) for key in keys])
