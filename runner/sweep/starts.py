"""`init_from=SWEEP` in a sweep: each trial starts from that sweep's trial with its seed and fold.

If all started from the luckiest one, their spread would leave out that of the earlier training.
"""

from functools import cached_property
from pathlib import Path

from runner.common.files.addresses import is_address, with_addresses
from runner.common.trees import escaped, flatten, is_within
from runner.common.words import argument, first_few, override
from runner.config import Config
from runner.errors import ConfigError, UserError
from runner.experiment.provenance.environment import keys_from_environment
from runner.results.entries import RunEntry, SweepEntry
from runner.results.find import best_trial, last_run, locate
from runner.results.groups import REPEAT_KEYS, Group, Selection, group_by
from runner.results.standings import Standings
from runner.store.migrations import matches_starts
from runner.store.places import is_sweep
from runner.store.sweep_records import Start, SweepRecord
from runner.sweep.plan import Plan
from runner.sweep.space import Combination, override_of


class Starts:
    """Names the trial that each trial starts from, so that its own command repeats it."""

    def __init__(self, plan: Plan, record: SweepRecord) -> None:
        self.plan, self.record = plan, record
        self._found: dict[str, tuple[Path, Group] | None] = {}

    def matched(self, trial: Combination) -> tuple[Combination, str | None]:
        """The trial's overrides with its own `init_from`, and the sweep that it is in, if any."""
        if not self._has_any or (config := self.plan.compose(trial)).settings.init_from is None:
            return trial, None
        if (named := str(config.shown["init_from"])) not in self._found:
            self._found[named] = self._source(config, named)
        if (found := self._found[named]) is None:
            return trial, None
        folder = f"{self.record['starts'][named]['dir']}/{_match(config, *found).path.name}"
        others = (each for each in trial if each.key != "init_from")
        return (*others, override_of("", "init_from", folder)), named

    def configs(self) -> list[Config]:
        """A config for each trial of another sweep that is started from, to guard its weights."""
        matched = (trial["overrides"] for trial in self.record["trials"] if "init_from" in trial)
        return list(map(self.plan.config_of, {words[-1]: words for words in matched}.values()))

    @cached_property
    def _has_any(self) -> bool:
        configs = map(self.plan.compose, self.plan.space.examples())
        return matches_starts(self.record) and any(each.settings.init_from for each in configs)

    def _source(self, config: Config, named: str) -> tuple[Path, Group] | None:
        """The sweep and its best setting's trials. Later trials keep to the first ones' choice."""
        start, given = self.record["starts"].get(named), str(config.settings.init_from)
        is_hidden = "init_from" in keys_from_environment(config)  # Its value must not be stored.
        if start and not is_hidden:
            given = start["dir"].replace("\\${", "${")
        try:
            path = last_run(Path(self.record["dir"])) if given == "last" else locate(given)
        except UserError:
            return None  # A weights file, or a mistake that building the trial reports.
        if not is_sweep(path):
            return None
        if is_hidden and not (is_address(given) or is_sweep(Path(given).expanduser())):
            raise ConfigError("init_from is from the environment, so give the sweep's folder.")
        sweep = SweepEntry(path)
        keys = [key for key in sweep.swept_keys if key not in REPEAT_KEYS]
        runs = Selection([sweep]).runs
        for run in runs:  # A setting is known by what was swept, which a resume doesn't change.
            run.group_settings = run.group_settings | (run.trial["params"] if run.trial else {})
        standings = Standings(keys, group_by(runs, keys))
        if start is None:
            best_trial(path, lambda _: None)  # Raises if no setting has finished.
            settings = record["settings"] if (record := sweep.current_record()) else []
            if any(key in each["params"] for each in settings for key in REPEAT_KEYS):
                standings.sort_best_first()  # Seeds were swept as settings, so the best is lucky.
            folder = named if is_hidden else str(escaped(with_addresses(str(path))))
            start = Start(dir=folder, params=standings.groups[0].settings)
            self.record["starts"][named] = start
        same = (g for g in standings.groups if g.settings.items() >= start["params"].items())
        # If that sweep has gained a key since, the setting is the one that came first.
        return path, min(same, key=lambda g: min(r.created for r in g.runs), default=Group({}, []))


def _match(config: Config, path: Path, source: Group) -> RunEntry:
    seed, split, runs = config.settings.seed, config.settings.split, source.counted
    folds = {run.settings.get("split.folds") for run in runs}
    # Without folds, a training on other data serves each of ours.
    serves_all = folds == {1} and not any(_has_same_data(run, config) for run in runs)
    wanted = {"seed": seed}
    if not serves_all:
        wanted |= {"split.folds": split.folds, "split.fold": split.fold}
    if found := [run for run in runs if wanted.items() <= run.settings.items()]:
        return min(found, key=lambda run: run.settings.get("split.seed") != split.seed)
    seeds = sorted({n for run in runs if isinstance(n := run.settings.get("seed"), int)})
    lacks = f"seed {seed}" + (f" and fold {split.fold} of {split.folds}" if split.folds > 1 else "")
    fix = "Train that sweep again"
    if runs and not serves_all and folds != {split.folds}:
        fix = f"Give both sweeps the same sweep.folds: that one has {folds.pop()}"
    elif left_out := [run for run in source.runs if wanted.items() <= run.settings.items()]:
        fix = f"{left_out[0].path} doesn't count ({left_out[0].left_out}). {fix}"
    elif seeds and seed > seeds[-1]:
        count = max(seed - seeds[0] + 1, config.settings.sweep.most_seeds)
        fix = f"Add it: runner resume {argument(path)} sweep.seeds={count}"
        if config.settings.sweep.seeds == "auto":
            fix += f"\nOr keep to its seeds, with sweep.max_seeds={len(seeds)}"
    elif seeds:
        fix = f"Keep to the seeds that it has: {first_few(map(str, seeds))}"
    example = override("init_from", runs[0].path if runs else path / "000")
    raise ConfigError(
        f"Each trial starts from the trial of {path} with its own seed and fold, but the best "
        f"setting there has no finished one with {lacks}.\n{fix}\n"
        f"Or start all trials from the same weights, as in {example}"
    )


def _has_same_data(run: RunEntry, config: Config) -> bool:
    ours = flatten({"data": config.shown["data"]}, keep_empty=False)
    known = {k: v for k, v in ours.items() if not (is_within(k, "data.split") or "${" in str(v))}
    return all(run.settings.get(key) == value for key, value in known.items())
