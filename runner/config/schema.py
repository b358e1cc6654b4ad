"""The config's keys by name, for checks, suggestions and shell completion."""

from collections.abc import Iterable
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
    "optimizer": {"lr": NonNegative | None, "layer_decay": Positive | None},
    "optimizers": {
        "lr": NonNegative | None,
        "layer_decay": Positive | None,
        "clip_norm": Positive | None,
    },
    "scheduler": {"unit": Annotated[Literal["step", "epoch"], any_case()]},
    "hooks": SCHEDULE,
}
"""By group, the keys beside a `_target_` that runner reads too."""

# Each key, and what other tools call it. A dotted name is the end of a key.
_OTHER_NAMES = {
    "optimizer.lr": "lr learning_rate",
    "optimizer.weight_decay": "weight_decay",
    "scheduler.warmup": "warmup_steps",
    "trainer.epochs": "max_epochs num_epochs n_epochs num_train_epochs",
    "trainer.steps": "max_steps max_iters",
    "trainer.accumulate": "accumulate_grad_batches gradient_accumulation_steps",
    "trainer.clip_norm": "gradient_clip_val max_grad_norm grad_clip",
    "trainer.device": "accelerator",
    "trainer.devices": "gpus",
    "trainer.precision": "trainer.fp16 trainer.bf16 trainer.amp",
    "hooks.checkpoint.best": "save_top_k",
    "hooks.checkpoint.every": "trainer.save_steps",
    "hooks.evaluate.every": "check_val_every_n_epoch val_check_interval trainer.eval_steps",
    "hooks.log.every": "log_every_n_steps logging_steps",
    "loader.batch_size": "trainer.per_device_train_batch_size",
    "loader.eval_batch_size": "eval.batch_size val.batch_size test.batch_size",
    "loader.workers": "num_workers",
    "loader.collate": "collate_fn",
    "run.dir": "output_dir default_root_dir",
    "run.name": "wandb.name",
    "init_from": "ckpt_path",
    "evaluators": "metrics",
    "data": "dataset datamodule",
    "model": "module",
    "scheduler": "lr_scheduler",
    "loggers": "logger",
}
_SYNONYMS = {other: key for key, others in _OTHER_NAMES.items() for other in others.split()}
_VAGUE = ("name", "dir", "mode", "steps", "test", "val", "every", "batches", "_target_")
"""In another section, a key with one of these names is likely to mean something else."""


def declared_facts() -> list[str]:
    """The facts that every config has: runner's own, and those that the plug-ins list."""
    *own, last = Facts.model_fields
    return [*own, *plugins.extensions("facts"), last]


def suggest_key(key: str, more: tuple[str, ...] = (), cutoff: float = 0.8) -> str | None:
    """The key that was probably meant: misspelt, in the wrong section, or another tool's name."""
    known = [*flatten(TYPES), *SETTINGS, *GROUPS, "optimizers", *more]
    known = [name for name in known if not name.startswith("facts")]
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(known)} | _SYNONYMS
    section, _, last = key.rpartition(".")
    for other in (".".join(key.split(".")[-2:]), last) if key not in known else ():
        if other in _SYNONYMS:
            return _SYNONYMS[other]
    siblings = {n.rpartition(".")[2]: n for n in known if n.rpartition(".")[0] == section}
    if section and (sibling := _misspelt(last, siblings, 0.7)):
        return siblings[sibling]
    if whole_key := _misspelt(key, known, max(cutoff, 0.85 if section else 0)):
        return whole_key
    cutoff = 1 if last.startswith("min_") else cutoff  # It is not a misspelt max_.
    part = None if section and last in _VAGUE else _misspelt(last, by_last_part, cutoff)
    return by_last_part[part] if part else _SYNONYMS.get(key.partition(".")[0])


def _misspelt(name: str, known: Iterable[str], cutoff: float) -> str | None:
    """The nearest name, unless a prefix makes `name` another thing, as in min_epochs."""
    match, last = closest(name, known, cutoff), name.rpartition(".")[2]
    is_qualified = match and last.endswith("_" + match.rpartition(".")[2])
    return None if is_qualified and not last.startswith(("max_", "num_", "n_", "run_")) else match
