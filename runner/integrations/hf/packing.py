"""Runs a transformer on a padded batch without computing on its padding.

There are two ways, and the result has the padded shape again after both. `rows` lays several texts
end to end in a row, with a mask that keeps them apart and positions that start again. `groups`
cuts the batch into a few of similar lengths, which suits any model that ignores padding.
"""

from __future__ import annotations

import heapq
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors.devices import to_device
from runner.common.types import Batch

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Way: TypeAlias = Literal["rows", "groups"]
Keywords: TypeAlias = dict[str, Batch]
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_OF_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_UNPACKED = ("last_hidden_state", "pooler_output")
_DEPEND_ON_THE_ROW = (
    *("sliding_window", "window_size", "attention_window", "attention_chunk_size"),
    *("local_attention", "local_radius", "block_size", "expert_capacity"),
)
"""Settings whose effect a check on short texts wouldn't show."""
_USUAL_WIDTH = 64
_COST_OF_A_CALL = 64
"""In tokens: a group is cut in two only if that saves more padding than this."""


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


def ways_for(body: PreTrainedModel) -> list[Way]:
    """Those worth checking, the faster first."""
    needs_own_row = any(getattr(body.config, name, None) for name in _DEPEND_ON_THE_ROW)
    return ["groups"] if needs_own_row else ["rows", "groups"]


class Packed:
    """Stands for a body's `forward`. A call with anything but padded tokens goes on as it is."""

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

    def install(self) -> None:
        vars(self.body)["forward"] = self

    def remove(self) -> None:
        del vars(self.body)["forward"]

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        given = kwargs | {"input_ids": args[0]} if len(args) == 1 else kwargs
        lengths = None if len(args) > 1 else self.lengths(given)
        if lengths is None or sum(lengths) > 0.9 * given["input_ids"].numel():
            return self.__wrapped__(*args, **kwargs)
        return self.run(given, lengths)

    def lengths(self, kwargs: Keywords) -> list[int] | None:
        """Of the rows, if the call is one that can be packed."""
        ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        known = (*_BY_TOKEN, *_OF_ENCODER) if self.way == "groups" else _BY_TOKEN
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

    def run(
        self, kwargs: Keywords, lengths: list[int], call_cost: int = _COST_OF_A_CALL
    ) -> ModelOutput:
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
        output["last_hidden_state"] = hidden.unflatten(0, ids.shape)
        if "pooler_output" in output:
            output["pooler_output"] = cast("nn.Module", self.body.pooler)(output[_UNPACKED[0]])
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
            rows, longest = indices[start:end], int(ordered[end - 1])
            part = {
                key: value[rows, :longest] if key in _BY_TOKEN else value[rows]
                for key, value in kwargs.items()
                if isinstance(value, Tensor)
            }
            outputs.append(_checked(self.__wrapped__(**kwargs | part)))
        for each in outputs:
            missing = ids.shape[1] - each["last_hidden_state"].shape[1]
            each["last_hidden_state"] = nn.functional.pad(each[_UNPACKED[0]], (0, 0, 0, missing))
        back = indices.argsort()
        joined = {key: torch.cat([each[key] for each in outputs])[back] for key in outputs[0]}
        return type(outputs[0])(**joined)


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


def agrees(packed: Packed, kwargs: Keywords) -> bool:
    """Whether a call's first rows, cut to uneven lengths, get the same states packed and padded."""
    if (lengths := packed.lengths(kwargs)) is None:
        return False
    most = max(1, min(_USUAL_WIDTH, packed.widest) // 3)
    lengths = [max(1, min(n, most) // (1 + row % 2)) for row, n in enumerate(lengths[:4])]
    short = {
        key: value[:4, : max(lengths)] if key in _BY_TOKEN else value[:4]
        for key, value in kwargs.items()
        if isinstance(value, Tensor)
    }
    mask = short["attention_mask"]
    real = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(mask.device)
    given = kwargs | short | {"attention_mask": real.to(mask.dtype)}
    plain = packed.__wrapped__(**given)
    ours = packed.run(given, lengths, call_cost=0)
    pairs = [(plain[_UNPACKED[0]][real], ours[_UNPACKED[0]][real])]
    pairs += [(plain[key], ours[key]) for key in plain if key != _UNPACKED[0]]
    return all(is_close(one, other) for one, other in pairs)


def is_close(plain: Tensor, packed: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Within the rounding of `dtype`, which is by default their own."""
    rounding = 1e-4 if (dtype or plain.dtype).itemsize >= 4 else 3e-2
    return bool((plain.float() - packed.float()).norm() <= rounding * plain.float().norm())
