"""`runner predict` through a module's `predict_step`, and the hooks around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.artefacts import plain
from runner.common.tensors import rng
from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch, ModelOutput
from runner.errors import ConfigError
from runner.integrations.lightning.classes import BATCH_HOOKS
from runner.tasks import Decoder, batches
from runner.tasks.decoders import Columns, Names

if TYPE_CHECKING:
    from runner.integrations.lightning.driver import Driver

Form = Callable[[Batch], Batch]
_FORMS: tuple[Form, ...] = (lambda x: [x, None], lambda x: x, lambda x: [x], lambda x: [*x, None])
"""The batches that a module may expect. A list goes first, as a tensor can pass for one."""


class PredictStep(Decoder):
    """A tensor or list is the column `prediction`. A dict or tuple gives a column for each part."""

    def __init__(
        self, driver: Driver, hooks: set[str], classes: Names, target_names: Names
    ) -> None:
        super().__init__(driver.task, classes, target_names)
        self._driver, self._hooks, self._index = driver, hooks, 0
        self._form: Form | None = None

    @property
    def export_problem(self) -> str | None:  # type: ignore[override]
        name, own = type(self._driver.module).__name__, self._driver.own
        hooks = self._hooks - (set(BATCH_HOOKS) - own) - {"transfer_batch_to_device"}
        if "forward" not in own:
            return f"{name} has no forward, which an export calls. Add one."
        if uncalled := ", ".join(sorted(hooks)):
            fix = "Do that work in forward."
            findings.fail("predict_step", f"An export has {name}.forward without {uncalled}. {fix}")
        return None

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        driver = self._driver
        if not self._index:
            driver.stage = "predict"
            driver.set_up_again("predict")
            driver.emit("on_predict_start")
            driver.emit("on_predict_epoch_start")
        inputs = map_tensors(inputs, Tensor.cpu)  # The transfer hooks begin on the host.
        self._form = self._form or self._find_form(inputs)
        self._index += 1
        parts = dict(_parts("prediction", self._step(self._form, inputs, self._index - 1)))
        if not parts:
            raise ConfigError("predict_step returned nothing to write. Return the predictions.")
        self.main_column = next(iter(parts))
        return parts

    def _find_form(self, inputs: Batch) -> Form:
        """Try each form on one row. New rows have no targets, so None stands in their place."""
        errors = []
        for form in _FORMS:
            try:
                with self._driver.trial(), rng.fork_rng(device=self._driver.device):
                    self._step(form, map_tensors(inputs, lambda each: each[:1].clone()), 0)
                return form
            except Exception as error:
                errors.append(error)
        errors[0].add_note(
            "The batch was [inputs, None], as new rows have no targets. The inputs alone failed "
            f"too: {errors[1]!r}. To predict with forward, add 'task.ignore=[predict_step]'."
        )
        raise errors[0]

    def _step(self, form: Form, inputs: Batch, index: int) -> ModelOutput:
        driver = self._driver
        batch = driver.transferred(form(inputs), 0)
        driver.emit("on_predict_batch_start", batch, index)
        if "predict_step" in driver.own:
            output = driver.call_step("predict_step", batch, index, 0)
        else:
            output = batches.call(driver.module, batch if form is _FORMS[1] else batch[0])
        driver.emit("on_predict_batch_end", output, batch, index)
        return output

    def finish(self) -> None:
        self._index = 0
        self._driver.emit("on_predict_epoch_end")
        self._driver.emit("on_predict_end")
        self._driver.tear_down("predict")

    def values(self, output: ModelOutput) -> np.ndarray:
        main = output[self.main_column]
        return main if isinstance(main, np.ndarray) else np.zeros(len(main))

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        if len({len(part) for part in output.values()}) > 1:
            sizes = ", ".join(f"{name} has {len(part)}" for name, part in output.items())
            raise ConfigError(f"Each part that predict_step returns needs a value a row: {sizes}.")
        as_column = super().columns
        return {
            name: as_column(part, None)["prediction"] if isinstance(part, np.ndarray) else part
            for name, part in output.items()
        }


def _parts(name: str, output: ModelOutput) -> Iterator[tuple[str, np.ndarray | list[object]]]:
    if isinstance(output, Tensor):
        is_half = output.dtype in (torch.float16, torch.bfloat16)
        yield from _parts(name, (output.float() if is_half else output).detach().cpu().numpy())
    elif isinstance(output, Mapping | tuple):
        named = output._asdict() if hasattr(output, "_asdict") else output
        if isinstance(named, tuple):
            named = {f"{name}_{n}" if n else name: part for n, part in enumerate(named)}
        for key, part in named.items():
            yield from _parts(str(key), part)
    elif isinstance(output, list):
        yield name, list(map(plain, output))
    elif output is not None:
        array = np.atleast_1d(output)
        yield name, array if array.dtype.kind in "biuf" else array.tolist()
