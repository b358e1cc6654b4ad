"""A LightningModule's training step: the engine's operations, called in Lightning's order."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from runner.common.tensors.devices import autocast
from runner.common.types import Batch, ModelOutput
from runner.engine.gradients import StepParts
from runner.engine.split_trial import SplitTrial
from runner.engine.step import TrainStep
from runner.errors import ConfigError
from runner.integrations.lightning.classes import is_metric
from runner.integrations.lightning.optimizers import Closure
from runner.loading.base import MicroBatch
from runner.optim.scheduled import DEFAULT

if TYPE_CHECKING:
    from runner.integrations.lightning.driver import Driver
    from runner.integrations.lightning.task import LightningTask


class LightningStep(TrainStep):
    """The calls for each batch. Under manual optimization, the module makes the indented ones.

    on_train_batch_start
    training_step
        on_before_zero_grad, optimizer_zero_grad (a step's first batch)
        on_before_backward, backward, on_after_backward
        on_before_optimizer_step, clipping, the update, the schedulers (a step's last batch)
    on_train_batch_end
    """

    def __init__(self, parts: StepParts, driver: Driver) -> None:
        super().__init__(parts)
        self._driver, self._module = driver, driver.module
        self.late.is_on = False  # As in Lightning, only the module's code adds to its optimizers.
        self.late.refresh()
        self._share: Tensor | None = None
        """This process's rows of the batch, divided by an even share. None in one process."""
        self._manual_loss: Tensor | None = None
        """The loss of the batch's last `manual_backward`."""
        how = parts.precision, parts.device, self.ranks, self.scores
        measure = partial(cast("LightningTask", self.task).trial_batch, self.model)
        self._trial = SplitTrial(self.model, self.task, measure, *how, counts_once=True)

    def make_updates(self) -> None:
        driver, counter, ranks = self._driver, self.task.counter, self.ranks
        assert counter is not None
        driver.step, driver.is_after_step = self, False
        first = counter.step_in_epoch * driver.settings.accumulate
        ends_epoch = counter.step_in_epoch + 1 == counter.steps_per_epoch
        losses = []
        for offset, (batch, rows) in enumerate(self.micro_batches):
            is_last = offset + 1 == len(self.micro_batches)
            driver.is_last_batch, driver.logbook.rows = ends_epoch and is_last, rows
            if ranks.size > 1:
                own = torch.full((), float(rows), device=driver.device)
                self._share = own * ranks.size / ranks.all_reduce_sum(own.clone())
            # A batch without rows is filler, which the module's metrics must not count.
            with nullcontext() if rows else driver.keeping(is_metric):
                batch = driver.transferred(batch, 0)
                loss = self._run_batch(batch, rows, first + offset, offset == 0, is_last)
            if isinstance(loss, Tensor):
                losses.append((loss.detach().reshape(()), rows))
        driver.logbook.rows = None
        self.loss = self._mean(losses)
        driver.batches_done, driver.is_after_step = first + len(self.micro_batches), True

    def _run_batch(
        self, batch: Batch, rows: int, index: int, is_first: bool, is_last: bool
    ) -> object:
        """Make the module's calls for one batch, and return its loss if it has one."""
        driver, optimizers = self._driver, self._driver.optimizers
        self._manual_loss, driver.batch_index = None, index
        if driver.emit("on_train_batch_start", batch, index) == -1:
            raise ConfigError(
                "on_train_batch_start returned -1, but runner can't cut an epoch short."
            )
        outputs: list[dict[str, ModelOutput]] = []

        def closure() -> Tensor | None:
            work = partial(self._run_passes, index=index, is_first=is_first, is_last=is_last)
            stale = self.optimizers[DEFAULT].parameters() if is_first else ()
            with torch.enable_grad():
                outputs.append(self.passes.run(work, [(batch, rows)], self._trial, stale))
            loss = outputs[-1].get("loss")
            return None if loss is None else loss.detach() / driver.settings.accumulate

        if not optimizers.is_automatic:
            if rows > (self.passes.rows or rows):
                raise ConfigError("trainer.micro_batch can't be used with manual optimization.")
            outputs.append(self._training_step(batch, index))
        elif not is_last:
            closure()
        else:
            self._module.optimizer_step(driver.epoch, index, optimizers.wrapped[0], closure)
            optimizers.updates += 1
            if not outputs:
                raise ConfigError(
                    "The optimizer never called its closure, which runs training_step."
                )
            optimizers.step_schedulers("step", index + 1, plateau=False)
            if driver.is_last_batch:
                optimizers.step_schedulers("epoch", driver.epoch + 1, plateau=False)
        if driver.hears("on_train_batch_end"):
            given = dict(outputs[-1])
            if isinstance(loss := given.get("loss"), Tensor):
                given["loss"] = loss.detach() / driver.settings.accumulate
            driver.emit("on_train_batch_end", given, batch, index)
        return outputs[0].get("loss", self._manual_loss)

    def _run_passes(
        self, parts: list[MicroBatch], index: int, is_first: bool, is_last: bool
    ) -> dict[str, ModelOutput]:
        """`training_step` and the backward pass on a batch's parts, each weighted by its rows."""
        driver, passes, rows = self._driver, self.passes, sum(own for _, own in parts)
        means: dict[str, Tensor] = {}
        total: dict[str, Tensor] = {}
        for number, (part, own) in enumerate(parts, start=1):
            # The metrics count each row once, and no filler.
            with driver.trial() if number <= passes.done or (rows and not own) else nullcontext():
                book, earlier = driver.logbook, dict(driver.logbook.of_steps)
                with book.passing(own, rows):
                    output = self._training_step(part, index)
            passes.done, loss = max(passes.done, number), output.get("loss")
            if len(parts) > 1 and loss is not None:
                loss = loss * (share := own / (rows or 1))
                output = total = {"loss": total.get("loss", 0) + loss.detach()}
                for name, value in book.of_steps.items():
                    if value is not earlier.get(name):
                        means[name] = means.get(name, 0) + value * share
            if is_first and number == 1:
                self._zero_grad(index)
            passes.is_spoilt = not is_first  # The gradients of earlier batches would be lost.
            self._automatic_backward(loss, is_last, is_end=number == len(parts))
        driver.logbook.rows = rows
        driver.logbook.of_steps |= means
        driver.logbook.latest |= means
        return total or output

    def _training_step(self, batch: Batch, index: int) -> dict[str, ModelOutput]:
        with autocast(self.parts.precision, self.parts.device):
            returned = self._driver.call_step("training_step", batch, index)
        if isinstance(returned, Tensor):
            return {"loss": returned}
        needs_loss = self._driver.optimizers.is_automatic
        if isinstance(returned, Mapping) and ("loss" in returned or not needs_loss):
            return dict(returned)
        if returned is not None:
            raise ConfigError(
                "training_step must return the loss, a dict with the key 'loss', or None, but "
                f"returned a {type(returned).__name__} without one."
            )
        return {}

    def _zero_grad(self, index: int) -> None:
        driver, only = self._driver, self.optimizers[DEFAULT]
        driver.emit("on_before_zero_grad", only.optimizer)
        if "optimizer_zero_grad" in driver.own:
            self._module.optimizer_zero_grad(driver.epoch, index, only.optimizer)
        else:
            self.gradients.clear(only.parameters())

    def _automatic_backward(self, loss: Tensor | None, average: bool, is_end: bool) -> None:
        """Only a batch's last pass, `is_end`, is shown to the hooks."""
        if loss is None:
            if average and is_end:
                self._average()
            return
        # Lightning weights accumulated batches equally, whatever their rows.
        if (accumulate := self._driver.settings.accumulate) > 1:
            loss = loss / accumulate
        if is_end:
            self._backward(loss, average)
        else:
            self._add_gradients(loss)

    def manual_backward(self, loss: Tensor, *args: object, **options: object) -> None:
        self._manual_loss = loss.detach().mean()
        self._backward(loss, True, *args, **options)

    def _backward(self, loss: Tensor, average: bool, *args: object, **options: object) -> None:
        self._driver.emit("on_before_backward", loss)
        self._add_gradients(loss, *args, **options)
        if average:
            self._average()
        self._driver.emit("on_after_backward")

    def _add_gradients(self, loss: Tensor, *args: object, **options: object) -> None:
        if self._share is not None:
            loss = loss * self._share

        def by_module(scaled: Tensor) -> None:
            self._module.backward(scaled, *args, **options)

        is_own = args or options or "backward" in self._driver.own
        self.gradients.backward(loss, run=by_module if is_own else None)

    def _average(self) -> None:
        self.gradients.average(each for each in self._module.parameters() if each.requires_grad)

    def step_optimizer(self, name: str, closure: Closure | None, **options: object) -> object:
        """What `optimizer.step(closure)` does in the module."""
        gradients, chosen = self.gradients, self.optimizers[name]
        prepared = partial(self._prepare, name, closure)
        if gradients.scaler is None:
            result = gradients.step(chosen.optimizer, **options, closure=prepared)
        else:  # The scaler takes no closure, and refuses a step without gradients.
            result = prepared()
            if any(param.grad is not None for param in chosen.parameters()):
                gradients.step(chosen.optimizer, **options)
                gradients.update_scale()
        if not self._driver.optimizers.is_automatic:
            self._driver.optimizers.updates += 1
            torch.clear_autocast_cache()  # The cached casts are of the weights before this update.
        return result

    def _prepare(self, name: str, closure: Closure | None) -> Tensor | None:
        loss = closure() if closure else None
        self.gradients.prepare({name: self.optimizers[name]})
        if self._share is not None and self.optimizers[name].needs_closure and loss is not None:
            return self.ranks.all_reduce_sum(loss.detach() * self._share) / self.ranks.size
        return loss

    def _mean(self, losses: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor | int]:
        """The mean loss over the rows of all processes, and the number of those rows."""
        if len(losses) == 1 and self.ranks.size == 1:
            return losses[0]
        totals = torch.zeros(2, device=self._driver.device)
        for loss, rows in losses:
            if rows:
                totals[0] += loss.float() * rows
                totals[1] += rows
        total, count = self.ranks.all_reduce_sum(totals)
        return total / count, count
