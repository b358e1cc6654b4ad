"""What tells runs apart: their labels, the settings that differ, and which value is best."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runner.common.status import Status
from runner.common.trees import is_within
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.metric_names import is_rate
from runner.results.settings import Settings
from runner.store.places import is_sweep
from runner.store.records import Direction

# These say where a run was put and how it was launched, or follow from other settings.
_INCIDENTAL = ("run", "sweep", "launcher", "facts", "loggers")


class Score(NamedTuple):
    """A metric's value in each run, and the positions of the runs in which it is best."""

    name: str
    mode: Direction | None
    values: list[float | None]
    best: list[int]


class Comparison:
    """Runs side by side. `labels` and `settings` have an item for each run, in order."""

    def __init__(self, runs: Sequence[RunEntry], brief: bool = False) -> None:
        self.runs = runs
        self.labels = labels_of(runs)
        self.settings = differing_settings(runs, brief)
        self.keys = keys_of(self.settings)
        self.scores = _scores(runs)


def runs_to_compare(named: Sequence[RunOrSweep]) -> list[RunEntry]:
    """A sweep alone stands for its trials, best first; beside others, for its best trial."""
    most = None if len(named) == 1 else 1
    groups = (ranked_trials(e)[:most] if isinstance(e, SweepEntry) else [e] for e in named)
    return [run for group in groups for run in group]


def ranked_trials(sweep: SweepEntry) -> list[RunEntry]:
    """The sweep's own choice first, then those that ran to the end, by their best value."""
    sign = -1 if sweep.mode == "max" else 1

    def order(trial: RunEntry) -> tuple[bool, bool, bool, float]:
        value = trial.best["value"] if trial.best else None
        is_cut_short = trial.status not in (Status.FINISHED, Status.EARLY_STOPPED)
        return trial.path != sweep.best_folder, is_cut_short, value is None, sign * (value or 0)

    return sorted(sweep.read_trials(), key=order)


def labels_of(entries: Sequence[RunEntry]) -> list[str]:
    """The shortest names that the user would know them by, no two alike."""
    labels = list(map(label_of, entries))
    for longer in ("{label} {entry.id}", "{entry.path}"):
        counts = Counter(labels)
        labels = [
            longer.format(label=label, entry=entry).strip() if counts[label] > 1 else label
            for entry, label in zip(entries, labels, strict=True)
        ]
    return labels


def label_of(entry: RunOrSweep) -> str:
    folder = entry.path.name or entry.path.absolute().name
    if folder.isdecimal() and is_sweep(entry.path.parent):
        return f"trial {int(folder)}"
    user_chose_folder = not (entry.id and entry.id in folder)
    user_chose_name = isinstance(entry, RunEntry) and entry.settings.get("run.name")
    return folder if user_chose_folder and not user_chose_name else entry.name


def differing_settings(entries: Sequence[RunOrSweep], brief: bool = False) -> list[Settings]:
    """For each run, its values of the keys on which the runs disagree. A sweep has none.

    `model=cnn` stands for the values that only that option has, unless a run changed them. With
    `brief` it also stands for those that other options have too, such as optimizer.lr.
    """
    keys = _differing_keys([entry for entry in entries if isinstance(entry, RunEntry)], brief)
    merged = (e.settings | e.options if isinstance(e, RunEntry) else {} for e in entries)
    return [{key: values[key] for key in keys if key in values} for values in merged]


def _differing_keys(runs: Sequence[RunEntry], brief: bool) -> list[str]:
    readable = [run for run in runs if run.settings]
    groups = _disagreements([run.options for run in readable])
    same_option: dict[tuple[str, str], list[Settings]] = defaultdict(list)
    for group in groups:
        for run in readable:
            same_option[group, str(run.options.get(group))].append(run.settings)
    differ_within_option = {
        key
        for (group, _), rows in same_option.items()
        for key in _disagreements(rows)
        if key.partition(".")[0] == group
    }
    typed = {word.partition("=")[0].lstrip("+~") for run in runs for word in run.overrides}
    derived = {key for run in runs for key in run.derived_keys()} - typed
    options = [run.options for run in runs]
    keys = [g for g in groups if not brief or g in typed or not _follows_data(g, options)]
    for key in _disagreements([run.settings for run in readable]):
        section, _, rest = key.partition(".")
        if section in _INCIDENTAL or is_within(key, *derived):
            continue
        if section not in groups or key in differ_within_option or (rest and key in typed):
            keys.append(key)
        elif rest and not brief and not key.endswith("._target_"):
            keys += _disagreements([{key: r.settings[key]} for r in runs if key in r.settings])
    return keys


def _follows_data(group: str, options: list[Settings]) -> bool:
    """Whether the choice in this group is only what each run's data brought with it."""
    if group not in ("task", "evaluators"):
        return False
    leads = ("experiment", "data") if group == "task" else ("experiment", "data", "task")
    pairs = {(str([row.get(lead) for lead in leads]), str(row.get(group))) for row in options}
    return len(pairs) == len({lead for lead, _ in pairs})


def _disagreements(rows: list[Settings]) -> list[str]:
    """The keys whose values differ. One that is absent agrees with one that is null."""
    every: Settings = {}
    for row in rows:
        every.update(row)
    agreed, values = every, list(every.values())
    for row in rows:
        if list(map(row.get, agreed)) != values:
            agreed = {key: value for key, value in agreed.items() if row.get(key) == value}
            values = list(agreed.values())
    return [key for key in every if key not in agreed]


def keys_of(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Every key, with those of one section together."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    return sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))


def _scores(runs: Sequence[RunEntry]) -> list[Score]:
    """The best value of each monitored metric, and then the last value of every metric."""
    scores = []
    bests = [{run.best["metric"]: run.best["value"]} if run.best else {} for run in runs]
    for metric in dict.fromkeys(metric for best in bests for metric in best):
        scores.append(_score(f"best {metric}", metric, [best.get(metric) for best in bests], runs))
    order = {"val": 0, "test": 1, "train": 2}
    names = dict.fromkeys(name for run in runs for name in run.metrics if not is_rate(name))
    for name in sorted(names, key=lambda name: order.get(name.partition("/")[0], 3)):
        scores.append(_score(name, name, [run.metrics.get(name) for run in runs], runs))
    return scores


def _score(name: str, metric: str, values: list[float | None], runs: Sequence[RunEntry]) -> Score:
    directions = {run.direction(metric) for run in runs} - {None}
    mode = directions.pop() if len(directions) == 1 else None
    defined = [value for value in values if value is not None]
    if not mode or len(defined) < 2:
        return Score(name, mode, values, [])
    top = max(defined) if mode == "max" else min(defined)
    return Score(name, mode, values, [at for at, value in enumerate(values) if value == top])
