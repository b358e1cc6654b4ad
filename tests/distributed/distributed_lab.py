"""A user's module for the tests of several processes. As a script, it makes a list of runs."""

import gc
import json
import os
import shutil
import signal
import sys
from itertools import zip_longest
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)

import runner

RANK = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def arrays(rows, classes=3):
    source = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 6, generator=source)
    return x, x[:, :classes].argmax(1), torch.rand(rows, generator=source) + 0.1


class Noisy(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * torch.randn(6), self.y[row]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def data(kind="plain", classes=3, train=49, val=101, test=1):
    """With batches of 16 or 8, the last training batch has fewer rows than there are processes."""

    def split(rows):
        x, y, weight = arrays(rows, classes)
        plain = TensorDataset(x, y)
        tokens = (x.abs() * 3).long().clamp(max=4)
        return {
            "weighted": lambda: TensorDataset(x, y, weight),
            "numbers": lambda: TensorDataset(x, x[:, :2].sum(1)),
            "tokens": lambda: TensorDataset(tokens, tokens.roll(1, 1).masked_fill(x < -0.3, -100)),
            "ctc": lambda: TensorDataset(tokens, tokens[:, :2].clamp(max=3).sort(1, True)[0]),
            "noisy": lambda: Noisy(x, y),
            "stream": lambda: Stream(x, y),
            "batches": lambda: DataLoader(plain, batch_sampler=torch.arange(rows).split(16)),
        }.get(kind, lambda: plain)()

    return {"train": split(train), "val": split(val), "test": split(test)}


LOADED = []
not_saved = ("LOADED",)
"""The training rows that this process has loaded in the run so far."""


class Rows(Dataset):
    def __init__(self, total, rows, noise=0.0):
        self.total, self.rows, self.noise = total, list(rows), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        x, y, _ = arrays(self.total)
        LOADED.extend([self.rows[place]] * (self.total == 48))
        return x[self.rows[place]] + self.noise * torch.randn(6), y[self.rows[place]]


def part(total, rank):
    """The first process runs out long before the second, and has no test row at all."""
    return range(total // 4, total) if rank else range(total // 4)


class RowStream(IterableDataset):
    def __init__(self, total, rows=None):
        self.rows = Rows(total, range(total) if rows is None else rows)

    def __iter__(self):
        return (self.rows[place] for place in range(len(self.rows)))


class Shardable(RowStream):
    def shard(self, num_shards, index):
        assert num_shards == 2
        return RowStream(self.rows.total, part(self.rows.total, index))


def file_rows(total, files):
    for file in files:
        yield from ({"input": x, "label": y} for x, y in RowStream(total, part(total, file)))


def pairs(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x[::2] - x[1::2], y[::2]


def shards(kind, only_train=False):
    """`joined` has the batches that the two parts should make together."""

    def joined(total):
        halves = [torch.tensor(part(total, rank), dtype=torch.long).split(8) for rank in (0, 1)]
        batches = zip_longest(*halves, fillvalue=torch.tensor([], dtype=torch.long))
        return [torch.cat(batch).tolist() for batch in batches]

    def files(total):
        import datasets

        arguments = {"total": total, "files": [0, 1]}
        return datasets.IterableDataset.from_generator(file_rows, gen_kwargs=arguments)

    def split(total):
        whole, own = Rows(total, range(total)), Rows(total, part(total, RANK))
        drawn = WeightedRandomSampler(torch.ones(total), total)
        return {
            "joined": lambda: DataLoader(whole, batch_sampler=joined(total)),
            "whole": lambda: whole,
            "own_table": lambda: own,
            "own_stream": lambda: RowStream(total, own.rows),
            "own_sampler": lambda: DataLoader(whole, 8, sampler=own.rows),
            "shardable": lambda: Shardable(total),
            "files": lambda: files(total),
            "sampler": lambda: DataLoader(
                whole, 8, sampler=DistributedSampler(whole, shuffle=False, drop_last=total == 1)
            ),
            "twice": lambda: DataLoader(own, 8, sampler=DistributedSampler(own)),
            "drawn": lambda: DataLoader(whole, 16, sampler=drawn),
            "noisy": lambda: DataLoader(Rows(total, whole.rows, 0.1), 8, sampler=drawn),
            "pairs": lambda: DataLoader(whole, 8, sampler=range(48), collate_fn=pairs),
        }[kind]()

    return split(48) if only_train else {"train": split(48), "val": split(21), "test": split(1)}


class Loads(runner.Hook):
    def on_train_start(self, trainer):
        LOADED.clear()

    def on_train_end(self, trainer):
        (trainer.run.folder / f"loaded-{RANK}.json").write_text(json.dumps(LOADED))


class Net(nn.Module):
    """`spare` is never used, and `rare` only for some rows, which may all be in one process."""

    def __init__(self, outputs=3, width=8, noisy=False, spare=True):
        super().__init__()
        self.stem = nn.Linear(6, width)
        self.noise = nn.Sequential(*[nn.BatchNorm1d(width), nn.Dropout(0.2)] * noisy)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.rare = nn.Linear(6, width)
        self.spare = nn.Linear(2, 2) if spare else None
        self.calls = 0
        self.head = nn.Linear(width, outputs)
        self.register_buffer("level", torch.zeros(()))
        self.noisy = noisy

    def encode(self, x):
        hidden = self.noise(self.stem(x))
        chosen = x[:, :1] > 1.6
        self.calls += self.training and torch.is_grad_enabled()
        if self.spare is None and self.calls == 1:  # The first step uses every weight.
            hidden = hidden + 0 * self.rare(x)
        if chosen.any():
            hidden = hidden + self.rare(x) * chosen
        if self.noisy and self.training:  # A buffer that training reads as well as writes.
            self.level += 0.1 * x.mean()
        for block in self.blocks:
            hidden = block(hidden + self.level.clone()).tanh()
        return hidden

    def forward(self, x):
        return self.head(self.encode(x))


class MixedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.exact = nn.LayerNorm(6), nn.Linear(6, 50_000), nn.Linear(6, 3)

    def forward(self, x):
        if self.training and RANK:
            weights = self.named_parameters()
            types = {name: str(each.dtype) for name, each in weights if name.endswith("weight")}
            Path("gathered.json").write_text(json.dumps(types))
        hidden = self.linear(self.norm(x))[:, :6]
        with torch.autocast("cpu", enabled=False):
            return self.exact(hidden.float())


def mixed():
    return nn.Sequential(MixedBlock())


class NoWholeCopy(runner.Hook):
    """Under FSDP, no ordinary tensor as large as a block's weight outlasts a step."""

    def on_step_start(self, trainer):
        if trainer.ranks.sharded and trainer.counter.step in (0, 5):
            gc.collect()
            held = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
            whole = [each for each in held if each.shape == (512, 512) and not each.is_meta]
            assert not any(each.untyped_storage().nbytes() for each in whole)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 50_000) for _ in range(2))

    def forward(self, x):
        return self.experts[RANK](x)[:, :3]


class ByParts(runner.Task):
    """It never calls the model itself, and it counts its own process's rows."""

    seen = 0

    def __init__(self, counting=False, **options):
        super().__init__(**options)
        self.counting = counting

    def fit_batch(self, model, batch):
        x, y = batch
        self.seen += int(y.sum()) if model.training and self.counting else 0
        logits = model.head(model.encode(x)) * (1 + self.seen * 1e-3 * model.training)
        loss = nn.functional.cross_entropy(logits, y) + 0.1 * model.head.weight.square().sum()
        return runner.BatchResult(loss, output=logits, target=y, values={"mean_x": x.mean()})

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = state["seen"]


class Thaw(runner.Hook):
    def on_step_start(self, trainer):
        if trainer.counter.step == 2:
            trainer.model.stem.requires_grad_(True)
            trainer.optimizer.add_param_group({"params": trainer.model.stem.parameters()})


class Act(runner.Hook):
    """After one step, one process does something out of the ordinary."""

    def __init__(self, do, step, rank=1):
        self.do, self.step, self.rank = do, step, rank

    def on_step_end(self, trainer):
        if trainer.counter.step != self.step or self.rank not in (RANK, None):
            return
        if self.do == "stop":
            trainer.stop()
        elif self.do == "term":
            os.kill(os.getpid(), signal.SIGTERM)
        elif self.do == "evaluate":
            trainer.evaluate(trainer.val_data)
        elif self.do == "ruin":  # The loss stays finite.
            trainer.ranks.local_shard(trainer.model.spare.weight.data).fill_(torch.nan)


class Pruner(runner.Hook):
    main_process_only = True
    schedule = runner.Schedule(1e-5, "minute")

    def on_due(self, trainer):
        Path(f"pruner-{RANK}").touch()

    def on_metrics(self, trainer, row):
        if row["epoch"] == 2:
            trainer.stop("pruned")


def carry_out(name, words):
    """`resume`, and `damage` before it, act on the run whose name stands before the colon."""
    folder = name.partition(":")[0]
    try:
        if words[0] == "damage" and RANK == 0:
            newest = max(Path(folder).glob("checkpoints/*.shards/rank-00001.safetensors"))
            newest.write_bytes(newest.read_bytes()[:-1] + b"?")
            shutil.copytree(newest.parent, newest.parent.with_name("step-00000001.shards"))
        if words[0] in ("resume", "damage"):
            return runner.resume(folder, words[1:], quiet=True)
        return runner.train([*words, f"run.dir={folder}"], quiet=True)
    except BaseException as error:
        return {"raised": type(error).__name__, "message": str(error)}


if __name__ == "__main__":
    runs = json.loads(Path(sys.argv[1]).read_text())
    outcomes = {name: carry_out(name, words) for name, words in runs.items()}
    Path(f"outcomes-{RANK}.json").write_text(json.dumps(outcomes))
