"""Whether running out of memory is the batch's fault or the model's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.common.failures import OUT_OF_MEMORY
from runner.common.processes.settings import peak_memory
from runner.common.tensors.devices import map_tensors
from runner.engine.trainer import Trainer


def blame_model_if_large(error: BaseException, trainer: Trainer) -> None:
    """Adds a note, if what no batch size changes is over half of the memory that was reached."""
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
    if needed > reached / 2 > 0:
        error.add_note(
            f"{OUT_OF_MEMORY} The weights take {size(weights) / 1e9:.2g} GB, and training them "
            f"takes {needed / 1e9:.2g} GB or more at any batch size. Train fewer of them, with "
            "freeze or model.lora; keep less state, with optimizer=sgd optimizer.momentum=0; or "
            "share them out, with trainer.devices=N trainer.strategy=fsdp."
        )
