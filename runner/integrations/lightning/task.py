"""The task that leaves the steps and the optimizers to a LightningModule."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common import findings
from runner.common.types import Batch, StateDict
from runner.distributed.ranks import Ranks
from runner.engine.hook import Hook
from runner.engine.step import StepParts
from runner.errors import ConfigError
from runner.integrations.lightning.checks import check_module
from runner.integrations.lightning.driver import Driver
from runner.integrations.lightning.fit_events import FitEvents
from runner.integrations.lightning.held_out import HeldOutPass
from runner.integrations.lightning.stand_in import TrainerSettings
from runner.integrations.lightning.step import LightningStep
from runner.tasks import BatchResult, Decoder, SplitEvents, Task, batches
from runner.tasks.base import Step


class LightningTask(Task, SplitEvents):
    """Trains a LightningModule with its own steps, optimizers, schedulers and hooks.

    Args:
        loss_name: The logged value that is `val/loss`. By default it is the one named like
            `val_loss`; or else what `validation_step` returns; or else the only one with `loss`
            in its name.
        ignore: Methods of the module that runner doesn't call, and that it may train without.
    """

    _driver: Driver
    predicts_without_state = True
    _pass: HeldOutPass | None = None
    gives_outputs = False
    """Whether there are evaluators, for which `forward` is called on each held-out batch too."""

    def __init__(self, loss_name: str | None = None, ignore: Sequence[str] = ()) -> None:
        super().__init__()
        self.loss_name, self.ignore = loss_name, ignore

    def attach(
        self, model: nn.Module, settings: TrainerSettings, device: torch.device, ranks: Ranks
    ) -> None:
        """Check the module, give it its `trainer`, and call its `setup`."""
        check_module(model, self.ignore)
        self._driver = Driver(self, model, settings, device, ranks)
        self._driver.set_up()

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        if not hasattr(self, "_driver") or self._driver.module is not model:
            self.attach(model, TrainerSettings(), device, Ranks())

    def own_optimizers(self, model: nn.Module) -> Mapping[str, Optimizer]:
        self._driver.optimizers.configure()
        return self._driver.optimizers.named

    def own_hooks(self) -> Sequence[Hook]:
        if not self._driver.optimizers.plain:
            raise ConfigError("A LightningModule makes its own optimizers, so give no other.")
        return [FitEvents(self._driver)]

    def restore_model(self, hooks_state: Callable[[], StateDict]) -> bool:
        driver = self._driver
        if not {"on_save_checkpoint", "on_load_checkpoint"} <= driver.own:
            return False
        if (saved := hooks_state().get("task.fit_events")) is None:
            return True
        if has_state := bool(saved["added"].keys() - {"epoch", "global_step"}):
            weights = {"state_dict": driver.module.state_dict()}
            driver.call("on_load_checkpoint", saved["added"] | weights)
        return has_state

    def make_step(self, parts: StepParts) -> LightningStep:
        if parts.settings.compile not in (False, "step"):
            raise ConfigError(NO_COMPILE)
        return LightningStep(parts, self._driver)

    def fit_step(self, model: nn.Module, step: Step) -> None:
        """Only a trial calls this. Real steps go through `LightningStep`."""
        self._driver.try_batch(step.batches[0])

    def can_evaluate(self, split: str | None = None) -> bool:
        steps = {"val": "validation_step", "test": "test_step"}
        return any(
            step in self._driver.own for name, step in steps.items() if split in (None, name)
        )

    def start_split(self, sets: Sequence[str]) -> None:
        driver = self._driver
        is_before_training = bool(driver.optimizers.plain) and driver.trainer is None
        self._pass = HeldOutPass(driver, sets, is_trial=is_before_training)

    def start_evaluation(self, name: str) -> None:
        if self._pass is not None:
            self._pass.start_set(name)

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> BatchResult:
        if self._pass is None:  # The summary, or sizing lazy layers: this is a training batch.
            self._driver.try_batch(batch)
            return BatchResult(torch.zeros(()), count=0)
        batch, loss = self._pass.run_batch(batch, self.held_out_rows)
        result = BatchResult(torch.zeros(()), count=0) if loss is None else BatchResult(loss)
        trainer = self._driver.trainer
        if self.gives_outputs or (trainer is not None and trainer.scores.evaluators):
            inputs, result.target, result.weight = batches.unpack(batch)
            result.output = batches.main_output(batches.call(model, inputs))
        return result

    def finish_split(self, metrics: dict[str, float]) -> dict[str, float]:
        finished, self._pass = self._pass, None
        return metrics if finished is None else finished.finish(metrics, self.loss_name)

    def make_decoder(
        self, classes: Sequence[str] | None = None, target_names: Sequence[str] | None = None
    ) -> Decoder:
        name, own = type(self._driver.module).__name__, self._driver.own
        if "forward" not in own:
            raise ConfigError(f"{name} has no forward, which predict and export call. Add one.")
        unused = (*self.ignore, "predict_dataloader")
        hooks = ("predict_", "on_predict_", "on_before_batch_", "on_after_batch_")
        if idle := sorted(each for each in own if each.startswith(hooks) and each not in unused):
            findings.fail(
                "predict_step",
                f"predict and export call {name}.forward, and not {', '.join(idle)}. Do that work "
                f"in forward, or else add 'task.ignore=[{','.join([*self.ignore, *idle])}]'.",
            )
        return super().make_decoder(classes, target_names)


NO_COMPILE = (
    "trainer.compile can't be used with task=lightning. Have the module call self.net.compile() "
    "on its layers."
)
