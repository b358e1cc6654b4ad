"""Each way to train a workload, in a process of its own.

All but the floor do the same work in an epoch: train with AdamW, score the validation rows for loss
and accuracy, and save the model and optimizer. Each calls `mark` at the start of every epoch.
Run as `contenders.py NAME DEVICE [OVERRIDE...]`: it reads "workload threads" lines, and answers
with µs a step. The overrides are for runner, but the loops follow `trainer.precision=bf16` too.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

if sys.argv[1:2] == ["runner"]:
    import runner  # noqa: F401  # Before torch, as in the command, so that its threads spin less.

import numpy as np
import torch
import workloads
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Job:
    def __init__(self, name: str, device: str, overrides: list[str]) -> None:
        self.name, self.device, self.overrides = name, device, overrides
        self.workload = workloads.WORKLOADS[name]
        self.size, self.epochs = self.workload.batch_size, 1 + self.workload.epochs
        with np.load(f"{self.workload.arrays}.npz") as arrays:
            self.x, self.y, self.x_val, self.y_val = map(torch.from_numpy, arrays.values())
        self.marks: list[float] = []

    def now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def mark(self) -> None:
        self.marks.append(self.now())

    def model(self) -> nn.Module:
        return self.workload.model().to(self.device)

    def moved(self, batches: Any) -> Any:
        if self.device == "cpu":
            return batches
        return ((x.to(self.device), y.to(self.device)) for x, y in batches)

    def loaders(self) -> tuple[DataLoader[Any], DataLoader[Any]]:
        train, val = workloads.datasets(self.name).values()
        return DataLoader(train, self.size, shuffle=True), DataLoader(val, self.size)

    def microseconds(self) -> float:
        """From the start of the second epoch until the contender has returned."""
        assert len(self.marks) == self.epochs
        steps = (self.epochs - 1) * -(-len(self.x) // self.size)
        return 1e6 * (self.now() - self.marks[1]) / steps


def with_runner(job: Job) -> None:
    import runner
    from runner.config import compose
    from runner.display.output import Output
    from runner.experiment import lifecycle

    class Mark(runner.Hook):
        def on_epoch_start(self, trainer: runner.Trainer) -> None:
            job.mark()

    overrides = [
        *("model._target_=workloads.model", f"model.name={job.name}"),
        *(
            f"loader.batch_size={job.size}",
            f"trainer.epochs={job.epochs}",
        ),
        *(f"trainer.device={job.device}", *job.overrides),
    ]
    if job.workload.by_row:
        overrides += ["data._target_=workloads.datasets", f"data.name={job.name}"]
    else:
        overrides += ["data=arrays", f"data.path={job.workload.arrays}.npz", "data.scale=false"]
    result = lifecycle.train(compose(overrides), Output(), {"mark": Mark()})
    assert result.status == "finished", result.error


def with_lightning(job: Job) -> None:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = job.model()

        def on_train_epoch_start(self) -> None:
            job.mark()

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(self.net(batch[0]), batch[1])
            self.log("train/loss", loss)
            return loss

        def validation_step(self, batch: Any) -> None:
            logits = self.net(batch[0])
            self.log("val/loss", cross_entropy(logits, batch[1]))
            self.log("val/accuracy", (logits.argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    logger = lightning.pytorch.loggers.CSVLogger(".")
    # Without its progress bar, which costs it time and which runner doesn't draw in a pipe.
    quiet = {"logger": logger, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=job.epochs, accelerator=job.device, **quiet)
    trainer.fit(Classifier(), *job.loaders())


def with_ignite(job: Job) -> None:
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.handlers import Checkpoint, DiskSaver
    from ignite.metrics import Accuracy, Loss

    model, (train, val) = job.model(), job.loaders()
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = create_supervised_trainer(model, optimizer, cross_entropy, job.device)
    metrics = {"acc": Accuracy(), "loss": Loss(cross_entropy)}
    scorer = create_supervised_evaluator(model, metrics, job.device)
    saver = DiskSaver("ignite", require_empty=False)
    trainer.add_event_handler(Events.EPOCH_STARTED, job.mark)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print(scorer.run(val).metrics))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, Checkpoint({"model": model, "optimizer": optimizer}, saver)
    )
    trainer.run(train, max_epochs=job.epochs)


def _score(model: nn.Module, batches: Any) -> None:
    model.eval()
    loss: Any = 0
    right: Any = 0
    with torch.no_grad():
        for x, y in batches:
            logits = model(x)
            loss += cross_entropy(logits, y, reduction="sum")
            right += (logits.argmax(1) == y).sum()
    print(float(loss), int(right))
    model.train()


def _loop(
    job: Job,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Callable[[], tuple[Any, Any]],
    backward: Callable[[torch.Tensor], None] = torch.Tensor.backward,
) -> None:
    is_narrow = "trainer.precision=bf16" in job.overrides
    autocast = partial(torch.autocast, job.device, torch.bfloat16) if is_narrow else nullcontext
    for _ in range(job.epochs):
        job.mark()
        train, val = batches()
        for x, y in train:
            optimizer.zero_grad()
            with autocast():
                loss = cross_entropy(model(x), y)
            backward(loss)
            optimizer.step()
        with autocast():
            _score(model, val)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "loop.pt")


def with_accelerate(job: Job) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=job.device == "cpu"), job.model()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, train, val = accelerator.prepare(model, optimizer, *job.loaders())
    _loop(job, model, optimizer, lambda: (train, val), accelerator.backward)


def plain(job: Job) -> None:
    model, loaders = job.model(), job.loaders()
    _loop(job, model, torch.optim.AdamW(model.parameters()), lambda: map(job.moved, loaders))


def compiled_plain(job: Job) -> None:
    """The plain loop, with its loss and its update each under torch.compile."""
    torch.compiler.reset()
    model, (train, val) = job.model(), job.loaders()
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of = torch.compile(lambda x, y: cross_entropy(model(x), y))
    update = torch.compile(optimizer.step)
    for _ in range(job.epochs):
        job.mark()
        for x, y in job.moved(train):
            optimizer.zero_grad()
            loss_of(x, y).backward()
            update()
        _score(model, job.moved(val))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "loop.pt")


def hand_tuned(job: Job) -> None:
    x, y, x_val, y_val = (each.to(job.device) for each in (job.x, job.y, job.x_val, job.y_val))

    def batches() -> tuple[Any, Any]:
        order = torch.randperm(len(x), device=job.device).split(job.size)
        train = ((x.index_select(0, rows), y.index_select(0, rows)) for rows in order)
        return train, zip(x_val.split(job.size), y_val.split(job.size), strict=True)

    model = job.model().to(memory_format=torch.channels_last)
    loaders = job.loaders()
    source = (lambda: map(job.moved, loaders)) if job.workload.by_row else batches
    _loop(job, model, torch.optim.AdamW(model.parameters(), fused=True), source)


def floor(job: Job) -> None:
    model = job.model().to(memory_format=torch.channels_last)
    weights = list(model.parameters())
    [(x, y)] = job.moved([(job.x[: job.size], job.y[: job.size])])
    for _ in range(job.epochs):
        job.mark()
        for _ in range(0, len(job.x), job.size):
            for weight in weights:
                weight.grad = None
            cross_entropy(model(x), y).backward()


CONTENDERS = {
    "runner": with_runner,
    "Lightning": with_lightning,
    "Ignite": with_ignite,
    "Accelerate": with_accelerate,
    "Plain loop": plain,
    "Hand-tuned": hand_tuned,
    "Floor": floor,
    "Plain loop, compiled": compiled_plain,
}

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Everyone prints as usual, into a log.
    for line in sys.stdin:
        workload, threads = line.split()
        if threads != "default":
            torch.set_num_threads(int(threads))
        job = Job(workload, sys.argv[2], sys.argv[3:])
        CONTENDERS[sys.argv[1]](job)
        print(job.microseconds(), file=answers)
