"""runner preview: the first rows of training as the model gets them, with no model and no run."""

import io
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from rich.text import Text
from torch import Tensor

from runner.common import findings
from runner.common.files.atomic import replacing
from runner.common.files.json_files import FORMAT
from runner.common.files.paths import as_private_as, local_path, refuse_foreign
from runner.common.pictures import to_png
from runner.common.tensors.containers import map_parts, parts_of
from runner.common.types import Batch
from runner.config import Config
from runner.config.imports import make_importable
from runner.data.shown import Piece, ShownRow
from runner.data.splits import Splits
from runner.data.targets import Targets
from runner.display.output import Output
from runner.display.text import literal, printable, setting_text
from runner.distributed.ranks import Ranks
from runner.errors import UserError
from runner.experiment.assembly.data import make_loaders, read_data
from runner.experiment.assembly.facts import task_class, with_open_facts, with_task_fact
from runner.experiment.assembly.training import check_arguments
from runner.experiment.provenance.record import input_paths
from runner.loading import Loader
from runner.loading.mixing import mixed
from runner.tasks import batches

_MARK = "runner preview"
_MOST_VALUES, _SMALLEST_PICTURE, _SHOWN_SIDE = 24, 8, 128


def preview(config: Config, count: int, file: str, output: Output) -> dict[str, object]:
    """Show `count` rows, and return what `--json` prints. Any pictures go into `file`."""
    make_importable()
    check_arguments(config, ("data", "task"))
    config = with_task_fact(config.changed({"loader.workers": 0}).without_facts())
    with findings.recording() as found:  # The rows may show why a check has failed.
        splits = read_data(config)[0]
        config = with_open_facts(config, splits)
        loader = make_loaders(splits, config, torch.device("cpu"), Ranks()).get("train")
        if loader is None or loader.is_blank:
            raise UserError("There is no training data to show.")
        with closing(loader):
            rows = [_shown(row, splits, config) for row in islice(_rows(loader, config), count)]
    for check, message in dict.fromkeys(found):
        if check is None:
            output.note(message)
        elif not findings.Checks(tuple(config.settings.allow)).allows(check):
            output.warn(f"Training would stop ({check}). {message}")

    pictures: list[np.ndarray] = []
    for number, row in enumerate(rows, 1):
        output.line(Text(f"\nRow {number}", "bold"))
        for name, part in row.items():
            if isinstance(part, np.ndarray):
                pictures.append(part)
                row[name] = part = f"picture {len(pictures)} of the sheet, shaped {part.shape}"
            output.line(Text.assemble(literal(f"{name}: ", "cyan"), _as_text(part)))
    if any(piece.learnt for r in rows for p in r.values() if isinstance(p, list) for piece in p):
        output.line("\nThe loss is on what is in ⟦ ⟧.")
    sheet = _write_sheet(pictures, local_path(file, "-o"), config) if pictures else None
    if sheet:
        output.line(f"\nThe sheet: {sheet}")
    plain = [
        {k: v if isinstance(v, str) else [piece._asdict() for piece in v] for k, v in row.items()}
        for row in rows
    ]
    return {"format": FORMAT, "rows": plain, "sheet": sheet and str(sheet.absolute())}


def _rows(loader: Loader, config: Config) -> Iterator[Batch]:
    mixup, cutmix = (cast(float, config.settings.task.get(key)) for key in ("mixup", "cutmix"))
    for step, (batch, count) in enumerate(loader.micro_batches(0)):
        if mixup or cutmix:
            batch = mixed((batch, count), mixup, cutmix, loader.options, step, 0)[0].batch
        yield from (_row_of(batch, number, count) for number in range(count))


def _row_of(batch: Batch, number: int, count: int) -> Batch:
    if (isinstance(batch, Tensor) and batch.dim()) or batches.is_text(batch):
        return batch[number] if len(batch) == count else batch
    return map_parts(batch, lambda part: _row_of(part, number, count))


def _shown(row: Batch, splits: Splits, config: Config) -> ShownRow:
    """The row as the task or the preprocessing shows it, or else its values."""
    if own := getattr(task_class(config), "show_row", None):
        return dict(own(row, splits))
    parts = {str(key): part for key, part in (parts_of(row) or {"input": row}).items()}
    if isinstance(row, list | tuple) and len(row) in (2, 3):
        parts = dict(zip(("input", "target", "weight"), row, strict=False))
    target, reader = next(filter(parts.__contains__, batches.TARGET_KEYS), ""), splits.preprocessing
    task = config.settings.facts.task
    shown = reader.show_row(parts) if reader else None
    if shown is None:
        shown = dict(_plain("", parts))
        if reader and (names := reader.feature_names) and "input" in parts:
            pairs = zip(names, parts["input"].tolist(), strict=True)
            shown["input"] = _listed([f"{name}={value:.4g}" for name, value in pairs if value])
    elif "weight" in parts:
        shown |= _plain("weight", parts["weight"])
    if isinstance(values := parts.get(target), Tensor) and task in (Targets.CLASS, Targets.LABELS):
        ids = values.nonzero()[:, -1] if task == Targets.LABELS and values.dim() else values
        if splits.classes and ids.dim() < 2 and not ids.is_floating_point():
            labels = dict(enumerate(splits.classes))
            return shown | {target: _listed([labels.get(n, str(n)) for n in ids.view(-1).tolist()])}
    return shown | dict(_plain(target, values)) if target and task in list(Targets) else shown


def _plain(name: str, value: Batch) -> Iterator[tuple[str, str | np.ndarray]]:
    if not isinstance(value, Tensor):
        if (parts := parts_of(value)) is None:
            yield name, str(value)
        for key, part in (parts or {}).items():
            yield from _plain(f"{name}.{key}".lstrip("."), part)
    elif value.dim() == 3 and len(value) in (1, 3) and min(value.shape[1:]) >= _SMALLEST_PICTURE:
        yield name, value.float().numpy()
    else:
        first = value.to_dense().flatten()[: _MOST_VALUES + 1].tolist()
        shape = f" (shape {tuple(value.shape)})" if value.numel() > 1 else ""
        yield name, _listed([setting_text(each, 4) for each in first]) + shape


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_VALUES]) + (", ..." if len(items) > _MOST_VALUES else "")


def _as_text(part: str | list[Piece]) -> Text:
    shown = Text()
    for text, learnt, label in [Piece(part)] if isinstance(part, str) else part:
        inner = printable(text if label is None else f"{text} → {label}")
        shown.append(f"⟦{inner}⟧" if learnt else inner, "green" if learnt else None)
    return shown


def _write_sheet(pictures: list[np.ndarray], path: Path, config: Config) -> Path:
    refuse_foreign(path, _MARK.encode())
    if path.suffix.lower() != ".png":
        raise UserError(f"The sheet is a PNG file, so {path} must end in .png.")
    sheet = Image.open(io.BytesIO(to_png(pictures, layout="CHW")))
    zoom, about = max(1, _SHOWN_SIDE // max(pictures[0].shape)), PngImagePlugin.PngInfo()
    about.add_text("Software", _MARK)
    larger = sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
    with as_private_as(input_paths(config), path), replacing(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        larger.save(partial, "PNG", pnginfo=about)
    return path
