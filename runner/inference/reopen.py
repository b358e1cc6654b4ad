"""A stored run with the overrides that eval, predict or export can honour. No torch is needed."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar, cast

from runner.common import findings
from runner.common.secrets import is_credential
from runner.common.trees import assign, is_within, lookup
from runner.common.words import override
from runner.config import Composer, Config
from runner.config.imports import import_modules
from runner.config.overrides import parse_overrides
from runner.config.schema import GROUPS, SETTINGS
from runner.config.sources import ConfigDirs
from runner.config.value_types import as_list
from runner.display.output import Output
from runner.errors import ConfigError
from runner.experiment.provenance import environment, versions
from runner.experiment.provenance.changes import MACHINE_KEYS, is_location
from runner.experiment.provenance.trust import granted
from runner.experiment.saved import SavedRun
from runner.results.find import find_folds, find_run

T = TypeVar("T")
_COMPUTE_SETTINGS = (
    *("trainer.device", "trainer.threads", "trainer.precision", "trainer.tf32"),
    *("trainer.channels_last", "loader.pack", "loader.batch_size", "loader.eval_batch_size"),
    "trainer.micro_batch",
)
_SCORING_SETTINGS = ("model", "seed", "loader.workers", "loader.collate", *_COMPUTE_SETTINGS)
_EFFECTIVE = {
    "eval": ("data", "evaluators", "task", *_SCORING_SETTINGS),
    "explain": ("data", *_SCORING_SETTINGS),
    "predict": ("data", "model", "task.generate", *_COMPUTE_SETTINGS),
    "export": ("model",),
}
"""The keys that an override can change, by command. A plug-in's command is like predict."""
_TRAINING_ONLY = ("task.ema", "task.val_model", "task.evaluate_training", "data.split")
_COMMANDS_READING_DATA = ("eval", "explain")
_UNREAD = ("hooks", "callbacks", "loggers", "launcher", "run", "init_from")
"""The sections that none of the commands reads."""
_UNBUILT = ("hooks", "loggers", "optimizer", "optimizers", "scheduler")
_NO_EFFECT_ON_ANSWERS = (
    *(*_UNREAD, *_UNBUILT, *MACHINE_KEYS, "allow", "monitor", "sweep"),
    *("trainer.epochs", "trainer.steps", "loader.eval_batch_size"),
)


class Shared:
    """What one run leaves for the next in the same command. Only the latest of a kind is kept."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[str, object]] = {}

    def once(self, kind: str, inputs: object, make: Callable[[], T]) -> T:
        """What `make` gives, unless it was last called for the same `inputs`."""
        if kind not in self._latest or self._latest[kind][0] != repr(inputs):
            self._latest.pop(kind, None)  # Free it first: it may be a whole data set.
            self._latest[kind] = repr(inputs), make()
        return cast(T, self._latest[kind][1])

    def forget(self) -> None:
        self._latest.clear()


@dataclass
class Reopened:
    """A stored run, with one command's overrides and choice of weights."""

    run: SavedRun
    config: Config
    """The run's config, with the overrides applied."""
    overridden: list[str]
    """The keys that the overrides name."""
    command: str
    weights: str | None
    """best or last. None takes the best, or the last if the run has no best."""
    folds: list["Reopened"] = field(default_factory=list)
    """The other trials of a cross-validated setting, if the command averages them."""
    shared: Shared = field(default_factory=Shared)

    @property
    def data_options(self) -> dict[str, object]:
        """The `data.*` settings that the overrides name, or reach through ${...}."""
        data, stored = self.config.settings.data, self.run.config.settings.data
        names = [key.split(".")[1] for key in self.overridden if key.startswith("data.")]
        if not {"data", "data._target_"}.intersection(self.overridden):
            names += [name for name in data if data[name] != stored.get(name)]
        return {name: data.get(name) for name in names if name not in ("_target_", "pretrained")}

    @property
    def evaluator_thresholds(self) -> dict[str, object]:
        """The `threshold` of each evaluator that takes one, by its key in the config."""
        return {
            f"evaluators.{name}.threshold": node["threshold"]
            for name, node in self.config.settings.evaluators.items()
            if node and "threshold" in node
        }


@contextmanager
def using_run(
    command: str,
    name: str | Path,
    overrides: Sequence[str],
    output: Output,
    weights: str | None,
    new_code: bool,
    trust: bool,
    config_dir: ConfigDirs = None,
    imports: Sequence[str] | None = None,
    shared: Shared | None = None,
) -> Iterator[Reopened]:
    """The run, or a sweep's best trial or folds. Inside, imports find the code that trained it."""
    shared = shared or Shared()
    weights = weights and str(weights)  # The command line gives an enum.
    with granted(trust), findings.allow(*allowed_by(overrides), say=output.note):
        folds = find_folds(str(name))
        run, *rest = map(open_run, folds or [find_run(str(name), output.note)])
        output.hide_environment(run.config.environment)
        version = versions.of_weights(run, weights)

        def other_code() -> Callable[[], AbstractContextManager[None]]:
            shared.forget()  # The data that was read so far came from the earlier code.
            return versions.code_context(run, version, new_code, output.note)

        code = [version and version["digest"], run.record["workdir"], run.config.edition]
        with shared.once("code", [*code, run.distrust], other_code)():
            if not new_code:
                versions.require_for_folds(rest, weights)
            import_modules(imports)
            every = (reopen(each, overrides, command, weights, config_dir) for each in (run, *rest))
            opened, *others = (replace(each, shared=shared) for each in every)
            yield replace(opened, folds=others)


def open_run(path: Path) -> SavedRun:
    run = SavedRun.read(path)
    run.require_trust(unbuilt=_UNBUILT)
    return run


def allowed_by(overrides: Sequence[str]) -> list[str]:
    """The checks that `allow=[...]` names. The run's own `allow` doesn't carry over."""
    given = (each.value for each in parse_overrides(overrides) if each.key == "allow")
    return [str(name) for value in given if value for name in as_list(value)]


def reopen(
    run: SavedRun,
    overrides: Sequence[str],
    command: str,
    weights: str | None,
    config_dir: ConfigDirs = None,
) -> Reopened:
    overridden = [override.key for override in parse_overrides(overrides)]
    unread = _UNREAD if command in _COMMANDS_READING_DATA else (*_UNREAD, "data")
    config = _without_unset_variables(run.config, unread)
    run.config = _without_unset_variables(run.config, (*unread, "data"))
    run.check_config()
    config = Composer(config_dir).revise(config, overrides) if overrides else config
    _check_drift(run, overridden, command)
    _refuse_ineffective(overridden, config, command)
    if "loader.batch_size" in overridden and "loader.eval_batch_size" not in overridden:
        config = config.changed({"loader.eval_batch_size": None})
    return Reopened(run, config, overridden, command, weights)


def _check_drift(run: SavedRun, overridden: list[str], command: str) -> None:
    """Fail if config.yaml or the environment has changed a setting that no override names."""

    def matters(key: str) -> bool:
        if command != "eval" and is_within(key, "evaluators"):
            return False
        is_only_access = is_location(key) or is_credential(key)
        return not (is_only_access or is_within(key, *_NO_EFFECT_ON_ANSWERS, *overridden))

    run.warn_of_damage("result.json")
    if command not in _COMMANDS_READING_DATA:  # eval and explain stop if this file is damaged.
        run.warn_of_damage("splits.npz")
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
    effective = _EFFECTIVE.get(command, _EFFECTIVE["predict"])

    def has_no_effect(key: str) -> bool:
        if key.partition(".")[0] not in (*SETTINGS, *GROUPS):
            return not config.reads(key)  # The user's own key, which others may refer to.
        if key == "allow":
            return False
        if is_within(key, "task.loss") and config.settings.task.get("val_loss") is not None:
            return True
        if key == "seed" and "task.generate" in effective and config.settings.task.get("generate"):
            return False  # The seed decides what is sampled.
        return is_within(key, *_TRAINING_ONLY) or not is_within(key, *effective)

    if refused := [key for key in overridden if has_no_effect(key)]:
        advice = f"It takes: {', '.join(effective)}."
        if is_within(refused[0], "split", "data.split"):
            advice = "The splits were fixed in training. Choose one of them with --split."
        elif is_within(refused[0], "task.loss") and command == "eval":
            advice = "This run is scored by task.val_loss, so change that."
        keys = ", ".join(refused)
        raise ConfigError(f"{keys} would have no effect on runner {command}. {advice}")


def _without_unset_variables(config: Config, sections: Sequence[str]) -> Config:
    """Fill in unset environment variables in `sections`, such as a logger's unneeded API key."""
    cleared = config.changed({})
    for path, text in config.expressions.items():
        names = re.findall(r"oc\.env:\s*(\w+)\s*}", text)
        if path[0] in sections and any(name not in os.environ for name in names):
            assign(cleared.tree, path, "unset")
    return cleared
