"""Reporting all of a conf/'s problems at once, as when it was written for another program."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from runner.common.trees import ABSENT, Tree, assign, copy_tree, lookup, subtree
from runner.config import schema
from runner.config.resolved import Config
from runner.config.validate import SettingError, file_of
from runner.errors import ConfigError

_MOST_PROBLEMS = 100
_EQUIVALENTS = {
    "trainer._target_": "runner has its own loop. Leave it out.",
    "trainer.default_root_dir": "Use run.dir.",
    "trainer.min_epochs": "Use hooks.early_stop.patience, or leave it out.",
    "trainer.deterministic": "Runs on a CPU repeat as it is. For a GPU, call "
    "torch.use_deterministic_algorithms(True) in your model's file.",
    "trainer.val_check_interval": "Use hooks.evaluate.every, with hooks.evaluate.unit=step.",
    "trainer.limit_train_batches": "Use trainer.steps or trainer.overfit_batches.",
    "trainer.fast_dev_run": "Use --dry-run.",
    "trainer.num_nodes": "Start the processes with torchrun or srun.",
    "trainer.profiler": "Use trainer.profile=true.",
    "trainer.num_sanity_val_steps": "A validation batch is always tried first. Leave it out.",
    "train": "`runner train` trains, and `runner eval` only scores. Leave it out.",
    "test": "A test split is always scored at the end. Leave it out.",
    "ckpt_path": "Use `runner resume RUN`, or init_from to start from a checkpoint's weights.",
    "logger": "Use loggers=[csv,tensorboard,mlflow,wandb].",
    "callbacks": "Use `hooks`.",
}
_CLASS_ADVICE = {
    "ModelCheckpoint": "Use hooks.checkpoint, with monitor.metric and monitor.mode.",
    "EarlyStopping": "Use hooks.early_stop.patience.",
    "ModelSummary": "Use hooks.summary.depth.",
    "ProgressBar": "Progress is always shown. Leave it out.",
    "LearningRateMonitor": "Rates are always logged. Leave it out.",
    "CSVLogger": "Use loggers=csv.",
    "TensorBoardLogger": "Use loggers=tensorboard.",
    "MLFlowLogger": "Use loggers=mlflow.",
    "WandbLogger": "Use loggers=wandb.",
}


@dataclass(frozen=True)
class Problem:
    key: str
    text: str
    file: str | None


def survey(config: Config, check: Callable[[Config], object], defaults: Tree) -> list[Problem]:
    """Collect every problem by checking the config repeatedly, removing each refused key."""
    tree, problems = copy_tree(config.tree), list[Problem]()
    removed: list[str] = []
    while len(removed) < _MOST_PROBLEMS:
        try:
            with warnings.catch_warnings(action="ignore"):
                check(replace(config, tree=copy_tree(tree)))
            break
        except SettingError as error:
            key, text = error.key, error.problem
        except ConfigError:
            break
        if removed.count(key) > 1:
            break
        # A key of the user's own looks unused once the values that read it have been taken out.
        is_own = key in tree and key not in (*schema.SETTINGS, *schema.GROUPS) and config.reads(key)
        if not (key in removed or is_own or config.follows(key, removed)):
            problems += _described(key, text, config)
        removed.append(key)
        _remove_problem(tree, key, defaults)
    return problems


def _remove_problem(tree: Tree, key: str, defaults: Tree) -> None:
    path = tuple(key.split("."))
    if (default := lookup(defaults, path)) is not ABSENT:
        assign(tree, path, default)
    elif key in schema.OBJECTS:
        assign(tree, path, subtree(tree, path) | {"_target_": "unknown"})
    elif key in tree:
        del tree[key]
    elif isinstance(parent := lookup(tree, path[:-1]), dict):
        parent.pop(path[-1], None)
    elif isinstance(parent, list):
        parent[int(path[-1])] = None


def _described(key: str, text: str, config: Config) -> Iterator[Problem]:
    file = file_of(key, config.origins)
    if key in ("callbacks", "logger") and (nodes := subtree(config.tree, key)):
        for name in nodes:
            target = str(lookup(nodes, (name, "_target_"), name)).casefold().replace("_", "")
            known = (to for kind, to in _CLASS_ADVICE.items() if target.endswith(kind.casefold()))
            inner = f"{key}.{name}"
            advice = next(known, _EQUIVALENTS[key])
            yield Problem(inner, f"{inner}: {advice}", file_of(inner, config.origins))
    elif key in _EQUIVALENTS:
        yield Problem(key, f"{key}: {_EQUIVALENTS[key]}", file)
    elif meant := re.fullmatch(r"There is no key '(.*)'\. Did you mean '(.*)'\?", text):
        yield Problem(key, f"{meant[1]}: Use {meant[2]}.", file)
    elif text.startswith(f"There is no key '{key}'. {key.rpartition('.')[0]} has:"):
        yield Problem(key, f"{key}: There is no such key. Leave it out.", file)
    else:
        yield Problem(key, text.replace("\n", " "), file)


def report(problems: list[Problem], config: Config, command: str) -> ConfigError:
    """One error that lists the problems by file. `command` reads the same config folders."""
    by_file: dict[str, list[str]] = {}
    for problem in dict.fromkeys(problems):
        by_file.setdefault(problem.file or "Elsewhere", []).append(problem.text)
    lines = [f"The config has {sum(map(len, by_file.values()))} problems."]
    for file, texts in by_file.items():
        lines += [f"{file}:", *(f"  {text}" for text in texts)]
    if "lightning" in str(lookup(config.tree, "trainer._target_")):
        lines += _advice_for_lightning_project(config, command)
    return ConfigError("\n".join(lines))


def _advice_for_lightning_project(config: Config, command: str) -> list[str]:
    sections = [group for group in ("model", "data") if config.choices.get(group)]
    if not all(file_of(f"{group}._target_", config.origins) for group in ("model", "data")):
        return [
            "A LightningModule and its DataModule run as they are, with: task=lightning "
            "model._target_=my.Module data._target_=my.DataModule"
        ]
    chosen = {group: config.choices[group] for group in sections} | {"task": "lightning"}
    values = []
    for key in (key for key in config.tree if key not in (*schema.SETTINGS, *schema.GROUPS)):
        paths = (path for path in config.expressions if path[0] in ("model", "data"))
        if not any(config.follows(".".join(map(str, path)), [key]) for path in paths):
            continue
        if isinstance(option := config.choices.get(key), str):
            chosen[key] = option
        else:
            values.append(f"{key}: ...  # As it is now.")
    if isinstance(epochs := lookup(config.tree, "trainer.max_epochs"), int) and epochs > 0:
        values.append(f"trainer: {{epochs: {epochs}}}")
    entries = ", ".join(f"{group}: {option}" for group, option in chosen.items())
    return [
        "This is a Lightning project, whose model and data configs run as they are. Rather than "
        "change the files above, put a runner.yaml beside the main one:",
        *(f"  {line}" for line in (f"defaults: [{entries}]", *values)),
        f"and run: {command} --config-name runner",
    ]
