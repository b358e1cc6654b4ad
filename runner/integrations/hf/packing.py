"""`loader.pack`: running a transformer on a padded batch without computing on its padding.

There are two ways, and the result has the padded shape again after both. `rows` lays several texts
end to end in a row, with a mask that keeps them apart and positions that start again. `groups`
cuts the batch into a few of similar lengths, which suits any model that ignores padding.
"""

from __future__ import annotations

import copy
import heapq
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.tensors.devices import to_device
from runner.common.types import Batch
from runner.engine.evaluation import evaluating
from runner.engine.trial import keeping_attributes
from runner.errors import ConfigError
from runner.experiment.assembly.transforms import CANNOT_PACK, ModelContext, ModelTransform
from runner.integrations.hf.targets import GENERATED, TextTargets
from runner.tasks import as_result
from runner.tasks.batches import first_rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Way: TypeAlias = Literal["rows", "groups"]
Keywords: TypeAlias = dict[str, Batch]
_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")
_ENCODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask")
_UNPACKED = ("last_hidden_state", "pooler_output")
_DEPEND_ON_THE_ROW = (
    *("sliding_window", "window_size", "attention_window", "attention_chunk_size"),
    *("local_attention", "local_radius", "block_size", "expert_capacity"),
)
"""Settings that tie a token to its place in the row. A check on short texts would miss that."""
_TRIAL_ROWS = 6
_USUAL_WIDTH = 64
_COST_OF_A_CALL = 64
"""A group is cut in two only if that saves more than this many tokens of padding."""


class Packing(ModelTransform[dict[str, Way]]):
    """Applies `loader.pack`. Its state says how each body of the model is packed, by name."""

    key = "packing"
    depends_on = ("model", "task", "loader.pack")

    def apply(self, context: ModelContext, stored: dict[str, Way] | None) -> dict[str, Way] | None:
        if not is_wanted(context):
            return None
        if stored is None and context.data is not None:
            return _choose_ways(context, context.data.sample)
        found, sharded = bodies(context.model), context.ranks.sharded
        kept = {n: way for n, way in (stored or {}).items() if n in found and _suits(way, sharded)}
        for name, way in kept.items():
            vars(found[name])["forward"] = Packed(found[name], way)
        return kept

    def describe(self, state: dict[str, Way]) -> str | None:
        return "padding skipped" if state else None


def is_wanted(context: ModelContext) -> bool:
    """Whether to pack. Packing changes dropout's masks, so a user's own model has to ask.

    A model asks with `loader.pack=true`, or by having a module with `packs_by_default = True`.
    """
    settings = context.config.settings
    if settings.loader.pack != "auto":
        return settings.loader.pack
    asks = any(getattr(each, "packs_by_default", False) for each in context.model.modules())
    is_language = context.task.targets in (*GENERATED, TextTargets.TAGS)
    return (asks or is_language) and not settings.trainer.compile


def bodies(model: nn.Module) -> dict[str, PreTrainedModel]:
    """The innermost models of transformers that take tokens: the stacks, without their heads."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    found = {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    return {
        name: body
        for name, body in found.items()
        if not any(other is not body and isinstance(other, kind) for other in body.modules())
        if {"input_ids", "attention_mask"} <= signature(body.forward).parameters.keys()
        if not any(hasattr(each, "track_running_stats") for each in body.modules())
    }


class Packed:
    """Replaces a body's `forward`. A call with anything but padded tokens is passed on as it is."""

    def __init__(self, body: PreTrainedModel, way: Way) -> None:
        self.body, self.way = body, way
        self.__wrapped__: Callable[..., ModelOutput] = body.forward
        self.is_causal = any(getattr(each, "is_causal", False) is True for each in body.modules())
        self.takes_positions = "position_ids" in signature(body.forward).parameters
        # RoBERTa and its kin number their positions from beyond the padding's id.
        table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1
        self.widest = (getattr(body.config, "max_position_embeddings", None) or 2**30) - 2

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        given = kwargs | {"input_ids": args[0]} if len(args) == 1 else kwargs
        lengths = None if len(args) > 1 else self.lengths(given)
        if lengths is None or sum(lengths) > 0.9 * given["input_ids"].numel():
            return self.__wrapped__(*args, **kwargs)
        return self.run(given, lengths, _COST_OF_A_CALL)

    def lengths(self, kwargs: Keywords) -> list[int] | None:
        """The rows' lengths without padding, or None if the call can't be packed."""
        ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        known = (
            (*_TOKEN_ARGUMENTS, *_ENCODER_ARGUMENTS) if self.way == "groups" else _TOKEN_ARGUMENTS
        )
        others = [value for key, value in kwargs.items() if key not in (*known, "return_dict")]
        config, cached = self.body.config, kwargs.get("use_cache")
        if (
            torch.compiler.is_compiling()
            or not (isinstance(ids, Tensor) and isinstance(mask, Tensor))
            or not (ids.shape == mask.shape and ids.dim() == 2 and len(ids) > 1)
            or any(value is not None and value is not False for value in others)
            or (self.is_causal and cached is None and getattr(config, "use_cache", False))
        ):
            return None
        real = mask.cpu().numpy() != 0
        is_padded_right = real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all()
        return real.sum(1).tolist() if is_padded_right else None

    def run(self, kwargs: Keywords, lengths: list[int], call_cost: int) -> ModelOutput:
        if self.way == "groups":
            return self._in_groups(kwargs, lengths, call_cost)
        return self._in_rows(kwargs, lengths)

    def _in_rows(self, kwargs: Keywords, lengths: list[int]) -> ModelOutput:
        ids = kwargs["input_ids"]
        starts, shape = _layout(lengths, min(_USUAL_WIDTH, self.widest))
        # For each real token: its text, its place in that, and its flat index before and after.
        text = np.repeat(np.arange(len(lengths)), lengths)
        place = np.arange(len(text)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        indices = np.stack([text, place, text * ids.shape[1] + place, starts[text] + place])
        texts, places, before, after = to_device(torch.from_numpy(indices), ids.device)

        def packed(values: Tensor, filler: int = 0) -> Tensor:
            whole = values.new_full((shape[0] * shape[1],), filler)
            return whole.index_copy_(0, after, values).view(shape)

        owners = packed(texts, -1)
        allowed = owners[:, None, :, None] == owners[:, None, None, :]
        changed = {
            key: packed(kwargs[key].reshape(-1)[before])
            for key in ("input_ids", "token_type_ids")
            if kwargs.get(key) is not None
        }
        changed["attention_mask"] = self._mask(allowed.tril() if self.is_causal else allowed)
        if self.takes_positions:
            changed["position_ids"] = packed(places) + self.first_position
        output = _checked(self.__wrapped__(**kwargs | changed))
        real = output["last_hidden_state"].flatten(0, 1).index_select(0, after)
        hidden = real.new_zeros(ids.numel(), real.shape[1]).index_copy_(0, before, real)
        output["last_hidden_state"] = hidden = hidden.unflatten(0, ids.shape)
        if "pooler_output" in output:
            output["pooler_output"] = cast("nn.Module", self.body.pooler)(hidden)
        return output

    def _mask(self, allowed: Tensor) -> Tensor:
        if self.body.config._attn_implementation == "sdpa":
            return allowed
        added = torch.zeros_like(allowed, dtype=self.body.dtype)
        return added.masked_fill_(~allowed, torch.finfo(added.dtype).min)

    def _in_groups(self, kwargs: Keywords, lengths: list[int], call_cost: int) -> ModelOutput:
        ids, order = kwargs["input_ids"], np.argsort(lengths, kind="stable")
        ordered, indices = np.sort(lengths), to_device(torch.from_numpy(order), ids.device)
        outputs = []
        for start, end in pairwise([0, *_cuts(ordered, 0, len(ordered), call_cost), len(ordered)]):
            part = _part(kwargs, indices[start:end], int(ordered[end - 1]))
            outputs.append(_checked(self.__wrapped__(**part)))
        for each in outputs:
            hidden = each["last_hidden_state"]
            missing = ids.shape[1] - hidden.shape[1]
            each["last_hidden_state"] = nn.functional.pad(hidden, (0, 0, 0, missing))
        back = indices.argsort()
        joined = {key: torch.cat([each[key] for each in outputs])[back] for key in outputs[0]}
        return type(outputs[0])(**joined)


def _part(kwargs: Keywords, rows: Tensor | slice, length: int) -> Keywords:
    """A call's arguments for some of its rows, cut to `length` tokens."""
    return kwargs | {
        key: value[rows, :length] if key in _TOKEN_ARGUMENTS else value[rows]
        for key, value in kwargs.items()
        if isinstance(value, Tensor)
    }


def _checked(output: ModelOutput) -> ModelOutput:
    if others := [key for key in output if key not in _UNPACKED]:
        raise ValueError(f"{others[0]} can't be unpacked. Set loader.pack=false.")
    return output


def _layout(lengths: list[int], width: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Where each text starts in the flattened rows, and their shape.

    The longest text goes first, always to the emptiest row, so that the rows come out even.
    """
    most, longest_first = max(width, *lengths), np.argsort(np.negative(lengths), kind="stable")
    places = np.empty((len(lengths), 2), np.int64)
    for count in range(-(-sum(lengths) // most), len(lengths) + 1):
        rows = [(0, row) for row in range(count)]
        for text in longest_first.tolist():
            used, row = places[text] = rows[0]
            heapq.heapreplace(rows, (used + lengths[text], row))
        if (widest := max(rows)[0]) <= most:
            break
    return places[:, 1] * widest + places[:, 0], (count, widest)


def _cuts(ordered: np.ndarray, start: int, end: int, cost: int) -> Iterator[int]:
    """Where to cut these ascending lengths: at the place that saves the most padding, and again."""
    saved = np.arange(1, end - start + 1) * (ordered[end - 1] - ordered[start:end])
    if saved.max() > cost:
        cut = start + int(saved.argmax()) + 1
        yield from (*_cuts(ordered, start, cut, cost), cut, *_cuts(ordered, cut, end, cost))


def _ways_for(body: PreTrainedModel, sharded: bool) -> list[Way]:
    """The ways that are worth checking, the faster first."""
    needs_own_row = any(getattr(body.config, name, None) for name in _DEPEND_ON_THE_ROW)
    ways: list[Way] = ["groups"] if needs_own_row else ["rows", "groups"]
    return [way for way in ways if _suits(way, sharded)]


def _suits(way: Way, sharded: bool) -> bool:
    """Whether `way` can be used. Under FSDP, all processes must call a block equally often."""
    return way == "rows" or not sharded


def _choose_ways(context: ModelContext, sample: Batch) -> dict[str, Way]:
    """Pack each body in the fastest way that gives a real batch the same states and loss."""
    model, device, sharded = context.model, context.device, context.ranks.sharded
    trial, ways = copy.copy(context.task), dict[str, Way]()
    trial.val_model = None
    if found := bodies(model):
        batch = first_rows(sample, _TRIAL_ROWS)

        def loss() -> Tensor:
            with keeping_attributes(trial), rng.fork_rng(0, device):
                return as_result(trial.evaluate_batch(model, batch), 1).loss

        # If the padded batch fails too, the first step will say why.
        with suppress(Exception), evaluating(model):
            trial.prepare(model, device)
            plain, calls = _loss_and_calls(found, loss)
            for name, body in found.items():
                for way in _ways_for(body, sharded) if name in calls else ():
                    if _try_installing(Packed(body, way), calls[name], plain, loss):
                        ways[name] = way
                        break
    if not ways and context.config.settings.loader.pack is True:
        raise ConfigError(CANNOT_PACK)
    return ways


def _loss_and_calls(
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


def _try_installing(
    packed: Packed, call: Keywords, plain: Tensor, loss: Callable[[], Tensor]
) -> bool:
    """Install `packed` if it gives the padded call's states, and the `plain` loss."""
    vars(packed.body)["forward"] = packed
    with suppress(Exception):
        if _agrees(packed, call) and _is_close(plain, loss(), packed.body.dtype):
            return True
    del vars(packed.body)["forward"]
    return False


def _agrees(packed: Packed, kwargs: Keywords) -> bool:
    """Whether a call's first rows, cut to uneven lengths, get the same states packed and padded."""
    if (lengths := packed.lengths(kwargs)) is None:
        return False
    most = max(1, min(_USUAL_WIDTH, packed.widest) // 3)
    lengths = [max(1, min(n, most) // (1 + row % 2)) for row, n in enumerate(lengths[:4])]
    short = _part(kwargs, slice(4), max(lengths))
    mask = short["attention_mask"]
    real = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(mask.device)
    given = short | {"attention_mask": real.to(mask.dtype)}
    plain = packed.__wrapped__(**given)
    ours = packed.run(given, lengths, call_cost=0)
    pairs = [(plain["last_hidden_state"][real], ours["last_hidden_state"][real])]
    pairs += [(plain[key], ours[key]) for key in plain if key != "last_hidden_state"]
    return all(_is_close(one, other) for one, other in pairs)


def _is_close(plain: Tensor, packed: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether they agree within the rounding of `dtype`, by default that of `plain`."""
    rounding = 1e-4 if (dtype or plain.dtype).itemsize >= 4 else 3e-2
    return bool((plain.float() - packed.float()).norm() <= rounding * plain.float().norm())
