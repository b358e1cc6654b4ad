"""`compare --baseline`: the group that the others are tested against, and whether any is worse."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.common.status import Status
from runner.common.trees import is_within
from runner.common.words import argument, first_few
from runner.display.standings import group_label
from runner.errors import UserError
from runner.results.compare import labels_of
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.find import locate_all
from runner.results.groups import Group, Selection
from runner.results.standings import Standing, Standings
from runner.results.uncertainty import Verdict
from runner.store.places import is_folder, is_sweep

WORSE, UNJUDGED = 1, 3
"""The exit codes of `--fail-if-worse`. 2 is for a mistake in the command."""
_LOSS_KEYS = ("data.target_transform", "data.weight")


class Judgement(NamedTuple):
    """A sentence for each group that is clearly worse, and for each reason why one can't tell."""

    worse: list[str]
    doubts: list[str]

    @property
    def exit_code(self) -> int:
        return WORSE if self.worse else UNJUDGED if self.doubts else 0


def baseline_folders(given: str, named: Sequence[RunOrSweep], keys: Sequence[str]) -> list[Path]:
    """The runs or the sweep that `--baseline` names. Empty if it is a group's value."""
    standings = _grouped(Selection(named, True, keys).runs, named, keys, {})
    is_named = is_folder(given) and any(
        entry.path.resolve().is_relative_to(Path(given).expanduser().resolve()) for entry in named
    )
    fitting = [group for group in standings.groups if _has_value(group, given)]
    if fitting and is_folder(given) and not (is_named or keys):
        group = argument(group_label(fitting[0]))
        raise UserError(f"{given} is a folder and a group's value. Give ./{given} or {group}.")
    if fitting and not is_named:
        return []
    try:
        return locate_all([given])
    except UserError as error:
        groups = first_few(map(group_label, standings.groups), 10, "; ")
        raise UserError(f"{error}\n--baseline also takes one of the groups: {groups}.") from None


def against_baseline(
    runs: Sequence[RunEntry],
    named: Sequence[RunOrSweep],
    keys: Sequence[str],
    given: str,
    folders: Sequence[Path],
) -> Standings:
    """The runs in groups, of which the first is the baseline. `folders` are the baseline's."""
    places = {folder.resolve() for folder in folders}
    own = [run for run in runs if places & {run.path.resolve(), run.path.resolve().parent}]
    is_one_run = len(folders) == 1 and not is_sweep(folders[0])  # It stands for its repeats too.
    standings = _grouped(runs, named, keys, {} if is_one_run else dict.fromkeys(own, given))
    if folders:
        found = [group for group in standings.groups if set(group.runs) & set(own)]
        found = found if folders[1:] else [g for g in found if own[0] in g.runs]  # A sweep's best.
    else:
        found = [group for group in standings.groups if _has_value(group, given)]
    if len(found) != 1:
        groups = first_few(map(group_label, found or standings.groups), 10, "; ")
        raise UserError(f"--baseline {given} fits {len(found)} groups. Name one of: {groups}.")
    if not (others := [group for group in standings.groups if group is not found[0]]):
        raise UserError(f"All these runs are repeats of {given}. Name others to test against it.")
    return Standings(standings.keys, [*found, *others], has_baseline=True)


def judge(standings: Standings, metrics: Sequence[str], named: Sequence[RunOrSweep]) -> Judgement:
    """Whether any group is clearly worse than the baseline on these metrics."""
    worse, doubts = [], list(_unfinished(named, standings.runs))
    baseline = standings.groups[0]
    for standing in map(standings.on, metrics):
        for place, group in list(enumerate(standings.groups))[1:]:
            label, tested = group_label(group), standing.differences[place]
            if why := _why_untestable(standing, place, group, baseline):
                doubts.append(f"{label}, on {standing.metric}: {why}")
            elif tested and tested.verdict is Verdict.CLEAR and not standing.is_ahead(place):
                worse.append(f"{label} is clearly worse on {standing.metric}.")
        runs = (run for run in standings.runs if not run.left_out)
        lacking = (run.label for run in runs if run.counted_metrics.get(standing.metric) is None)
        if names := first_few(lacking):
            doubts.append(f"{standing.metric} is undefined or missing in {names}.")
    return Judgement(worse, doubts if metrics else [*doubts, "No run has a metric."])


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
    ours, theirs = ({run.scored_data(metric) for run in each.counted} for each in (group, baseline))
    if not (ours <= theirs or theirs <= ours):
        return (
            "it was scored on other data than the baseline, or on data that was split or prepared "
            "otherwise. Score both on one file, with `runner eval RUN... --all --save NAME "
            "data.path=FILE`, and give --metric NAME/loss or the like."
        )
    if metric.endswith("/loss") and len(set(map(_loss_of, group.counted + baseline.counted))) > 1:
        return "its loss is not the baseline's. Choose another --metric, or set task.val_loss."
    if tested.verdict is Verdict.TOO_FEW:
        return "each side needs two seeds or more that count, as with sweep.seeds=5."
    if tested.verdict is Verdict.NO_SPREAD and tested.mean and not standing.is_ahead(place):
        return "every repeat is worse by the same amount, so there is no noise to test that by."
    return None


def _loss_of(run: RunEntry) -> str:
    """The settings that decide what the held-out loss measures."""
    given = {key: value for key, value in run.settings.items() if value is not None}
    loss = "task.val_loss" if any(is_within(key, "task.val_loss") for key in given) else "task.loss"
    keys = sorted(key for key in given if is_within(key, loss, *_LOSS_KEYS))
    return repr([(key.removeprefix(loss), given[key]) for key in keys])
