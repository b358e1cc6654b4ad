"""A Lightning project's config in runner's terms: its loggers, and the keys that its script reads.

The names are those of lightning-hydra-template, from which many projects are made.
"""

import os
from pathlib import Path

from runner.common import plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import Tree, assign, escaped, lookup, subtree
from runner.config.translation import Translation
from runner.errors import warn
from runner.integrations.lightning.stock import checkpoint_settings
from runner.integrations.lightning.translate_trainer import translate_trainer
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
        translate_trainer(config)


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
        config.refuse(
            key, f"Choose one of {', '.join(_LOGGERS)}, or write a tracker for `loggers`."
        )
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
