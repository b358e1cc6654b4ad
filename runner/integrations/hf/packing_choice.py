"""`loader.pack`: whether a transformer skips its padding, and in which way."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from runner.common.tensors import rng
from runner.common.types import Batch
from runner.config import Config
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.trial import keeping_attributes
from runner.errors import ConfigError
from runner.experiment.assembly.data import RunData
from runner.integrations.hf.packing import Keywords, Packed, Way, agrees, bodies, is_close, ways_for
from runner.integrations.hf.targets import GENERATED, TextTargets
from runner.tasks import Task, as_result
from runner.tasks.batches import first_rows

_TRIAL_ROWS = 6


def is_wanted(config: Config, task: Task) -> bool:
    """Dropout draws differently for a packed batch, so code of the user's own has to ask."""
    settings = config.settings
    if settings.loader.pack != "auto":
        return settings.loader.pack
    is_built_in = str(settings.model["_target_"]).startswith("runner.integrations.hf.model.")
    is_language = task.targets in (*GENERATED, TextTargets.TAGS)
    return (is_built_in or is_language) and not settings.trainer.compile


def repeat(model: nn.Module, ways: dict[str, Way], sharded: bool) -> dict[str, Way]:
    """Pack as an earlier run did. Returns the way of each body, by name."""
    found = bodies(model) if ways else {}
    kept = {name: way for name, way in ways.items() if name in found and _fits(way, sharded)}
    for name, way in kept.items():
        Packed(found[name], way).install()
    return kept


def _fits(way: Way, sharded: bool) -> bool:
    """Under FSDP, every process must call each block equally often."""
    return way == "rows" or not sharded


def choose(
    model: nn.Module, task: Task, data: RunData, config: Config, device: torch.device, ranks: Ranks
) -> dict[str, Way]:
    """Pack each body in the fastest way that gives a real batch the same states and loss."""
    trial, ways = copy.copy(task), dict[str, Way]()
    trial.val_model = None
    if found := bodies(model):
        batch = first_rows(data.sample, _TRIAL_ROWS)

        def loss() -> Tensor:
            with keeping_attributes(trial), rng.fork_rng(0, device):
                return as_result(trial.evaluate_batch(model, batch), 1).loss

        # If the padded batch fails too, the first step will say why.
        with suppress(Exception), evaluating(model):
            trial.prepare(model, device)
            plain, calls = _watching(found, loss)
            for name, body in found.items():
                for way in (way for way in ways_for(body) if _fits(way, ranks.sharded)):
                    if name in calls and _passes(Packed(body, way), calls[name], plain, loss):
                        ways[name] = way
                        break
    if not ways and config.settings.loader.pack is True:
        raise ConfigError(
            "loader.pack is true, but no way to skip padding gives this model the same loss. It "
            "takes a model of transformers, and batches of several rows of input_ids, padded on "
            "the right, with an attention_mask. Set loader.pack=auto."
        )
    return ways


def _watching(
    found: Mapping[str, nn.Module], loss: Callable[[], Tensor]
) -> tuple[Tensor, dict[str, Keywords]]:
    """The loss, and what each body was called with for it."""
    calls: dict[str, Keywords] = {}

    def note(name: str, _: nn.Module, args: tuple[Batch, ...], kwargs: Keywords) -> None:
        if len(args) < 2:
            calls[name] = kwargs | dict(zip(["input_ids"], args, strict=False))

    with ExitStack() as hooks:
        for name, body in found.items():
            hook = body.register_forward_pre_hook(partial(note, name), with_kwargs=True)
            hooks.callback(hook.remove)
        return loss(), calls


def _passes(packed: Packed, call: Keywords, plain: Tensor, loss: Callable[[], Tensor]) -> bool:
    """If it does, it is left installed."""
    packed.install()
    with suppress(Exception):
        if agrees(packed, call) and is_close(plain, loss(), packed.body.dtype):
            return True
    packed.remove()
    return False
