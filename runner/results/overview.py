"""Which runs a report is about, and in what order."""

from collections.abc import Sequence

from runner.results.compare import Comparison, differing_settings, keys_of, labels_of
from runner.results.curves import Curves, read_curves
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.provenance import provenance_of
from runner.results.query import sort
from runner.results.selection import FURTHER, Selection
from runner.results.standings import Standings

_CURVE_BUCKETS = 600


class Overview:
    """The runs and sweeps that were named, with the sweeps' trials.

    Args:
        named: What the user asked for.
        top: How many of the best runs are featured, with their curves and details.
        keys: The settings by which to group repeats. By default, all that differ.
    """

    def __init__(self, named: Sequence[RunOrSweep], top: int, keys: Sequence[str] = ()) -> None:
        self.sweeps = [entry for entry in named if isinstance(entry, SweepEntry)]
        single = [entry for entry in named if isinstance(entry, RunEntry)]
        selections = [Selection([sweep]) for sweep in self.sweeps]
        by_sweep = [selection.runs for selection in selections]
        self.runs = [*single, *(trial for trials in by_sweep for trial in trials)]
        further = {run for each in selections for run in each.runs if each.has_moved_on(run)}
        self.labels = {
            run: label + FURTHER * (run in further)
            for run, label in zip(self.runs, labels_of(self.runs), strict=True)
        }
        self.title = f"{len(self.runs):,} runs compared"
        if len(named) == 1:
            self.title = self.labels[single[0]] if single else named[0].name
        # Each source has its turn, so that one sweep doesn't crowd out the rest.
        turns = [turn for runs in (sort(single, "best"), *by_sweep) for turn in enumerate(runs)]
        self.featured = [run for _, run in sorted(turns, key=lambda turn: turn[0])][:top]
        self.curves: dict[str, Curves] = {
            self.labels[run]: read_curves(run, _CURVE_BUCKETS, update_run=True)
            for run in self.featured
        }
        leaders = [*single, *(trials[0] for trials in by_sweep if trials)]
        self.leaders = Comparison(sort(leaders, "best"), brief=True) if len(leaders) > 1 else None
        """The runs that were named, and the best trial of each sweep."""
        self.differing_keys = set(keys_of(differing_settings(self.runs)))
        self.provenance = provenance_of(self.runs, list(self.labels.values()))
        self.provenance.warnings.extend(line for each in selections for line in each.caveats)
        selection = Selection(named, repeats=True, keys=keys)
        self.choices = selection.choices
        self.standings: Standings | None = Standings.of_runs(selection.members(), keys)
        """The groups of repeats. A sweep that is alone and repeats its settings has its own."""
        has_repeats = any(len(group.counted) > 1 for group in self.standings.groups)
        has_own = len(named) == 1 and selection.has_repeated_sweep
        if not keys and (has_own or not has_repeats):
            self.standings = None

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for e in (*self.sweeps, *self.runs) for note in e.notes))
