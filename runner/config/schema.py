"""The keys that runner itself reads. What stands under a `_target_` is up to its constructor."""

from typing import Any

from runner.common.trees import flatten
from runner.config.rules import (
    anything,
    auto_or,
    flag,
    mapping,
    number,
    one_of,
    optional,
    text,
    texts,
    whole,
)
from runner.errors import closest

OBJECTS = ("model", "data", "task", "optimizer", "scheduler", "launcher")
"""Groups that are one object."""
COLLECTIONS = ("evaluators", "hooks", "loggers")
"""Groups that map names to objects."""
GROUPS = (*OBJECTS, *COLLECTIONS, "experiment")

_UNITS = ("epoch", "step", "minute", "never")
SCHEDULE = {
    "every": number(above=0),
    "unit": one_of(*_UNITS, aliases={f"{unit}s": unit for unit in _UNITS}),
    "start": optional(number(0)),
}
BUILT_IN_HOOKS: dict[str, Any] = {
    "evaluate": SCHEDULE,
    "log": SCHEDULE,
    "checkpoint": SCHEDULE | {"keep": optional(whole(1))},
    "early_stop": {
        "patience": optional(whole(0)),
        "min_delta": number(0),
        "baseline": optional(number()),
    },
    "summary": {"depth": whole(0)},
    "worst": {"rows": whole(1)},
}
_PRECISIONS = {"32": "fp32", "float32": "fp32", "32-true": "fp32", "16": "fp16"}
_PRECISIONS |= {"float16": "fp16", "16-mixed": "fp16", "bfloat16": "bf16", "bf16-mixed": "bf16"}
FACTS = ("task", "input_shape", "features", "outputs", "target_mean", "target_std", "total_steps")

SETTINGS: dict[str, Any] = {
    "seed": whole(0),
    "run": {"dir": optional(text), "name": optional(text)},
    "init_from": optional(text),
    "init_strict": flag,
    "freeze": texts,
    "split": {
        "val": number(0, below=1),
        "test": number(0, below=1),
        "seed": whole(0),
        "folds": whole(1),
        "fold": whole(0),
    },
    "loader": {
        "batch_size": whole(1),
        "eval_batch_size": optional(whole(1)),
        "shuffle": flag,
        "drop_last": flag,
        "workers": whole(0),
        "collate": anything,
    },
    "trainer": {
        "epochs": optional(whole(1)),
        "steps": optional(whole(1)),
        "accumulate": whole(1),
        "clip_norm": optional(number(above=0)),
        "device": text,
        "threads": auto_or(whole(1)),
        "precision": one_of("fp32", "bf16", "fp16", aliases=_PRECISIONS),
        "tf32": flag,
        "channels_last": auto_or(flag),
        "compile": flag,
        "devices": whole(1),
        "strategy": one_of("ddp", "fsdp"),
        "profile": flag,
    },
    "monitor": {"metric": text, "mode": one_of("auto", "min", "max")},
    "sweep": {
        "dir": optional(text),
        "sampler": one_of("grid", "random", "tpe"),
        "trials": optional(whole(1)),
        "minutes": optional(number(above=0)),
        "seed": whole(0),
        "pruner": optional(one_of("asha", "median")),
        "grace": whole(1),
        "seeds": whole(1),
        "folds": whole(1),
        "jobs": auto_or(whole(1)),
        "fail_fast": flag,
        "params": mapping,
        "paired": anything,
        "exclude": anything,
    },
    "facts": dict.fromkeys(FACTS, anything),
}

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
    "accelerator": "trainer.device",
    "gpus": "trainer.devices",
    "num_workers": "loader.workers",
    "collate_fn": "loader.collate",
    "check_val_every_n_epoch": "hooks.evaluate.every",
    "log_every_n_steps": "hooks.log.every",
    "output_dir": "run.dir",
    "ckpt_path": "init_from",
    "callbacks": "hooks",
    "metrics": "evaluators",
    "dataset": "data",
    "datamodule": "data",
}


def suggest_key(key: str, more: tuple[str, ...] = (), cutoff: float = 0.8) -> str | None:
    """The key that was probably meant: misspelt, in the wrong section, or another tool's name."""
    known = [*flatten(SETTINGS), *flatten({"hooks": BUILT_IN_HOOKS}), *SETTINGS, *GROUPS, *more]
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
