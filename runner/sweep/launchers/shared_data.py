"""Data that is prepared once, and that forked trials then read from the same pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.config import Config
from runner.config.instantiate import Builder
from runner.sweep.checks import Example, only_mistakes
from runner.sweep.launchers.forking import open_files


def _source(config: Config) -> str:
    """All that the data may depend on."""
    keys = ("data", "split.seed", "task._target_", "trainer.threads", "trainer.devices")
    return repr([config[key] for key in keys])


@dataclass
class SharedData:
    source: str = ""
    data: Any = None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "SharedData":
        """Empty unless every trial has the same data, and copies of it can't disturb each other."""
        import torch

        from runner.common import rng

        config = examples[0][1]
        if len({_source(each) for _, each in examples}) > 1 or config["trainer.devices"] > 1:
            return cls()
        shared, before = cls(), open_files()
        with only_mistakes((), config), rng.fork_rng(config["split.seed"]):
            if config["trainer.threads"] != "auto":
                torch.set_num_threads(config["trainer.threads"])
            kind = getattr(Builder(config).target("task", config["task"]), "kind", "other")
            known = config.with_facts(task=kind)
            shared = cls(_source(config), Builder(known).build("data", known["data"]))
        return shared if open_files() <= before else cls()

    def given_to(self, config: Config) -> Config:
        return replace(config, prepared=self.data) if _source(config) == self.source else config
