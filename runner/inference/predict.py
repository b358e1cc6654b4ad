"""runner predict: new samples through a run's preprocessing and model, into a file."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from runner.common import findings
from runner.common.files.atomic import FORMAT, as_private_as, local_path, replacing
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, to_device
from runner.common.types import ModelOutput
from runner.common.words import first_few
from runner.data.preprocessing import Inputs, Preprocessing
from runner.display.board import settings_table
from runner.display.output import Output
from runner.errors import ConfigError, DataError
from runner.experiment.assembly.classes import positive_class
from runner.inference.inputs import as_arrays, stored_preprocessing
from runner.inference.load import Trained, load
from runner.inference.output_files import checked_output
from runner.inference.prediction_files import writer_for
from runner.inference.reopen import Reopened
from runner.inference.thresholds import set_threshold, unused_threshold_note
from runner.tasks.decoders import Column, Columns, Decoder

_BLOCK_VALUES = 2**18
"""About how many values are held before they are written."""
_MARK = b"prediction"
"""Every file of predictions has this column."""
_SMALL_MODEL, _LARGE_BATCH = 1_000_000, 1024
Reader = Callable[[Preprocessing, int], Iterator[Inputs]]
"""Gives the input's samples, for a preprocessing and a batch size."""


class _Answer(NamedTuple):
    batch: Inputs
    output: ModelOutput
    values: np.ndarray


class Predictor:
    """A run's preprocessing, model and decoder."""

    def __init__(self, opened: Reopened, trained: Trained, threshold: float | None = None) -> None:
        _refuse_unread_options(opened)
        stored = stored_preprocessing(trained)
        reader = stored or as_arrays(trained, "runner predict")
        self.preprocessing = reader.with_options(**opened.data_options)
        self._trained, names = trained, self.preprocessing.target_names
        self._decoder = trained.task.make_decoder(trained.inputs["classes"], names)
        is_flat = stored is not None and stored.flat_rows and not self._decoder.gives_sequences
        self._batch_size = _batch_size(opened, trained, is_flat)
        self.others: list[Predictor] = []
        """The other folds, whose probabilities or values are averaged with this one's."""
        set_threshold(self._decoder, trained.config, threshold)

    def average_with(self, folds: Sequence[Reopened], weights: str | None) -> None:
        if folds and (not self._decoder.can_average or self._decoder.gives_sequences):
            shown = self._trained.run.folder.shown
            findings.decide(f"This task's folds can't be averaged. Using {shown}.")
            return
        self.others = [Predictor(fold, load(fold.run, fold.config, weights)) for fold in folds]

    @property
    def takes_prompts(self) -> bool:
        return self._decoder.continues_prompts

    def blocks(self, source: Path, output: Output) -> Iterator[Columns]:
        def read(reader: Preprocessing, batch_size: int) -> Iterator[Inputs]:
            samples = reader.prompts if self.takes_prompts else reader.inputs
            return samples(source, batch_size)

        return self._blocks_of(read, output)

    def blocks_from_rows(self, rows: object, output: Output) -> Iterator[Columns]:
        def read(reader: Preprocessing, batch_size: int) -> Iterator[Inputs]:
            return reader.inputs_from_rows(rows, batch_size, are_prompts=self.takes_prompts)

        return self._blocks_of(read, output)

    def _blocks_of(self, read: Reader, output: Output) -> Iterator[Columns]:
        # Each fold has its own scaling. Only the first reaches the file's end, and checks it.
        streams = (
            map(each._run, read(each.preprocessing, self._batch_size))
            for each in (self, *self.others)
        )
        return _blocks(self._trained, self._decoder, map(_averaged, *streams), output)

    def _run(self, batch: Inputs) -> _Answer:
        trained = self._trained
        with autocast(trained.config.settings.trainer.precision, trained.device):
            result = self._decoder.run_model(trained.model, to_device(batch.values, trained.device))
        return _Answer(batch, result, self._decoder.values(result))


def _averaged(first: _Answer, *others: _Answer) -> _Answer:
    if not others:
        return first
    return first._replace(values=np.mean([each.values for each in (first, *others)], axis=0))


def predict(
    opened: Reopened,
    output: Output,
    source: str | Path,
    file: str | Path,
    weights: str | None,
    threshold: float | None = None,
    folds: Sequence[Reopened] = (),
) -> dict[str, object]:
    """`folds` are other runs of the same setting, to average with."""
    source = local_path(source, "The input")
    path = checked_output(file, opened.run, _MARK, source)
    for fold in folds:
        checked_output(file, fold.run, _MARK)
    write = writer_for(path)
    _refuse_unread_options(opened)
    trained = load(opened.run, opened.config, weights)
    predictor = Predictor(opened, trained, threshold)
    predictor.average_with(folds, weights)
    blocks = predictor.blocks(source, output)
    rows, names = 0, list[str]()

    def counted() -> Iterator[Columns]:
        nonlocal rows, names
        for columns in blocks:
            rows, names = rows + len(columns["prediction"]), list(columns)
            yield columns

    with as_private_as([source, opened.run.folder.record], path), replacing(path) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as opened_file:
            write(opened_file, counted())
        if not rows:
            raise DataError(f"{source} holds nothing to predict.")
    for note in trained.notes:
        output.note(note)
    if threshold is None and (advice := unused_threshold_note(trained.config)):
        output.note(advice)
    averaged = [each.run.folder.path for each in (opened, *folds)] if predictor.others else []
    shown = first_few(names, 8)
    lines: dict[str, object] = {"weights": trained.title}
    if averaged:
        trials = ", ".join(folder.name for folder in averaged)
        lines["weights"] = f"{trained.weights}; the mean of the folds in trials {trials}"
    if positive := positive_class(trained.config, trained.task, trained.inputs["classes"]):
        lines["positive"] = positive
    if threshold is not None:
        lines["threshold"] = f"{threshold:g}"
    lines |= {"rows": f"{rows:,}", "columns": shown, "file": path}
    output.show(settings_table("Predictions", lines))
    return {
        "format": FORMAT,
        "dir": str(opened.run.folder.path),
        "weights": trained.weights,
        "step": trained.step,
        "output": str(path.absolute()),
        "rows": rows,
        "columns": names,
        "threshold": threshold,
        "averaged": list(map(str, averaged)),
    }


def _refuse_unread_options(opened: Reopened) -> None:
    for key in {"data", "data._target_", "data.path"}.intersection(opened.overridden):
        raise ConfigError(f"{key} would have no effect: INPUT is read as the run's own data was.")
    if unused := sorted(opened.data_options.keys() & {"missing_target", "unseen_label"}):
        raise ConfigError(f"data.{unused[0]} would have no effect: runner predict reads no target.")


def _batch_size(opened: Reopened, trained: Trained, is_flat: bool) -> int:
    """The run's own, which is known to fit in memory. A small model on flat rows takes more."""
    loader = trained.config.settings.loader
    size = loader.eval_batch_size or loader.batch_size
    is_small = sum(weight.numel() for weight in trained.model.parameters()) < _SMALL_MODEL
    is_chosen = any(key.startswith("loader.") for key in opened.overridden)
    return max(size, _LARGE_BATCH) if is_flat and is_small and not is_chosen else size


def _blocks(
    trained: Trained, decoder: Decoder, answers: Iterator[_Answer], output: Output
) -> Iterator[Columns]:
    settings, device = trained.config.settings, trained.device
    held: list[Columns] = []
    held_values = rows = 0
    undefined: list[int] = []
    with (
        rng.fork_rng(rng.derive_seed(settings.seed, "evaluate"), device),
        torch.no_grad(),
        output.spinner("Predicting") as show,
    ):
        for batch, result, values in answers:
            columns = decoder.columns(values, result)
            undefined += (rows + 1 + _blank_undefined(columns["prediction"], values)).tolist()
            count = len(columns["prediction"])
            if any(len(cells) != count for cells in batch.keys.values()):
                raise DataError(
                    f"The model gave {count} rows of output for another number of inputs."
                )
            keys: Columns = {
                f"{name} (input)" if name in columns else name: list(cells)
                for name, cells in batch.keys.items()
            }
            held.append(keys | columns)
            held_values, rows = held_values + values.size + count * len(keys), rows + count
            show(f"{rows:,} rows")
            if held_values >= _BLOCK_VALUES:
                yield _joined(held)
                held, held_values = [], 0
    if held:
        yield _joined(held)
    decoder.finish()
    if undefined:
        findings.fail(
            "nan_outputs",
            f"The model gave NaN or infinity for {len(undefined):,} of {rows:,} rows, first for "
            f"row {undefined[0]:,}. Look for extreme or missing values there. If training "
            "diverged, train again with a lower optimizer.lr.",
        )


def _blank_undefined(predictions: Column, values: np.ndarray) -> np.ndarray:
    """Empty the prediction of each row whose output has NaN, and give those rows."""
    flat = values.reshape(len(values), -1)
    # A class's score may be infinite, but a predicted number may not.
    rows = np.flatnonzero(
        (np.isnan(flat) if isinstance(predictions, list) else ~np.isfinite(flat)).any(1)
    )
    for row in rows if isinstance(predictions, list) else ():
        predictions[row] = None
    return rows


def _joined(parts: list[Columns]) -> Columns:
    return {
        name: np.concatenate([part[name] for part in parts])
        if isinstance(first, np.ndarray)
        else [cell for part in parts for cell in part[name]]
        for name, first in parts[0].items()
    }
