"""Runs each scenario on the CPU and on a device. `device_lab.py RULES [NAME...]`.

RULES is `cuda` or `mps` for the stand-in device, or `real` for a CUDA GPU.
"""

import csv
import json
import math
import sys
import traceback
import warnings
from collections import namedtuple
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import stand_in
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import IterableDataset, TensorDataset

import runner

STEPS = 4
ACCELERATOR = "cuda" if sys.argv[1] == "real" else stand_in.NAME
device = "cpu"


class Cramped(torch.nn.Linear):
    """Only three rows fit on the device, and any number on the CPU."""

    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        if len(x) > 3 and not x.is_cpu:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x.flatten(1))


class Waits(runner.Hook):
    """Collects the waits from the end of the second step to the end of the third.

    The first step is checked on the host, and the last one logs.
    """

    found = None

    def on_step_end(self, trainer):
        if trainer.counter.step == 2:
            stand_in.waits.clear()
        elif trainer.counter.step == 3:
            Waits.found = sorted(set(stand_in.waits))
        if trainer.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn" if trainer.counter.step == 2 else "default")


def note_wait(message, *_):
    if "synchronizing CUDA operation" in str(message):
        *_, outer, inner = (f for f in traceback.extract_stack()[:-1] if "warnings" not in f[0])
        stand_in.waits.append(" ".join(f"{Path(f[0]).name}:{f.name}" for f in (outer, inner)))


def points(kind="plain"):
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    return {
        "doubles": lambda: TensorDataset(x.double(), x[:, :1].double()),
        "there": lambda: TensorDataset(x.to(device), y.to(device)),
        "graphs": lambda: list(zip(x, y, strict=True)),
        "lines": lambda: [(row.expand(2 + n % 3, 4), y[n]) for n, row in enumerate(x)],
        "sparse": lambda: TensorDataset(x, (x[:, :3] > 0).float().to_sparse()),
        "soft": lambda: TensorDataset(x, x[:, :3].softmax(1)),
        "fractions": lambda: {"train": Spoilt(x, y + 0.5 * (torch.arange(60) == 41))},
        "outside": lambda: {"train": Spoilt(x, y + 9 * (torch.arange(60) == 41))},
        "masks": lambda: TensorDataset(
            x.view(20, 3, 4), y.repeat(2)[:80].view(20, 4).masked_fill(x[:20] > 1, 255)
        ),
    }[kind]()


class Spoilt(IterableDataset):
    """A stream, so that its bad label is first seen in a step."""

    def __init__(self, x, y):
        self.rows = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, where, non_blocking=False):
        return Graph(self.nodes.to(where, non_blocking=non_blocking))


Wrapped = namedtuple("Wrapped", "packed count")


def as_graph(samples):
    nodes, labels = map(torch.stack, zip(*samples, strict=True))
    return Graph(nodes), labels


def as_packed(samples):
    lines, labels = zip(*samples, strict=True)
    return Wrapped(pack_sequence(lines, enforce_sorted=False), len(lines)), torch.stack(labels)


class Lazy(nn.LazyLinear):
    def reset_parameters(self):
        """Draws on the CPU, as a GPU's generator gives other numbers."""
        for each in () if self.has_uninitialized_params() else self.parameters():
            each.data.copy_(torch.rand(each.shape) - 0.5)


class Net(nn.Module):
    def __init__(self, width: int = 3):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 4), Lazy(width)

    def forward(self, x):
        if isinstance(x, Wrapped):
            return self.head(self.rnn(x.packed)[1][-1])
        return self.head(x.nodes if isinstance(x, Graph) else x.float())


def per_position():
    return nn.Conv1d(3, 3, 1)


def own(kind, more=""):
    return f"data._target_=__main__.points data.kind={kind} model._target_=__main__.Net {more}"


TABLE = "data=table data.target=kind"
STRIPS = "data.strips=48 model.channels=2 optimizer.eps=1e-3"
SCENARIOS = {
    "classification": "model.hidden=[8] task.ema=0.9 +evaluators=confusion_matrix",
    "binary": "data=breast_cancer task=binary +evaluators=average_precision trainer.clip_norm=0.1",
    "regression": "data=diabetes model.hidden=[8] trainer.accumulate=2 scheduler=cosine",
    "multilabel": f"experiment=digits_multilabel {STRIPS}",
    "ctc": f"data=digit_sequences {STRIPS} data.longest=3 model.hidden=4 model.dropout=0",
    "language": "data=text data.path=text/book.txt data.context=8 model.width=8 model.depth=1 "
    "model.heads=2",
    "adversarial": "experiment=digits_gan",
    "table": f"{TABLE} data.path=table/rows.csv data.text=[note] data.text_features=8",
    "images": "data=images data.path=images/pictures data.size=8 data.crop=1 data.flip=true "
    "model=cnn model.channels=[3] model.batch_norm=true loader.batch_size=2",
    "recipe": "data=images data.path=images/pictures data.size=8 data.crop=1 model=cnn "
    "data.augment=[resized_crop,flip,trivial,erase] task.mixup=1 task.cutmix=1 loader.batch_size=2",
    "arrays": "data=arrays data.path=arrays.npz task=regression model.hidden=[8]",
    "mnist": "data=mnist data.path=idx model.hidden=[8] split.val=0.2",
    "hf": f"{TABLE} data.path=hf/rows.csv data.features=[note] model=hf "
    "model.name=hf/run/pretrained model.pretrained=false",
    "float64": own("doubles", "task=regression model.width=1"),
    "already there": own("there"),
    "object with to": own("graphs", "loader.collate=__main__.as_graph"),
    "nested PackedSequence": own("lines", "loader.collate=__main__.as_packed"),
    "sparse targets": own("sparse", "task=multilabel"),
    "soft labels": own("soft"),
    "out of memory": "model._target_=__main__.Cramped",
    "muon": "model.hidden=[8,8] optimizer=muon_fp32",
    "void pixels": own("masks", "model._target_=__main__.per_position task.ignore_index=255")
    + " +evaluators=iou loader.batch_size=2",
}
TO_PREDICT = {"ctc": "ctc/new.npy", "language": "text/new.txt", "table": "table/new.csv"}
TO_PREDICT |= {"images": "images/pictures", "arrays": "arrays.npz", "hf": "hf/new.csv"}


def outcome(name, where):
    """Every number that training, resuming, eval and predict give."""
    global device
    device, words, new = where, SCENARIOS[name].split(), TO_PREDICT.get(name)
    run, on = f"runs/{name}-{where}".replace(" ", "-"), f"trainer.device={where}"
    usual = ["loader.batch_size=8", f"trainer.steps={STEPS}", "hooks.waits._target_=__main__.Waits"]
    words = [*(w for w in usual if not any(o.startswith(w.split("=")[0]) for o in words)), *words]
    trained = runner.train([*words, on, f"run.dir={run}"], quiet=True).metrics
    waits = Waits.found
    resumed = runner.resume(run, [f"trainer.steps={STEPS + 1}"], quiet=True).metrics
    numbers = {"trained": trained, "resumed": resumed}
    if any(key.startswith("val/") for key in trained):
        numbers["eval"] = runner.evaluate(run, [on], split="val", quiet=True).metrics
    flat = {f"{a} {b}": v for a, each in numbers.items() for b, v in each.items() if "/" in b}
    if new:
        runner.predict(run, new, f"{run}.csv", [on], quiet=True)
        for number, row in enumerate(csv.DictReader(Path(f"{run}.csv").read_text().splitlines())):
            flat |= {f"row {number} {column}": cell for column, cell in row.items()}
    return flat, waits


def is_close(a, b):
    try:
        return a == b or math.isclose(float(a), float(b), rel_tol=2e-3, abs_tol=1e-4)
    except ValueError:
        return False


def compare(name):
    (plain, _), (found, waits) = outcome(name, "cpu"), outcome(name, ACCELERATOR)
    keys = plain.keys() | found.keys()
    pairs = {key: (plain.get(key, "absent"), found.get(key, "absent")) for key in keys}
    if ACCELERATOR == "cuda" and name in ("adversarial", "hf"):  # These draw on the device.
        pairs = {key: pair for key, pair in pairs.items() if {"absent", "nan"} & {*map(str, pair)}}
    different = {key: pair for key, pair in pairs.items() if not is_close(*pair)}
    return {"compared": len(keys), "different": different, "waits": waits}


def refusal(kind):
    words = own(kind, "trainer.epochs=1 loader.batch_size=8").split()
    try:
        runner.train([*words, "split.val=0", f"trainer.device={ACCELERATOR}"], quiet=True)
    except runner.errors.UserError as error:
        return str(error)


def skips_overflow():
    """Whether the default optimizer leaves the weights alone when fp16 has overflowed."""
    model = nn.Linear(4, 3).to(ACCELERATOR)
    optimizer = runner.Trainer(model, device=ACCELERATOR).optimizer
    scaler, before = torch.amp.GradScaler(ACCELERATOR), model.bias.cpu()
    scaler.scale(model.bias.sum() * math.inf).backward()
    scaler.step(optimizer)
    return optimizer.defaults["fused"] and model.bias.cpu().equal(before)


def write_inputs():
    generator = np.random.default_rng(0)
    np.savez("arrays.npz", x=generator.normal(size=(60, 4)), y=generator.normal(size=60))
    Path("idx").mkdir(exist_ok=True)
    for split in ("train", "t10k"):
        images = np.array([2051, 60, 28, 28], ">u4").tobytes() + generator.bytes(60 * 28 * 28)
        Path(f"idx/{split}-images-idx3-ubyte").write_bytes(images)
        labels = np.array([2049, 60], ">u4").tobytes() + bytes(range(10)) * 6
        Path(f"idx/{split}-labels-idx1-ubyte").write_bytes(labels)


if __name__ == "__main__":
    warnings.simplefilter("ignore", runner.errors.RunnerWarning)
    if ACCELERATOR == "cuda":
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = note_wait
        torch.backends.cudnn.allow_tf32 = False  # It rounds more than the comparison allows.
    else:
        stand_in.install(sys.argv[1])
    write_inputs()
    report = {kind: refusal(kind) for kind in ("fractions", "outside")}
    report["skips overflow"] = skips_overflow()
    if not find_spec("transformers"):
        del SCENARIOS["hf"]
    for name in sys.argv[2:] or SCENARIOS:
        try:
            report[name] = compare(name)
        except Exception:
            report[name] = {"error": traceback.format_exc()}
    Path("report.json").write_text(json.dumps(report, indent=1))
