"""A LightningModule's training step, with its calls in Lightning's order and its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.tensors.devices import autocast
from runner.common.types import Batch, ModelOutput
from runner.engine.step import TrainStep
from runner.errors import ConfigError, did_you_mean, warn
from runner.integrations.lightning.classes import is_metric
from runner.integrations.lightning.module_state import keeping
from runner.integrations.lightning.schedules import Schedule, read_optimizers
from runner.optim.scheduled import DEFAULT

if TYPE_CHECKING:
    from runner.integrations.lightning.driver import Driver

Closure = Callable[[], Tensor | None]


class SteppedOptimizer:
    """What `self.optimizers()` gives: an optimizer whose `step` goes through runner."""

    def __init__(self, optimizer: Optimizer, name: str, updates: Updates) -> None:
        vars(self).update(optimizer=optimizer, _name=name, _updates=updates)

    __class__ = property(lambda self: type(self.optimizer))

    def __getattr__(self, name: str) -> ModelOutput:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.optimizer, name, value)

    def step(self, closure: Closure | None = None, **options: object) -> object:
        return self._updates.step_optimizer(self._name, closure, **options)

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        module = self._updates.module
        module.toggle_optimizer(self)
        yield
        module.untoggle_optimizer(self)


class Updates:
    """Without a `step` in progress, as in a trial, backward passes and updates are left out."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.module = driver, driver.module
        self.named: dict[str, Optimizer] = {}
        self.optimizers: list[Optimizer] = []
        self.stepped: list[SteppedOptimizer] = []
        self.schedules: list[Schedule] = []
        self.count = 0
        """Lightning's `global_step`, to which each optimizer's update adds one."""
        self.step: TrainStep | None = None
        self._share: Tensor | None = None
        """This process's rows of the batch, over an even share. None in a single process."""
        self._losses: list[tuple[Tensor, int]] = []
        self._last_backward: Tensor | None = None
        self._unscaled = False

    def configure(self) -> None:
        returned = self.module.configure_optimizers()
        self.optimizers, self.schedules = read_optimizers(returned, self.is_automatic)
        names = map(str, range(len(self.optimizers))) if self.optimizers[1:] else [DEFAULT]
        self.named = dict(zip(names, self.optimizers, strict=True))
        self.stepped = [SteppedOptimizer(each, name, self) for name, each in self.named.items()]

    @property
    def is_automatic(self) -> bool:
        return bool(self.module.automatic_optimization)

    def run(self, step: TrainStep, first_index: int, ends_epoch: bool) -> None:
        driver, self.step, self._losses = self._driver, step, []
        for offset, (batch, rows) in enumerate(step.micro_batches):
            index, is_last = first_index + offset, offset + 1 == len(step.micro_batches)
            driver.is_last_batch, driver.logbook.rows = ends_epoch and is_last, rows
            if step.ranks.size > 1:
                own = torch.tensor(float(rows), device=driver.device)
                self._share = own * step.ranks.size / step.ranks.all_reduce_sum(own.clone())
            with nullcontext() if rows else keeping(self.module, is_metric):
                self._run_batch(step, driver.transferred(batch, 0), index, not offset, is_last)
        driver.logbook.rows = None
        self._report_loss(step)

    def _run_batch(
        self, step: TrainStep, batch: Batch, index: int, is_first: bool, is_last: bool
    ) -> None:
        driver, self._last_backward = self._driver, None
        if driver.call("on_train_batch_start", batch, index) == -1:
            raise ConfigError(
                "on_train_batch_start returned -1, but runner can't cut an epoch short."
            )
        outputs: list[dict[str, ModelOutput]] = []

        def closure() -> Tensor | None:
            with torch.enable_grad():
                outputs.append(self._training_step(step, batch, index))
                return self._descend(step, outputs[-1], index, is_first, is_last)

        if not self.is_automatic:
            outputs.append(self._training_step(step, batch, index))
        elif not is_last:
            closure()
        else:
            self.module.optimizer_step(driver.epoch, index, self.stepped[0], closure)
            self.count += 1
            if not outputs:
                raise ConfigError(
                    "The optimizer never called its closure, which runs training_step."
                )
            self.step_schedulers("step", index + 1, plateau=False)
            if driver.is_last_batch:
                self.step_schedulers("epoch", driver.epoch + 1, plateau=False)
        if isinstance(loss := outputs[0].get("loss", self._last_backward), Tensor):
            self._losses.append((loss.detach().reshape(()), driver.logbook.rows or 0))
        if "on_train_batch_end" in driver.own:
            given = outputs[-1]
            if isinstance(loss := given.get("loss"), Tensor):
                given = given | {"loss": loss.detach() / driver.around.accumulate}
            driver.call("on_train_batch_end", given, batch, index)

    def _training_step(self, step: TrainStep, batch: Batch, index: int) -> dict[str, ModelOutput]:
        with autocast(step.precision, self._driver.device):
            returned = self._driver.call_step("training_step", batch, index)
        if isinstance(returned, Tensor):
            return {"loss": returned}
        if isinstance(returned, Mapping) and ("loss" in returned or not self.is_automatic):
            return dict(returned)
        if returned is not None:
            raise ConfigError(
                "training_step must return the loss, a dict with the key 'loss', or None, but "
                f"returned a {type(returned).__name__} without one."
            )
        return {}

    def _descend(
        self, step: TrainStep, output: Mapping[str, Tensor], index: int, clear: bool, average: bool
    ) -> Tensor | None:
        driver, optimizer, loss = self._driver, self.optimizers[0], output.get("loss")
        if clear and "optimizer_zero_grad" in driver.own:
            driver.call("on_before_zero_grad", optimizer)
            self.module.optimizer_zero_grad(driver.epoch, index, optimizer)
        elif clear:
            driver.call("on_before_zero_grad", optimizer)
            for param in step.optimizers[DEFAULT].parameters():
                param.grad = None
        if loss is not None:
            accumulate = driver.around.accumulate
            loss = loss if accumulate == 1 else loss / accumulate
            self._backward(step, loss, average)
        elif average:
            self._average_gradients(step)
        return None if loss is None else loss.detach()

    def manual_backward(self, loss: Tensor, *args: object, **options: object) -> None:
        if self.step is not None:
            self._last_backward = loss.detach().mean()
            self._backward(self.step, loss, True, *args, **options)

    def _backward(
        self, step: TrainStep, loss: Tensor, average: bool, *args: object, **options: object
    ) -> None:
        driver, scaler = self._driver, step.gradients.scaler
        driver.call("on_before_backward", loss)
        if self._share is not None:
            loss = loss * self._share
        if args or options or "backward" in driver.own:
            self.module.backward(loss if scaler is None else scaler.scale(loss), *args, **options)
        else:
            step.gradients.backward(loss)
        if average:
            self._average_gradients(step)
        driver.call("on_after_backward")

    def _average_gradients(self, step: TrainStep) -> None:
        if step.ranks.size > 1:
            step.ranks.average_gradients([p for p in self.module.parameters() if p.requires_grad])

    def step_optimizer(self, name: str, closure: Closure | None, **options: object) -> object:
        if (step := self.step) is None:
            return closure() if closure else None
        optimizer, scaler = self.named[name], step.gradients.scaler
        prepared = partial(self._prepared, step, name, closure)
        if scaler is None:
            result: object = optimizer.step(closure=prepared, **options)  # type: ignore[arg-type]
        else:
            result = prepared()
            if any(param.grad is not None for param in step.optimizers[name].parameters()):
                scaler.step(optimizer, **options)
                scaler.update()
        if not self.is_automatic:
            self.count += 1
            torch.clear_autocast_cache()  # Its casts are of the weights before this update.
        return result

    def _prepared(self, step: TrainStep, name: str, closure: Closure | None) -> Tensor | None:
        loss = closure() if closure else None
        step.prepare_gradients({name: step.optimizers[name]})
        if self._share is not None and step.optimizers[name].needs_closure and loss is not None:
            return step.ranks.all_reduce_sum(loss.detach() * self._share) / step.ranks.size
        return loss

    def before_update(self, name: str) -> None:
        self._unscaled = True
        self._driver.call("on_before_optimizer_step", self.named[name])
        if self.is_automatic:
            self._driver.call("configure_gradient_clipping", self.named[name], None, None)
        self._unscaled = False

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> None:
        """`self.clip_gradients` calls this, on what it takes for the precision plugin."""
        if self.step is None or limit <= 0:
            return
        if (scaler := self.step.gradients.scaler) is not None and not self._unscaled:
            limit *= scaler.get_scale()
        clip = nn.utils.clip_grad_value_ if algorithm == "value" else nn.utils.clip_grad_norm_
        clip([param for group in optimizer.param_groups for param in group["params"]], limit)

    def _report_loss(self, step: TrainStep) -> None:
        if len(self._losses) == 1 and step.ranks.size == 1:
            step.loss = self._losses[0]
            return
        totals = torch.zeros(2, device=self._driver.device)
        for loss, rows in self._losses:
            if rows:
                totals[0] += loss.float() * rows
                totals[1] += rows
        total, count = step.ranks.all_reduce_sum(totals)
        step.loss = total / count, count

    def step_schedulers(self, interval: str, done: int, plateau: bool) -> None:
        """As in Lightning, `done` counts epochs, or the batches of this epoch."""
        for each in self.schedules if self.is_automatic else ():
            is_due = each.interval == interval and not done % each.frequency
            if not is_due or each.reduce_on_plateau != plateau:
                continue
            if (value := self._monitored(each) if plateau else None) is not None or not plateau:
                self.module.lr_scheduler_step(each.scheduler, value)

    def _monitored(self, schedule: Schedule) -> Tensor | None:
        latest, name = self._driver.logbook.latest, str(schedule.monitor)
        own = float(latest[name]) if name in latest else None
        if found := [value for value in self._driver.ranks.gather(own) if value is not None]:
            return torch.tensor(sum(found) / len(found), dtype=torch.float64)
        message = f"A scheduler monitors '{name}', which the module hasn't logged so far."
        if schedule.strict:
            raise ConfigError(f"{message} {did_you_mean(name, latest)}")
        warn(f"{message} It waits until then.")
        return None
