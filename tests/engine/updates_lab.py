"""Users' code for many ways of training, each with the plain loop that it must equal."""

import math
import os
import signal

import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.utils.data import TensorDataset

import runner

ROWS, BATCH, EPOCHS = 40, 8, 3


def data(seed=0):
    x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def splits():
    return {"train": data(), "val": data(1)}


def batches():
    """With their epoch, and whether they end it."""
    x, y = data().tensors
    for epoch in range(EPOCHS):
        for start in range(0, ROWS, BATCH):
            yield x[start : start + BATCH], y[start : start + BATCH], epoch, start + BATCH == ROWS


def net(inputs=4, outputs=3):
    hidden = nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(8, outputs))


def pair():
    return nn.ModuleDict({"generator": net(2, 4), "critic": net(4, 1)})


class Interrupt(runner.Hook):
    def on_step_start(self, trainer):
        if str(trainer.counter.next_step) == os.environ.get("AT"):
            signal.raise_signal(signal.SIGTERM)


class GAN(runner.Task):
    """Its noise is a function of the real rows and a draw a step, however they are shared out."""

    def __init__(self, critic_steps=1, penalty=0.0):
        super().__init__()
        self.critic_steps, self.penalty = critic_steps, penalty
        self.source = torch.Generator().manual_seed(5)

    def critic_loss(self, model, real, shift):
        fake = model.generator((7 * real[:, :2] + shift).sin())
        loss = softplus(model.critic(fake)).mean() + softplus(-model.critic(real)).mean()
        if self.penalty:
            between = ((real + fake) / 2).detach().requires_grad_()
            [slope] = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
            loss = loss + self.penalty * (slope.norm(dim=1) - 1).square().mean()
        return loss

    def generator_loss(self, model, real, shift):
        return softplus(-model.critic(model.generator((7 * real[:, :2] + shift).sin()))).mean()

    def fit_step(self, model, step):
        shift = torch.randn(2, generator=self.source)
        for _ in range(self.critic_steps):
            step.update("critic", lambda batch: self.critic_loss(model, batch[0], shift))
        step.update("generator", lambda batch: self.generator_loss(model, batch[0], shift))


def plain_gan(critic_steps=1, penalty=0.0, clip=None):
    model, task = pair(), GAN(critic_steps, penalty)
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.01) for name, part in model.items()}
    for x, *_ in batches():
        shift = torch.randn(2, generator=task.source)
        for name in [*["critic"] * critic_steps, "generator"]:
            optimizers[name].zero_grad()
            getattr(task, f"{name}_loss")(model, x, shift).backward()
            if clip:
                nn.utils.clip_grad_norm_(model[name].parameters(), clip)
            optimizers[name].step()
    return model


class Swapped(GAN):
    def fit_step(self, model, step):
        step.update("generator", lambda batch: model.critic(batch[0]).mean())


class SAM(torch.optim.Optimizer):
    """Expects the gradients to be there, and keeps its inner optimizer out of its state dict."""

    def __init__(self, params, base_optimizer, rho=0.05, **settings):
        super().__init__(params, dict(rho=rho, **settings))
        self.inner = base_optimizer(self.param_groups, **settings)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        [group] = self.param_groups
        norm = nn.utils.get_total_norm([weight.grad for weight in group["params"]])
        before = [weight.clone() for weight in group["params"]]
        for weight in group["params"]:
            weight.data.add_(weight.grad * group["rho"] / norm)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for weight, values in zip(group["params"], before, strict=True):
            weight.copy_(values)
        self.inner.step()


class CountedCosine:
    """No LRScheduler: it is told the count, by one method for epochs and another for updates."""

    def __init__(self, optimizer, length, in_epochs=True):
        self.optimizer, self.length, self.in_epochs = optimizer, length, in_epochs
        self.peak = optimizer.param_groups[0]["lr"]

    def _set(self, count):
        rate = self.peak * (1 + math.cos(math.pi * count / self.length)) / 2
        self.optimizer.param_groups[0]["lr"] = rate

    def step(self, epoch, metric=None):
        if self.in_epochs:
            self._set(epoch)

    def step_update(self, num_updates, metric=None):
        if not self.in_epochs:
            self._set(num_updates)

    def state_dict(self):
        return {"peak": self.peak}

    def load_state_dict(self, state):
        self.peak = state["peak"]


def plain(make, closure=None, scheduler=None, clip=None):
    """`closure` is "only" if the optimizer calls it for every gradient, or "second"."""
    model = net()
    optimizers = make(model)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    scheduler = scheduler and scheduler(optimizers[0])
    getattr(optimizers[0], "train", list)()
    for number, (x, y, epoch, ends_epoch) in enumerate(batches(), start=1):

        def gradients(x=x, y=y):
            model.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss

        if closure != "only":
            gradients()
        for optimizer in optimizers:
            optimizer.step(*[gradients] * bool(closure))
        if scheduler:
            scheduler.step_update(number)
            if ends_epoch:
                scheduler.step(epoch + 1)
    getattr(optimizers[0], "eval", list)()
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 6), nn.Linear(6, 3)

    def forward(self, x, hidden):
        hidden = self.cell(x, hidden)
        return self.head(hidden), hidden


class Carrying(runner.Task):
    def fit_batch(self, model, batch):
        output, self.carried = model(batch[0], self.carried)
        return runner.BatchResult(cross_entropy(output, batch[1]), output=output, target=batch[1])


class Running:
    total = 1.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Holding(runner.Task):
    """Has state of several kinds, and says nothing of it."""

    def __init__(self):
        super().__init__()
        self.hidden, self.seen, self.helpers = None, 0, [Running()]
        self.centre = torch.zeros(3)

    def fit_batch(self, model, batch):
        output, hidden = model(batch[0], self.hidden)
        self.hidden, self.seen = hidden.detach(), self.seen + 1
        self.helpers[0].total *= 0.9
        self.centre.lerp_(output.detach().mean(0), 0.5)
        return cross_entropy(output - self.centre, batch[1]) * (
            self.helpers[0].total + 1 / self.seen
        )


def only_train():
    return {"train": data()}


def plain_recurrent(task=None):
    model, hidden = Recurrent(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y, _, ends_epoch in batches():
        optimizer.zero_grad()
        output, hidden = model(x, hidden)
        (task.fit_batch(model, (x, y)) if task else cross_entropy(output, y)).backward()
        optimizer.step()
        hidden = None if ends_epoch else hidden.detach()
    return model


class Decay(runner.Task):
    """u' = -u and u(0) = 1, at fixed points."""

    def fit_batch(self, model, batch):
        assert batch is None
        t = torch.linspace(0, 1, 16).unsqueeze(1).requires_grad_()
        u = model(t)
        [slope] = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + u).square().mean() + (u[0, 0] - 1).square()


def plain_decay():
    model = net(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in batches():
        optimizer.zero_grad()
        Decay().fit_batch(model, None).backward()
        optimizer.step()
    return model


class NeedsLoss(torch.optim.SGD):
    def step(self, loss):
        raise AssertionError


class NeedsWeather(CountedCosine):
    step_update = None

    def step(self, weather):
        raise AssertionError


class Unstorable(CountedCosine):
    def state_dict(self):
        return {"rule": self._set}
