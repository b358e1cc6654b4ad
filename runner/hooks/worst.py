"""The validation rows that a model gets most wrong."""

import base64
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.artefacts import Artefact, Cell
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors, to_device
from runner.common.types import ModelOutput
from runner.common.words import error_line
from runner.data.array_data import ArrayData, Cells
from runner.data.splits import Origins
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.errors import DataError, warn
from runner.hooks.checkpoint import Checkpoint
from runner.loading.indexed import ArrayLoader
from runner.tasks import Task, batches
from runner.tasks.decoders import Decoder
from runner.tasks.inspection import overrides, watch_outputs

Scored = tuple[ModelOutput, Tensor]
"""What the model returned for a batch, and its target."""
MOST_ROWS_SEARCHED = 4096
_MOST_VALUES_HELD = 2**20
_MOST_COLUMNS, _LONGEST_CELL = 200, 500
_THUMBNAIL_SIDE, _DRAWN_SIDE = 64, 160


class WorstRows(Hook):
    """When training is done, publishes `val/worst`: the worst `rows` under the best weights.

    `origins` tells where the user finds each validation row. By default, rows are numbered.
    """

    stage = Stage.EVALUATE

    def __init__(self, saver: Checkpoint, rows: int = 12, origins: Origins | None = None) -> None:
        self.saver, self.rows, self.origins = saver, rows, origins
        self._latest: list[Scored] | None = None
        """The batches of the evaluation in progress, or None if they aren't being kept."""
        self._latest_values = 0
        self._of_best: tuple[int, list[Scored] | None] = (-1, None)
        """The step and the batches of the best evaluation whose batches were kept."""

    def on_evaluation_start(self, trainer: Trainer) -> None:
        """Keep the outputs for a small validation set, so the model needn't run on it again."""
        loader = trainer.val_data
        is_small = isinstance(loader, ArrayLoader) and loader.rows <= MOST_ROWS_SEARCHED
        self._latest, self._latest_values = None, 0
        if is_small and trainer.ranks.size == 1 and _has_usual_steps(trainer.task):
            self._latest = []
            watch_outputs(trainer.task, self._keep)

    def _keep(self, output: ModelOutput, target: Tensor) -> None:
        if self._latest is None:
            return
        parts = list(output.values()) if isinstance(output, Mapping) else [output]
        sizes = (each.numel() if type(each) is Tensor else _MOST_VALUES_HELD for each in parts)
        self._latest_values += sum(sizes)
        if self._latest_values < _MOST_VALUES_HELD:
            self._latest.append(map_tensors((output, target), lambda each: each.detach().clone()))
        else:
            self._latest = None

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        watch_outputs(trainer.task, None)
        loader, step = trainer.val_data, trainer.counter.step
        is_whole = loader and not loader.limit and len(self._latest or ()) == loader.batches
        if trainer.monitor.best_step == step and is_whole and len(trainer.validation.sets) == 1:
            self._of_best = step, self._latest

    def on_train_end(self, trainer: Trainer) -> None:
        watch_outputs(trainer.task, None)  # An evaluation may have raised.
        loader = trainer.val_data
        if not trainer.status.is_done or self.saver.best is None or trainer.ranks.sharded:
            return
        if not isinstance(loader, ArrayLoader) or not trainer.ranks.is_main:
            return
        if (decoder := trainer.task.make_decoder()).gives_sequences:
            return
        step, scored = self._of_best
        is_split = trainer.step.held_out_passes.rows is not None
        scored = scored if step == trainer.monitor.best_step and not is_split else None
        weights: AbstractContextManager[nn.Module] = self.saver.best_in_place(trainer)
        # Decoding the kept outputs needs no weights.
        if scored and not (trainer.step.of_task or decoder.draws):
            weights = nullcontext(trainer.model)
        try:
            with weights as model, autocast(trainer.precision, trainer.device):
                table = worst_rows(
                    model,
                    trainer.task,
                    loader.data,
                    self.rows,
                    classes=trainer.classes,
                    origins=self.origins,
                    batch_size=trainer.step.held_out_passes.rows or loader.options.batch_size,
                    seed=rng.derive_seed(loader.options.seed, "evaluate"),
                    scored=scored,
                )
        except Exception as error:
            warn(f"The worst rows weren't found ({error_line(error)}).")
            return
        if table is not None:
            trainer.publish("val/worst", table | {"quiet": True, "has_rows": True})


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
    seed: int = 0,
    scored: Sequence[Scored] | None = None,
) -> Artefact | None:
    """A table of the `count` worst rows, or None if the task's outputs give no error for a row.

    `classes` names the labels, and `origins` the rows. At most `most` evenly spaced rows are
    searched. `seed` is for the model's random draws. If the caller has `scored` every batch
    already, the model isn't run.
    """
    rows = _searched_rows(data, most)
    parts, device = rows.split(batch_size), next(model.parameters()).device

    decoder = task.make_decoder(classes)

    def score(part: Tensor) -> Scored:
        inputs, target, _ = batches.unpack(to_device(data.take(part), device))
        return batches.call(model, inputs), target

    try:
        with rng.fork_rng(seed, device), evaluating(model):
            worst = _search(decoder, parts, scored or map(score, parts), count)
            drawn = list(map(score, worst.rows.split(1))) if worst and decoder.draws else []
    except Exception:
        if not _has_usual_steps(task) and not decoder.draws:
            return None  # The task has its own batches, or its own way to call the model.
        raise
    if worst is None:
        return None
    picked = worst.rows
    if origins is None:
        origins = Origins("row", range(len(data)) if data.rows is None else data.rows.cpu().numpy())
    names = [origins.values[row] for row in picked.tolist()]
    table: Artefact = {
        "kind": "table",
        "columns": [origins.column, "true", "predicted", worst.heading],
        "rows": [
            [int(name) if isinstance(name, int | np.integer) else str(name), *cells]
            for name, cells in zip(names, worst.cells, strict=True)
        ],
        "searched": len(rows),
    }
    side = _DRAWN_SIDE if decoder.draws else _THUMBNAIL_SIDE
    if len(picked) and (images := _thumbnails(data.column(0, picked).cpu(), side)):
        for place, (output, target) in enumerate(drawn):
            images[place] = decoder.draw(images[place], decoder.values(output)[0], target[0])
        table["images"] = [base64.b64encode(_png(image)).decode() for image in images]
    if len(picked) and data.cells and (values := _values(data.cells[picked.numpy()])):
        table["values"] = values
    return table


def _searched_rows(data: ArrayData, most: int) -> Tensor:
    return torch.linspace(0, len(data) - 1, min(len(data), most), dtype=torch.double).round().long()


def read_cells_ahead(data: object) -> None:
    """Read the searched rows' cells now, so that a sweep's trials needn't each read the file."""
    if isinstance(data, ArrayData) and data.cells:
        rows, known = _searched_rows(data, MOST_ROWS_SEARCHED).numpy(), np.full(len(data), None)
        with suppress(DataError):
            known[rows] = list(map(_shortened, data.cells[rows].values()))
            data.cells = _KnownCells(known, data.cells)


@dataclass
class _KnownCells:
    known: np.ndarray
    """Each row's cells, or None if only `source` has them."""
    source: Cells

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.known[rows], self.source[rows])

    def values(self) -> list[dict[str, str]]:
        return list(self.known) if all(self.known) else self.source.values()


class _Worst(NamedTuple):
    rows: Tensor
    """Row numbers in the data, the worst first."""
    cells: list[list[Cell]]
    heading: str


def _has_usual_steps(task: Task) -> bool:
    """Whether the task unpacks a batch and calls the model as `Task` itself does."""
    return not overrides(task, "fit_batch", "evaluate_batch", "process")


def _search(
    decoder: Decoder, batch_rows: Sequence[Tensor], scored: Iterable[Scored], count: int
) -> _Worst | None:
    """The worst rows. To bound memory, the others' outputs are dropped along the way."""
    held: list[tuple[np.ndarray, ...]] = []
    held_values, worst = 0, None
    for rows, (output, target) in zip(batch_rows, scored, strict=True):
        if (summary := decoder.summarise(decoder.values(output), target)) is None:
            return None
        held.append((rows.numpy(), *summary))
        held_values += summary[0].size
        if held_values < _MOST_VALUES_HELD and rows is not batch_rows[-1]:
            continue
        places, predicted, true = map(np.concatenate, zip(*held, strict=True))
        if (errors := decoder.errors(predicted.astype(float), true)) is None:
            return None
        order = np.argsort(-errors.sizes, kind="stable")
        kept = order[~np.isnan(errors.sizes[order])][:count]
        cells = [errors.cells(row) for row in kept]
        worst = _Worst(torch.from_numpy(places[kept]), cells, errors.heading)
        held, held_values = [(places[kept], predicted[kept], true[kept])], 0
    return worst


def _values(cells: Cells) -> list[dict[str, str]]:
    try:
        rows = cells.values()
    except DataError as error:
        warn(f"The worst rows are stored without their values: {error}")
        return []
    return list(map(_shortened, rows))


def _shortened(row: dict[str, str]) -> dict[str, str]:
    cells = islice(row.items(), _MOST_COLUMNS)
    return {k: v if len(v) <= _LONGEST_CELL else f"{v[:_LONGEST_CELL]}..." for k, v in cells}


def _thumbnails(stored: Tensor, side: int) -> list[np.ndarray] | None:
    if stored.dim() != 4 or stored.shape[1] not in (1, 3) or min(stored.shape[2:]) < 4:
        return None
    images = stored.float()
    if stored.dtype != torch.uint8:
        low, high = images.aminmax()
        images = (images - low) * (255 / (high - low).clamp(min=1e-12))
    if (factor := -(-max(images.shape[2:]) // side)) > 1:
        images = nn.functional.avg_pool2d(images, factor, ceil_mode=True)
    return list(images.round().to(torch.uint8).numpy())


def _png(pixels: np.ndarray) -> bytes:
    """Grey or RGB bytes (C, H, W) as a PNG file, which spares every run the import of Pillow."""

    def chunk(content: bytes) -> bytes:
        length, checksum = len(content) - 4, zlib.crc32(content)  # The first 4 bytes are its type.
        return struct.pack(">I", length) + content + struct.pack(">I", checksum)

    channels, height, width = pixels.shape
    pixels = pixels.transpose(1, 2, 0)
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 0, 0, 0, 0)
    lines = b"".join(b"\0" + line.tobytes() for line in pixels)  # 0: the line has no filter.
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))
