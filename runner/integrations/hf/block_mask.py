"""Attention over wide packed rows, in which each token sees only a few of the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch

_LEAST_BLOCK = 64
_MOST_EXPLICIT_KEYS = 512
"""Beyond this, attention weights take too much memory to be kept for the backward pass."""


def block_size(longest: int) -> int:
    """The queries in a block. Long texts get large blocks, as each has a copy of its keys."""
    return max(_LEAST_BLOCK, longest // 3)


def keys_in_blocks(longest: int) -> int:
    """About how many keys a block's queries see between them, with the cost of gathering those."""
    return 3 * (longest + block_size(longest)) // 2


class BlockMask(Tensor):
    """A mask (rows, 1, queries, keys) under which attention skips the keys that a block can't see.

    To any other function than `scaled_dot_product_attention`, it is the ordinary mask.
    """

    dense: Tensor
    keys: Tensor
    """For each block of queries, the flat indices of the keys that one of them sees."""
    allowed: Tensor
    """The mask of each block's queries and keys."""

    @staticmethod
    def of(dense: Tensor, size: int) -> BlockMask:
        rows, _, width, _ = dense.shape
        blocks = nn.functional.pad(dense, (0, 0, 0, -width % size)).view(rows, -1, size, width)
        seen = blocks.any(2)
        keys = (~seen).byte().argsort(stable=True)[..., : int(seen.sum(2).max())]
        allowed = blocks.take_along_dim(keys[:, :, None], 3).flatten(0, 1)[:, None]
        mask = dense.as_subclass(BlockMask)
        mask.dense, mask.allowed = dense, allowed | ~allowed.any(3, keepdim=True)
        mask.keys = (keys + width * torch.arange(rows, device=keys.device)[:, None, None]).flatten()
        return mask

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Batch],
        types: object,
        args: tuple[Batch, ...] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> Batch:
        options = dict(kwargs or {})
        is_attention = func is nn.functional.scaled_dot_product_attention
        mask, is_causal = options.get("attn_mask"), options.get("is_causal")
        if is_attention and isinstance(mask, cls) and len(args) == 3 and not is_causal:
            return mask.attend(*args, options)
        args, options = map_tensors((args, options), lambda each: getattr(each, "dense", each))
        return func(*args, **options)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Batch]
    ) -> Tensor:
        rows, heads, width, depth = query.shape
        blocks, _, size, seen = self.allowed.shape

        def in_blocks(by_token: Tensor) -> Tensor:
            return by_token.reshape(blocks, -1, *by_token.shape[-2:]).transpose(1, 2)

        query = in_blocks(nn.functional.pad(query.transpose(1, 2), (0, 0, 0, 0, 0, -width % size)))
        key, value = (
            in_blocks(each.transpose(1, 2).flatten(0, 1).index_select(0, self.keys))
            for each in (key, value)
        )
        is_plain = not (options.get("dropout_p") or options.get("enable_gqa"))
        if value.is_cpu and value.dtype.itemsize < 4 and is_plain and seen <= _MOST_EXPLICIT_KEYS:
            # In 16 bits, a CPU's matrix products are over twice as fast as its fused attention.
            scores = query @ key.mT * (options.get("scale") or depth**-0.5)
            output = scores.masked_fill(~self.allowed, -torch.inf).softmax(3) @ value
        else:
            options |= {"attn_mask": self.allowed}
            output = nn.functional.scaled_dot_product_attention(query, key, value, **options)
        return (
            output.transpose(1, 2)
            .reshape(rows, -1, heads, value.shape[3])[:, :width]
            .transpose(1, 2)
        )
