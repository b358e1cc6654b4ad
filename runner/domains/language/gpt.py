"""A small causal transformer that predicts the next token."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.common import arguments
from runner.errors import ConfigError, DataError

ROTARY_BASE = 10_000


class Rotary(nn.Module):
    """Rotates each pair of a head's features by an angle that grows with the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, context: int, size: int) -> None:
        super().__init__()
        speeds = ROTARY_BASE ** -(torch.arange(0, size, 2, dtype=torch.float32) / size)
        angles = torch.outer(torch.arange(context, dtype=torch.float32), speeds)
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        length, size = x.shape[-2:]
        turned = x * self.cos[:length] + x.roll(size // 2, -1) * self.sin[:length]
        return turned.to(x.dtype)


class CausalAttention(nn.Module):
    def __init__(
        self, width: int, heads: int, dropout: float, rotary: Rotary | None, qk_norm: bool
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.qk_norm = heads, dropout, qk_norm
        self.qkv = nn.Linear(width, 3 * width)
        self.rotary = rotary
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            query, key = _unit_rms(query), _unit_rms(key)
        if self.rotary is not None:
            query, key = self.rotary(query), self.rotary(key)
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def _unit_rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6).to(x.dtype)


def _squared_relu(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu2": _squared_relu}


class Block(nn.Module):
    def __init__(self, attention: CausalAttention, width: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.norm1 = nn.LayerNorm(width)
        self.attention = attention
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(attention.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x)))
        hidden = ACTIVATIONS[self.activation](self.up(self.norm2(x)))
        return x + self.dropout(self.down(hidden))


class GPT(nn.Module):
    """(N, T) token ids in, with T up to `context`; (N, T, vocabulary) next-token logits out.

    `dropout` applies to the embedding, the attention and the residual branches.
    conf/model/gpt.yaml describes the other options.
    """

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        positions: str = "learned",
        qk_norm: bool = False,
        activation: str = "gelu",
        zero_init: bool = False,
        tie_head: bool = True,
    ) -> None:
        super().__init__()
        counts = {"vocabulary": vocabulary, "context": context, "width": width, "depth": depth}
        for name, value in (*counts.items(), ("heads", heads)):
            arguments.whole_number(f"model.{name}", value)
        if width % heads:
            raise ConfigError(
                f"model.width ({width}) must be a multiple of model.heads ({heads}).\n"
                f"Try model.width={math.ceil(width / heads) * heads}."
            )
        arguments.share("model.dropout", dropout)
        positions = arguments.one_of("model.positions", positions, ("learned", "rotary"))
        is_rotary = positions == "rotary"
        if is_rotary and width % (2 * heads):
            raise ConfigError(
                f"Rotary positions need an even number of features in each head, not "
                f"{width // heads}.\nTry model.width={width + heads}."
            )
        activation = arguments.one_of("model.activation", activation, ACTIVATIONS)
        arguments.flag("model.qk_norm", qk_norm)
        arguments.flag("model.zero_init", zero_init)
        arguments.flag("model.tie_head", tie_head)
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = None if is_rotary else nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        rotary = Rotary(context, width // heads) if is_rotary else None
        attention = partial(CausalAttention, width, heads, dropout, rotary, qk_norm)
        blocks = [Block(attention(), width, activation) for _ in range(depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tie_head:
            self.head.weight = self.tokens.weight

        # Small weights start the tied head near a uniform guess.
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        # Each block adds to the residual stream twice, whose variance must not grow with depth.
        for block in blocks:
            for layer in (block.attention.out, block.down):
                nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * depth))
                if zero_init:
                    nn.init.zeros_(layer.weight)
        if zero_init and not tie_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, ids: Tensor) -> Tensor:
        if ids.dim() != 2 or ids.is_floating_point():
            raise DataError(
                f"model=gpt needs integer token ids shaped (rows, tokens), got {ids.dtype} shaped "
                f"{tuple(ids.shape)}.\nGive it text: data=text data.path=FILE."
            )
        if ids.shape[1] > self.context:
            raise DataError(
                f"A row has {ids.shape[1]} tokens, but model.context is {self.context}.\n"
                f"Shorten the rows, or train with model.context={ids.shape[1]}."
            )
        x = self.tokens(ids.long())
        if self.positions is not None:
            x = x + self.positions(torch.arange(ids.shape[1], device=ids.device))
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
