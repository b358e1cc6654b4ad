"""What tells runs apart: their labels, settings, scores, code and data."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from runner.common.trees import is_within
from runner.common.words import first_few
from runner.results.entries import SHORT_DIGEST, RunEntry, RunOrSweep
from runner.results.metrics import by_split, is_rate, repeated_names
from runner.results.settings import Settings
from runner.store.migrations import DEFAULTS, todays_default
from runner.store.places import is_sweep
from runner.store.records import CodeVersion, Direction, Metrics

# These sections say where a run was put and how it was launched, or follow from other settings.
_INCIDENTAL = ("run", "sweep", "launcher", "facts", "loggers")
_LIBRARIES = ("runner", "torch")


class Score(NamedTuple):
    """A metric's value in each run, and the positions of the runs in which it is best."""

    name: str
    mode: Direction | None
    values: list[float | None]
    best: list[int]


class Comparison:
    """Runs side by side. `labels` and `settings` have an item for each run, in order."""

    def __init__(
        self, runs: Sequence[RunEntry], brief: bool = False, labels: Sequence[str] = ()
    ) -> None:
        self.runs = runs
        self.labels = list(labels) or labels_of(runs)
        self.settings = differing_settings(runs, brief)
        self.keys = keys_of(self.settings)
        bests = [{run.best["metric"]: run.best["value"]} if run.best else {} for run in runs]
        monitored = dict.fromkeys(metric for best in bests for metric in best)
        last = [{k: v for k, v in run.metrics.items() if not is_rate(k)} for run in runs]
        self.scores = [self._score(name, bests, "best ") for name in monitored] + self._each(last)
        """The best value of each monitored metric, and then the last value of every metric."""
        self.at_best = self._each([run.metrics_at_best() for run in runs])
        """The metrics of the best weights."""
        self.repeated = repeated_names(last, monitored)

    def _each(self, rows: Sequence[Metrics]) -> list[Score]:
        return [self._score(name, rows) for name in by_split(n for row in rows for n in row)]

    def _score(self, metric: str, rows: Sequence[Metrics], prefix: str = "") -> Score:
        values, mode = [row.get(metric) for row in rows], shared_direction(self.runs, metric)
        defined = [value for value in values if value is not None]
        if not mode or len(defined) < 2:
            return Score(prefix + metric, mode, values, [])
        top = max(defined) if mode == "max" else min(defined)
        return Score(prefix + metric, mode, values, [n for n, v in enumerate(values) if v == top])

    @property
    def shown_scores(self) -> list[Score]:
        """The scores of the best weights, and then the last values that differ from them."""
        known = {score.name: score.values for score in self.at_best}
        monitored = {run.monitored for run in self.runs}
        last = (s for s in self.scores if not s.name.startswith("best "))
        scores = [
            *sorted(self.at_best, key=lambda score: score.name not in monitored),
            *(s._replace(name=f"last {s.name}") for s in last if s.values != known.get(s.name)),
        ]
        # The monitor averages train/loss since the last evaluation, and the log over other steps.
        scores = [s for s in scores if s.name != "last train/loss" or "train/loss" not in monitored]
        return [each for each in scores if each.name.removeprefix("last ") not in self.repeated]


def shared_direction(runs: Sequence[RunEntry], metric: str) -> Direction | None:
    modes = {run.direction(metric) for run in runs} - {None}
    return modes.pop() if len(modes) == 1 else None


def labels_of(entries: Sequence[RunOrSweep]) -> list[str]:
    """A short, distinct label for each run or sweep."""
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
    runs = [entry for entry in entries if isinstance(entry, RunEntry)]
    keys = [key for key in differing_keys(runs, brief) if not _came_with_release(key, runs)]
    merged = (e.settings | e.options if isinstance(e, RunEntry) else {} for e in entries)
    return [{key: values[key] for key in keys if key in values} for values in merged]


def _came_with_release(key: str, runs: Sequence[RunEntry]) -> bool:
    """Whether only an older release's runs lack the key, and the others have its default."""
    group = key.partition(".")[0]
    return any(key not in run.group_settings for run in runs) and all(
        run.group_settings[key] == todays_default(key, str(run.chosen.get(group)))
        if key in run.group_settings
        else run.record.get("defaults") != DEFAULTS
        for run in runs
    )


def keys_of(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Every key of the rows, grouped by section."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    return sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))


class Provenance(NamedTuple):
    """`rows` has a text for each run, under what differs: `code`, `data` or a library's name."""

    rows: dict[str, list[str]]
    warnings: list[str]


def provenance_of(runs: Sequence[RunEntry], labels: Sequence[str]) -> Provenance:
    """How the runs differ in their code, libraries and data."""
    rows, warnings = {}, []
    for run, label in zip(runs, labels, strict=True):
        if len(versions := run.code_versions) > 1:
            changes = (
                f"{first_few(_changed_files([a, b]))} at step {b['step']:,}"
                for a, b in pairwise(versions)
            )
            warnings.append(
                f"{label} was trained by {len(versions)} versions of the code. "
                f"Changed: {'; '.join(changes)}."
            )
    code = [run.code for run in runs]
    latest = [run.code_versions[-1] for run in runs if run.code_versions]
    # Ignore a file that only some runs have: it comes with a setting, such as another model.
    if files := _changed_files(latest, ignored={None}):
        warnings.append(
            f"The runs were trained by different code, in {first_few(files)}: "
            f"{_runs_by_value(code, labels)}."
        )
    if warnings or len(set(code) - {""}) > 1:
        rows["code"] = code
    if data := _different_data(runs):
        rows["data digest"] = data
        warnings.append(
            "The runs were trained on different data, or on data that was prepared differently: "
            f"{_runs_by_value(data, labels)}."
        )
    for name in dict.fromkeys(name for run in runs for name in run.saved):
        sets = [run.saved[name] for run in runs if name in run.saved]
        if len({repr([each["data_id"], each["weights"]]) for each in sets}) > 1:
            on = first_few(dict.fromkeys(f"{each['data']} ({each['weights']})" for each in sets))
            warnings.append(f"The runs' {name}/ values are of different data or weights: {on}.")
    for library in _LIBRARIES:
        used = [_stored(run, "versions", library) for run in runs]
        if len(set(used) - {""}) > 1:
            rows[f"{library} version"] = used
            which = _runs_by_value(used, labels)
            warnings.append(f"The runs used different versions of {library}: {which}.")
    return Provenance(rows, warnings)


def differing_keys(runs: Sequence[RunEntry], brief: bool) -> list[str]:
    readable = [run for run in runs if run.settings]
    # Where no run has an option, the group would only repeat its `_target_`.
    chosen = {group for run in readable for group in run.chosen}
    groups = [g for g in _disagreements([run.options for run in readable]) if g in chosen]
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
    targets = {f"{group}._target_" for group in groups}
    typed = {word.partition("=")[0].lstrip("+~") for run in runs for word in run.overrides}
    if brief:  # The group's own value names the class.
        typed = {key.removesuffix("._target_") if key in targets else key for key in typed}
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
    """Whether each run's option in this config group follows from its experiment, data or task."""
    if group not in ("task", "evaluators"):
        return False
    leads = ("experiment", "data") if group == "task" else ("experiment", "data", "task")
    pairs = {(str([row.get(lead) for lead in leads]), str(row.get(group))) for row in options}
    return len(pairs) == len({lead for lead, _ in pairs})


def _disagreements(rows: list[Settings]) -> list[str]:
    """The keys whose values differ between the rows. An absent key counts as null."""
    every: Settings = {}
    for row in rows:
        every.update(row)
    agreed, values = every, list(every.values())
    for row in rows:
        if list(map(row.get, agreed)) != values:
            agreed = {key: value for key, value in agreed.items() if row.get(key) == value}
            values = list(agreed.values())
    return [key for key in every if key not in agreed]


def _changed_files(versions: Sequence[CodeVersion], ignored: Set[None] = frozenset()) -> list[str]:
    """The files that differ in content, or that only some of the versions have."""
    files: list[Mapping[str, str]] = [version["files"] for version in versions]
    names = sorted({name for each in files for name in each})
    return [name for name in names if len({each.get(name) for each in files} - ignored) > 1]


def _different_data(runs: Sequence[RunEntry]) -> list[str]:
    """Each run's digest of its data, if that differs between runs that were split alike."""
    pairs = []
    for run in runs:
        split = sorted(item for item in run.settings.items() if item[0].startswith("split."))
        pairs.append((repr(split), _stored(run, "data", "fingerprint")))
    kinds = Counter(split for split, digest in set(pairs) if digest)
    shown = [digest[:SHORT_DIGEST] if kinds[split] > 1 else "" for split, digest in pairs]
    return shown if any(shown) else []


def _stored(run: RunEntry, section: str, key: str) -> str:
    values = run.record.get(section)
    return str(values.get(key) or "") if isinstance(values, dict) else ""


def _runs_by_value(values: Sequence[str], labels: Sequence[str]) -> str:
    """Each value with the runs that have it, as in `2.9 (a, b), 2.10 (c)`."""
    having = defaultdict(list)
    for value, label in zip(values, labels, strict=True):
        if value:
            having[value].append(label)
    return first_few(f"{value} ({first_few(names)})" for value, names in having.items())
