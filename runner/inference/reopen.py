"""A stored run with the overrides that eval, predict or export can honour. No torch is needed."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner.common import findings
from runner.common.secrets import is_credential
from runner.common.trees import assign, is_within, lookup
from runner.common.words import override
from runner.config import Composer, Config
from runner.config.imports import import_modules
from runner.config.overrides import parse_overrides
from runner.config.schema import GROUPS, SETTINGS
from runner.config.search_path import ConfigDirs
from runner.config.value_types import as_list
from runner.display.output import Output
from runner.errors import ConfigError
from runner.experiment.provenance import environment, versions
from runner.experiment.provenance.changes import is_location
from runner.experiment.saved import SavedRun
from runner.results.find import find_folds, find_run
from runner.store.records import CodeVersion

_HOW_TO_COMPUTE = (
    *("trainer.device", "trainer.threads", "trainer.precision", "trainer.tf32"),
    *("trainer.channels_last", "loader.pack", "loader.batch_size", "loader.eval_batch_size"),
)
_EFFECTIVE = {
    "eval": (
        *("data", "evaluators", "task", "model", "seed", "loader.workers", "loader.collate"),
        *_HOW_TO_COMPUTE,
    ),
    "explain": ("data", "model", "seed", "loader.workers", "loader.collate", *_HOW_TO_COMPUTE),
    "predict": ("data", "model", "task.generate", *_HOW_TO_COMPUTE),
    "export": ("model",),
}
_TRAINING_ONLY = ("task.ema", "task.val_model", "task.evaluate_training", "data.split")
_READ_DATA = ("eval", "explain")
_UNREAD = ("hooks", "loggers", "launcher", "run", "init_from")
"""The sections that none of the commands reads."""
_UNBUILT = ("hooks", "loggers", "optimizer", "optimizers", "scheduler")
_NO_BEARING = (
    *(*_UNBUILT, "allow", "monitor", "sweep", "loader.workers", "trainer.epochs", "trainer.steps"),
    *("trainer.device", "trainer.devices", "trainer.threads", "loader.eval_batch_size"),
)
"""Settings that leave a trained model's answers as they are."""


@dataclass
class Reopened:
    run: SavedRun
    config: Config
    overridden: list[str]
    """The keys that the overrides name."""
    command: str = "eval"

    @property
    def data_options(self) -> dict[str, object]:
        """The `data.*` settings that the overrides name, or reach through ${...}."""
        data, stored = self.config.settings.data, self.run.config.settings.data
        names = [key.split(".")[1] for key in self.overridden if key.startswith("data.")]
        if not {"data", "data._target_"}.intersection(self.overridden):
            names += [name for name in data if data[name] != stored.get(name)]
        return {name: data.get(name) for name in names if name not in ("_target_", "pretrained")}


@dataclass(frozen=True)
class Request:
    """How a command opens its run."""

    command: str
    name: str | Path
    overrides: Sequence[str] = ()
    weights: str | None = None
    new_code: bool = False
    config_dir: ConfigDirs = None
    imports: Sequence[str] | None = None
    with_folds: bool = False
    """Whether a cross-validated sweep gives every trial of its best setting."""


@contextmanager
def using_runs(asked: Request, output: Output) -> Iterator[list[Reopened]]:
    """The run, or a sweep's best trial. Inside, the code is the one that was asked for."""
    with findings.allow(*allowed_by(asked.overrides), say=output.note):
        folds = find_folds(str(asked.name)) if asked.with_folds else []
        runs = [open_run(each) for each in folds or [find_run(str(asked.name), output.note)]]
        output.hide_environment(runs[0].config.environment)
        version = code_of_weights(runs[0], asked.weights)
        in_its_code = versions.answering(runs[0], version, asked.new_code, output.note)
        with in_its_code():
            for fold in () if asked.new_code else runs[1:]:
                versions.require_version(fold, code_of_weights(fold, asked.weights))
            import_modules(asked.imports)
            yield [reopen(run, asked.overrides, asked.command, asked.config_dir) for run in runs]


def open_run(path: Path) -> SavedRun:
    run = SavedRun.read(path)
    run.require_trust(unbuilt=_UNBUILT)
    return run


def allowed_by(overrides: Sequence[str]) -> list[str]:
    """The checks that `allow=[...]` names. What training allowed doesn't count here."""
    given = (each.value for each in parse_overrides(overrides) if each.key == "allow")
    return [str(name) for value in given if value for name in as_list(value)]


def code_of_weights(run: SavedRun, weights: str | None) -> CodeVersion | None:
    """The version that trained them."""
    result = run.result() if weights != "last" else None
    return versions.behind(run, result.best["step"] if result and result.best else None)


def reopen(
    run: SavedRun, overrides: Sequence[str], command: str, config_dir: ConfigDirs = None
) -> Reopened:
    overridden = [override.key for override in parse_overrides(overrides)]
    unread = (*_UNREAD, *["data"] * (command not in _READ_DATA))
    config = _without_unset_variables(run.config, unread)
    run.config = _without_unset_variables(run.config, (*unread, "data"))
    run.check_config()
    config = Composer(config_dir).revise(config, overrides) if overrides else config
    _check_drift(run, overridden, command)
    _refuse_ineffective(overridden, config, command)
    if "loader.batch_size" in overridden and "loader.eval_batch_size" not in overridden:
        config = config.changed({"loader.eval_batch_size": None})
    return Reopened(run, config, overridden, command)


def _check_drift(run: SavedRun, overridden: list[str], command: str) -> None:
    """Stop for what has changed since training, if no override has asked for it."""

    def matters(key: str) -> bool:
        if command != "eval" and is_within(key, "evaluators"):
            return False
        is_access = is_location(key) or is_credential(key)
        return not (is_access or is_within(key, *_UNREAD, *_NO_BEARING, *overridden))

    # eval reads the rows itself, and stops if they are damaged.
    run.warn_of_damage("result.json", *["splits.npz"] * (command not in _READ_DATA))
    with findings.gathering():
        if edits := {key: old for key, (old, _) in run.edits.items() if matters(key)}:
            findings.fail(
                "edited_config",
                f"{run.folder.config} was edited after training: {', '.join(edits)}. Put it back, "
                f"or give the values that you want. It was trained with: "
                + " ".join(override(key, old) for key, old in edits.items()),
            )
        sections = ("model", "task", "evaluators", "loader", "trainer")
        keys = environment.changed_keys(run.config, run.record.get("environment"), sections)
        if keys := [f"{key} ({lookup(run.config.tree, key)})" for key in filter(matters, keys)]:
            findings.fail(
                "changed_environment",
                f"The environment has changed, and gives other values than in training: "
                f"{', '.join(keys)}. Set it as it was, or give those keys as overrides.",
            )


def _refuse_ineffective(overridden: list[str], config: Config, command: str) -> None:
    def has_no_effect(key: str) -> bool:
        if key.partition(".")[0] not in (*SETTINGS, *GROUPS):
            return not config.reads(key)  # The user's own key, which others may refer to.
        if key == "allow":
            return False
        if is_within(key, "task.loss") and config.settings.task.get("val_loss") is not None:
            return True
        if key == "seed" and command == "predict" and config.settings.task.get("generate"):
            return False  # Sampling draws from it.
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
