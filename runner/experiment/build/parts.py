"""Everything that a config describes, built in the order in which each part needs the others."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from runner.common.devices import choose_device, choose_threads
from runner.common.processes import reuse_freed_memory
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder, make_importable
from runner.config.schema import COLLECTIONS, FACTS, SCHEDULE
from runner.distributed.ranks import Ranks
from runner.engine.counter import Counter
from runner.engine.hook import Hook
from runner.engine.monitor import Monitor
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, RunnerWarning
from runner.experiment.build import model as models
from runner.experiment.build.data import SplitRows, find_facts, make_loaders, read_data
from runner.experiment.build.optimizers import build_optimizer, build_scheduler
from runner.hooks.summary import Summary
from runner.loading.base import MicroBatch


def check_arguments(config: Config, sections: tuple[str, ...]) -> None:
    """Catch a misspelt class or argument before any slow work."""
    builder = Builder(config)
    read_by_runner = {"optimizer": ["groups"], "scheduler": ["unit"], "hooks": list(SCHEDULE)}
    for section in sections:
        nodes = config[section] if section in COLLECTIONS else {"": config[section]}
        for name, node in nodes.items():
            builder.check(f"{section}.{name}".rstrip("."), node, read_by_runner.get(section, ()))


def build_evaluators(config: Config) -> dict[str, Any]:
    nodes = {name: node for name, node in config["evaluators"].items() if node is not None}
    return Builder(config).build("evaluators", nodes)


class Setup:
    """The data, task and model. With `rows`, it repeats a stored run, with that run's facts."""

    def __init__(
        self, config: Config, ranks: Ranks | None = None, rows: SplitRows | None = None
    ) -> None:
        make_importable()
        self.ranks = ranks or Ranks()
        check_arguments(config, ("model", "data", "task", "optimizer", "scheduler", *COLLECTIONS))
        self.device = choose_device(config["trainer.device"], self.ranks.local_rank)
        if config["trainer.threads"] != "auto":
            torch.set_num_threads(config["trainer.threads"])
        if rows is None:
            task_class = Builder(config).target("task", config["task"])
            kind = getattr(task_class, "kind", "other")
            config = config.with_facts(**dict.fromkeys(FACTS) | {"task": kind})
        with self.ranks.main_goes_first():
            self.splits, self.rows = read_data(config, rows)
        self.loaders = make_loaders(self.splits, config, self.device, self.ranks)
        steps_per_epoch = self.loaders["train"].steps_per_epoch(config["trainer.accumulate"])
        self.budget = {name: config[f"trainer.{name}"] for name in ("epochs", "steps")}
        counter = Counter(steps_per_epoch, **self.budget)
        facts = {"total_steps": counter.total_steps}
        if rows is None:
            facts |= find_facts(self.splits, self.sample[0], config, _needs_outputs(config))
        self.config = config.with_facts(**facts)
        self.task = models.build_task(self.config)
        self.task.counter = counter
        self.model: nn.Module = models.build_model(self.config).to(self.device)
        if models.is_lazy(self.model):
            self.task.prepare(self.model, self.device)
            models.initialise_lazy(self.model, self.task, self.sample[0], config["seed"])
        self.frozen = models.freeze(self.model, config["freeze"])

    @cached_property
    def sample(self) -> MicroBatch:
        return self.loaders["train"].sample()

    def load_initial_weights(self) -> None:
        if self.config["init_from"] is None:
            return
        path = models.initial_weights(self.config["init_from"])
        advice = "Choose the same model, or take what fits with init_strict=false."
        if misfits := models.load_weights(self.model, path, self.config["init_strict"], advice):
            message = f"init_from left out {len(misfits)} tensors: {'; '.join(misfits[:4])}."
            warnings.warn(message, RunnerWarning, stacklevel=1)

    def tune(self, earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Settle the `auto` values. They affect the last bits, so a resume repeats `earlier`."""
        settings, earlier = self.config["trainer"], earlier or {}
        threads = settings["threads"]
        if threads == "auto":
            rows = -(-self.config["loader.batch_size"] // self.ranks.size)
            threads = (
                earlier.get("threads") if earlier.get("processes") == self.ranks.size else None
            )
            features = self.config["facts.features"] or 1
            threads = threads or choose_threads(self.model, rows, features, self.ranks.local_size)
            threads = -int(self.ranks.largest(-threads)[0])  # The run records one number.
        torch.set_num_threads(threads)
        reuse_freed_memory()
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if settings["tf32"] else "highest")
        wanted = settings["channels_last"]
        if wanted == "auto":
            wanted = earlier.get("channels_last", "auto")
        channels_last = bool(wanted) and not self.ranks.sharded
        if channels_last:
            probe = self.sample[0] if wanted == "auto" else None
            channels_last = models.use_channels_last(self.model, probe)
        return {
            "device": str(self.device),
            "threads": threads,
            "processes": self.ranks.size,
            "channels_last": channels_last,
        }

    def trainer(self, hooks: Mapping[str, Hook | None]) -> Trainer:
        config = self.config
        if self.ranks.sharded:
            self._shard(hooks)
        optimizer = build_optimizer(config, self.model)
        scheduler, unit = build_scheduler(config, optimizer)
        plain = ("accumulate", "clip_norm", "precision", "compile")
        trainer = Trainer(
            self.model,
            task=self.task,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_unit=unit,
            evaluators=build_evaluators(config),
            hooks=hooks,
            monitor=Monitor(**config["monitor"]),
            seed=config["seed"],
            device=self.device,
            frozen=self.frozen,
            ranks=self.ranks,
            **{name: config["trainer"][name] for name in plain},
        )
        trainer.classes = self.splits.classes
        self._require_evaluations(trainer)
        mode = trainer.monitor.mode
        if trainer.updater.scheduler_unit == "evaluation" and (
            config["scheduler.mode"] not in (None, mode)
        ):
            raise ConfigError(
                f"scheduler.mode is {config['scheduler.mode']}, but it follows "
                f"{trainer.monitor.metric}, whose mode is {mode}. Leave scheduler.mode out, and "
                "choose the metric with monitor.metric."
            )
        return trainer

    def _shard(self, hooks: Mapping[str, Hook | None]) -> None:
        """A sharded model can be neither copied nor summarised, so both come first."""
        self.task.prepare(self.model, self.device)
        for hook in hooks.values():
            if isinstance(hook, Summary):
                hook.look_at(self.model, self.task, self.loaders["train"])
        for model in dict.fromkeys([self.model, self.task.validation_model(self.model)]):
            self.ranks.shard(model)

    def _require_evaluations(self, trainer: Trainer) -> None:
        waiting = {
            "scheduler": trainer.updater.scheduler_unit == "evaluation",
            "hooks.early_stop.patience": self.config["hooks.early_stop.patience"] is not None,
        }
        off = not self.config["hooks.evaluate"] or self.config["hooks.evaluate.unit"] == "never"
        if off or "val" not in self.loaders:
            cause = "hooks.evaluate is off" if off else "there is no validation data (split.val)"
            for key in (key for key, waits in waiting.items() if waits):
                raise ConfigError(f"{key} acts on evaluations, but {cause}.")


def _needs_outputs(config: Config) -> bool:
    """Counting the classes may take a pass over the data, so it is done only on demand."""
    parameters = parameters_of(Builder(config).target("model", config["model"]))[0]
    wanted = parameters.get("outputs")
    lacks = (
        wanted is not None and wanted.default is wanted.empty and "outputs" not in config["model"]
    )
    return lacks or config.reads("facts.outputs")
