"""Which trials may begin with the same steps, and so wait for one another to train them once.

This only orders the trials. Each finds out for itself what it can take: see experiment/sharing.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import islice

from runner.common.files.atomic import writing
from runner.common.files.json_files import read_json
from runner.common.status import Status
from runner.errors import StoreError, UserError
from runner.experiment.sharing.request import BUDGET_KEYS, KEPT, Releases, Sharing, may_differ
from runner.store.run_folder import remove
from runner.store.sweep_records import TrialRecord
from runner.sweep.state import SweepState

_MOST_RELATIVES = 64
"""A trial steps the schedulers of all its relatives."""


class Families:
    """`basis` is the number of the sweep's present code and data."""

    def __init__(self, state: SweepState, basis: int) -> None:
        self.state, self._folder = state, state.folder.shared / str(basis)
        config, keys = state.plan.config, state.plan.space.keys
        sets_budget = {key for key in keys if any(config.follows(k, [key]) for k in BUDGET_KEYS)}
        self._free = {"hooks", *filter(may_differ, keys), *sets_budget}
        self._members: defaultdict[frozenset[str], list[TrialRecord]] = defaultdict(list)
        self._listed = 0
        self._labels: dict[int, str] = {}
        """Within a family, only the trials with one label can have more steps in common."""
        self._waiting: dict[int, tuple[Sharing, set[int]]] = {}
        """The relatives that wait for each running trial."""
        self.obstacles: dict[str, None] = {}
        """Why trials that looked alike couldn't share."""

    def holds(self, trial: TrialRecord) -> bool:
        """Whether a running trial is still training steps that this one would repeat."""
        return any(trial["number"] in numbers for _, numbers in self._waiting.values())

    def begin(self, trial: TrialRecord) -> Sharing:
        """What to tell a trial that starts now. Its relatives are held from here on."""
        for each in self.state.trials[self._listed :]:
            self._members[self._family(each)].append(each)
        self._listed, label = len(self.state.trials), self._labels.get(trial["number"])
        alike = (
            each
            for each in self._members[self._family(trial)]
            if each["status"] == Status.PENDING and self._labels.get(each["number"]) == label
            if each is not trial and not self.holds(each)
        )
        sharing = Sharing(self._folder, trial["number"])
        for each in islice(alike, _MOST_RELATIVES):
            with suppress(UserError):  # It fails when its turn comes.
                config = self.state.plan.compose_trial(each["overrides"], each["dir"])
                sharing.relatives[each["number"]] = config.changed({})
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            sharing.releases.unlink(missing_ok=True)
        self._waiting[trial["number"]] = sharing, set(sharing.relatives)
        return sharing

    def _family(self, trial: TrialRecord) -> frozenset[str]:
        keyed = ((word.lstrip("+~").partition("=")[0], word) for word in trial["overrides"])
        return frozenset(word for key, word in keyed if key not in self._free)

    def update(self) -> None:
        """Let go of the relatives that the running trials have parted from."""
        for sharing, numbers in self._waiting.values():
            if numbers and sharing.releases.exists():
                with suppress(StoreError):
                    releases = read_json(sharing.releases, Releases)
                    for number in [n for n in numbers if str(n) in releases["groups"]]:
                        self._labels[number] = releases["groups"][str(number)]
                        numbers.remove(number)
                    self.obstacles |= dict.fromkeys(filter(None, [releases["obstacle"]]))

    def end(self, trial: TrialRecord) -> None:
        self.update()
        self._waiting.pop(trial["number"], None)

    def tidy(self) -> None:
        """When no trial is left, keep only what a longer budget or a paused trial would use."""
        folders = [path for path in self._folder.parent.glob("*") if path != self._folder]
        spent = [path for path in self._folder.glob("*/*") if not (path / KEPT).exists()]
        for path in (*folders, *spent, *self._folder.glob("*.releases.json")):
            remove(path)
