"""`self.logger` and its `experiment`: the usual calls of TensorBoard and W&B, sent to the run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partialmethod
from numbers import Real
from types import SimpleNamespace
from typing import TYPE_CHECKING, SupportsFloat

import torch
from torch import Tensor

from runner.common.artefacts import Artefact, prepared
from runner.common.tensors.devices import map_tensors
from runner.common.types import ModelOutput
from runner.errors import warn
from runner.integrations.lightning.classes import from_lightning

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer
    from runner.integrations.lightning.driver import Driver

_TAKEN = ("step", "epoch", "lr", "train/loss", "val/loss", "test/loss")
_IGNORED = (
    *("log_hyperparams", "add_hparams", "log_graph", "add_graph"),  # The run has both already.
    *("define_metric", "save", "flush", "close", "finalize"),
)


class Logger:
    """Holds what it is given until the step ends. A caller's own step numbers are not used."""

    name, version = "runner", 0

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.config = SimpleNamespace(update=lambda *_, **__: None)  # The run has its config.
        self.summary: dict[str, object] = {}
        self._scalars: dict[str, SupportsFloat] = {}
        self._artefacts: list[tuple[str, Artefact]] = []

    experiment = property(lambda self: self)
    save_dir = dir = property(lambda self: self.log_dir)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that logs pictures often asks first which logger it has."""
        name = "WandbLogger" if self._driver.settings.has_wandb else "TensorBoardLogger"
        return from_lightning(self._driver.module, f"loggers.{name}")

    @property
    def log_dir(self) -> str:
        run = getattr(self._driver.trainer, "run", None)
        return str(run.folder if run else self._driver.settings.folder or ".")

    def send(self, trainer: Trainer) -> bool:
        """Hand everything over. Returns whether there were scalars."""
        self.log(self.summary)
        values = {f"logger/{n}" if n in _TAKEN else n: v for n, v in self._scalars.items()}
        trainer.record(values)
        for name, artefact in self._artefacts:
            trainer.report("on_artefact", name, artefact)
        self.clear()
        return bool(values)

    def clear(self) -> None:
        self.summary, self._scalars, self._artefacts = {}, {}, []

    def _publish(self, name: str, kind: str, **content: object) -> None:
        if not self._driver.is_trial and self._driver.ranks.is_main:
            self._artefacts.append((name, prepared(name, {"kind": kind, "quiet": True, **content})))

    def add_scalar(self, tag: str, scalar_value: SupportsFloat, *_: object, **__: object) -> None:
        if not self._driver.is_trial:
            self._scalars[tag] = map_tensors(scalar_value, lambda each: each.detach().clone())

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, SupportsFloat], *_: object, **__: object
    ) -> None:
        self.log({main_tag: tag_scalar_dict})

    def add_image(
        self,
        tag: str,
        img_tensor: Tensor,
        global_step: object = None,
        walltime: object = None,
        dataformats: str = "CHW",
    ) -> None:
        image, axes = torch.as_tensor(img_tensor), dataformats.upper()
        for axis in (axis for axis in "NC" if axis not in axes):
            image, axes = image[None], axis + axes
        scale = (0, 255) if image.dtype == torch.uint8 else (0, 1)
        image = image.permute(*map(axes.index, "NCHW"))
        self._publish(tag, "image", image=image, layout="NCHW", range=scale)

    add_images = partialmethod(add_image, dataformats="NCHW")

    def add_figure(
        self, tag: str, figure: ModelOutput, *_: object, close: bool = True, **__: object
    ) -> None:
        from matplotlib import pyplot

        self._publish(tag, "image", image=figure)
        if close:
            for each in figure if isinstance(figure, list) else [figure]:
                pyplot.close(each)

    def add_text(self, tag: str, text_string: str, *_: object, **__: object) -> None:
        self._publish(tag, "text", text=text_string)

    def log(self, data: Mapping[str, ModelOutput], *_: object, **__: object) -> None:
        from runner.common.pictures import is_picture

        for name, value in data.items():
            items = list(value) if isinstance(value, list | tuple) and value else [value]
            if isinstance(value, Mapping):
                self.log({f"{name}/{key}": each for key, each in value.items()})
            elif isinstance(value, Real) or set(getattr(value, "shape", [0])) <= {1}:
                self.add_scalar(name, value)
            elif all(isinstance(each, str) for each in items):
                self._publish(name, "text", text=items)
            elif all(_is_wandbs(each, "Image") for each in items):
                captions = [each._caption for each in items if each._caption]
                self.log_image(name, [each.image for each in items], caption=captions or None)
            elif _is_wandbs(value, "Table"):
                self.log_table(name, value.columns, value.data)
            elif is_picture(value):
                self._publish(name, "image", image=value)
            else:
                warn(f"The logger got a {type(items[0]).__name__} as '{name}'. It is not stored.")

    def log_metrics(self, metrics: Mapping[str, ModelOutput], step: object = None) -> None:
        self.log(metrics)

    def log_image(
        self, key: str, images: object, step: object = None, caption: object = None, **_: object
    ) -> None:
        self._publish(key, "image", image=images, caption=caption)

    def log_table(
        self,
        key: str,
        columns: Sequence[str] | None = None,
        data: Sequence[Sequence[object]] = (),
        dataframe: ModelOutput = None,
        step: object = None,
    ) -> None:
        if dataframe is not None:
            columns, data = dataframe.columns, dataframe.to_numpy()
        rows = [[_cell(each) for each in row] for row in data]
        names = range(len(rows[0]) if rows else 0) if columns is None else columns
        self._publish(key, "table", columns=list(map(str, names)), rows=rows)

    log_text = log_table

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name in _IGNORED:
            return lambda *_, **__: None
        if not name.startswith(("add_", "log", "watch", "unwatch")):
            raise AttributeError(f"Under runner, self.logger has no '{name}'.")
        return lambda *_, **__: warn(f"What the logger's {name} is given is not stored.")


def _is_wandbs(value: object, kind: str) -> bool:
    return type(value).__name__ == kind and type(value).__module__.startswith("wandb.")


def _cell(value: object) -> object:
    """A table's cell. One that holds a picture or a sound gives only the name of its class."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, str | Real | list | None) else f"({type(value).__name__})"
