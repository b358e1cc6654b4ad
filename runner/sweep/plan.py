"""What a command asks a sweep to do."""

import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.failures import without_secrets
from runner.common.trees import Tree, is_within
from runner.common.yaml_files import read_yaml
from runner.config import Config
from runner.config.overrides import Override, parse_overrides
from runner.config.schema import SETTINGS
from runner.errors import ConfigError, did_you_mean
from runner.sweep.composing import SweepComposer
from runner.sweep.grammar import build_space, overrides_in, parse_sweeps
from runner.sweep.space import Interval, Point, as_text, assigned, identity

LAUNCH_KEYS = ("sweep", "launcher", "run.dir")
"""These say how the sweep runs, and are no part of a trial's overrides."""
_SPACE_KEYS = ("params", "paired", "exclude")
_SPACE_FILE = re.compile(r"[^=]+\.ya?ml", re.IGNORECASE)
_LARGEST_GRID = 100_000


@dataclass(frozen=True)
class Request:
    """The command, as sweep.json keeps it."""

    overrides: list[str]
    config_dir: str | None = None
    config_name: str | None = None
    space: Tree | None = None
    """The content of the file that was named as the search space."""

    @classmethod
    def of(
        cls, words: Sequence[str], config_dir: str | None = None, config_name: str | None = None
    ) -> "Request":
        parse_overrides(words if isinstance(words, str) else [])  # Refuses one long string.
        files = [word for word in words if _SPACE_FILE.fullmatch(word)]
        if len(files) > 1:
            raise ConfigError(f"A sweep takes one search space, not {' and '.join(files)}.")
        overrides = parse_sweeps([word for word in words if word not in files])
        space = _read_space(Path(files[0]).expanduser()) if files else None
        return cls(list(map(str, overrides)), config_dir, config_name, space)


def _read_space(path: Path) -> Tree:
    content = read_yaml(path)
    content = content["sweep"] if list(content) == ["sweep"] else content
    if not isinstance(content, dict) or not content.keys() & {"params", "paired"}:
        raise ConfigError(
            f"{path} has no `params`. A search space looks like this:\n"
            "  params:\n    optimizer.lr: [0.01, 0.001]\n"
            f"To use the file as the config, write: --config-name {shlex.quote(str(path))}"
        )
    for key in content.keys() - SETTINGS["sweep"].keys():
        advice = did_you_mean(str(key), SETTINGS["sweep"])
        raise ConfigError(f"{path} has the key '{key}', which a sweep doesn't have. {advice}")
    return content


class Plan:
    def __init__(self, request: Request, now: datetime, files: Path | None = None) -> None:
        """`files` stands in for the config folders that the request names."""
        self.request = request
        self._parsed: dict[str, Override] = {}
        name = None if files else request.config_name
        self.composer = SweepComposer(files or request.config_dir, name, now)
        in_file = request.space or {}
        given = [assigned("", f"sweep.{k}", v) for k, v in in_file.items() if k not in _SPACE_KEYS]
        given = _last_of_each([*given, *parse_sweeps(request.overrides)])
        swept = [o for o in given if o.sweep and not is_within(o.key, "sweep.params")]
        fixed = [override for override in given if override not in swept]
        section = self.composer.sweep_section(fixed)
        # The file lies over the config, and under the command line.
        typed = {override.key for override in given}
        section |= {
            k: in_file[k] for k in _SPACE_KEYS[1:] if k in in_file and f"sweep.{k}" not in typed
        }
        layers = [section.get("params") or {}, in_file.get("params") or {}]
        if not all(isinstance(layer, dict) for layer in layers):
            raise ConfigError("sweep.params maps keys to values, as in optimizer.lr: [0.1, 0.01]")
        params = _last_of_each([o for layer in layers for o in overrides_in(layer)])
        params = [override for override in params if override.key not in typed]
        swept = [override for override in params if override.sweep] + swept
        self.fixed = [override for override in params if not override.sweep] + fixed
        for key in (o.key for o in swept if is_within(o.key, *LAUNCH_KEYS, "monitor")):
            raise ConfigError(f"{key} holds for the whole sweep, so it can have only one value.")
        pinned = {override.key for override in fixed}
        self.space = build_space(
            swept, section.get("paired"), section.get("exclude"), self.composer.sources, pinned
        )
        self.config = self.compose(self.space.examples()[0])
        """Of one point. What holds for the whole sweep is read from it."""
        self.options: dict[str, Any] = self.config["sweep"]
        self._check_options()

    def words(self, point: Sequence[Override | str]) -> list[str]:
        """The overrides that give `runner train` the same config."""
        kept = (o for o in self.fixed if not is_within(o.key.replace("/", "."), *LAUNCH_KEYS))
        varied = {str(word).lstrip("+").partition("=")[0] for word in point}
        return [*(str(o) for o in kept if o.key not in varied), *map(str, point)]

    def compose(self, point: Sequence[Override]) -> Config:
        try:
            return self.composer.parsed([*self.fixed, *point], self.words(point))
        except ConfigError as error:
            raise blamed(error, point) from None

    def compose_trial(self, words: list[str], folder: str) -> Config:
        return self.composer.parsed(self.parse(words), words).changed({"run.dir": folder})

    def parse(self, words: Sequence[str]) -> Point:
        """Hydra's parser takes milliseconds a word, and trials have most of theirs in common."""
        for word in words:
            if word not in self._parsed:
                self._parsed[word] = parse_overrides([word])[0]
        return tuple(self._parsed[word] for word in words)

    def hide(self, text: str) -> str:
        return without_secrets(text, self.config.environment)

    def grid(self) -> list[Point]:
        points = {identity(point): point for point in self.space.grid()}
        return list(itertools.islice(points.values(), self.options["trials"]))

    def repeats(self, point: Point) -> list[Point]:
        """What each repeat of a setting adds to it. The first seed is the config's own."""
        seeds, folds = self.options["seeds"], self.options["folds"]
        first = self.compose(point)["seed"] if seeds > 1 else 0
        by_seed = [(assigned("", "seed", first + n),) for n in range(seeds)] if seeds > 1 else [()]
        count = assigned("", "split.folds", folds)
        by_fold = (
            [(count, assigned("", "split.fold", n)) for n in range(folds)] if folds > 1 else [()]
        )
        return [(*seed, *fold) for seed in by_seed for fold in by_fold]

    @property
    def folder(self) -> str | None:
        typed = any(override.key == "run.dir" for override in self.fixed)
        return self.options["dir"] or (self.config["run.dir"] if typed else None)

    def command(self, words: Sequence[str]) -> str:
        flags = {"--config-dir": self.request.config_dir, "--config-name": self.request.config_name}
        named = [part for flag, value in flags.items() if value for part in (flag, value)]
        return shlex.join(["runner", "train", *named, *words])

    def _check_options(self) -> None:
        options, keys = self.options, self.space.keys
        for key, option in (("seed", "seeds"), ("split.fold", "folds"), ("split.folds", "folds")):
            if key in keys and options[option] > 1:
                raise ConfigError(f"sweep.{option} varies {key} already. Leave one of the two out.")
        if options["sampler"] != "grid":
            if not keys:
                raise ConfigError(
                    f"sweep.sampler={options['sampler']} has nothing to vary. Add a key, such as "
                    "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
                )
            if not (options["trials"] or options["minutes"]):
                raise ConfigError(
                    f"sweep.sampler={options['sampler']} needs a budget. "
                    "Add sweep.trials=N or sweep.minutes=M."
                )
            return
        search = "sweep.sampler=tpe sweep.trials=20"
        for each in self.space.dimensions:
            if isinstance(each, Interval) and each.step is None:
                raise ConfigError(
                    f"{each.key} is an interval from {as_text(each.low)} to {as_text(each.high)}, "
                    f"which a grid can't list. Add {search}, or use range(start,stop,step)."
                )
        if self.space.size > _LARGEST_GRID:
            raise ConfigError(f"The grid has {self.space.size:,.0f} points. Sample it: {search}")


def _last_of_each(overrides: Sequence[Override]) -> list[Override]:
    """A later value for a key replaces an earlier one. `+` may add to a list more than once."""
    last = {override.key: override for override in overrides}
    return [
        o
        for o in overrides
        if o is last[o.key] or (last[o.key].sign == "+" and o.key in ("evaluators", "loggers"))
    ]


def blamed(error: Exception, point: Sequence[Override | str]) -> ConfigError:
    """The error, with the setting in which it arose."""
    where = f"\nIn the setting: {shlex.join(map(str, point))}" if point else ""
    return ConfigError(f"{error}{where}")
