"""A Lightning project's config in runner's terms: its Trainer, loggers and script's keys.

The names are those of lightning-hydra-template, from which many projects are made.
"""

import os
from pathlib import Path

import torch

from runner.common import plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import Tree, assign, escaped, lookup, subtree
from runner.config.translation import Translation
from runner.errors import warn
from runner.integrations.lightning.stock import checkpoint_settings
from runner.store.run_folder import RunFolder

_PACKAGES = ("lightning.", "pytorch_lightning.")
_RENAMED = {"datamodule": "data", "module": "model", "optimized_metric": "monitor.metric"}
_RENAMED |= {"name": "run.name", "run_name": "run.name", "tags": "run.tags"}
_LOGGERS = {"CSVLogger": "csv", "TensorBoardLogger": "tensorboard", "WandbLogger": "wandb"}
_LOGGERS |= {"MLFlowLogger": "mlflow"}
"""Each logger's option of `loggers`. Arguments that have the same name there are kept."""
_CHECKPOINT = ("monitor", "mode", "save_top_k", "every_n_train_steps", "every_n_epochs")
# These say where a logger's files go, and the run's folder takes their place.
_PLACES = ("_target_", "save_dir", "dir", "name", "version", "sub_dir", "default_hp_metric")

_FLAGS = "runner.integrations.lightning.trainer_flags"
_MOST_EPOCHS = 1000
"""Lightning's budget, where none is given."""
_TRAINER_KEYS = {
    "min_epochs": "task.min_epochs",
    "min_steps": "task.min_steps",
    "accumulate_grad_batches": "trainer.accumulate",
    "gradient_clip_val": "trainer.clip_norm",
    "check_val_every_n_epoch": "hooks.evaluate.every",
    "log_every_n_steps": "hooks.log.every",
}
_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches")
_SWITCHES = ("deterministic", "detect_anomaly", "sync_batchnorm")
# These affect no result, or have been dealt with by the time that they are dropped.
_DROPPED = (
    *("_target_", "_partial_", "_convert_", "default_root_dir", "logger", "callbacks"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "barebones"),
    *("num_sanity_val_steps", "inference_mode", "limit_predict_batches", "model_registry"),
    *("enable_autolog_hparams", "accelerator", "max_epochs", "max_steps", "max_time", "profiler"),
    *("fast_dev_run", "val_check_interval", "benchmark", *_SWITCHES),
)
# The values that runner honours, and the advice for any other.
_RESTRICTED: dict[str, tuple[object, str]] = {
    "gradient_clip_algorithm": ("norm", "Clip in the module's configure_gradient_clipping."),
    "num_nodes": (1, "Set it to 1. Start the processes with torchrun or srun, which count them."),
    "plugins": ([], "runner has its own loop. Leave it out."),
    "reload_dataloaders_every_n_epochs": (0, "Give the data set a set_epoch(epoch) method."),
    "use_distributed_sampler": (True, "If the data shards itself, use loader.shard=own."),
}


def translate(config: Translation) -> None:
    """The entry of `[config_translators]`."""
    has_trainer = _class_of(config.tree["trainer"]) == "Trainer"
    if has_trainer:
        _find_project_root(config)
        _translate_script_keys(config)
    for key in ("logger", "loggers", "trainer.logger"):
        for name, node in _nodes(config, key).items():
            if _class_of(node) or (has_trainer and key != "loggers"):
                _translate_logger(config, name)
    if has_trainer or config.tree.get("logger") == {}:
        config.drop("logger")
    if has_trainer:
        _gather_callbacks(config)
        _translate_trainer(config)


def _class_of(node: object) -> str | None:
    """The class that a section builds, if it is one of Lightning's."""
    target = str(lookup(node, "_target_"))
    return target.rpartition(".")[2] if target.startswith(_PACKAGES) else None


def _nodes(config: Translation, key: str) -> dict[str, Tree]:
    """The sections with a `_target_` at `key`, by key: there may be one, a list or a mapping."""
    if isinstance(found := lookup(config.tree, key), list):
        assign(config.tree, tuple(key.split(".")), {str(n): v for n, v in enumerate(found)})
    section = subtree(config.tree, key)
    keys = [key] if "_target_" in section else [f"{key}.{name}" for name in section]
    return {each: node for each in keys if "_target_" in (node := subtree(config.tree, each))}


def _find_project_root(config: Translation) -> None:
    """The template's script sets PROJECT_ROOT to the folder that has a `.project-root` file."""
    if "PROJECT_ROOT" not in os.environ:
        here = Path.cwd()
        root = next((p for p in (here, *here.parents) if (p / ".project-root").exists()), here)
        config.substitute(r"\$\{oc\.env:\s*PROJECT_ROOT\s*\}", escaped(str(root)))


def _translate_script_keys(config: Translation) -> None:
    for theirs, ours in _RENAMED.items():
        config.move(theirs, ours)
    config.tree["seed"] = config.tree["seed"] or 0
    if not config.value("train", True):
        config.refuse("train", "To score without training, use `runner eval RUN`.")
    if not config.value("test", True):
        config.put("trainer.limit_test_batches", 0)
    if checkpoint := config.value("ckpt_path"):
        _continue_from(config, Path(str(checkpoint)))
    for key in ("train", "test", "ckpt_path", "task_name", "extras"):
        config.drop(key)


def _continue_from(config: Translation, path: Path) -> None:
    """`ckpt_path` may name a run, which goes on from its last checkpoint."""
    is_last = path.parts[-2:] == ("checkpoints", "last.ckpt")
    if RunFolder(folder := path.parents[1] if is_last else path).is_run:
        subtree(config.tree, "run")["dir"] = escaped(str(folder))
    else:
        advice = f"For its weights alone, with a new optimizer at epoch 0, use init_from={path}."
        config.refuse("ckpt_path", f"Only a run's folder can be continued. {advice}")


def _gather_callbacks(config: Translation) -> None:
    """Leave all callbacks under `callbacks`. As in the template, each needs a `_target_`."""
    nodes = _nodes(config, "callbacks")
    named = {key.removeprefix("callbacks."): node for key, node in nodes.items()}
    if isinstance(lookup(config.tree, "trainer.callbacks"), str):
        config.refuse("trainer.callbacks", "Leave it out, and put them under `callbacks`.")
    nodes = _nodes(config, "trainer.callbacks")
    named |= {key.replace(".", "_"): node for key, node in nodes.items()}
    config.tree["callbacks"] = named
    for name in reversed(named):  # The first one's monitor counts, so it is put last.
        if _class_of(named[name]) == "ModelCheckpoint":
            given = {each: config.value(f"callbacks.{name}.{each}") for each in _CHECKPOINT}
            settings = checkpoint_settings({k: v for k, v in given.items() if v is not None})
            for key, value in settings.items():
                if not config.is_set(key.rpartition(".")[0]):  # A metric's mode goes with it.
                    config.put(key, value)


def _translate_logger(config: Translation, key: str) -> None:
    node = subtree(config.tree, key)
    if not (name := _LOGGERS.get(_class_of(node) or "")):
        config.refuse(key, f"Use {', '.join(_LOGGERS)}, or your own tracker in `loggers`.")
        return
    files = (folder / "loggers" / f"{name}.yaml" for folder in plugins.conf_folders())
    ours = subtree(read_yaml(next(filter(Path.exists, files))), name)
    given = {each: node[each] for each in node if node[each] and each not in _PLACES}
    if given.pop("offline", False) and config.value(f"{key}.offline"):
        given["mode"] = "offline"
    if "experiment_name" in given:
        given["experiment"] = given.pop("experiment_name")
    if name == "tensorboard" and (*key.split("."), "save_dir") not in config.config.in_folder:
        ours["dir"] = node.get("save_dir")
    if title := given.pop("run_name", node.get("name") if name == "wandb" else None):
        config.put("run.name", title)
    if unused := ", ".join(each for each in given if each not in ours):
        warn(f"runner's {name} logger does without these settings of {key}: {unused}.")
    config.drop(key)
    loggers = config.tree["loggers"] = subtree(config.tree, "loggers")
    loggers[name] = {each: given.get(each, ours[each]) for each in ours} | subtree(loggers, name)


def _translate_trainer(config: Translation) -> None:
    for name, (usual, advice) in _RESTRICTED.items():
        if config.value(f"trainer.{name}", usual) != usual:
            config.refuse(f"trainer.{name}", advice)
    flags = {name: config.value(f"trainer.{name}") for name in _SWITCHES}
    flags = {name: value for name, value in flags.items() if value} | _budget(config)
    if flags:
        config.put("hooks.lightning", {"_target_": f"{_FLAGS}.TrainerFlags", **flags})
    if duration := config.value("trainer.max_time"):
        is_old = "pytorch_lightning" in str(lookup(config.tree, "trainer._target_"))
        timer = f"{'pytorch_lightning' if is_old else 'lightning.pytorch'}.callbacks.Timer"
        config.put("callbacks.max_time", {"_target_": timer, "duration": duration})
    _devices(config)
    _batches(config)
    config.put("trainer.profile", bool(config.value("trainer.profiler")))
    for name, ours in _TRAINER_KEYS.items():
        if config.value(f"trainer.{name}"):  # To Lightning, 0 means none.
            config.move(f"trainer.{name}", ours)
    for name in (*_DROPPED, *_RESTRICTED, *_TRAINER_KEYS):
        config.drop(f"trainer.{name}")


def _budget(config: Translation) -> Tree:
    """Set the budget. Returns the limit on steps, which Lightning counts in its own way."""
    if batches := config.value("trainer.fast_dev_run"):
        trainer = subtree(config.tree, "trainer")
        trainer |= dict.fromkeys(_LIMITS, 1 if batches is True else batches)
        trainer |= {"max_epochs": 1, "check_val_every_n_epoch": 1, "val_check_interval": None}
    if config.is_set("trainer.epochs") or config.is_set("trainer.steps"):
        return {}
    epochs, steps = config.value("trainer.max_epochs"), config.value("trainer.max_steps", -1)
    if epochs not in (None, -1):
        config.move("trainer.max_epochs", "trainer.epochs")
        return {} if steps == -1 else {"max_steps": lookup(config.tree, "trainer.max_steps")}
    if steps != -1:
        config.put("trainer.epochs", None)
        config.move("trainer.max_steps", "trainer.steps")
        return {"max_steps": "${trainer.steps}"}
    if epochs == -1:
        config.refuse("trainer.max_epochs", "A run needs an end. Give a large number.")
    config.put("trainer.epochs", _MOST_EPOCHS)
    return {}


def _devices(config: Translation) -> None:
    trainer, device = subtree(config.tree, "trainer"), config.value("trainer.accelerator", "auto")
    if device == "gpu":
        device = "mps" if torch.backends.mps.is_available() else "cuda"
    devices = config.value("trainer.devices") if config.is_set("trainer.devices") else None
    if devices in (None, "auto", -1):
        gpus = torch.cuda.device_count() if device in ("auto", "cuda") else 0
        devices = trainer["devices"] = gpus or 1
    elif devices and isinstance(devices, list) and isinstance(first := devices[0], int):
        if devices != list(range(first, first + len(devices))):
            config.refuse("trainer.devices", "Choose with CUDA_VISIBLE_DEVICES, and give a count.")
        device = f"cuda:{first}" if first else device
        devices = trainer["devices"] = len(devices)
    config.put("trainer.device", device)
    config.put("trainer.batch_per_process", True)
    strategy = lookup(trainer, "strategy._target_", config.value("trainer.strategy", "auto"))
    if strategy != "auto" and "ddp" not in str(strategy).lower():
        config.refuse("trainer.strategy", "A LightningModule trains with ddp only.")
    trainer |= {"strategy": "ddp", "precision": trainer["precision"] or "fp32"}


def _batches(config: Translation) -> None:
    """To Lightning, 1.0 is all of an epoch's batches, and 1 is one batch."""
    trainer = subtree(config.tree, "trainer")
    for key in (*_LIMITS, "val_check_interval"):
        if repr(config.value(f"trainer.{key}")) == "1.0":
            trainer[key] = None
    if not (overfit := config.value("trainer.overfit_batches")):
        trainer["overfit_batches"] = None
    elif isinstance(overfit, float):
        config.refuse("trainer.overfit_batches", "Give a number of batches, not a share.")
    if not isinstance(interval := config.value("trainer.val_check_interval", 0), int | float):
        config.refuse("trainer.val_check_interval", "For a time, use hooks.evaluate.unit=minute.")
    elif interval:
        evaluate: Tree = {"_target_": f"{_FLAGS}.evaluate_within_epochs", "interval": interval}
        evaluate["epochs"] = trainer.pop("check_val_every_n_epoch", 1)
        config.put("hooks.evaluate", evaluate | {"accumulate": "${trainer.accumulate}"})
