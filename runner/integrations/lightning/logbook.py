"""What a module gives to `self.log`, reduced as Lightning would and named as runner does."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from runner.common.tensors.devices import has_float64, to_device
from runner.common.types import StateDict
from runner.engine.meter import Series, add_up, mean
from runner.errors import ConfigError
from runner.integrations.lightning.classes import is_metric

if TYPE_CHECKING:
    from torchmetrics import Metric

    from runner.integrations.lightning.driver import Driver

_PREFIXES = {
    split: re.compile(rf"^({words})[/_]|_({words})$")
    for split, words in (("train", "train(ing)?"), ("val", "val(id(ation)?)?"), ("test", "test"))
}
_REDUCTIONS = ("mean", "sum", "max", "min")


def short_name(name: str, split: str) -> str:
    """`acc` for `val_acc`, `val/acc` or `acc_val`."""
    return _PREFIXES[split].sub("", name, count=1) or name


def short_names(names: Iterable[str], split: str) -> dict[str, str]:
    """Each name's `short_name`, unless two would get the same."""
    short = {name: short_name(name, split) for name in names}
    taken = list(short.values())
    return {name: new if taken.count(new) == 1 else name for name, new in short.items()}


@dataclass
class Entry:
    """One name's values over an epoch, or over a held-out set."""

    reduction: str
    is_forked: bool
    """Whether the name is logged for each step as well."""
    metric: str | None = None
    """The name of the torchmetrics object in the module, if that keeps the values."""
    total: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The reduced value so far, and the count."""
    pending: Series = field(default_factory=Series)

    def saved(self) -> StateDict:
        """The fields, once the pending values are in `total`."""
        for value, count in self.pending.drain():
            if self.reduction in ("mean", "sum"):
                add_up([(value, count if self.reduction == "mean" else 1)], self.total)
            else:
                both = (value, self.total[0]) if self.total[1] else (value,)
                self.total = [max(both) if self.reduction == "max" else min(both), 1.0]
        return {name: value for name, value in vars(self).items() if name != "pending"}

    def combined(self, totals: list[list[float]]) -> float:
        """The value, from each process's total."""
        values = [value for value, count in totals if count]
        if not values:
            return math.nan
        if self.reduction == "mean":
            return mean([sum(values), sum(count for _, count in totals)])
        if self.reduction == "sum":
            return sum(values)
        return max(values) if self.reduction == "max" else min(values)


Key = tuple[str, int | None]
"""A logged name, and the number of its held-out set if there are several."""


class Logbook:
    """Takes the place of Lightning's result collection."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.latest: dict[str, Tensor] = {}
        """Lightning's `callback_metrics`, under the module's own names."""
        self.of_steps: dict[str, Tensor] = {}
        """The last value of each name that is logged for steps, until it is recorded."""
        self.entries: dict[str, dict[Key, Entry]] = {"train": {}, "val": {}, "test": {}}
        self.rows: int | None = None
        """The rows of the batch in progress: 0 for filler, and None between batches."""
        self.loader: int | None = None
        self._share = 1.0
        self._of_batches = set[str]()
        """The names whose `batch_size` is not the rows of a pass, and so is taken as a batch's."""

    @contextmanager
    def passing(self, rows: int, of: int) -> Iterator[None]:
        """A pass over some `of` a batch's rows. What counts once a batch counts by their share."""
        self.rows, self._share = rows, rows / of if rows else 1.0
        with ExitStack() as afterwards:
            afterwards.callback(setattr, self, "_share", 1.0)
            for each in self._driver.module.modules() if self._share < 1 else ():
                if type(each).__name__ == "MeanMetric" and is_metric(each):
                    afterwards.callback(setattr, each, "update", each.update)
                    vars(each)["update"] = partial(_update_mean, each.update, self._share)
            yield

    def log(
        self,
        name: str,
        value: Tensor | float | Metric,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., object] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """As `LightningModule.log`. Values are always recorded, and reduced over the processes."""
        stage, rows = self._driver.stage, self.rows
        if stage not in self.entries:
            return
        in_batch = stage == "train" and rows is not None
        on_step = in_batch if on_step is None else on_step and rows is not None
        on_epoch = not in_batch or bool(on_epoch)
        is_plain = isinstance(value, Tensor) or not is_metric(value)
        metric = None if is_plain else cast("Metric", value)
        number = None if metric is not None else self._as_number(name, value)
        if on_step and in_batch:
            if metric is not None:
                number = self._as_number(name, _last_forward(name, metric))
            assert number is not None
            step_name = f"{name}_step" if on_epoch else name
            self.latest[name] = self.latest[step_name] = self.of_steps[step_name] = number
        if not on_epoch and metric is None:
            return
        key = (name, self.loader if add_dataloader_idx else None)
        if (entry := self.entries[stage].get(key)) is None:
            reduction = _reduction(name, reduce_fx) if on_epoch else "none"
            path = None if metric is None else self._path_of(name, metric)
            entry = self.entries[stage][key] = Entry(reduction, on_step, path)
        if metric is None and number is not None and rows != 0:
            if self._share < 1 and batch_size not in (None, rows):
                self._of_batches.add(name)
            share = self._share if name in self._of_batches else 1
            entry.pending.add(number, batch_size * share if batch_size else rows or 1)

    def _as_number(self, name: str, value: object) -> Tensor:
        """The value on the module's device. Neither way there waits for the device."""
        device = self._driver.device
        if isinstance(value, Tensor) and value.numel() == 1:
            return to_device(value.detach().reshape(()).clone(), device)
        if isinstance(value, Real):
            dtype = torch.float64 if has_float64(device) else torch.float32
            return torch.full((), float(value), dtype=dtype, device=device)
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(f"self.log('{name}', ...) needs one number, but got {found}.")

    def _path_of(self, name: str, metric: Metric) -> str:
        for path, module in self._driver.module.named_modules():
            if module is metric:
                return path
        raise ConfigError(
            f"self.log('{name}', ...) got a metric that isn't part of the module. Keep it as an "
            "attribute, or in a ModuleList or ModuleDict."
        )

    def totals(self) -> dict[str, object]:
        """What each name has added up: a mean's weight matters too."""
        entries = (each for of_stage in self.entries.values() for each in of_stage.items())
        totals = ((key[0], each.reduction, each.saved()["total"]) for key, each in entries)
        return {f"'{name}'": total[: 1 + (how == "mean")] for name, how, total in totals}

    def take_steps(self) -> dict[str, float]:
        """The latest values of steps, as means over the processes."""
        own = {name: float(value) for name, value in self.of_steps.items()}
        self.of_steps = {}
        everyone = self._driver.ranks.gather(own)
        names = dict.fromkeys(name for each in everyone for name in each)
        found = {name: [each[name] for each in everyone if name in each] for name in names}
        return {name: sum(values) / len(values) for name, values in found.items()}

    def reduce(self, stage: str, known: dict[Key, float]) -> dict[Key, float]:
        """The epoch's values. Metrics in `known` aren't computed again: a hook may reset them."""
        entries, values = self.entries[stage], {}
        own = {key: entry.saved() for key, entry in entries.items()}
        everyone = self._driver.ranks.gather(own)
        for key in dict.fromkeys(key for each in everyone for key in each):
            theirs = [each[key] for each in everyone if key in each]
            entry = entries.setdefault(key, replace(Entry(**theirs[0]), total=[0.0, 0.0]))
            if entry.reduction == "none":
                continue
            if entry.metric is None:
                values[key] = entry.combined([each["total"] for each in theirs])
            elif key in known:
                values[key] = known[key]
            else:
                computed = self._driver.module.get_submodule(entry.metric).compute()
                values[key] = float(self._as_number(key[0], computed))
            suffix = "" if key[1] is None else f"/dataloader_idx_{key[1]}"
            for fork in ("", "_epoch") if entry.is_forked else ("",):
                self.latest[key[0] + fork + suffix] = torch.full(
                    (), values[key], device=self._driver.device
                )
        return values

    def reset(self, stage: str) -> None:
        for entry in self.entries[stage].values():
            if entry.metric is not None:
                self._driver.module.get_submodule(entry.metric).reset()
        self.entries[stage] = {}

    def state_dict(self) -> StateDict:
        entries = {name: entry.saved() for (name, _), entry in self.entries["train"].items()}
        return {"latest": self.latest, "of_steps": self.of_steps, "entries": entries}

    def load_state_dict(self, state: StateDict) -> None:
        self.latest, self.of_steps = (
            to_device(dict(state[name]), self._driver.device) for name in ("latest", "of_steps")
        )
        self.entries["train"] = {
            (name, None): Entry(**saved | {"total": list(saved["total"])})
            for name, saved in state["entries"].items()
        }


def _update_mean(
    update: Callable[..., None], share: float, value: Tensor, weight: object = None
) -> None:
    is_of_batch = weight is None and not getattr(value, "ndim", 0)
    update(value, share if is_of_batch else 1.0 if weight is None else weight)


def _last_forward(name: str, metric: Metric) -> object:
    if metric._forward_cache is None:
        raise ConfigError(
            f"self.log('{name}', ...) wants the metric's value for this step. Call the metric "
            "itself in place of its `update`, or log it with on_step=False, on_epoch=True."
        )
    return metric._forward_cache


def _reduction(name: str, reduce_fx: str | Callable[..., object]) -> str:
    said = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if said not in _REDUCTIONS:
        raise ConfigError(
            f"self.log('{name}', ...) has reduce_fx={said}. Use one of {', '.join(_REDUCTIONS)}."
        )
    return said
