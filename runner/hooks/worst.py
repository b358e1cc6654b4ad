"""The validation rows that a model gets most wrong."""

import base64
import struct
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import rng
from runner.common.devices import autocast, to_device
from runner.data.array_data import ArrayData
from runner.data.splits import Origins
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.errors import RunnerWarning
from runner.hooks.checkpoint import Checkpoint
from runner.loading.indexed import ArrayLoader
from runner.store.run_folder import DONE
from runner.tasks import Binary, Classification, MultiLabel, Regression, Task, batches

MOST_ROWS_SEARCHED = 4096
_THUMBNAIL_SIDE = 64


class WorstRows(Hook):
    """Publishes `val/worst` when training is done, from the best weights."""

    stage = Stage.EVALUATE

    def __init__(self, saver: Checkpoint, rows: int = 12, origins: Origins | None = None) -> None:
        self.saver, self.rows, self.origins = saver, rows, origins

    def on_train_end(self, trainer: Trainer) -> None:
        loader, best = trainer.val_data, self.saver.best
        if not (
            trainer.status in DONE
            and best is not None
            and trainer.ranks.size == 1
            and isinstance(loader, ArrayLoader)
            and type(trainer.task) in (Binary, Classification, MultiLabel, Regression)
        ):
            return
        precision = autocast(trainer.precision, trainer.device)
        try:
            with self.saver.best_in_place(trainer) as model, precision:
                table = worst_rows(
                    model,
                    trainer.task,
                    loader.data,
                    self.rows,
                    classes=trainer.classes,
                    origins=self.origins,
                    batch_size=loader.options.batch_size,
                )
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            warnings.warn(f"The worst rows weren't found ({reason}).", RunnerWarning, stacklevel=1)
            return
        if table is not None:
            trainer.publish("val/worst", table | {"quiet": True})


def worst_rows(
    model: nn.Module,
    task: Task,
    data: ArrayData,
    count: int = 12,
    *,
    classes: Sequence[str] | None = None,
    origins: Origins | None = None,
    batch_size: int = 32,
    most: int = MOST_ROWS_SEARCHED,
) -> dict[str, Any] | None:
    """A table artefact, worst first, or None if a row's prediction is more than a list of numbers.

    Of longer data, `most` evenly spaced rows are searched.
    """
    rows = (
        torch.linspace(0, len(data) - 1, min(len(data), most), dtype=torch.float64).round().long()
    )
    device = next(model.parameters()).device
    outputs, targets = [], []
    with rng.fork_rng(0, device), evaluating(model):
        for indices in rows.split(batch_size):
            inputs, target, _ = batches.unpack(to_device(data.take(indices), device))
            outputs.append(task.predict(batches.call(model, inputs)))
            targets.append(target.to_dense())
            if outputs[0].dim() != 2:
                return None
    predicted, true = (torch.cat(parts).cpu().double().numpy() for parts in (outputs, targets))
    true = true.reshape(len(true), -1)
    labels = list(classes or map(str, range(predicted.shape[1])))
    labels += map(str, range(len(labels), predicted.shape[1]))
    judge = {"classification": _by_class, "multilabel": _by_labels}.get(task.kind, _by_error)
    figure, chosen, cells = judge(predicted, true, labels, count)
    picked = rows[chosen]
    if origins is None:
        origins = Origins("row", range(len(data)) if data.rows is None else data.rows.cpu().numpy())
    names = [origins.values[row] for row in picked.tolist()]
    table = {
        "kind": "table",
        "columns": [origins.column, "true", "predicted", figure],
        "rows": [
            [int(name) if isinstance(name, int | np.integer) else str(name), *row]
            for name, row in zip(names, cells, strict=True)
        ],
        "searched": len(rows),
    }
    pictures = _thumbnails(data.column(0, picked).cpu()) if len(picked) else None
    return table if pictures is None else table | {"images": pictures}


Verdict = tuple[str, np.ndarray, list[list[Any]]]
"""The last column's name, the places of the worst rows, and their cells."""


def _worst(badness: np.ndarray, count: int) -> np.ndarray:
    order = np.argsort(-badness, kind="stable")
    return order[~np.isnan(badness[order])][:count]


def _by_class(predicted: np.ndarray, true: np.ndarray, labels: list[str], count: int) -> Verdict:
    ids = true.argmax(1) if true.shape[1] > 1 else true[:, 0].astype(int)
    counted = (ids >= 0) & (ids < predicted.shape[1])
    likelihood = np.where(counted, predicted[np.arange(len(ids)), ids * counted], np.nan)
    rows = _worst(-likelihood, count)
    cells = [
        [labels[ids[r]], labels[predicted[r].argmax()], predicted[r].max().item()] for r in rows
    ]
    return "confidence", rows, cells


def _by_labels(predicted: np.ndarray, true: np.ndarray, labels: list[str], count: int) -> Verdict:
    def named(values: np.ndarray) -> str:
        return ", ".join(labels[number] for number in np.flatnonzero(values > 0.5))

    errors = np.abs(predicted - true).sum(1)
    rows = _worst(errors, count)
    return "error", rows, [[named(true[r]), named(predicted[r]), errors[r].item()] for r in rows]


def _by_error(predicted: np.ndarray, true: np.ndarray, labels: list[str], count: int) -> Verdict:
    """Of several targets, a row shows the one that is furthest off for its spread."""
    errors, spread = predicted - true, true.std(0)
    relative = np.abs(errors) / np.where(spread > 0, spread, 1)
    rows = _worst(relative.max(1), count)
    places = zip(rows, relative[rows].argmax(1), strict=True)
    return "error", rows, [[v[place].item() for v in (true, predicted, errors)] for place in places]


def _thumbnails(stored: Tensor) -> list[str] | None:
    if stored.dim() != 4 or stored.shape[1] not in (1, 3) or min(stored.shape[2:]) < 4:
        return None
    images = stored.float()
    if stored.dtype != torch.uint8:
        low, high = images.aminmax()
        images = (images - low) * (255 / (high - low).clamp(min=1e-12))
    if (factor := -(-max(images.shape[2:]) // _THUMBNAIL_SIDE)) > 1:
        images = nn.functional.avg_pool2d(images, factor, ceil_mode=True)
    pixels = images.round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
    return [base64.b64encode(_png(image)).decode() for image in pixels]


def _png(pixels: np.ndarray) -> bytes:
    """Written here because importing Pillow takes several times as long as this whole hook."""

    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 0 if channels == 1 else 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + lines, b"IEND")))
