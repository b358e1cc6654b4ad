"""Models with a frozen part, and data and hooks for them. test_frozen.py copies this file."""

import os
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

import runner

ROWS = []
not_saved = ("ROWS",)
"""The rows of each batch that the first frozen layer has computed."""
SCALE = [1.0]


class Counted(nn.Conv2d):
    def forward(self, x):
        ROWS.append(len(x))
        return super().forward(x) * SCALE[0]


class Quirk(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.settings = kind, 0, SimpleNamespace(shift=0.0)

    def forward(self, x):
        x = x + self.settings.shift
        if self.kind == "counts":
            self.calls += 1
        if self.kind in ("clips", "clips not"):  # Only the last row is this bright.
            return x.clamp(max=50) if self.kind == "clips" else x
        if self.kind == "mixes":
            return x / x.max()
        return functional.dropout(x, 0.1, self.training) if self.kind == "dropout" else x


class Nested(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        self.quirk = quirk
        torch.manual_seed(0)  # As pretrained weights are the same for every seed.
        layers = Counted(3, 32, 5), Quirk(quirk), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3)
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.backbone.requires_grad_(False).train(quirk in ("dropout", "statistics"))
        self.backbone[2].train(quirk == "statistics")
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 3))
        if quirk == "hooked":
            self.backbone[0].register_forward_hook(lambda *_: None)

    def forward(self, x):
        if self.quirk == "gradients":
            x = x + self.head[1].bias.view(3, 1, 1)
        return self.head(self.backbone(x))


class Flat(nn.Module):
    """As torchvision's ResNet, with functions between the layers."""

    def __init__(self, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.quirk, self.pool = quirk, nn.MaxPool2d(2)
        self.first, self.second = Counted(3, 32, 5), nn.Conv2d(32, 32, 3)
        self.requires_grad_(False)
        self.fc, self._gain = nn.Linear(32, 3), 1.0

    def forward(self, x):
        early = self.pool(functional.relu(self.first(x)))
        late = self.pool(self.second(early)).flatten(2).mean(2) * self._gain
        if self.quirk == "jitters later" and self.training and SCALE[1:] == [1.0]:
            late = late * (1 + (torch.rand(()) < 0.3))
        late = late * SCALE[-1]
        if self.quirk == "peeks":
            late = late + self.fc.weight.detach().sum(0)
        if self.quirk == "stashes":
            self._early = early
        return self.fc(late) + (early.mean((2, 3))[:, :3] if self.quirk == "skips" else 0)


class Text(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.quirk, self.encoder = quirk, Encoder().requires_grad_(False)
        self.head = nn.Linear(16, 3)

    def forward(self, ids, mask):
        states = self.encoder(ids, mask)["states"]
        if self.quirk == "reads padding":
            return self.head(states.mean(1))
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 256), nn.Linear(256, 512), nn.Linear(512, 16))

    def forward(self, ids, mask):
        ROWS.append(len(ids))
        return {"states": self.layers(ids)}


class Images(torch.utils.data.Dataset):
    def __init__(self, noisy=False):
        self.x = torch.rand(50, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        self.noisy = noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + (torch.rand(()) if self.noisy else 0), row % 3


def augmented():
    return {"train": Images(noisy=True), "val": Held()}


class Bright(Images):
    def __getitem__(self, row):
        return self.x[row] * (1000 if row == 49 else 1), row % 3


class Held(Images):
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return self.x[row].flip(1), row % 3


class Texts(Images):
    def __getitem__(self, row):
        return (self.x[row, 0, 0, : 6 + row % 7] * 8).long() + 1, row % 3


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in samples], batch_first=True)
    return {"ids": ids, "mask": ids != 0, "label": torch.tensor([y for _, y in samples])}


class Change(runner.Hook):
    """Changes the frozen part after the 7th step, which is in the second epoch."""

    def __init__(self, kind=None):
        self.kind = kind

    def on_step_end(self, trainer):
        step, backbone = trainer.counter.step, getattr(trainer.model, "backbone", None)
        if step == 7 and self.kind == "private":
            trainer.model._gain = 2.0
        if step == 7 and self.kind == "between":
            SCALE.append(2.0)
        if step == 7 and self.kind == "word":
            backbone[1].kind = "clips"
        if step == 10 and self.kind == "chance":
            SCALE.append(1.0)
        if step == 7 and self.kind == "weights":
            backbone[4].weight.data.neg_()
        if step == 7 and self.kind == "helper":
            backbone[1].settings.shift = 0.5
        if step == 7 and self.kind == "mode":
            backbone.train()
        if step == 7 and self.kind == "thaw":
            backbone.requires_grad_()
        if step == 10 and self.kind == "global":
            SCALE[0] = 2.0
        if step == int(os.environ.get("AT", 0)):
            os.kill(os.getpid(), 15)
