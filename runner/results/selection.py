"""The runs that the named runs and sweeps stand for."""

from collections.abc import Sequence
from pathlib import Path

from runner.common.words import first_few
from runner.results.compare import labels_of
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.groups import Member
from runner.results.ranking import COMPLETE, has_moved_on, is_repeated
from runner.store.metrics import finite
from runner.store.sweep_records import SweepRecord, TrialRecord

FURTHER = " (trained further)"


class Selection:
    """A sweep alone stands for all its trials, best first; beside others, for its best setting.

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
        """Which trials stand for each sweep that doesn't stand for all."""
        self.caveats: list[str] = []
        """Why a sweep's trials may not compare, and which of them are gone."""
        self.has_repeated_sweep = False
        self._trials: dict[RunEntry, tuple[TrialRecord, str | None]] = {}
        for entry in named:
            if isinstance(entry, RunEntry):
                self.runs.append(entry)
            else:
                is_whole = len(named) == 1 or any(key in entry.swept_keys for key in keys)
                self._add_sweep(entry, is_whole, repeats)
        # A trial that is named beside its sweep counts once.
        self.runs = list({run.path.resolve(): run for run in self.runs}.values())
        self.labels = labels_of(self.runs)

    @property
    def marked_labels(self) -> list[str]:
        """For showing what is in the runs' folders now."""
        return [
            label + FURTHER * self.has_moved_on(run)
            for run, label in zip(self.runs, self.labels, strict=True)
        ]

    @property
    def warnings(self) -> list[str]:
        pairs = zip(self.runs, self.labels, strict=True)
        names = first_few(label for run, label in pairs if self.has_moved_on(run))
        return [f"Trained further since the sweep, and shown as it is now: {names}."] * bool(names)

    def members(self) -> list[Member]:
        return [
            Member(run, label, *self._trials.get(run, ()))
            for run, label in zip(self.runs, self.labels, strict=True)
        ]

    def has_moved_on(self, run: RunEntry) -> bool:
        return run in self._trials and has_moved_on(run, self._trials[run][0])

    def _add_sweep(self, sweep: SweepEntry, is_whole: bool, repeats: bool) -> None:
        runs, record = sweep.read_trials(), sweep.current_record()
        if record:
            with sweep.noting_damage("sweep.json"):
                self.caveats += [f"{sweep.path}: {line}" for line in record.get("caveats", ())]
                self.has_repeated_sweep |= is_repeated(record)
                trials = {Path(trial["dir"]).name: trial for trial in record["trials"]}
                there = {run.path.name for run in runs}
                gone = [n for n, t in trials.items() if t["status"] in COMPLETE and n not in there]
                if gone:
                    self.caveats.append(
                        f"{sweep.path} no longer holds the trials {first_few(gone)}."
                    )
                known = [(run, trials[run.path.name]) for run in runs if run.path.name in trials]
                for run, trial in known:
                    Member(run, "", trial)  # Raises if the trial's record is damaged.
                self._trials |= {run: (trial, record["metric"]) for run, trial in known}
        runs.sort(key=lambda run: self._order(sweep, run))
        if is_whole:
            self.runs += runs
            return
        chosen, what = runs[:1], "the best trial that it has, as no setting has finished"
        if record and record["best"]:
            with sweep.noting_damage("sweep.json"):
                own = [run for run in runs if self._is_of_best(run, record)]
                values = " ".join(f"{k}={v}" for k, v in record["best"]["params"].items())
                what = "its best setting" + " so far" * (not sweep.status.is_done)
                what += f" ({values})" if values else ""
                what = what if own else f"the best trial that is left, as {what} is gone"
                chosen = (own if repeats else own[:1]) or chosen
        self.runs += chosen
        names = first_few(sorted(run.path.name for run in chosen))
        self.choices.append(
            f"The sweep {sweep.path} stands for {what}: trial{'s' * (len(chosen) > 1)} {names}."
            if chosen
            else f"The sweep {sweep.path} has no trial yet, and is left out."
        )

    def _is_of_best(self, run: RunEntry, sweep: SweepRecord) -> bool:
        best = sweep["best"]
        return run in self._trials and bool(
            best and self._trials[run][0]["setting"] == best["setting"]
        )

    def _order(self, sweep: SweepEntry, run: RunEntry) -> tuple[bool, bool, bool, float]:
        """The sweep's own choice first, then those that ran to the end, by their value in it."""
        value, status = run.best["value"] if run.best else None, run.status
        if self.has_moved_on(run):
            value, status = finite(self._trials[run][0]["value"]), self._trials[run][0]["status"]
        signed = (-1 if sweep.mode == "max" else 1) * (value or 0)
        return run.path != sweep.best_folder, status not in COMPLETE, value is None, signed
