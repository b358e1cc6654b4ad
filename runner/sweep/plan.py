"""What a command asks a sweep to do, and the `train` commands that repeat its settings."""

import math
import re
import shlex
import statistics
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

from runner.common import findings
from runner.common.files.addresses import with_addresses
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import Tree, differences, dotted, escaped, is_within, subtree
from runner.common.words import as_text, counted
from runner.config import Composer, Config
from runner.config.imports import locate
from runner.config.overrides import Override, parse_overrides
from runner.config.settings import SweepSettings
from runner.config.sources import ConfigDirs, listed
from runner.errors import ConfigError, StoreError, did_you_mean
from runner.experiment.provenance.changes import LAUNCH_KEYS
from runner.results.uncertainty import FIRST_LOOK
from runner.store.migrations import DEFAULTS, old_defaults, predates_checks, upgraded_override
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import Request, SettingRecord, TrialRecord
from runner.sweep import space
from runner.sweep.space import Combination, Interval, Space, override_of, parse_sweeps

_MOST = {"seeds": 10_000, "folds": 10_000, "jobs": 10_000, "trials": space.MAX_TRIALS}
_MOST |= {"max_seeds": 100}
_MOST_FOLDS_READ = 25
_LISTS = ("evaluators", "loggers", "imports")
_SPACE_KEYS = ("params", "paired", "exclude")
_SPACE_FILE = re.compile(r"[^=]+\.ya?ml", re.IGNORECASE)


class Plan:
    """A request's search space and fixed overrides, from which each trial's config is composed.

    Args:
        now: What `${now:...}` gives in every trial.
        files: A stored copy of the config folders that the request names.
        edition: The built-in defaults that the sweep began with, which all its trials keep.
    """

    def __init__(
        self, request: Request, now: datetime, files: Path | None = None, edition: int = DEFAULTS
    ) -> None:
        self.request, self.edition = request, edition
        self._parsed: dict[str, Override] = {}
        name = None if files and (files / "config.yaml").exists() else request["config_name"]
        self._new_composer = partial(Composer, files or request["config_dir"], name, now)
        self.composer = self._new_composer(keeps_arguments=not predates_checks(edition))
        self.fixed, self.space = _fixed_and_varied(request, self.composer, files is not None)
        self.config = self.compose(next(self.space.examples()))
        """One setting's config. The sweep-wide settings are read from it."""
        if not predates_checks(edition) and (common := self._common_loss()):
            self.fixed.append(common)
            self.config = self.compose(next(self.space.examples()))
        self.options = self.config.settings.sweep
        self._check_options()
        repeats = self.options.first_seeds * self.options.folds
        if files is None and (self.options.budget or math.inf) < repeats:  # A resume may add seeds.
            raise ConfigError(
                f"sweep.budget={self.options.budget:g} is too small to finish one setting, which "
                f"takes {counted(repeats, 'training')}. Try sweep.budget={10 * repeats}."
            )
        settings = len(self.grid) or int(min(self.options.trials or 1, self.space.size))
        space.check_trials(settings, self.options)

    def train_overrides(self, combination: Sequence[Override | str]) -> list[str]:
        """The overrides that give `runner train` the same config."""
        kept = (o for o in self.fixed if not is_within(o.key.replace("/", "."), *LAUNCH_KEYS))
        varied = {str(word).lstrip("+").partition("=")[0] for word in combination}
        return [*(str(o) for o in kept if o.key not in varied), *map(str, combination)]

    def compose(self, combination: Sequence[Override]) -> Config:
        try:
            words = self.train_overrides(combination)
            # A trial's stored overrides include the fixed ones, and a key can't be deleted twice.
            fixed = [each for each in self.fixed if each.sign != "~" or each not in combination]
            return self._composed([*fixed, *combination], words)
        except ConfigError as error:
            raise ConfigError(in_setting(error, combination)) from None

    def config_of(self, words: Sequence[str]) -> Config:
        """The config of a stored setting or trial."""
        return self.compose(self.parse(words))

    def compose_trial(self, words: list[str], folder: str) -> Config:
        return self._composed(self.parse(words), words).changed(
            {"run.dir": escaped(with_addresses(folder))}
        )

    def _composed(self, overrides: Sequence[Override], words: list[str]) -> Config:
        with findings.allow(findings.ALL) if predates_checks(self.edition) else nullcontext():
            config = self.composer.compose_parsed(overrides, words)
        older = old_defaults(config.tree, self.edition)
        return replace(config.with_defaults(older), edition=self.edition) if older else config

    def parse(self, words: Sequence[str]) -> Combination:
        """Parse overrides with a cache: Hydra takes milliseconds each, and trials share most."""
        for word in words:
            if word not in self._parsed:
                self._parsed[word] = parse_overrides([word])[0]
        return tuple(self._parsed[word] for word in words)

    @cached_property
    def grid(self) -> list[Combination]:
        """All the settings to run. The list is empty for a search."""
        combinations = self.space.grid() if self.options.sampler == "grid" else ()
        distinct = {space.identity(each): each for each in combinations}
        return list(distinct.values())[: self.options.trials]

    def repeats(self, combination: Combination, seeds: int | None = None) -> list[Combination]:
        """The seed and fold overrides of each repeat. The first seed is the config's own."""
        seeds, folds = seeds or self.options.first_seeds, self.options.folds
        columns: list[list[Combination]] = []
        if self.options.seeds != 1:
            first = self.compose(combination).settings.seed
            columns.append([(override_of("", "seed", first + n),) for n in range(seeds)])
        if folds > 1:
            columns.append([(override_of("", "split.folds", folds),)])
            columns.append([(override_of("", "split.fold", n),) for n in range(folds)])
        return list(space.product(columns))

    @property
    def folder(self) -> str | None:
        typed = any(override.key == "run.dir" for override in self.fixed)
        return self.options.dir or (self.config.settings.run.dir if typed else None)

    def train_command(self, words: Sequence[str]) -> str:
        flags = [("--config-dir", folder) for folder in listed(self.request["config_dir"])]
        flags.append(("--config-name", self.request["config_name"] or ""))
        named = [part for flag, value in flags if value for part in (flag, value)]
        if self.edition < DEFAULTS:
            parsed = self.parse(words)
            with findings.allow(findings.ALL):
                today = self._new_composer().compose_parsed(parsed, words).tree
            older = differences(today, self._composed(parsed, list(words)).tree)
            words = [*words, *(str(override_of("", key, old)) for key, (_, old) in older.items())]
        return shlex.join(["runner", "train", *named, *map(upgraded_override, words)])

    def _common_loss(self) -> Override | None:
        """If the sweep varies the loss, an override to validate all trials by the unvaried loss."""
        config, keys = self.config, self.space.keys
        varies = any(is_within(key, "task.loss") for key in keys) or any(
            config.follows(dotted(path), keys)
            for path in config.expressions
            if path[:2] == ("task", "loss")
        )
        if not varies or config.settings.task.get("val_loss") or "task.val_loss" in keys:
            return None
        if not re.fullmatch(r"val/(.*/)?loss", config.settings.monitor.metric):
            return None
        # The other keys may be needed to compose at all, as with data.path=a,b.
        example = next(self.space.examples())
        others = [each for each in example if not is_within(each.key, "task.loss")]
        unvaried = subtree(self.compose(others).shown, "task.loss")
        if not (loss := unvaried or subtree(config.shown, "task.loss")):
            return None
        findings.decide(
            f"The loss varies, so every trial's val/loss is that of {as_text(loss)}. "
            "task.val_loss chooses another."
        )
        return override_of("++", "task.val_loss", loss)

    def _check_options(self) -> None:
        options, keys = self.options, self.space.keys
        for name, most in _MOST.items():
            if isinstance(value := getattr(options, name), int) and value > most:
                raise ConfigError(f"sweep.{name} is {value:,}, but can be at most {most:,}.")
        for key, option in (("seed", "seeds"), ("split.fold", "folds"), ("split.folds", "folds")):
            if key in keys and getattr(options, option) != 1:
                raise ConfigError(f"sweep.{option} varies {key} already. Leave one of the two out.")
        _check_seeds_and_objectives(options, keys)
        if options.sampler != "grid":
            if not keys:
                raise ConfigError(
                    f"sweep.sampler={options.sampler} has nothing to vary. Add a key, such as "
                    "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
                )
            if options.sampler == "auto" and not (options.budget or options.minutes):
                raise ConfigError(
                    "sweep.sampler=auto needs a budget. Add sweep.budget=10 for ten full "
                    "trainings' worth of steps, or sweep.minutes=M."
                )
            if options.sampler == "auto" and options.pruner:
                raise ConfigError("sweep.sampler=auto pauses trials itself. Set sweep.pruner=null.")
            if not (options.trials or options.minutes or options.budget):
                raise ConfigError(
                    f"sweep.sampler={options.sampler} needs a budget. "
                    "Add sweep.trials=N, sweep.budget=N or sweep.minutes=M."
                )
            return
        search = "sweep.sampler=auto sweep.budget=10"
        for each in self.space.dimensions:
            if isinstance(each, Interval) and each.step is None:
                raise ConfigError(
                    f"{each.key} is an interval from {as_text(each.low)} to {as_text(each.high)}, "
                    f"which a grid can't list. Add {search}, or use range(start,stop,step)."
                )
        if (size := self.space.size) > space.MAX_TRIALS:
            points = f"{size:,.0f}" if size < 1e15 else "over 10^15"
            raise ConfigError(
                f"The grid has {points} points, but can have at most {space.MAX_TRIALS:,}. "
                f"Sample it: {search}"
            )


def _check_seeds_and_objectives(options: SweepSettings, keys: Sequence[str]) -> None:
    if options.seeds == "auto":
        if options.folds > 1 or {"split.fold", "split.seed"}.intersection(keys):
            raise ConfigError(
                "sweep.seeds=auto takes one split, as more seeds don't lessen the doubt that comes "
                "from the rows. Give a number, such as sweep.seeds=2."
            )
        if options.max_seeds < (least := FIRST_LOOK + (not options.is_plain_grid)):
            raise ConfigError(f"sweep.max_seeds must be {least} or more for a test to be made.")
    judges_by_one = {
        "sweep.sampler=tpe": options.sampler == "auto",
        "sweep.pruner=null": options.pruner,
        "sweep.seeds=3": options.seeds == "auto",
    }
    if options.objectives and (fixes := [fix for fix, does in judges_by_one.items() if does]):
        raise ConfigError(
            "This sweep would stop settings by monitor.metric alone, and lose those that are good "
            f"in the other sweep.objectives. Set {' '.join(fixes)}."
        )


def refit_command(plan: Plan, setting: SettingRecord, trials: Sequence[TrialRecord]) -> str:
    """The command that trains a cross-validated setting on the rows of all its folds.

    With nothing to validate on, that run can't keep its best weights, so it stops where folds did.
    """
    settings = plan.config_of(setting["overrides"]).settings
    changes: dict[str, object] = {"split.val": 0}
    if settings.split.folds > 1:
        changes |= {"split.folds": 1, "split.fold": 0}
    if settings.hooks.early_stop and settings.hooks.early_stop.patience is not None:
        changes["hooks.early_stop.patience"] = "null"
    if settings.scheduler and _follows_evaluations(settings.scheduler):
        changes["scheduler"] = "none"
    steps, epochs = _best_steps_and_epochs(trials[:_MOST_FOLDS_READ])
    if settings.trainer.epochs and epochs:
        changes["trainer.epochs"] = math.ceil(statistics.median(epochs))
    elif settings.trainer.steps and steps:
        more_rows = plan.options.folds / (plan.options.folds - 1)
        changes["trainer.steps"] = math.ceil(statistics.median(steps) * more_rows)
    words = plan.train_overrides(setting["overrides"])
    kept = [word for word in words if not is_within(word.lstrip("+").partition("=")[0], *changes)]
    return plan.train_command([*kept, *(f"{key}={value}" for key, value in changes.items())])


def read_request(
    words: Sequence[str], config_dir: ConfigDirs = None, config_name: str | None = None
) -> Request:
    """`words` are overrides, and at most one YAML file with a search space."""
    parse_overrides(words if isinstance(words, str) else [])  # Refuses one long string.
    files = [word for word in words if _SPACE_FILE.fullmatch(word)]
    if len(files) > 1:
        raise ConfigError(f"A sweep takes one search space, not {' and '.join(files)}.")
    overrides = list(map(str, parse_sweeps([word for word in words if word not in files])))
    space = _read_space(Path(files[0]).expanduser()) if files else None
    folders = listed(config_dir)
    named = folders[0] if len(folders) == 1 else folders or None
    return Request(overrides=overrides, config_dir=named, config_name=config_name, space=space)


def extended(old: Request, new: Request, varied: Sequence[str]) -> Request:
    """A sweep's request, with what a resume adds. `varied` are the keys that the sweep varies."""
    kept = old["overrides"]
    if any(word.startswith("launcher=") and word not in kept for word in new["overrides"]):
        # Choosing another launcher drops the keys of the former one.
        kept = [word for word in kept if not word.lstrip("+").startswith("launcher")]
    added = as_choices(new["overrides"], varied, kept)
    return old | {"overrides": kept + added, "space": new["space"] or old["space"]}


def as_choices(words: Sequence[str], varied: Sequence[str], earlier: Sequence[str]) -> list[str]:
    """Turn a single value for a varied key into one more choice to try. The key keeps its `+`."""
    signs = {override.key: override.sign for override in parse_sweeps(earlier)}
    found = []
    for each in parse_sweeps(words):
        if each.key in varied and each.sign != "~":
            text = each.text if each.sweep else f"choice({as_text(each.value)})"
            each = Override(each.sign or signs.get(each.key, "").strip("~"), each.key, text)
        found.append(str(each))
    return found


def in_setting(error: Exception, combination: Sequence[Override]) -> str:
    """The error's message, with the setting in which it arose."""
    where = f"\nIn the setting: {shlex.join(map(str, combination))}" if combination else ""
    return f"{error}{where}"


def _best_steps_and_epochs(trials: Sequence[TrialRecord]) -> tuple[list[int], list[float]]:
    """The step and the epoch at which each trial was best."""
    steps, epochs = [], []
    for trial in trials:
        with suppress(StoreError, LookupError, TypeError, AttributeError, ZeroDivisionError):
            if (best := RunFolder(trial["dir"]).read_result().best) and best["step"] > 0:
                steps.append(best["step"])
                if trial["epochs"]:
                    epochs.append(best["step"] * trial["epochs"] / trial["steps"])
    return steps, epochs


def _read_space(path: Path) -> Tree:
    whole = read_yaml(path)
    content = whole["sweep"] if list(whole) == ["sweep"] else whole
    if not isinstance(content, dict) or not content.keys() & {"params", "paired"}:
        raise ConfigError(
            f"{path} has no `params`. A search space looks like this:\n"
            "  params:\n    optimizer.lr: [0.01, 0.001]\n"
            f"To use the file as the config, write: --config-name {shlex.quote(str(path))}"
        )
    if unknown := content.keys() - SweepSettings.model_fields.keys():
        key = min(unknown, key=str)
        advice = did_you_mean(str(key), SweepSettings.model_fields)
        raise ConfigError(f"{path} has the key '{key}', which a sweep doesn't have. {advice}")
    return content


def _fixed_and_varied(
    request: Request, composer: Composer, is_extension: bool
) -> tuple[list[Override], Space]:
    """The fixed overrides and the space. Precedence: command line, space's file, config."""
    in_file = request["space"] or {}
    given = [override_of("", f"sweep.{k}", v) for k, v in in_file.items() if k not in _SPACE_KEYS]
    given = _last_of_each([*given, *parse_sweeps(request["overrides"])])
    typed = {override.key for override in given}
    swept = [o for o in given if o.sweep and not is_within(o.key, "sweep.params")]
    fixed = [override for override in given if override not in swept]
    section = composer.unchecked_section("sweep", fixed)
    params = []
    for layer in (section.get("params") or {}, in_file.get("params") or {}):
        if not isinstance(layer, dict):
            raise ConfigError("sweep.params maps keys to values, as in optimizer.lr: [0.1, 0.01]")
        params += [each for each in space.overrides_in(layer) if each.key not in typed]
    params = _last_of_each(params)
    swept = [override for override in params if override.sweep] + swept
    shared = (*LAUNCH_KEYS, "monitor", "imports", "hydra")
    if key := next((each.key for each in swept if is_within(each.key, *shared)), None):
        raise ConfigError(f"{key} holds for the whole sweep, so it can have only one value.")
    section |= {key: value for key, value in in_file.items() if f"sweep.{key}" not in typed}
    pinned = {override.key for override in fixed}
    varied = space.build_space(swept, section, composer.sources, pinned, is_extension)
    return [override for override in params if not override.sweep] + fixed, varied


def _last_of_each(overrides: Sequence[Override]) -> list[Override]:
    """A later value for a key replaces an earlier one. `+` may add to a list more than once."""
    last = {override.key: override for override in overrides}
    added_to = {key for key in _LISTS if key in last and last[key].sign == "+"}
    return [each for each in overrides if each is last[each.key] or each.key in added_to]


def _follows_evaluations(scheduler: Tree) -> bool:
    """Whether the scheduler needs a validation set."""
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    kind = None
    with suppress(Exception):  # Each trial has reported a wrong `_target_`.
        kind = locate(scheduler["_target_"], "scheduler._target_")
    return isinstance(kind, type) and issubclass(kind, ReduceLROnPlateau)
