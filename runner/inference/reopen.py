"""A stored run with the overrides that eval, predict or export can honour. No torch is needed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.common.trees import assign, is_within
from runner.config import Composer, Config
from runner.config.overrides import parse_overrides
from runner.config.schema import GROUPS, SETTINGS
from runner.config.search_path import ConfigDirs
from runner.errors import ConfigError, UserError
from runner.experiment.pretrained import pretrained_folder
from runner.experiment.saved import SavedRun

_HOW_TO_COMPUTE = (
    *("trainer.device", "trainer.threads", "trainer.precision", "trainer.tf32"),
    *("trainer.channels_last", "loader.batch_size", "loader.eval_batch_size"),
)
_EFFECTIVE = {
    "eval": (
        *("data", "evaluators", "task", "model", "seed", "loader.workers", "loader.collate"),
        *_HOW_TO_COMPUTE,
    ),
    "predict": ("data", "model", *_HOW_TO_COMPUTE),
    "export": ("model",),
}
_TRAINING_ONLY = ("task.ema", "task.val_model", "task.evaluate_training", "data.split")
_UNREAD = ("hooks", "loggers", "launcher", "run", "init_from")
"""The sections that none of the three commands reads."""


@dataclass
class Reopened:
    run: SavedRun
    config: Config
    overridden: list[str]
    """The keys that the overrides name."""

    @property
    def data_options(self) -> dict[str, object]:
        """The `data.*` settings that the overrides name, or reach through ${...}."""
        data, stored = self.config.settings.data, self.run.config.settings.data
        names = [key.split(".")[1] for key in self.overridden if key.startswith("data.")]
        if not {"data", "data._target_"}.intersection(self.overridden):
            names += [name for name in data if data[name] != stored.get(name)]
        return {name: data.get(name) for name in names if name not in ("_target_", "pretrained")}


def reopen(
    name: str | Path, overrides: Sequence[str], command: str, config_dir: ConfigDirs = None
) -> Reopened:
    run = SavedRun.open(name)
    overridden = [override.key for override in parse_overrides(overrides)]
    unread = (*_UNREAD, *["data"] * (command != "eval"))
    config = _without_unset_variables(run.config, unread)
    config = Composer(config_dir).revise(config, overrides) if overrides else config
    run.config = _without_unset_variables(run.config, (*unread, "data"))
    _refuse_ineffective(overridden, config, command)
    if "loader.batch_size" in overridden and "loader.eval_batch_size" not in overridden:
        config = config.changed({"loader.eval_batch_size": None})
    return Reopened(run, config, overridden)


def _refuse_ineffective(overridden: list[str], config: Config, command: str) -> None:
    def has_no_effect(key: str) -> bool:
        if key.partition(".")[0] not in (*SETTINGS, *GROUPS):
            return not config.reads(key)  # The user's own key, which others may refer to.
        if is_within(key, "task.loss") and config.settings.task.get("val_loss") is not None:
            return True
        return is_within(key, *_TRAINING_ONLY) or not is_within(key, *_EFFECTIVE[command])

    if refused := [key for key in overridden if has_no_effect(key)]:
        advice = f"It takes: {', '.join(_EFFECTIVE[command])}."
        if is_within(refused[0], "split", "data.split"):
            advice = "The splits were fixed in training. Choose one of them with --split."
        elif is_within(refused[0], "task.loss") and command == "eval":
            advice = "This run is scored by task.val_loss, so change that."
        raise ConfigError(
            f"{', '.join(refused)} would have no effect on runner {command}. {advice}"
        )


def _without_unset_variables(config: Config, sections: Sequence[str]) -> Config:
    """A logger's key, or the place of the training data, need not be in the environment."""
    cleared = config.changed({})
    for path, text in config.expressions.items():
        names = re.findall(r"oc\.env:\s*(\w+)\s*}", text)
        if path[0] in sections and any(name not in os.environ for name in names):
            assign(cleared.tree, path, "unset")
    return cleared


def checked_output(output: str | Path, run: SavedRun, source: Path | None = None) -> Path:
    """A place to write to that holds neither the input, the run's data nor the run's own files."""
    path = Path(output).expanduser()
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'no file'}. Give -o a file.")
    if not path.exists():
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise UserError(f"{parent} is no folder that can be written to. Give -o another file.")
        return path
    data = run.reachable(run.config).settings.data
    given = (value for value in data.values() if type(value) is str)
    kept = {Path(value).expanduser(): "the run's data" for value in given if len(value) < 255}
    folder = run.folder
    own = [file for file in vars(folder).values() if isinstance(file, Path)]
    for inner in (folder.weights("last").parent, folder.checkpoints, pretrained_folder(folder)):
        own += inner.glob("*")
    kept |= dict.fromkeys(own, "a file of the run")
    kept |= {} if source is None else {source: "the input"}
    for other, what in reversed(kept.items()):
        if other.exists() and other.samefile(path):
            raise UserError(f"{path} is {what}, and would be lost. Give -o another file.")
    return path
