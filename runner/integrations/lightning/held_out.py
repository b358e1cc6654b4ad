"""One pass of `validation_step` or `test_step` over a split's sets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from torch import Tensor

from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.types import Batch
from runner.engine.evaluation import evaluating
from runner.errors import ConfigError, did_you_mean, warn
from runner.integrations.lightning.classes import is_module_or_metric
from runner.integrations.lightning.driver import Driver
from runner.integrations.lightning.logbook import Key, short_name
from runner.integrations.lightning.module_state import keeping


class HeldOutPass:
    """`sets` are the names of a split's sets: `val` alone, say, or `val/0` and `val/1`."""

    def __init__(self, driver: Driver, sets: Sequence[str], is_trial: bool) -> None:
        self._driver, self._sets = driver, list(sets)
        self._split = self._sets[0].partition("/")[0]
        self._word = "test" if self._split == "test" else "validation"
        self._stage = "test" if self._split == "test" else "val"
        self._step, self._returned_loss = f"{self._word}_step", False
        self._loader = self._index = 0
        self._check_step()
        self._leaving = ExitStack()
        if is_trial:
            self._leaving.enter_context(driver.trial())
        self._leaving.callback(setattr, driver, "stage", driver.stage)
        driver.stage, driver.logbook.entries[self._stage] = self._stage, {}
        with self._between_batches():
            if self._stage == "test":
                self._set_up_test()
            else:
                getattr(driver.module, "on_validation_model_zero_grad", lambda: None)()
            driver.call(f"on_{self._word}_start")
            driver.call(f"on_{self._word}_epoch_start")

    def _check_step(self) -> None:
        module = self._driver.module
        if self._step not in self._driver.own:
            raise ConfigError(f"{type(module).__name__} has no {self._step}.")
        try:
            if self._sets[1:]:
                signature(getattr(module, self._step)).bind(None, 0, 0)
        except TypeError:
            raise ConfigError(
                f"There are several {self._split} sets, so {self._step} must take dataloader_idx."
            ) from None

    @contextmanager
    def _between_batches(self) -> Iterator[None]:
        """A hook that draws samples must not change training's draws."""
        seed = rng.derive_seed(self._driver.global_step, "hooks")
        with rng.fork_rng(seed, self._driver.device), evaluating(self._driver.module):
            yield

    def _set_up_test(self) -> None:
        """A `setup` that builds layers, whatever the stage, must not undo their training."""
        module = self._driver.module
        if "setup" in self._driver.own:
            held = dict(module.named_children()) | dict(module.named_parameters(recurse=False))
            weights = {
                k: v.clone() for k, v in module.state_dict().items() if isinstance(v, Tensor)
            }
            module.setup(stage="test")
            for name, part in held.items():
                setattr(module, name, part)
            module.to(self._driver.device).load_state_dict(weights, strict=False)

    def start_set(self, name: str) -> None:
        self._loader, self._index = self._sets.index(name), 0

    def run_batch(self, batch: Batch, rows: int) -> tuple[Batch, Tensor | None]:
        """The batch as the step got it, and the loss that it returned."""
        driver, several = self._driver, bool(self._sets[1:])
        driver.logbook.rows, driver.logbook.loader = rows, self._loader if several else None
        position = (self._index, self._loader) if several else (self._index,)
        self._index += 1
        with nullcontext() if rows else keeping(driver.module, is_module_or_metric):
            batch = driver.transferred(batch, self._loader)
            self._batch_hook("start", batch, *position)
            returned = driver.call_step(self._step, batch, *position)
            self._batch_hook("end", returned, batch, *position)
        driver.logbook.rows = driver.logbook.loader = None
        if isinstance(returned, Mapping):
            named = (v for k, v in returned.items() if short_name(str(k), self._stage) == "loss")
            returned = next(named, None)
        is_loss = isinstance(returned, Tensor) and returned.dim() == 0
        self._returned_loss |= is_loss
        return batch, returned if is_loss else None

    def _batch_hook(self, when: str, *args: object) -> None:
        self._driver.call(f"on_{self._word}_batch_{when}", *args)

    def finish(self, measured: dict[str, float], loss_name: str | None) -> dict[str, float]:
        """Add the logged values to what runner `measured`, and settle which is the loss."""
        driver, logbook = self._driver, self._driver.logbook
        with self._leaving, self._between_batches():
            logged = logbook.reduce(self._stage, {})
            if f"on_{self._word}_epoch_end" in driver.own:
                driver.call(f"on_{self._word}_epoch_end")
                logged = logbook.reduce(self._stage, logged)
            driver.call(f"on_{self._word}_end")
            logbook.reset(self._stage)
            if self._stage == "test":
                driver.call("teardown", stage="test")
        returned = any(driver.ranks.gather(self._returned_loss))
        values = {k: v for k, v in measured.items() if returned or not k.endswith("/loss")}
        names = self._names(logged)
        if (loss := self._loss_among(names, loss_name, returned)) is not None:
            values = {k: v for k, v in values.items() if not k.endswith("/loss")}
        own: dict[str, float] = {}
        for (name, loader), value in logged.items():
            prefixes = [self._split] if not loader else []
            prefixes += [] if loader is None else [self._sets[loader]]
            for each in {names[name]} | ({"loss"} if name == loss else set()):
                if each != "loss" or name == loss:
                    own |= {f"{prefix}/{each}": value for prefix in prefixes}
        for name in own.keys() & values.keys():
            warn(f"Both the module and an evaluator give {name}. The module's is kept.")
        return values | dict(sorted(own.items(), key=lambda item: not item[0].endswith("/loss")))

    def _names(self, logged: Mapping[Key, float]) -> dict[str, str]:
        """What each logged name is called after `val/`. Two never get the same."""
        short = {name: short_name(name, self._stage) for name, _ in logged}
        taken = list(short.values())
        return {name: new if taken.count(new) == 1 else name for name, new in short.items()}

    def _loss_among(
        self, names: Mapping[str, str], asked: str | None, returned: bool
    ) -> str | None:
        short = {name: short_name(name, self._stage) for name in names}
        wanted = short_name(asked, "val") if asked else "loss"
        if found := [name for name in names if short[name] == wanted]:
            return found[0]
        if asked and self._stage == "val":
            raise ConfigError(
                f"task.loss_name is '{asked}', which {self._step} doesn't log. "
                f"{did_you_mean(asked, names)}"
            )
        alike = [name for name in names if "loss" in name.lower()]
        return alike[0] if len(alike) == 1 and not returned else None
