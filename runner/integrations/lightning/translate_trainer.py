"""The arguments of Lightning's Trainer, as runner's settings with the same meaning."""

import torch

from runner.common.trees import Tree, lookup, subtree
from runner.config.translation import Translation

_FLAGS = "runner.integrations.lightning.trainer_flags"
_MOST_EPOCHS = 1000
"""Lightning's budget, where none is given."""
_RENAMED = {
    "min_epochs": "task.min_epochs",
    "min_steps": "task.min_steps",
    "accumulate_grad_batches": "trainer.accumulate",
    "gradient_clip_val": "trainer.clip_norm",
    "check_val_every_n_epoch": "hooks.evaluate.every",
    "log_every_n_steps": "hooks.log.every",
}
_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches")
_SWITCHES = ("deterministic", "detect_anomaly")
# These affect no result, or have been dealt with by the time that they are dropped.
_DROPPED = (
    *("_target_", "_partial_", "_convert_", "default_root_dir", "logger", "callbacks"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "barebones"),
    *("num_sanity_val_steps", "inference_mode", "limit_predict_batches", "model_registry"),
    *("enable_autolog_hparams", "accelerator", "max_epochs", "max_steps", "max_time", "profiler"),
    *("fast_dev_run", "val_check_interval", "sync_batchnorm", "benchmark", *_SWITCHES),
)
# The values that runner honours, and the advice for any other.
_RESTRICTED: dict[str, tuple[object, str]] = {
    "gradient_clip_algorithm": ("norm", "Clip in the module's configure_gradient_clipping."),
    "num_nodes": (1, "Set it to 1. Start the processes with torchrun or srun, which count them."),
    "plugins": ([], "runner has its own loop. Leave it out."),
    "reload_dataloaders_every_n_epochs": (0, "Give the data set a set_epoch(epoch) method."),
    "use_distributed_sampler": (True, "If the data shards itself, use loader.shard=own."),
}


def translate_trainer(config: Translation) -> None:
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
    for name, ours in _RENAMED.items():
        if config.value(f"trainer.{name}"):  # To Lightning, 0 means none.
            config.move(f"trainer.{name}", ours)
    for name in (*_DROPPED, *_RESTRICTED, *_RENAMED):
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
    if config.value("trainer.sync_batchnorm") and devices != 1:
        advice = "Batch norm sees one process's rows here. To accept that, set it to false."
        config.refuse("trainer.sync_batchnorm", advice)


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
    if interval := config.value("trainer.val_check_interval"):
        evaluate = {"_target_": f"{_FLAGS}.evaluate_within_epochs", "interval": interval}
        evaluate["epochs"] = trainer.pop("check_val_every_n_epoch", 1)
        config.put("hooks.evaluate", evaluate | {"accumulate": "${trainer.accumulate}"})
