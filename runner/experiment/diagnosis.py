"""Explaining why a step fails: mistakes that only a real batch shows, and a lack of memory."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.common.failures import OUT_OF_MEMORY, is_out_of_memory, user_frames
from runner.common.processes.settings import peak_memory
from runner.common.tensors.containers import outline
from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch
from runner.engine.trainer import Trainer
from runner.engine.trial import keeping_attributes
from runner.errors import ConfigError, RunnerError
from runner.experiment.assembly.data import RunData
from runner.loading import Loader
from runner.loading.ready_made import BatchLoader


def try_evaluation(trainer: Trainer, sets: dict[str, Loader], data: RunData) -> None:
    """Score one batch of each set, so that an evaluator fails now and not after an epoch."""
    if trainer.scores.evaluators and sets:
        with explaining(data), keeping_attributes(trainer.task):
            trainer.score({name: _first_batch(loader) for name, loader in sets.items()})


@contextmanager
def explaining(data: RunData) -> Iterator[None]:
    """Pass an error of the block through `explained`."""
    try:
        yield
    except Exception as error:
        if (mistake := explained(error, data)) is error:
            raise
        raise mistake from error


def explained(error: BaseException, data: RunData) -> BaseException:
    """The error of a first batch, with that batch's shapes and advice.

    If none of the failing code is the user's, the settings are to blame, and it is a `ConfigError`.
    """
    frames = traceback.extract_tb(error.__traceback__)
    in_task = any(frame.name in ("fit_batch", "fit_step", "evaluate_batch") for frame in frames)
    ordinary = isinstance(error, RuntimeError | ValueError | TypeError | IndexError)
    if not (in_task and ordinary) or isinstance(error, RunnerError) or is_out_of_memory(error):
        return error
    note = "The batch was: " + str(outline(data.sample, _dtype_and_shape)).replace("'", "")[:300]
    advice = _advice(str(error), note, data.sample)
    if user_frames(error):
        error.add_note(f"{note}\n{advice}".strip())
        return error
    usual = "Check the arguments of `model` and `task` against that; `runner config` shows them."
    reason = str(error).partition("\n")[0]
    mistake = ConfigError(
        f"The model and task can't process the first batch: {reason}\n{note}\n{advice or usual}"
    )
    mistake.__cause__ = error
    return mistake


def blame_model_if_large(error: BaseException, trainer: Trainer) -> None:
    """Add a note if the update failed, or if the weights and their state take most memory."""
    weights, moments = list(trainer.model.parameters()), list[Tensor]()
    for each in trainer.step.optimizers.values():
        map_tensors(list(each.optimizer.state.values()), moments.append)

    def size(tensors: Sequence[Tensor]) -> int:
        return sum(trainer.ranks.local_shard(tensor).nbytes for tensor in tensors)

    saved, gradients = size(weights + moments), size([w for w in weights if w.requires_grad])
    if trainer.device.type == "cpu":
        needed, reached = 2 * saved + gradients, peak_memory()
    else:
        needed, reached = saved + gradients, torch.accelerator.max_memory_allocated(trainer.device)
    in_update = any(f.name == "_step_optimizers" for f in traceback.extract_tb(error.__traceback__))
    if in_update or needed > reached / 2 > 0:
        error.add_note(
            f"{OUT_OF_MEMORY} The weights take {size(weights) / 1e9:.2g} GB, and training them "
            f"takes {needed / 1e9:.2g} GB or more at any batch size. Train fewer of them, with "
            "freeze or model.lora; keep less state, with optimizer=sgd optimizer.momentum=0; or "
            "share them out, with trainer.devices=N trainer.strategy=fsdp."
        )


def _first_batch(loader: Loader) -> Loader:
    return loader if loader.is_blank else BatchLoader([loader.sample()[0]], loader.options)


def _advice(message: str, note: str, batch: Batch) -> str:
    """The fix for the commonest mistakes in what a data set returns."""
    if "float64" in note and "double" in message.lower():
        return "Have the data set return float32, as with x.astype('float32') or x.float()."
    if "uint8" in note and ("Byte" in message or "unsigned char" in message):
        return "Have the data set return float32, as with x.float() / 255 for pixels."
    if "forward() takes" in message:
        return "Inputs in a list or tuple are separate arguments. For one input, return a tensor."
    if "forward() missing" in message:
        if isinstance(batch, list | tuple) and len(batch) == 2:
            return (
                "The model gets only the sample's inputs. Give that argument a default, or call "
                "the model yourself in a task's fit_batch."
            )
        return "For samples such as (a, b, target), set loader.inputs=2."
    if "forward() got an unexpected keyword" in message:
        return "A dict's other keys go to the model by name. Leave that one out of the sample."
    return ""


def _dtype_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype)[6:]} {'nested' if tensor.is_nested else (*tensor.shape,)}"
