"""runner predict: new samples through a run's preprocessing and model, into a file."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.common import rng
from runner.common.devices import autocast, to_device
from runner.common.files import FORMAT, replacing
from runner.data.preprocessing import Inputs
from runner.display.output import Output
from runner.display.tables import settings_table
from runner.errors import ConfigError, DataError, RunnerWarning
from runner.inference.eval_data import reading_with
from runner.inference.inputs import read_preprocessing
from runner.inference.load import Trained, load
from runner.inference.prediction_columns import Columns, Decoder
from runner.inference.prediction_files import writer_for
from runner.inference.reopen import Reopened, checked_output
from runner.tasks import batches

_BLOCK_VALUES = 2**18
"""About how many values are held before they are written."""
_SMALL_MODEL, _LARGE_BATCH = 1_000_000, 1024


def predict(
    opened: Reopened, output: Output, source: str | Path, file: str | Path, weights: str | None
) -> dict[str, Any]:
    source = Path(source).expanduser()
    path = checked_output(file, opened.run, source)
    writer_class = writer_for(path)
    options = opened.data_options
    for key in {"data", "data._target_", "data.path"}.intersection(opened.typed):
        raise ConfigError(f"{key} would have no effect: INPUT is read as the run's own data was.")
    if idle := sorted(options.keys() & {"missing_target", "unseen_label"}):
        raise ConfigError(f"data.{idle[0]} would have no effect: runner predict reads no target.")
    trained = load(opened.run, opened.config, weights)
    preprocessing = reading_with(read_preprocessing(trained, "runner predict"), options)
    samples = preprocessing.inputs(source, _batch_size(opened, trained))
    rows, names = 0, list[str]()
    with replacing(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writer_class(partial) as writer:
            for columns in _blocks(trained, samples, output):
                writer.write(columns)
                rows, names = rows + len(columns["prediction"]), list(columns)
        if not rows:
            raise DataError(f"{source} holds nothing to predict.")
    for note in trained.notes:
        output.note(note)
    shown = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    lines = {"weights": trained.title, "rows": f"{rows:,}", "columns": shown, "file": path}
    output.show(settings_table("Predictions", lines))
    return {
        "format": FORMAT,
        "dir": str(opened.run.folder.path),
        "weights": trained.weights,
        "step": trained.step,
        "output": str(path.absolute()),
        "rows": rows,
        "columns": names,
    }


def _batch_size(opened: Reopened, trained: Trained) -> int:
    """The run's own, which is known to fit in memory. A small model on flat rows takes more."""
    config = trained.config
    size = config["loader.eval_batch_size"] or config["loader.batch_size"]
    is_flat = trained.inputs["kind"] in ("table", "arrays", "scaled_arrays") and (
        len(config["facts.input_shape"] or ()) == 1 and trained.task.kind != "language"
    )
    is_small = sum(weight.numel() for weight in trained.model.parameters()) < _SMALL_MODEL
    is_chosen = any(key.startswith("loader.") for key in opened.typed)
    return max(size, _LARGE_BATCH) if is_flat and is_small and not is_chosen else size


def _blocks(trained: Trained, samples: Iterator[Inputs], output: Output) -> Iterator[Columns]:
    config, device, decoder = trained.config, trained.device, Decoder(trained)
    held: list[Columns] = []
    values = rows = 0
    with (
        rng.fork_rng(rng.derive_seed(config["seed"], "evaluate"), device),
        torch.no_grad(),
        _progress(output) as show,
    ):
        for batch in samples:
            with autocast(config["trainer.precision"], device):
                result = batches.call(trained.model, to_device(batch.values, device))
            columns, size = decoder.columns(result)
            count = len(columns["prediction"])
            if any(len(cells) != count for cells in batch.keys.values()):
                raise DataError(
                    f"The model gave {count} rows of output for another number of inputs."
                )
            keys = {f"{k} (input)" if k in columns else k: v for k, v in batch.keys.items()}
            held.append(keys | columns)
            values, rows = values + size + count * len(keys), rows + count
            show(rows)
            if values >= _BLOCK_VALUES:
                yield _joined(held)
                held, values = [], 0
    if held:
        yield _joined(held)
    if decoder.undefined:
        message = f"The model gave NaN for {decoder.undefined:,} rows, whose predictions are empty."
        warnings.warn(message, RunnerWarning, stacklevel=1)


def _joined(parts: list[Columns]) -> Columns:
    return {
        name: np.concatenate([part[name] for part in parts])
        if isinstance(first, np.ndarray)
        else [cell for part in parts for cell in part[name]]
        for name, first in parts[0].items()
    }


@contextmanager
def _progress(output: Output) -> Iterator[Callable[[int], None]]:
    if not output.is_live:
        yield lambda rows: None
        return
    with output.console.status("Predicting") as status:
        yield lambda rows: status.update(f"Predicting: {rows:,} rows")
