"""Expanding the runs and sweeps that a user named into runs, and grouping those as repeats.

A repeat is a run of the same settings with another seed or fold.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.common.trees import is_within
from runner.common.words import first_few
from runner.errors import UserError, did_you_mean
from runner.results.compare import differing_keys, labels_of
from runner.results.entries import COMPLETE, DAMAGE_ERRORS, RunEntry, RunOrSweep, SweepEntry
from runner.results.ranking import is_repeated
from runner.results.settings import Settings, SettingsReader
from runner.results.uncertainty import Repeat, Sample, Split, averaged
from runner.store.metrics import finite
from runner.store.sweep_records import Entrant, SettingRecord, SweepRecord

REPEAT_KEYS = ("seed", "split.seed", "split.fold")


class Selection:
    """The runs to compare. A lone sweep gives all its trials; beside others, its best setting.

    Args:
        named: What the user asked for.
        repeats: Whether a setting is all of its trials, and not just the best of them.
        keys: The keys to group by. A sweep that varies one of them stands for all its trials.
    """

    def __init__(
        self, named: Sequence[RunOrSweep], repeats: bool = False, keys: Sequence[str] = ()
    ) -> None:
        self.runs: list[RunEntry] = []
        self.choices: list[str] = []
        """A line for each sweep that stands for only some of its trials."""
        self.caveats: list[str] = []
        """Why a sweep's trials may not compare, and which of them are gone."""
        self.has_repeated_sweep = False
        for entry in named:
            if isinstance(entry, RunEntry):
                self.runs.append(entry)
            elif len(named) == 1 or any(key in entry.swept_keys for key in keys):
                self.runs += self._ranked_trials(entry)
            else:
                self.runs += self._best_trials(entry, repeats)
        # A trial that is named beside its sweep counts once.
        self.runs = list({run.path.resolve(): run for run in self.runs}.values())
        for run, label in zip(self.runs, labels_of(self.runs), strict=True):
            run.label = label

    def _ranked_trials(self, sweep: SweepEntry) -> list[RunEntry]:
        runs = sweep.read_trials()
        if record := sweep.current_record():
            with sweep.noting_damage("sweep.json"):
                self.caveats += [f"{sweep.path}: {line}" for line in record.get("caveats", ())]
                self.has_repeated_sweep |= is_repeated(record)
                trials = {Path(trial["dir"]).name: trial for trial in record["trials"]}
                there = {run.path.name for run in runs}
                gone = [n for n, t in trials.items() if t["status"] in COMPLETE and n not in there]
                if names := first_few(gone):
                    self.caveats.append(f"{sweep.path} no longer holds the trials {names}.")
                runs = [run.as_trial(trials.get(run.path.name), record) for run in runs]
        return sorted(runs, key=lambda run: _rank(sweep, run))

    def _best_trials(self, sweep: SweepEntry, repeats: bool) -> list[RunEntry]:
        runs, record = self._ranked_trials(sweep), sweep.current_record()
        chosen, what = runs[:1], "the best trial that it has, as no setting has finished"
        if record and (best := record["best"]):
            with sweep.noting_damage("sweep.json"):
                own = [run for run in runs if run.trial and run.trial["setting"] == best["setting"]]
                values = " ".join(f"{key}={value}" for key, value in best["params"].items())
                what = "its best setting" if sweep.status.is_done else "its best setting so far"
                what += f" ({values})" if values else ""
                what = what if own else f"the best trial that is left, as {what} is gone"
                chosen = (own if repeats else own[:1]) or chosen
        noun = "trials" if len(chosen) > 1 else "trial"
        names = first_few(sorted(run.path.name for run in chosen))
        self.choices.append(
            f"The sweep {sweep.path} stands for {what}: {noun} {names}."
            if chosen
            else f"The sweep {sweep.path} has no trial yet, and is left out."
        )
        return chosen


class Group(NamedTuple):
    settings: Settings
    """The settings that tell this group from the others."""
    runs: list[RunEntry]

    @property
    def counted(self) -> list[RunEntry]:
        return [run for run in self.runs if not run.left_out]

    def without_duplicates(self) -> list["Group"]:
        """Split the group so that no part has two runs with the same seed and fold."""
        seen: Counter[Repeat] = Counter()
        parts: dict[int, list[RunEntry]] = defaultdict(list)
        for run in self.runs:
            if run.left_out:
                parts[0].append(run)
            else:
                parts[seen[repeat_of(run)]].append(run)
                seen[repeat_of(run)] += 1
        return [Group(self.settings, runs) for runs in parts.values()]

    def entrant(self, metric: str) -> Entrant | None:
        """How the group stands, if it is one setting that `sweep.seeds=auto` judged by `metric`."""
        found = next((run.entrant for run in self.runs if metric in run.recorded), None)
        return found if all(run.entrant is found for run in self.runs) else None

    def sample(self, metric: str) -> Sample:
        fair = [run for run in self.runs if "selected" not in (run.trial or ())] or self.runs
        values = ((run, run.counted_metrics.get(metric)) for run in fair)
        return averaged((repeat_of(run), value) for run, value in values if value is not None)


def repeat_of(run: RunEntry) -> Repeat:
    get = run.group_settings.get
    seed = str(get("seed"))
    folds, val, test = (finite(get(f"split.{key}")) or 0 for key in ("folds", "val", "test"))
    if folds > 1:
        name = f"{get('split.seed')} {get('split.fold')}/{folds}"
        return Repeat(seed, Split(name, 1 / (folds - 1), "fold"))
    overlap = max(val, test) / max(1 - val - test, 1e-9)
    return Repeat(seed, Split(str(get("split.seed")), overlap))


def marked_label(run: RunEntry, label: str) -> str:
    """The label, marked if the run has trained further since its sweep ranked it."""
    return f"{label} (trained further)" if run.trained_further else label


def varied_settings(runs: Sequence[RunEntry]) -> list[str]:
    """The keys on which the runs disagree, apart from seeds and folds."""
    ignored = set(REPEAT_KEYS)
    if len({str(run.group_settings.get("init_from")) for run in runs}) == 1:
        ignored.add("init_from")
    for run in runs:
        with suppress(*DAMAGE_ERRORS):
            following = (r for r in run.record["references"] if r["expression"] == "${seed}")
            ignored |= {".".join(map(str, reference["key"])) for reference in following}
    return [key for key in differing_keys(runs, brief=True) if key not in ignored]


def group_by(runs: Sequence[RunEntry], keys: Sequence[str]) -> list[Group]:
    """A group for each combination of the keys' values, in the order of their first runs."""
    groups: list[Group] = []
    for run in runs:
        settings = {key: run.group_settings.get(key) for key in keys}
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := Group(settings, []))
        group.runs.append(run)
    return groups


def check_keys(keys: Sequence[str], runs: Sequence[RunEntry]) -> None:
    known = dict.fromkeys(key for run in runs for key in run.group_settings)
    if unknown := [key for key in keys if key not in known]:
        inner = [each for each in known if is_within(each, unknown[0])]
        advice = did_you_mean("" if inner else unknown[0], inner or known)
        raise UserError(f"These runs have no setting '{unknown[0]}' to group by. {advice}")


def setting_groups(sweep: SweepRecord, settings: Sequence[SettingRecord]) -> list[Group]:
    """A group for each of a sweep's settings, including trials whose folders are gone."""
    reader, groups = SettingsReader(), []
    for setting in settings:
        trials = [sweep["trials"][number] for number in setting["trials"]]
        runs = [RunEntry(Path(t["dir"]), reader).as_trial(t, sweep) for t in trials]
        # A trial whose folder is gone had the split of the others.
        folds = len({str(trial["params"].get("split.fold")) for trial in trials})
        known = next((run.settings for run in runs if run.settings), {"split.folds": folds})
        for run, trial in zip(runs, trials, strict=True):
            run.label, run.group_settings = f"trial {trial['number']}", known | run.group_settings
        groups.append(Group(dict(setting["params"]), runs))
    return groups


def _rank(sweep: SweepEntry, run: RunEntry) -> tuple[bool, bool, bool, float]:
    """A sort key: the sweep's best trial, then those that ran to the end, by their value."""
    value, status = run.best["value"] if run.best else None, run.status
    if run.trial and run.trained_further:
        value, status = finite(run.trial["value"]), run.trial["status"]
    signed = (-1 if sweep.mode == "max" else 1) * (value or 0)
    return run.path != sweep.best_folder, status not in COMPLETE, value is None, signed
