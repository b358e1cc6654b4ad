"""`sweep.seeds=auto`: once every setting has had its first turn, rounds of one more seed each."""

import statistics
from itertools import takewhile

from runner.common.status import Status
from runner.results.race import decide
from runner.results.ranking import has_rank
from runner.store.sweep_records import Entrant, SettingRecord, SweepVerdict, TrialRecord
from runner.sweep.state import SweepState, has_ended

_MOST_CONTENDERS = 5
"""How many of a search's best settings are repeated."""


class Race:
    """Keeps the sweep's `verdict`."""

    def __init__(self, state: SweepState) -> None:
        self.state, self.options = state, state.plan.options
        self._sign = -1 if state.record["mode"] == "max" else 1
        state.record["verdict"] = SweepVerdict(outcome="open", settings=[], seeds=0, margin=0)

    @property
    def is_waiting(self) -> bool:
        """Whether a trial is under way, so that the round is not over."""
        return any(trial["status"] == Status.INTERRUPTED for trial in self.state.trials)

    def next_round(self) -> list[TrialRecord]:
        """Update the verdict, and add the trials that it needs."""
        state, contenders = self.state, self._contenders()
        # A value that got a setting picked is too good on average, so only later seeds count.
        skip = max(
            (sum("selected" in t for t in state.trials_of(s)) for s in contenders), default=0
        )
        losses = {each["number"]: self._losses(state.trials_of(each)[skip:]) for each in contenders}
        verdict, entrants = decide(losses, self.options.max_seeds - skip, self.options.margin)
        state.record["verdict"] = verdict
        for setting in state.settings:
            setting["race"] = entrants.get(setting["number"], Entrant(role="out", p=None))
        if verdict["outcome"] == "open":
            for setting in (state.settings[number] for number in verdict["settings"]):
                state.add_repeats(setting, skip + verdict["seeds"])
        return [t for each in contenders for t in state.trials_of(each) if not has_ended(t)]

    def _contenders(self) -> list[SettingRecord]:
        """The finished settings with a value for every seed. Of a search, only the best."""
        state = self.state
        whole = [
            setting
            for setting in filter(has_rank, state.settings)
            if all(t["value"] is not None for t in state.trials_of(setting) if has_ended(t))
        ]
        if self.options.is_plain_grid:
            return whole
        whole.sort(key=lambda each: statistics.fmean(self._losses(state.first_turn(each))))
        for setting in whole[:_MOST_CONTENDERS]:
            for trial in state.first_turn(setting):
                trial["selected"] = True
        return [each for each in whole if "selected" in state.trials_of(each)[0]]

    def _losses(self, trials: list[TrialRecord]) -> list[float]:
        """The values up to the first trial that has yet to start."""
        values = takewhile(lambda value: value is not None, (trial["value"] for trial in trials))
        return [self._sign * (value or 0) for value in values]
