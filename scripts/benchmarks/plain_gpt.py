"""A character-level GPT in plain PyTorch, with the settings that nanoGPT gives for a CPU.

4 layers, 4 heads, width 128, context 64, no biases or dropout; 2,000 steps of 12 random windows;
AdamW at 1e-3 with 100 steps of warm-up and a cosine down to 1e-4; gradients clipped at 1.
It leaves out nanoGPT's evaluations and checkpoints during training, which would add to its time.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
BATCH, STEPS, WARMUP, PEAK_LR, FINAL_LR = 12, 2000, 100, 1e-3, 1e-4


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        small = 0.02 / math.sqrt(2 * LAYERS)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), linear(WIDTH, 3 * WIDTH))
        self.out = linear(WIDTH, WIDTH, small)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False),
            linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            linear(4 * WIDTH, WIDTH, small),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(
            *(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False)
        )

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss on windows of CONTEXT + 1 ids."""
        hidden = self.body(F.embedding(windows[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(
            F.linear(hidden, self.tokens).flatten(0, 1), windows[:, 1:].flatten()
        )


def rate(step: int) -> float:
    if step < WARMUP:
        return PEAK_LR * (step + 1) / (WARMUP + 1)
    height = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
    return FINAL_LR + (PEAK_LR - FINAL_LR) * height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    text = arguments.text.read_text(encoding="utf-8")
    known = {character: number for number, character in enumerate(sorted(set(text)))}
    ids, cut = (
        torch.tensor([known[character] for character in text]),
        len(text) - round(len(text) / 10),
    )
    train, val = ids[:cut].unfold(0, CONTEXT + 1, 1), ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)

    model = Model(len(known))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(model(batch).item() * len(batch) for batch in val.split(64)) / len(val)
    print(json.dumps({"metrics": {"val/loss": loss}}))


if __name__ == "__main__":
    main()
