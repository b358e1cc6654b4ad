"""The config's keys by name, for checks, suggestions and shell completion."""

from typing import Annotated, Literal

from runner.common import plugins
from runner.common.trees import Tree, flatten, lookup, subtree
from runner.config.settings import Facts, ScheduleSettings, Section, Settings
from runner.config.value_types import NonNegative, Positive, any_case, union_members
from runner.errors import closest

OBJECTS = ("model", "data", "task", "optimizer", "scheduler", "launcher")
"""Groups that are one object."""
COLLECTIONS = ("evaluators", "hooks", "loggers", "callbacks")
"""Groups that map names to objects."""
GROUPS = (*OBJECTS, *COLLECTIONS, "experiment")


def _types_of(annotation: object) -> object:
    """A section as a dict of its keys' types. Any other type as it is."""
    section = union_members(annotation)[0]
    if not (isinstance(section, type) and issubclass(section, Section)):
        return annotation
    fields = section.model_fields
    return {n: _types_of(fields[n].rebuild_annotation()) for n in fields if n != "nodes"}


_ALL = _types_of(Settings)
_NODES = (*GROUPS, "optimizers")
SETTINGS = {name: lookup(_ALL, name) for name in Settings.model_fields if name not in _NODES}
BUILT_IN_HOOKS = subtree(_ALL, "hooks")
TYPES = SETTINGS | {"hooks": BUILT_IN_HOOKS}
"""The type of every key that stands under no `_target_`."""
SCHEDULE = {name: lookup(TYPES, f"hooks.log.{name}") for name in ScheduleSettings.model_fields}
NODE_TYPES: dict[str, Tree] = {
    "optimizer": {"lr": NonNegative | None},
    "optimizers": {"lr": NonNegative | None, "clip_norm": Positive | None},
    "scheduler": {"unit": Annotated[Literal["step", "epoch"], any_case()]},
    "hooks": SCHEDULE,
}
"""By group, the keys beside a `_target_` that runner reads too."""

# What other tools call a setting.
_SYNONYMS = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "max_epochs": "trainer.epochs",
    "num_epochs": "trainer.epochs",
    "max_steps": "trainer.steps",
    "accumulate_grad_batches": "trainer.accumulate",
    "gradient_clip_val": "trainer.clip_norm",
    "limit_val_batches": "hooks.evaluate.batches",
    "save_top_k": "hooks.checkpoint.best",
    "accelerator": "trainer.device",
    "gpus": "trainer.devices",
    "num_workers": "loader.workers",
    "collate_fn": "loader.collate",
    "check_val_every_n_epoch": "hooks.evaluate.every",
    "log_every_n_steps": "hooks.log.every",
    "output_dir": "run.dir",
    "ckpt_path": "init_from",
    "metrics": "evaluators",
    "dataset": "data",
    "datamodule": "data",
}


def declared_facts() -> list[str]:
    """The facts that every config has: runner's own, and those that the plug-ins list."""
    *own, last = Facts.model_fields
    return [*own, *plugins.extensions("facts"), last]


def suggest_key(key: str, more: tuple[str, ...] = (), cutoff: float = 0.8) -> str | None:
    """The key that was probably meant: misspelt, in the wrong section, or another tool's name."""
    known = [*flatten(TYPES), *SETTINGS, *GROUPS, "optimizers", *more]
    known = [name for name in known if not name.startswith("facts")]
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(known)} | _SYNONYMS
    last = key.rpartition(".")[2]
    if key not in known and last in _SYNONYMS:
        return _SYNONYMS[last]
    section = key.rpartition(".")[0]
    siblings = {n.rpartition(".")[2]: n for n in known if n.rpartition(".")[0] == section}
    if section and (sibling := closest(last, siblings, 0.7)):
        return siblings[sibling]
    if whole_key := closest(key, known, max(cutoff, 0.85 if section else 0)):
        return whole_key
    part = closest(last, by_last_part, cutoff)
    return by_last_part[part] if part else None
