"""`loader.pack`: running a transformer on a padded batch without computing on its padding.

There are three ways, and the result has the padded shape again after each. `rows` lays several
texts end to end in a row, with a mask that keeps them apart and positions that start again.
`shared` also lays out only once the tokens that texts begin with alike, which suits a decoder.
`groups` cuts the batch into a few of similar lengths, which suits any model that ignores padding.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from runner.integrations.hf.block_mask import BlockMask, block_size, keys_in_blocks
from runner.integrations.hf.layouts import Layout, PrefixTree, end_to_end, group_cuts
from runner.integrations.hf.targets import GENERATED, TextTargets
from runner.tasks import as_result
from runner.tasks.batches import first_rows, first_tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Way: TypeAlias = Literal["shared", "rows", "groups"]
Keywords: TypeAlias = dict[str, Batch]
_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")
_ENCODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask")
_UNPACKED = ("last_hidden_state", "pooler_output")
_DEPEND_ON_THE_ROW = (
    *("attention_window", "local_attention", "local_radius"),
    *("block_size", "expert_capacity"),
)
"""Settings that tie a token to its place in the row. A check on short texts would miss that."""
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
"""More such settings, which have no effect on a decoder's row that is no wider than they are."""
_TRIAL_TOKENS = 512
_USUAL_WIDTH, _WIDEST_MASK = 64, 4096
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
            vars(found[name])["forward"] = Packed(found[name], way, sharded)
        return kept

    def describe(self, state: dict[str, Way]) -> str | None:
        if "shared" in state.values():
            return "padding and shared prompts skipped"
        return "padding skipped" if state else None


def is_wanted(context: ModelContext) -> bool:
    """Whether to pack. Packing changes dropout's masks, so a user's own model has to ask.

    A model asks with `loader.pack=true`, or by having a module with `packs_by_default = True`.
    """
    settings = context.config.settings
    if settings.loader.pack != "auto":
        return settings.loader.pack
    asks = any(getattr(each, "packs_by_default", False) for each in context.model.modules())
    is_language = context.task.targets in (*GENERATED, TextTargets.TAGS, TextTargets.PREFERENCE)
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


def shares_prompts(model: nn.Module, width: int) -> bool:
    """Whether the check has shown that rows of this width may share the states of their start."""
    found = (vars(body).get("forward") for body in bodies(model).values())
    return any(isinstance(f, Packed) and f.way == "shared" and width <= f.widest for f in found)


class Packed:
    """Replaces a body's `forward`. A call with anything but padded tokens is passed on as it is."""

    def __init__(self, body: PreTrainedModel, way: Way, sharded: bool = False) -> None:
        self.body, self.way, self.sharded = body, way, sharded
        self.least_saving = 0.1
        """The share of a call's tokens that packing must save, to be worth its own cost."""
        self.__wrapped__: Callable[..., ModelOutput] = body.forward
        self.is_causal = any(getattr(each, "is_causal", False) is True for each in body.modules())
        self.takes_positions = "position_ids" in signature(body.forward).parameters
        # RoBERTa and its kin number their positions from beyond the padding's id.
        table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1
        windows = (getattr(body.config, name, None) for name in _WINDOWS)
        self.window = min(
            (each for each in windows if type(each) is int and each > 0), default=None
        )
        positions = getattr(body.config, "max_position_embeddings", None) or 2**30
        self.widest = min(positions - 2, self.window or positions)

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        given = kwargs | {"input_ids": args[0]} if len(args) == 1 else kwargs
        if len(args) > 1 or (lengths := self.lengths(given)) is None:
            return self.__wrapped__(*args, **kwargs)
        most = (1 - self.least_saving) * given["input_ids"].numel()
        if self.way == "groups" or (self.window and max(lengths) > self.window):
            if sum(lengths) <= most and not self.sharded:
                return self.in_groups(given, lengths, _COST_OF_A_CALL)
        else:
            layout = self._layout(given, lengths)
            if min(sum(lengths), math.prod(layout.shape)) <= most:
                return self.in_rows(given, lengths, layout)
        return self.__wrapped__(*args, **kwargs)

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

    def _layout(self, kwargs: Keywords, lengths: list[int]) -> Layout:
        apart = end_to_end(lengths, min(_USUAL_WIDTH, self.widest))
        if self.way != "shared":
            return apart
        # With twice as many keys as the model is wide, attention takes as long as all the rest.
        balance, keys = 2 * self.body.config.hidden_size, self._most_keys(lengths)

        def cost(shape: tuple[int, int]) -> int:
            return shape[0] * shape[1] * (balance + min(shape[1], keys))

        tree = _prefix_tree(kwargs, lengths)
        width = min(
            tree.widths(min(self.widest, _WIDEST_MASK)), key=lambda each: cost(tree.shape(each))
        )
        return tree.layout(width) if cost(tree.shape(width)) < cost(apart.shape) else apart

    def in_rows(self, kwargs: Keywords, lengths: list[int], layout: Layout) -> ModelOutput:
        ids, shape = kwargs["input_ids"], layout.shape
        # For each real token: its place in its text, and its flat index before and after.
        text = np.repeat(np.arange(len(lengths)), lengths)
        place = np.arange(len(text)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        indices = np.stack([place, text * ids.shape[1] + place, layout.slots])
        places, before, after = to_device(torch.from_numpy(indices), ids.device)

        def packed(values: Tensor) -> Tensor:
            return values.new_zeros(shape[0] * shape[1]).index_copy_(0, after, values).view(shape)

        # A token sees those that belong to its text, whichever other texts they belong to as well.
        lowest, highest = to_device(torch.from_numpy(layout.owners(text)), ids.device)
        own = lowest[:, None, :, None]
        allowed = (lowest[:, None, None, :] <= own) & (own <= highest[:, None, None, :])
        changed = {
            key: packed(kwargs[key].reshape(-1)[before])
            for key in ("input_ids", "token_type_ids")
            if kwargs.get(key) is not None
        }
        changed["attention_mask"] = self._mask(
            allowed.tril() if self.is_causal else allowed, lengths
        )
        if self.takes_positions:
            changed["position_ids"] = packed(places) + self.first_position
        output = _checked(self.__wrapped__(**kwargs | changed))
        real = output["last_hidden_state"].flatten(0, 1).index_select(0, after)
        hidden = real.new_zeros(ids.numel(), real.shape[1]).index_copy_(0, before, real)
        output["last_hidden_state"] = hidden = hidden.unflatten(0, ids.shape)
        if "pooler_output" in output:
            output["pooler_output"] = cast("nn.Module", self.body.pooler)(hidden)
        return output

    def _most_keys(self, lengths: list[int]) -> int:
        """The width from which attention is computed in blocks, and so costs no more."""
        has_blocks = self.way == "shared" and self.body.config._attn_implementation == "sdpa"
        return keys_in_blocks(max(lengths)) if has_blocks else 2**30

    def _mask(self, allowed: Tensor, lengths: list[int]) -> Tensor:
        if allowed.shape[-1] > self._most_keys(lengths):
            return BlockMask.of(allowed, block_size(max(lengths)))
        if self.body.config._attn_implementation == "sdpa":
            return allowed
        added = torch.zeros_like(allowed, dtype=self.body.dtype)
        return added.masked_fill_(~allowed, torch.finfo(added.dtype).min)

    def in_groups(self, kwargs: Keywords, lengths: list[int], call_cost: int) -> ModelOutput:
        ids, order = kwargs["input_ids"], np.argsort(lengths, kind="stable")
        ordered, indices = np.sort(lengths), to_device(torch.from_numpy(order), ids.device)
        outputs = []
        cuts = group_cuts(ordered, 0, len(ordered), call_cost)
        for start, end in pairwise([0, *cuts, len(ordered)]):
            part = _part(kwargs, indices[start:end], int(ordered[end - 1]))
            outputs.append(_checked(self.__wrapped__(**part)))
        for each in outputs:
            hidden = each["last_hidden_state"]
            missing = ids.shape[1] - hidden.shape[1]
            each["last_hidden_state"] = nn.functional.pad(hidden, (0, 0, 0, missing))
        back = indices.argsort()
        joined = {key: torch.cat([each[key] for each in outputs])[back] for key in outputs[0]}
        return type(outputs[0])(**joined)


def _part(kwargs: Keywords, rows: Tensor, length: int) -> Keywords:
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


def _prefix_tree(kwargs: Keywords, lengths: list[int]) -> PrefixTree:
    ids = kwargs["input_ids"].long()
    if (segments := kwargs.get("token_type_ids")) is not None:
        ids = ids + (segments.long() << 32)
    return PrefixTree([row[:n] for row, n in zip(ids.cpu().numpy(), lengths, strict=True)])


def _ways_for(body: PreTrainedModel, sharded: bool) -> list[Way]:
    """The ways that are worth checking, the faster first."""
    packed, ways = Packed(body, "rows"), list[Way]()
    if not any(getattr(body.config, name, None) for name in _DEPEND_ON_THE_ROW):
        if packed.is_causal and packed.takes_positions:
            ways.append("shared")
        if not any(getattr(body.config, name, None) for name in _WINDOWS):
            ways.append("rows")
    return ways if sharded else [*ways, "groups"]


def _suits(way: Way, sharded: bool) -> bool:
    """Whether `way` can be used. Under FSDP, all processes must call a block equally often."""
    return way != "groups" or not sharded


def _choose_ways(context: ModelContext, sample: Batch) -> dict[str, Way]:
    """Pack each body in the fastest way that gives a real batch the same states and loss."""
    model, device, sharded = context.model, context.device, context.ranks.sharded
    trial, ways = copy.copy(context.task), dict[str, Way]()
    trial.val_model = None
    if found := bodies(model):
        ids = first_tensor(sample)
        tokens_in_row = 1 if ids is None else max(1, math.prod(ids.shape[1:]))
        batch = first_rows(sample, min(6, max(2, _TRIAL_TOKENS // tokens_in_row)))

        def loss() -> Tensor:
            with keeping_attributes(trial), rng.fork_rng(0, device):
                return as_result(trial.evaluate_batch(model, batch), 1).loss

        # If the padded batch fails too, the first step will say why.
        with suppress(Exception), evaluating(model):
            trial.prepare(model, device)
            plain, calls = _loss_and_calls(found, loss)
            for name, body in found.items():
                for way in _ways_for(body, sharded) if name in calls else ():
                    if _try_installing(Packed(body, way, sharded), calls[name], plain, loss):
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
    vars(packed.body)["forward"], usual, packed.least_saving = packed, packed.least_saving, 0
    with suppress(Exception):
        if _agrees(packed, call) and _is_close(plain, loss(), packed.body.dtype):
            packed.least_saving = usual
            return True
    del vars(packed.body)["forward"]
    return False


def _agrees(packed: Packed, call: Keywords) -> bool:
    """Whether made-up texts get the same states packed and padded, whatever their neighbours."""
    if packed.lengths(call) is None:
        return False
    given, lengths = _made_up_call(call, min(_USUAL_WIDTH, packed.widest))
    ids, real = given["input_ids"], given["attention_mask"].bool()
    if packed.way == "groups":  # A text's neighbours in a group are other rows, and padding.
        layout = Layout(np.flatnonzero(real.cpu().numpy()), ids.shape, np.arange(len(ids)))
    elif packed.way == "rows":
        layout = end_to_end(lengths, sum(lengths))
    else:
        layout = _prefix_tree(given, lengths).layout(sum(lengths))

    def run(tokens: Tensor) -> tuple[ModelOutput, Tensor]:
        call = given | {"input_ids": tokens}
        with _recording_states(packed.body, layout.shape) as states:
            if packed.way == "groups":
                return packed.__wrapped__(**call), torch.stack(states)
            return packed.in_rows(call, lengths, layout), torch.stack(states)

    output, states = run(ids)
    for key, alone in packed.in_groups(given, lengths, call_cost=0).items():
        chosen = real if key == "last_hidden_state" else slice(None)
        if not _is_close(alone[chosen], output[key][chosen]):
            return False
    # A leak may be smaller than the rounding of bf16. But with the same shapes, the rounding is
    # the same too, unless the tokens decide how many of them each expert gets.
    has_experts = any("experts" in name for name, _ in packed.body.named_modules())
    slots = torch.full_like(ids, -1).masked_scatter(real, torch.from_numpy(layout.slots).to(ids))
    others = torch.where(ids == ids.max(), ids - 1, ids.max())
    for own in (slots[text, real[text]] for text in (1, 2)):
        before, after = states[:, own], run(ids.where(torch.isin(slots, own), others))[1][:, own]
        change, size = (each.flatten(1).norm(dim=1) for each in (before - after, before))
        if not (change <= size * (1e-5 if has_experts else 0)).all():
            return False
    return True


@contextmanager
def _recording_states(body: PreTrainedModel, shape: tuple[int, int]) -> Iterator[list[Tensor]]:
    """Each layer's output for each token. The sum of them all may round a small leak away."""
    states: list[Tensor] = []

    def record(_: nn.Module, __: object, output: object) -> None:
        found = first_tensor(output)
        if found is not None and found.shape == (*shape, body.config.hidden_size):
            states.append(found.flatten(0, 1).to(torch.float32, copy=True))

    with ExitStack() as hooks:
        for module in body.modules():
            hooks.enter_context(module.register_forward_hook(record))
        yield states


def _made_up_call(call: Keywords, width: int) -> tuple[Keywords, list[int]]:
    """A call like this one on four uneven texts that fit in `width`. Three begin alike."""
    lengths = [max(1, width * share // 36) for share in (12, 9, 7, 4)]
    ids, most = call["input_ids"], lengths[0]
    draws = torch.Generator().manual_seed(0)
    top = max(8, int(ids.max()))
    tokens = torch.randint(top // 2, top, (4, most), generator=draws)
    tokens[1, : most // 3], tokens[2, : most // 5] = tokens[0, : most // 3], tokens[0, : most // 5]
    real = torch.arange(most) < torch.tensor(lengths)[:, None]
    made = {"input_ids": tokens, "attention_mask": real, "token_type_ids": torch.zeros_like(tokens)}
    given = _part(call, torch.arange(4, device=ids.device) % len(ids), most)
    return given | {k: v.to(call[k]) for k, v in made.items() if call.get(k) is not None}, lengths


def _is_close(plain: Tensor, packed: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether they agree within the rounding of `dtype`, by default that of `plain`."""
    rounding = 1e-4 if (dtype or plain.dtype).itemsize >= 4 else 3e-2
    return bool((plain.float() - packed.float()).norm() <= rounding * plain.float().norm())
