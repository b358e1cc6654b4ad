"""A stored run with the overrides that eval, predict or export can honour. No torch is needed."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.common import findings
from runner.common.patterns import is_pattern
from runner.common.trees import assign, is_within
from runner.config import Composer, Config
from runner.config.overrides import parse_overrides
from runner.config.schema import GROUPS, SETTINGS
from runner.config.search_path import ConfigDirs
from runner.display.output import Output
from runner.errors import ConfigError, DataError, UserError, warn
from runner.experiment import environment, versions
from runner.experiment.pretrained import pretrained_folder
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


@contextmanager
def using_run(
    name: str | Path, output: Output, weights: str | None, stored_code: bool
) -> Iterator[SavedRun]:
    """The run, or a sweep's best trial. Inside, the code is the one that was asked for."""
    run = SavedRun.open(find_run(str(name), output.note))
    output.hide_environment(run.config.environment)
    version = code_of_weights(run, weights)
    with (
        versions.using_stored(run, version if stored_code else None),
        findings.allow(say=output.note),
    ):
        if change := versions.describe_change(run, version):
            advice = "" if stored_code else " For the code that trained it, add --stored-code."
            warn(f"{change} The changed code is used.{advice}")
        yield run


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
    if "allow" in overridden:
        findings.allow_too(config.settings.allow)
    _warn_of_drift(run, overridden, command)
    _refuse_ineffective(overridden, config, command)
    if "loader.batch_size" in overridden and "loader.eval_batch_size" not in overridden:
        config = config.changed({"loader.eval_batch_size": None})
    return Reopened(run, config, overridden, command)


@contextmanager
def using_folds(
    name: str | Path, output: Output, weights: str | None, stored_code: bool
) -> Iterator[list[SavedRun]]:
    """As `using_run`, but a cross-validated sweep gives every trial of its best setting."""
    folds = find_folds(str(name))
    with using_run(folds[0] if folds else name, output, weights, stored_code) as run:
        yield [run, *map(SavedRun.open, folds[1:])]


def _warn_of_drift(run: SavedRun, overridden: list[str], command: str) -> None:
    """What has changed since training, and that no override has asked for."""
    # eval reads the rows itself, and stops if they are damaged.
    run.warn_of_damage("result.json", *["splits.npz"] * (command not in _READ_DATA))
    if edits := [key for key in run.edits if not is_within(key, *_UNREAD, *overridden)]:
        warn(f"{run.folder.config} was edited after training: {', '.join(edits)}.")
    sections = ("model", "task", "evaluators") if command == "eval" else ("model", "task")
    keys = environment.changed_keys(run.config, run.record.get("environment"), sections)
    if keys := [k for k in keys if not (is_within(k, *overridden) or environment.is_credential(k))]:
        warn(f"The environment gives other values than in training: {', '.join(keys)}.")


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
    own += folder.path.glob("code*/**/*.py")
    kept |= dict.fromkeys(own, "a file of the run")
    kept |= {} if source is None else {source: "the input"}
    named = [Path(v).expanduser() for k, v in data.items() if k.endswith("path") and type(v) is str]
    for table in [*named, *filter(None, [source])]:
        if table.is_dir() or is_pattern(table):
            kept |= dict.fromkeys(_parts_of(table, run), f"a part of {table}")
    for other, what in reversed(kept.items()):
        if other.exists() and other.samefile(path):
            raise UserError(f"{path} is {what}, and would be lost. Give -o another file.")
    return path


def _parts_of(path: Path, run: SavedRun) -> list[Path]:
    if not str(run.config.settings.data["_target_"]).endswith("load_table"):
        return []
    from runner.data.table.sources.files import table_files

    with suppress(DataError):
        return table_files(path)
    return []
