"""Store a stopped run of each kind, and what the release that wrote it makes of it.

    PYTHONPATH=CLONE_OF_THE_RELEASE python scripts/store_runs.py tests/stored/format-N [KIND...]

tests/release/test_stored_runs.py holds every later release to these. A kind that any format has
already is left alone: it stands for the runs that users have on their disks.

A kind's folder has the user's files, `run/` as the release left it but for its logs, and
`expected/`. The user's modules are only in the run's `code/`.
"""

import argparse
import contextlib
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import runner

# Stored beside the runs, so that changing it here can't loosen the tests of an older format.
ARITHMETIC = '''\
"""Tells whether this processor and these libraries round as those that made the runs did."""

import hashlib

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def digest():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    kernels = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    found = hashlib.sha256(kernels.encode())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for result in _results():
            found.update(result.detach().numpy().tobytes())
    torch.set_num_threads(threads)
    return found.hexdigest()


def _results():
    # The libraries choose their kernels by shape.
    for rows, inner, outer in ((8, 4, 3), (8, 6, 8), (5, 19, 4), (64, 8, 32), (33, 70, 17)):
        x = torch.randn(rows, inner)
        yield from _trained(nn.Linear(inner, outer), x)
        yield from _trained(nn.LayerNorm(inner), x)
        yield F.linear(x.half(), torch.randn(outer, inner).half())
        yield from (x.exp(), x.tanh(), x.sigmoid(), x.log_softmax(1), F.gelu(x), x.sum(0))
        yield torch.from_numpy(np.exp(x.numpy()))
    for layout in (torch.contiguous_format, torch.channels_last):
        layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=layout)
        yield from _trained(layers, torch.randn(8, 3, 8, 8))
    yield nn.LSTM(8, 4)(torch.randn(6, 8, 8))[0]
    yield F.scaled_dot_product_attention(*torch.randn(3, 4, 2, 8, 4))


def _trained(module, x):
    output = module(x)
    output.square().mean().backward()
    torch.optim.AdamW(module.parameters(), fused=True).step()
    return [output, *module.parameters(), *(each.grad for each in module.parameters())]
'''

STOPPER = '''\
import os
import time
from pathlib import Path

import runner


class Stopper(runner.Hook):
    """Holds the run at one step until it is told to stop. Does nothing without STOP_AT."""

    def on_step_end(self, trainer):
        if os.environ.get("STOP_AT") == f"{trainer.run.folder.name}:{trainer.counter.step}":
            Path("waiting").touch()
            while not trainer.signal:
                time.sleep(0.01)
'''

OWN = """\
import random

import numpy as np
import torch
from torch import nn

import runner


class Points(torch.utils.data.Dataset):
    classes = ("north", "east", "west")

    def __init__(self, rows: int = 60):
        self.points = torch.randint(-8, 9, (rows, 3)) / 8
        self.targets = self.points.argmax(1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        # From each global generator, in steps that every processor adds exactly.
        noise = torch.randint(-4, 5, (3,)) + int(np.random.randint(-4, 5)) + random.randint(-4, 4)
        return self.points[index] + noise / 64, self.targets[index]


class Net(nn.Sequential):
    def __init__(self, features: int, outputs: int):
        super().__init__(nn.Linear(features, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, outputs))


class Penalised(runner.tasks.Classification):
    seen = 0

    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        self.seen += model.training
        penalty = result.output.square().mean()
        result.loss = result.loss + 0.01 * self.seen * self.counter.fraction * penalty
        result.values = {"penalty": penalty}
        return result

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = state["seen"]


class Tally(runner.Hook):
    total, steps, counts = torch.zeros(()), (), np.zeros(2)

    def on_due(self, trainer):
        self.total = self.total + next(trainer.model.parameters()).detach().abs().sum()
        self.steps += (trainer.counter.step,)
        self.counts = self.counts + np.array([1, trainer.counter.epoch])
        trainer.record({"total": self.total, "steps": sum(self.steps), "count": self.counts.sum()})

    def state_dict(self):
        return {"total": self.total, "steps": self.steps, "counts": self.counts}

    def load_state_dict(self, state):
        self.total, self.steps, self.counts = state["total"], state["steps"], state["counts"]
"""

LIGHTNING = """\
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Points(lightning.LightningDataModule):
    def setup(self, stage):
        x = torch.randint(-8, 9, (60, 3)) / 8
        self.parts = [TensorDataset(part, part.argmax(1)) for part in x.split(48)]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3)), 0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        self.seen += 1
        return nn.functional.cross_entropy(self(batch[0]), batch[1]) * (1 + self.seen / 64)

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]
"""

HABITS = """\
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner


def copies():
    x = (torch.randint(-64, 65, (20, 12)) / 64).repeat(3, 1)
    return TensorDataset(x, (x[:, 0] > 0).long())


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2), nn.Softmax(1))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


class Sine(runner.Task):
    def fit_batch(self, model, batch):
        x = torch.linspace(-1, 1, 16)[:, None]
        return (model(x) - x.sin()).square().mean()


def curve():
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
"""

WORDS = ["good", "bad", "the", "film", "was", "very"]


def table() -> None:
    draw = random.Random(0)
    lines = ["size,colour,day,note,price,kind"]
    for row in range(60):
        size, colour = draw.randint(10, 99), draw.choice(["red", "green", "blue"])
        day = f"2024-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}"
        note = " ".join([WORDS[row % 2], *draw.choices(WORDS[2:], k=2 + row % 5)])
        price = 3 * size + 20 * len(colour) + draw.randint(0, 9)
        known = size / 10 if row % 11 else ""
        lines.append(f"{known},{colour},{day},{note},{price},{WORDS[row % 2]}")
    Path("rows.csv").write_text("\n".join(lines) + "\n")
    Path("new.csv").write_text("\n".join([*lines[:6], "12.5,pink,2025-01-31,a new film,1,bad\n"]))


def images() -> None:
    from PIL import Image

    draw = np.random.default_rng(0)
    for number in range(20):
        name = ("dark", "light")[number % 2]
        file = Path("pictures", name, f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(0, 4, (9, 10, 3)) * 50 + number % 2 * 60
        Image.fromarray(pixels.astype(np.uint8)).save(file)


def text() -> None:
    words = random.Random(0).choices(WORDS, k=200)
    Path("book.txt").write_text(" ".join(words))
    Path("new.txt").write_text(" ".join(words[:-12:-1]))


def arrays() -> None:
    x = (np.random.default_rng(0).integers(-16, 17, (66, 4)) / 4).astype(np.float32)
    np.savez_compressed("classes.npz", x=x[:60], y=x[:60, :3].argmax(1))
    np.save("new.npy", x[60:])


def labels() -> None:
    arrays()
    x = np.load("classes.npz")["x"]
    Path("classes.npz").unlink()
    np.savez_compressed("labels.npz", x=x, y=x[:, :3] > 0, weights=1 + np.arange(60) % 3)


def strips() -> None:
    pixels = np.random.default_rng(0).integers(0, 2, (3, 1, 8, 24))
    np.save("new.npy", pixels.astype(np.uint8) * 16)


def own() -> None:
    Path("mine.py").write_text(OWN)
    np.save("new.npy", np.eye(3, dtype=np.float32))


def bert() -> None:
    import torch
    import transformers

    table()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=12, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained("tiny")
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    tokenizer.save_pretrained("tiny")


def lightning() -> None:
    Path("mine.py").write_text(LIGHTNING)
    np.save("new.npy", np.eye(3, dtype=np.float32))


def habits() -> None:
    Path("mine.py").write_text(HABITS)
    np.save("new.npy", np.eye(12, dtype=np.float32)[:3])


def untidy_table() -> None:
    """Row numbers, copied rows, a sentinel, serial dates, stray words and labels in two cases."""
    draw = random.Random(0)
    rows = []
    for row in range(120):
        size = draw.choice([-999, *range(100, 110)]) + draw.randint(0, 9) / 10 * (row % 7 > 0)
        depth = "unknown" if row % 6 == 0 else draw.randint(100, 999) / 10
        kind = draw.choice([["stayed", "Stayed"], ["stayed"], ["left"]][row % 3])
        size = -999 if size < 0 else size
        rows.append(f"{44000 + draw.randint(0, 900)},{size},{depth},s{row % 110},{kind}")
    lines = [f"{number},{row}" for number, row in enumerate(rows + rows[:40], 1)]
    lines.insert(0, "No,date,size,depth,shop,kind")
    Path("rows.csv").write_text("\n".join(lines) + "\n")
    Path("new.csv").write_text("\n".join(lines[:8]) + "\n")


def wrapped_table() -> None:
    untidy_table()
    Path("mine.py").write_text(
        "from runner.domains.tables.reader import load_table\n\n\n"
        "def load():\n    return load_table('rows.csv', 'kind', categorical=['shop'])\n"
    )


def copied_arrays() -> None:
    x = np.tile(np.random.default_rng(0).integers(50, 250, (24, 10)), (3, 1)).astype(np.float32)
    np.savez_compressed("amounts.npz", x=x, y=100 + 2 * x[:, 0])
    np.save("new.npy", x[:4])


def copied_images() -> None:
    images()
    for file in sorted(Path("pictures").glob("*/?.png")):
        shutil.copyfile(file, file.with_stem(f"copy{file.stem}"))


def token_file() -> None:
    ids = np.random.default_rng(0).integers(0, 12, 500).astype(np.uint16)
    np.save("ids.npy", ids)
    np.save("new.npy", ids[:8])


def writer(architecture: str, **sizes: int) -> None:
    """A tiny language model, and questions with their answers."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: n for n, word in enumerate(["<pad>", "<end>", "<unk>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        "base"
    )
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(vocabulary), **ids, **sizes
    )
    head = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained("base")
    draw = random.Random(0)
    pairs = [
        {"question": " ".join([WORDS[n % 2], *draw.choices(WORDS[2:], k=1 + n % 5)])}
        | {"answer": f"very {WORDS[n % 2]}"}
        for n in range(50)
    ]
    for name, chosen in (("pairs.jsonl", pairs), ("new.jsonl", pairs[:3])):
        Path(name).write_text("".join(json.dumps(pair) + "\n" for pair in chosen))


def llama() -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    writer("llama", num_hidden_layers=1, max_position_embeddings=32, **sizes)


def t5() -> None:
    writer("t5", d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)


def conll() -> None:
    bert()
    draw = random.Random(0)
    sentences = [draw.choices(WORDS, k=2 + n % 4) for n in range(50)]
    tags = {"good": "B-MOOD", "bad": "B-MOOD", "film": "B-THING"}
    blocks = ("".join(f"{w} {tags.get(w, 'O')}\n" for w in words) for words in sentences)
    Path("tags.conll").write_text("\n".join(blocks))
    Path("new.txt").write_text("the film was good\nvery bad\n")
    for unused in ("rows.csv", "new.csv"):
        Path(unused).unlink()


@dataclass
class Kind:
    write: Callable[[], None]
    overrides: str
    source: str = "new.npy"
    """What is given to `runner predict`. Empty for a run that can't predict."""
    stop: str = "run:15"
    """The folder's name, and the step."""
    command: str = "train"
    tolerance: float = 1e-4
    """For a processor that rounds differently."""


COMMON = (
    "trainer.device=cpu trainer.threads=1 trainer.epochs=4 loader.batch_size=8 hooks.log.every=4 "
    "hooks.checkpoint.keep=1 hooks.worst.rows=2 hooks.stopper._target_=stopper.Stopper"
)
TABLE = "data=table data.path=rows.csv model.hidden=[4] data.text=[note] data.text_features=8"
ARRAYS = "data=arrays data.path=classes.npz model.hidden=[6]"
# Attention's key bias has no gradient but rounding, which Adam would blow up to whole steps.
STEADY = "optimizer.lr=0.01 optimizer.eps=1e-3"
KINDS = {
    "table": Kind(
        table,
        f"{TABLE} data.target=kind task=binary optimizer=adam optimizer.lr=0.03 loggers=csv "
        "scheduler=step scheduler.step_size=1 scheduler.gamma=0.7",
        "new.csv",
    ),
    "images": Kind(
        images,
        "data=images data.path=pictures data.size=8 data.crop=1 data.flip=true model=cnn "
        "model.channels=[3] model.batch_norm=true model.dropout=0.1 loader.batch_size=4 "
        "optimizer=sgd optimizer.lr=0.02 scheduler=one_cycle +evaluators=confusion_matrix",
        "pictures/dark",
        "run:10",
    ),
    "text": Kind(
        text,
        "data=text data.path=book.txt data.context=8 model.width=8 model.depth=1 model.heads=2 "
        f"model.dropout=0.1 trainer.accumulate=2 trainer.clip_norm=0.5 scheduler=cosine {STEADY}",
        "new.txt",
    ),
    "own": Kind(
        own,
        "data._target_=mine.Points model._target_=mine.Net task._target_=mine.Penalised "
        "+hooks.tally={_target_:mine.Tally,every:4,unit:step} optimizer.lr=0.03 split.test=0.1",
    ),
    "hf": Kind(
        bert,
        "model=hf model.name=tiny data=table data.path=rows.csv data.target=kind "
        f"data.features=[note] freeze=[bert.embeddings.position_embeddings] {STEADY}",
        "new.csv",
    ),
    "ema": Kind(
        table,
        f"{TABLE} data.target=price task=regression task.ema=0.8 split.test=0.1 optimizer.lr=0.03 "
        "scheduler=cosine +optimizer.groups.biases={match:'*.bias',lr:0.01,weight_decay:0}",
        "new.csv",
    ),
    # No evaluation counts as progress, so the rate falls, and the run ends, by what was counted
    # before the stop.
    "plateau": Kind(
        labels,
        "data=arrays data.path=labels.npz model.hidden=[6] task=multilabel optimizer=rmsprop "
        "optimizer.lr=0.01 optimizer.momentum=0.5 scheduler=plateau scheduler.patience=1 "
        "scheduler.threshold=0.9 scheduler.factor=0.5 trainer.epochs=9 "
        "hooks.early_stop.patience=5 hooks.early_stop.min_delta=9",
        stop="run:27",
    ),
    # Batches of two overflow at the first scale, so the scaler has moved before the stop.
    "fp16": Kind(
        arrays,
        f"{ARRAYS} trainer.precision=fp16 loader.batch_size=2 trainer.epochs=2 optimizer=sgd "
        "optimizer.lr=0.02 optimizer.momentum=0.5",
        stop="run:30",
        tolerance=5e-3,
    ),
    "ctc": Kind(
        strips,
        "data=digit_sequences data.strips=48 data.longest=3 model.channels=2 model.hidden=4 "
        + STEADY,
    ),
    "sharded": Kind(
        arrays,
        f"{ARRAYS} trainer.devices=2 trainer.strategy=fsdp model.dropout=0.1 task.ema=0.5 "
        "optimizer.lr=0.03",
    ),
    "sweep": Kind(
        arrays,
        f"{ARRAYS} optimizer.lr=0.03,0.0001,0.1,0.0003 sweep.pruner=asha sweep.jobs=1 "
        "hooks.summary=null",
        stop="002:9",
        command="sweep",
    ),
    "tabular": Kind(
        table,
        "model=tabular data=table data.path=rows.csv data.target=price task=regression "
        "data.target_transform=log data.time=day data.drop=[note] model.hidden=[4] model.members=2 "
        "model.bins=4 ~trainer.epochs trainer.steps=24 hooks.baselines.boosted=false",
        "new.csv",
        tolerance=5e-2,
    ),
    "untidy": Kind(
        untidy_table,
        "data=table data.path=rows.csv data.target=kind data.categorical=[shop] model.hidden=[2] "
        "loader.batch_size=16 hooks.checkpoint.best=2 optimizer.lr=0.01",
        "new.csv",
    ),
    "wrapped": Kind(
        wrapped_table, "data._target_=mine.load model.hidden=[2] loader.batch_size=16", "new.csv"
    ),
    "grouped": Kind(
        table,
        f"{TABLE} data.target=kind task=binary data.positive=bad data.group=colour "
        "optimizer=muon_fp32 model.hidden=[4,4] trainer.recompute=[0]",
        "new.csv",
    ),
    "copied_arrays": Kind(
        copied_arrays, "data=arrays data.path=amounts.npz task=regression model.hidden=[4]"
    ),
    "copied_images": Kind(
        copied_images,
        "data=images data.path=pictures data.size=8 model=cnn model.channels=[2] "
        "loader.batch_size=4",
        "pictures/dark",
    ),
    "habits": Kind(
        habits,
        "data._target_=mine.copies model._target_=mine.Net task.loss._target_=mine.Tempered "
        "optimizer._target_=torch.optim.Adadelta scheduler.step_size=10 "
        "scheduler._target_=torch.optim.lr_scheduler.StepLR",
    ),
    "gan": Kind(
        lambda: None,
        "experiment=digits_gan model.latent=2 model.width=4 loader.batch_size=256 "
        "hooks.samples=null monitor.metric=train/loss monitor.mode=min",
        "",
    ),
    "no_data": Kind(
        habits,
        "data=none task._target_=mine.Sine model._target_=mine.curve optimizer=lbfgs "
        "optimizer.max_iter=1 ~trainer.epochs trainer.steps=20",
        "",
        "run:3",
        tolerance=5e-2,
    ),
    "lightning": Kind(
        lightning,
        "task=lightning model._target_=mine.Net data._target_=mine.Points ~loader.batch_size "
        "~hooks.worst.rows",
    ),
    "lora": Kind(
        llama,
        "model=hf model.name=base task=causal_lm data=table data.path=pairs.jsonl "
        f"data.prompt=question data.target=answer model.lora.r=2 {STEADY}",
        "new.jsonl",
    ),
    "seq2seq": Kind(
        t5,
        "model=hf model.name=base task=seq2seq data=table data.path=pairs.jsonl "
        f"data.prompt=question data.target=answer {STEADY}",
        "new.jsonl",
    ),
    "tagging": Kind(
        conll, f"model=hf model.name=tiny data=conll data.path=tags.conll {STEADY}", "new.txt"
    ),
    "tokens": Kind(
        token_file,
        "data=tokens data.path=ids.npy data.context=8 model.width=8 model.depth=1 model.heads=2 "
        "model.positions=rotary model.qk_norm=true model.activation=relu2 model.tie_head=false "
        + STEADY,
    ),
    "folds": Kind(
        untidy_table,
        "data=table data.path=rows.csv data.target=kind data.categorical=[shop] model.hidden=[2] "
        "loader.batch_size=16 optimizer.lr=0.03,0.001 sweep.folds=2 sweep.jobs=1 "
        "hooks.summary=null",
        "new.csv",
        "002:9",
        "sweep",
    ),
}


def words_of(kind: Kind) -> list[str]:
    """A kind's word replaces the common one for that key, and `~key` drops it."""
    given = f"{COMMON} {kind.overrides}".split()
    words = {word.lstrip("~").partition("=")[0]: word for word in given}
    return [word for word in words.values() if not word.startswith("~")]


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    path = list(sys.path)
    with contextlib.chdir(folder):
        yield
    sys.path[:] = path
    for name in ("stopper", "mine"):
        sys.modules.pop(name, None)


def start_and_stop(kind: Kind) -> None:
    place = "sweep.dir=run" if kind.command == "sweep" else "run.dir=run"
    command = [sys.executable, "-m", "runner", kind.command, place, *words_of(kind)]
    environment = os.environ | {"STOP_AT": kind.stop}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("waiting").exists():
            time.sleep(0.05)
        process.terminate()
    if process.returncode != 143:
        sys.exit(f"It did not stop at {kind.stop}: exit {process.returncode}")
    Path("waiting").unlink()


def rows(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def use(run: str, source: str) -> dict[str, Any]:
    found = {}
    for weights in ("best", "last"):
        runner.predict(run, source, "out.jsonl", weights=weights, quiet=True)
        metrics = runner.evaluate(run, weights=weights, quiet=True).metrics
        found[weights] = {"predictions": rows(Path("out.jsonl")), "metrics": metrics}
    return found


def record(kind: Kind, expected: Path) -> dict[str, Any]:
    """Uses and resumes the run in the working folder, and keeps the files that it ends with."""
    used = "run/000" if kind.command == "sweep" else "run"
    found = {
        "source": kind.source,
        "used": used,
        "use": use(used, kind.source) if kind.source else {},
    }
    if kind.command == "sweep":
        runner.sweep.resume("run", quiet=True)
    else:
        runner.resume("run", quiet=True)
    for pattern in ("sweep.json", "result.json", "metrics.*", "weights/*", "artefacts/*/*"):
        for file in Path("run").rglob(pattern):
            copy = expected / file.relative_to("run")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return found


def store(kind: Kind, destination: Path, arithmetic: str) -> None:
    with tempfile.TemporaryDirectory(prefix="stored-") as temporary:
        os.environ["RUNNER_CACHE"] = f"{temporary}/cache"
        project, kept, moved = (Path(temporary, name) for name in ("project", "kept", "moved"))
        project.mkdir()
        with working_in(project):
            Path("stopper.py").write_text(STOPPER)
            kind.write()
            start_and_stop(kind)
        shutil.copytree(project, kept, ignore=shutil.ignore_patterns("*.log", "tiny"))
        shutil.rmtree(project)
        if kind.command != "sweep":  # A sweep's new trials have no code/ to fall back on.
            for module in kept.glob("*.py"):
                module.unlink()
        shutil.copytree(kept, moved)
        with working_in(moved):
            found = record(kind, kept / "expected")
        found |= {"arithmetic": arithmetic, "tolerance": kind.tolerance}
        if Path(kept, "run/pretrained").exists():
            found["transformers"] = sys.modules["transformers"].__version__
        (kept / "expected.json").write_text(json.dumps(found) + "\n")
        shutil.copytree(kept, destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    release = Path(runner.__file__).parents[1]
    print(f"Storing runs of runner {runner.__version__} from {release}")
    os.environ.update(PYTHONPATH=str(release), PYTHONDONTWRITEBYTECODE="1", OMP_NUM_THREADS="1")
    sys.dont_write_bytecode = True
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "arithmetic.py").exists():
        (folder / "arithmetic.py").write_text(ARITHMETIC)
        # Neither git's line ends nor the formatter may touch what is stored.
        (folder / ".gitattributes").write_text("* -text\n")
        (folder / "ruff.toml").write_text('exclude = ["*"]\n')
    arithmetic = runpy.run_path(str(folder / "arithmetic.py"))["digest"]()
    for name in arguments.kinds or KINDS:
        if any(folder.parent.glob(f"*/{name}")):
            print(f"{name}: stored already")
        else:
            store(KINDS[name], folder / name, arithmetic)
            print(f"{name}: stored", flush=True)


if __name__ == "__main__":
    main()
