"""Finding why training stopped being finite, by repeating it from the last checkpoint."""

import io
import math
import os
import sys
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock, patch

from runner.common.files.json_files import write_json
from runner.common.trees import subtree
from runner.common.words import error_line, first_few
from runner.display.output import Output
from runner.distributed.ranks import Ranks
from runner.engine.hook import RunInfo
from runner.engine.non_finite import Call, Fault, Tracer, largest
from runner.engine.trainer import Trainer
from runner.errors import NonFiniteError, RunnerError
from runner.experiment.assembly.data import RunData
from runner.experiment.assembly.training import Training, build_training
from runner.experiment.saved import Job
from runner.graph.operators import tensors_in
from runner.hooks.checkpoint import latest_checkpoint
from runner.loading.base import Loader, MicroBatch
from runner.loading.indexed import IndexedLoader
from runner.loading.ready_made import BatchLoader
from runner.store.places import is_sweep
from runner.store.records import Result
from runner.store.weights import is_finite

_LIMIT, _HOOKS = "RUNNER_REPLAY_SECONDS", "RUNNER_REPLAY_HOOKS"
_UPDATE = Fault("The optimizer's update overflowed", "overflow", Call(""), [])
_ADVICE = {
    "data": "Mend those rows, or leave them out.",
    "given": "Check where those values are made or loaded.",
    "mask": "That is a mask, but it reaches the loss. Check that no target is masked.",
    "undefined": "It is undefined there, as sqrt, log and division are at 0, and softmax is for a "
    "row that is all masked. Add a small constant to its input, or clamp it.",
    "overflow": "Training has diverged. Try a lower optimizer.lr, or trainer.clip_norm=1.",
}


class _Ended(BaseException):
    """Leaves a replay at a step that isn't finite, past any `except Exception` of the user's."""


def add_cause(result: Result, job: Job, training: Training, failed: Trainer, out: Output) -> None:
    """Put what a replay finds into the result's error. If it finds nothing, say why."""
    error, step = result.exception, failed.step.meter.failed_at or failed.counter.step
    skips = "fp16_overflow" in str(error)
    if error is None or not (skips or isinstance(error, NonFiniteError)):
        return
    headline = "Under fp16 every step is skipped." if skips else str(error).partition("\n")[0]
    replay = _Replay(job, training, failed, step, skips)
    try:
        if failed.ranks.size > 1:
            raise RunnerError("it takes one process: resume with trainer.devices=1")
        out.note(f"{headline} Looking for the cause.")
        write_json(job.run.folder.result, result | {"error": headline})  # In case it is killed.
        for each in failed.step.optimizers.values():  # Make room for a second model.
            each.optimizer.zero_grad()
            each.optimizer.state.clear()
        unseen = io.StringIO()  # The user's code has printed and paused once already.
        with patch.multiple(sys, breakpointhook=Mock(), stdin=unseen, stdout=unseen, stderr=unseen):
            found = replay.find("validation loss" in headline)
        if found is None:
            raise RunnerError("it met no operation at fault")
        error.args = (f"{headline}\n{found.text}",)
        if found.call.frame:  # That is where --pdb opens.
            error.__cause__ = ArithmeticError().with_traceback(found.call.frame)
    except BaseException as problem:
        reason = problem if isinstance(problem, RunnerError) else error_line(problem)
        error.args = (f"{error}\nNo replay has named the cause ({reason}).",)
    if names := first_few(sorted(replay.left_out)):
        error.args = (f"{error}\nThe replay left out {names}, which {_HOOKS}=1 includes.",)
    if not training.config.settings.optimizer:
        error.args = (str(error).replace("optimizer.lr", "learning rate"),)


@dataclass
class _Replay:
    job: Job
    training: Training
    failed: Trainer
    last: int
    skips: bool  # Whether fp16 has skipped every step. Otherwise a skipped step is no fault.
    left_out: frozenset[str] = frozenset()  # Hooks and callbacks would write their files again.

    def find(self, in_validation: bool) -> Fault | None:
        usual = 5 if is_sweep(self.job.run.folder.path.parent) else 60
        self._seconds, self._began = float(os.environ.get(_LIMIT) or usual), time.monotonic()
        if in_validation and all(map(is_finite, self.failed.model.parameters())):
            return self._in_validation()
        # A loss shows the last update's damage. Older damage takes a second pass.
        step, fault = self._run(first_traced=self.last - 1)
        return fault if step >= self.last - 1 else self._run(first_traced=step)[1]

    def _in_validation(self) -> Fault | None:
        trainer = self.failed
        trainer.counter.reset()  # A task takes an evaluation at step 0 as a mere trial.
        for name, loader in trainer.validation.sets.items():
            with closing(loader):
                for number, (batch, rows) in enumerate(loader.micro_batches(0)):
                    self._check_time()
                    with Tracer(trainer.model, [(batch, rows)]) as tracer:
                        found = trainer.score({name: BatchLoader([batch], loader.options)}).metrics
                    if (fault := tracer.scalar) and not math.isfinite(found.get("val/loss", 0)):
                        text = _describe(fault, trainer, [(batch, rows)], self.last)
                        text += _rows(fault, rows, loader, self.training.data, 0, number)
                        return fault._replace(text=text)
        return None

    def _run(self, first_traced: int) -> tuple[int, Fault | None]:
        run, counter, data = self.job.run, self.failed.counter, self.job.data
        state = latest_checkpoint(run.folder, Ranks())
        state = state if state and state["counter"]["step"] < self.last else None
        steps = first_traced - (state["counter"]["step"] if state else 0)
        self._check_time(counter.minutes * 60 * steps / max(1, counter.step))
        config = self.training.config.changed({"trainer.compile": False, "loggers": {}})
        for group in () if os.environ.get(_HOOKS) == "1" else ("hooks", "callbacks"):
            nodes = subtree(config.tree, group)
            kept = {k: v for k, v in nodes.items() if "_target_" not in subtree(nodes, (k,))}
            self.left_out |= {f"{group}.{name}" for name in nodes.keys() - kept}
            config = config.changed({group: kept})
        with TemporaryDirectory() as scratch:
            config = replace(config, folder=Path(scratch))
            training = build_training(config, resumed=run if state else None, built_data=data)
            trainer = training.trainer(training.hooks, RunInfo("", "", Path(scratch), config.shown))
            for event in ("on_metrics", "on_artefact", "on_train_end"):
                trainer.hooks.listeners[event].clear()  # Hooks report and upload at these.
            self._watch(trainer, training, first_traced)
            try:
                training.fit(trainer, state)
            except _Ended as ended:
                return trainer.counter.next_step, ended.args[0]
        return self.last, None

    def _check_time(self, needed: float = 0) -> None:
        if self.failed.signal:
            raise KeyboardInterrupt
        if time.monotonic() + needed >= self._began + self._seconds:
            raise RunnerError(f"it would take over {self._seconds:g} s: resume with {_LIMIT}=inf")

    def _watch(self, trainer: Trainer, training: Training, first_traced: int) -> None:
        step, ordinary = trainer.step, trainer.step.run

        def not_finite() -> int:
            moments = [[*each.optimizer.state.values()] for each in step.optimizers.values()]
            return sum(not is_finite(t) for t in tensors_in([trainer.model.state_dict(), moments]))

        def run(batches: list[MicroBatch]) -> None:
            self._check_time()
            number, before = trainer.counter.next_step, not_finite()
            tracer = Tracer(trainer.model, batches) if number >= first_traced else None
            with tracer or nullcontext():
                ordinary(batches)
            loss, count = step.loss
            if count and not math.isfinite(loss):
                fault = tracer and tracer.faults.get(loss)
            elif not_finite() > before:
                fault = tracer and (tracer.gradient or _UPDATE)
            elif number >= self.last:
                fault = tracer.gradient if tracer and self.skips else None
            else:
                return
            if fault:
                part, counter = fault.call.batch or 0, trainer.counter
                place = counter.epoch, counter.step_in_epoch * trainer.accumulate + part
                rows = _rows(fault, batches[part][1], trainer.train_data, training.data, *place)
                fault = fault._replace(text=_describe(fault, trainer, batches, number) + rows)
            raise _Ended(fault)

        step.run = run  # type: ignore[method-assign,assignment]


def _describe(fault: Fault, trainer: Trainer, batches: list[MicroBatch], step: int) -> str:
    advice, size = _ADVICE[fault.cause], largest(batches)
    if fault.cause == "overflow" and (step == 1 or size > 1e5):
        scaling = f"Scale down what goes into it (the batch has values of up to {size:.2g})"
        advice = f"{scaling}, or try a lower optimizer.lr." if step > 1 else f"{scaling}."
    if fault.cause == "overflow" and trainer.precision == "fp16":
        advice += " fp16 ends at 65504, unlike trainer.precision=bf16."
    return f"A replay found the cause at step {step}: {fault.text}.\n{advice}"


def _rows(fault: Fault, size: int, loader: Loader, data: RunData, epoch: int, number: int) -> str:
    """A line with the rows at fault, or all `size` rows of batch `number` of the epoch."""
    rows, whose = fault.rows or list(range(size)), "by their place in the batch"
    split, first = loader.options.split, number * loader.options.batch_size
    if isinstance(loader, IndexedLoader) and not getattr(loader.dataset, "shuffles_lazily", False):
        rows, whose = loader.order(epoch)[first:][rows].tolist(), f"in the {split} set"
        if split in data.rows:
            rows, whose = data.rows[split][rows].tolist(), "in your data set"
    title, listed = "Rows at fault" if fault.rows else "The batch's rows", map(str, sorted(rows))
    return "" if loader.is_blank else f"\n{title}, {whose}, from 0: {first_few(listed, 32)}."
