"""A small causal transformer that predicts the next token."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.common import checks
from runner.errors import ConfigError, DataError


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads, dropout)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    """(N, T) token ids in, with T up to `context`; (N, T, vocabulary) next-token logits out.

    Args:
        vocabulary, context: How many different tokens there are, and the most in a row.
        width, depth, heads: The embedding's size, and the numbers of blocks and attention heads.
        dropout: The rate in the embedding, the attention and the residual branches.
    """

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        counts = {"vocabulary": vocabulary, "context": context, "width": width, "depth": depth}
        for name, value in (*counts.items(), ("heads", heads)):
            checks.whole_number(f"model.{name}", value)
        if width % heads:
            raise ConfigError(
                f"model.width ({width}) must be a multiple of model.heads ({heads}).\n"
                f"Try model.width={math.ceil(width / heads) * heads}."
            )
        checks.share("model.dropout", dropout)
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        blocks = [Block(width, heads, dropout) for _ in range(depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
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
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = self.dropout(self.tokens(ids.long()) + self.positions(positions))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
