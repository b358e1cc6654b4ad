"""runner predict and `runner.load`: new samples through a run's preprocessing and model."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from runner.common import findings
from runner.common.files.atomic import replacing
from runner.common.files.json_files import FORMAT, strict
from runner.common.files.paths import as_private_as, local_path, refuse_foreign
from runner.common.files.spreadsheet import escape_formula
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, to_device
from runner.common.types import Data, ModelOutput
from runner.common.words import first_few
from runner.data.frames.arrow import blank_to_null, from_numpy, from_strings
from runner.data.preprocessing import Inputs
from runner.display.board import settings_table
from runner.display.output import Output
from runner.engine.passes import in_halves
from runner.errors import ConfigError, DataError, UserError
from runner.experiment.provenance import versions
from runner.experiment.provenance.record import is_source_file
from runner.inference.averaging import load_members, weights_title, with_folds
from runner.inference.load import Trained, load
from runner.inference.output_files import checked_output, scratch_folder
from runner.inference.reopen import Reopened, allowed_by, open_run, reopen
from runner.results.find import find_folds, find_run
from runner.store.bucket import fetch_input
from runner.tasks.decoders import Column, Columns, Decoder

_BLOCK_VALUES = 2**18
"""About how many values are held before they are written."""
_MARK = b"prediction"
"""A column by which an earlier file of predictions is known."""
_FILE_MARK = "runner predict"
_SMALL_MODEL, _LARGE_BATCH = 1_000_000, 1024


def predict(
    opened: Reopened, output: Output, source: str | Path, file: str | Path, threshold: float | None
) -> dict[str, object]:
    source = fetch_input(source, "The input")
    _refuse_unread_options(opened)
    trained, *folds = members = load_members(opened)
    predictor = Predictor(trained, threshold, folds)
    blocks, path = predictor.blocks(source, output), local_path(file, "-o")
    rows, names = 0, list[str]()

    def counted() -> Iterator[Columns]:
        nonlocal rows, names
        for columns in blocks:
            rows, names = rows + len(columns[predictor.decoder.main_column]), list(columns)
            yield columns
        if not rows:
            raise DataError(f"{source} holds nothing to predict.")

    with as_private_as([source, opened.run.folder.record], path):
        if predictor.decoder.file_suffix:
            _write_folder(path, counted(), predictor.decoder, opened, source)
        else:
            _write_table(path, counted(), opened, source)
    trained.show_notes(output, threshold_unused=threshold is None)
    averaged = sorted(each.run.folder.path for each in members) if folds else []
    lines = {"weights": weights_title(members), **trained.decision_rows(threshold)}
    if predictor.decoder.file_suffix:
        lines |= {"files": f"{rows:,}", "folder": str(path)}
    else:
        lines |= {"rows": f"{rows:,}", "columns": first_few(names, 8), "file": str(path)}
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


def _write_table(path: Path, blocks: Iterator[Columns], opened: Reopened, source: Path) -> None:
    checked_output(path, opened.run, _MARK, source)
    for fold in opened.folds:
        checked_output(path, fold.run, _MARK)
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise UserError(
            f"The format can't be told from the name {path.name}. "
            "End it in .csv, .tsv, .jsonl or .parquet."
        )
    with replacing(path) as temporary:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as opened_file:
            write(opened_file, blocks)


def _write_folder(
    folder: Path, blocks: Iterator[Columns], decoder: Decoder, opened: Reopened, source: Path
) -> None:
    """A file for each input, named after it. They move into place once all are made."""
    suffix, inputs = decoder.file_suffix or "", dict[Path, Path]()
    if not folder.is_dir() and (folder.exists() or folder.suffix in (*_WRITERS, suffix)):
        raise UserError(f"This run writes a {suffix} file for each input. Give -o a folder.")
    with scratch_folder(folder / "new", opened.run) as scratch:
        for block in blocks:
            names = block.get("file") or range(len(inputs), len(inputs) + len(block["row"]))
            for name, cell in zip(map(str, names), block[decoder.main_column], strict=True):
                if (path := (folder / name).with_suffix(suffix)) in inputs:
                    raise UserError(f"{inputs[path]} and {name} would both give {path}.")
                inputs[path] = source / name if source.is_dir() else source
                refuse_foreign(path, _FILE_MARK.encode())
                decoder.write(cell, scratch / str(len(inputs)), _FILE_MARK)
        read = {each.resolve() for each in inputs.values()}
        for path in filter(Path.exists, inputs):
            if path.resolve() in read or is_source_file(opened.run, path):
                raise UserError(f"{path} is an input, and would be lost. Give -o another folder.")
        for number, path in enumerate(inputs, 1):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch / str(number), path)


class _Answer(NamedTuple):
    batch: Inputs
    output: ModelOutput
    values: np.ndarray


class Predictor:
    """A run's preprocessing, model and decoder."""

    def __init__(
        self, trained: Trained, threshold: float | None = None, folds: Sequence[Trained] = ()
    ) -> None:
        _refuse_unread_options(trained.opened)
        reader = trained.file_reader("runner predict")
        self.preprocessing = reader.with_options(**trained.opened.data_options)
        self._trained, self.decoder = trained, trained.make_decoder(threshold)
        self.others = [Predictor(fold) for fold in folds]
        """The other folds, whose probabilities or values are averaged with this one's."""

    def blocks(self, source: Path | Data, output: Output) -> Iterator[Columns]:
        """The predictions for a file, or for rows in memory, a block of rows at a time."""
        size, folds = self._batch_size, (self, *self.others)

        def run(same_rows: Sequence[Inputs]) -> list[_Answer]:
            return [each._run(batch) for each, batch in zip(folds, same_rows, strict=True)]

        # Each fold reads with its own scaling. Only the first fold runs the end-of-file checks.
        batches = zip(*(each._read(source, size) for each in folds), strict=False)
        most = self._trained.config.settings.trainer.micro_batch
        answers = (answer for each in batches for answer in in_halves(run, each, most))
        return _blocks(self._trained, self.decoder, answers, output)

    def _read(self, source: Path | Data, batch_size: int) -> Iterator[Inputs]:
        reader, are_prompts = self.preprocessing, self.decoder.continues_prompts
        if not isinstance(source, Path):
            return reader.inputs_from_rows(source, batch_size, are_prompts=are_prompts)
        return (reader.prompts if are_prompts else reader.inputs)(source, batch_size)

    @cached_property
    def _batch_size(self) -> int:
        """The run's batch size, which fits in memory. A small model on flat rows takes more."""
        trained, stored = self._trained, self._trained.preprocessing
        loader = trained.config.settings.loader
        size = loader.eval_batch_size or loader.batch_size
        is_flat = stored is not None and stored.flat_rows and not self.decoder.gives_sequences
        is_chosen = any(key.startswith("loader.") for key in trained.opened.overridden)
        is_small = sum(weight.numel() for weight in trained.model.parameters()) < _SMALL_MODEL
        return max(size, _LARGE_BATCH) if is_flat and is_small and not is_chosen else size

    def _run(self, batch: Inputs) -> _Answer:
        trained = self._trained
        with autocast(trained.config.settings.trainer.precision, trained.device):
            result = self.decoder.run_model(trained.model, to_device(batch.values, trained.device))
        return _Answer(batch, result, self.decoder.values(result))


class LoadedRun:
    """What `runner.load` gives.

    Attributes:
        model: With its weights, in evaluation mode. It takes preprocessed tensors.
        config: The run's settings, as in config.yaml: `config["seed"]` or `config.seed`.
        dir: The run's folder, or its address. For a sweep, that of its best trial.
        weights: Which weights the model has, best or last.
        step: The step at which those weights were saved.
    """

    def __init__(
        self,
        name: str | Path,
        overrides: Sequence[str],
        output: Output,
        weights: str | None,
        new_code: bool,
        threshold: float | None,
    ) -> None:
        self._overrides, self._new_code, self._threshold = overrides, new_code, threshold
        self._allowed, self._threads = allowed_by(overrides), torch.get_num_threads()
        run = open_run(find_run(str(name), output.note))
        with findings.allow(*self._allowed):
            folds = [fold for fold in find_folds(str(name)) if not fold.samefile(run.folder.path)]
        self._folds = list(map(open_run, folds))
        if folds:
            output.note(f"That is `.model`. `.predict` averages {len(folds) + 1} folds.")
        version = versions.of_weights(run, weights)
        self._in_its_code = versions.code_context(run, version, new_code, output.note)
        with self._as_in_training():
            self._trained = trained = load(reopen(run, overrides, "predict", weights))
            self._threads = torch.get_num_threads()
        trained.show_notes(output)
        self._silence = Output(quiet=True)
        self.model = trained.model
        self.config = _Section.of(trained.opened.config.shown)
        self.dir = run.folder.address or run.folder.path
        self.weights, self.step = trained.weights, trained.step

    def predict(self, rows: Data) -> Data:
        """What `runner predict` would write, as a list of dicts, or a DataFrame for a DataFrame.

        Args:
            rows: A DataFrame, an Arrow table, a list of dicts, an array, or the path of a file.
                For a language model that was trained on a table, also a list of prompts or chats.
        """
        from runner.data.in_memory import is_pandas

        columns: dict[str, list[object]] = {}
        with self._as_in_training():
            predictor = self._predictor
            if predictor.decoder.continues_prompts and isinstance(rows, str) and _is_sentence(rows):
                raise DataError("A string is taken for a path. For a prompt, give predict([text]).")
            source = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else rows
            for block in predictor.blocks(source, self._silence):
                for name, cells in block.items():
                    columns.setdefault(name, []).extend(_plain(cells))
        if is_pandas(rows):
            return sys.modules["pandas"].DataFrame(columns, index=rows.index)
        if type(rows).__module__.startswith("polars."):
            return sys.modules["polars"].DataFrame(columns)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def __repr__(self) -> str:
        return f"<LoadedRun {self.dir}, {self._trained.title}>"

    @cached_property
    def _predictor(self) -> Predictor:
        """The predictor is made at first use, since `.model` works for runs that can't predict."""
        weights = self._trained.opened.weights
        if not self._new_code:
            versions.require_for_folds(self._folds, weights)
        folds = [reopen(fold, self._overrides, "predict", weights) for fold in self._folds]
        return Predictor(self._trained, self._threshold, with_folds(self._trained, folds)[1:])

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """Use the run's code and thread count inside, and restore the caller's afterwards."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with self._in_its_code(), findings.allow(*self._allowed):
                yield
        finally:
            torch.set_num_threads(threads)


class _Section(dict[str, object]):
    """A part of the config, whose keys are attributes too."""

    @classmethod
    def of(cls, tree: dict[str, object]) -> "_Section":
        return cls({k: cls.of(v) if isinstance(v, dict) else v for k, v in tree.items()})

    def __getattr__(self, name: str) -> object:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _is_sentence(text: str) -> bool:
    # Unlike Path.exists, this doesn't raise for a text that is too long for a file's name.
    is_file = os.path.exists(text)  # noqa: PTH110
    return " " in text and not (is_file or "/" in text or "*" in text)


def _plain(cells: Column) -> list[object]:
    if not isinstance(cells, np.ndarray):
        return cells
    # Convert through text, as a file does, so that the float32 0.1 isn't 0.10000000149011612.
    values = cells.astype(str).astype(float).tolist() if cells.dtype.kind == "f" else cells.tolist()
    return [value if np.isfinite(value) else None for value in values]


def _refuse_unread_options(opened: Reopened) -> None:
    for key in {"data", "data._target_", "data.path"}.intersection(opened.overridden):
        raise ConfigError(f"{key} would have no effect: input is read as the run's own data was.")
    if unused := sorted(opened.data_options.keys() & {"missing_target", "unseen_label"}):
        reason = f"runner {opened.command} reads no target"
        raise ConfigError(f"data.{unused[0]} would have no effect: {reason}.")


def _blocks(
    trained: Trained, decoder: Decoder, answers: Iterator[list[_Answer]], output: Output
) -> Iterator[Columns]:
    seed = rng.derive_seed(trained.config.settings.seed, "evaluate")
    held: list[Columns] = []
    held_values = rows = 0
    undefined: list[int] = []
    with rng.fork_rng(seed, trained.device), torch.no_grad(), output.spinner("Predicting") as show:
        for (batch, result, values), *other_folds in answers:
            if other_folds:
                values = np.mean([values, *(each.values for each in other_folds)], axis=0)
            columns = decoder.columns_for(batch, values, result)
            predictions = columns[decoder.main_column]
            undefined += (rows + 1 + _blank_undefined(predictions, values)).tolist()
            count = len(predictions)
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
    if not isinstance(predictions, list):  # Unlike a class's score, a number may not be infinite.
        return np.flatnonzero(~np.isfinite(flat).all(1))
    rows = np.flatnonzero(np.isnan(flat).any(1))
    for row in rows:
        predictions[row] = None
    return rows


def _joined(parts: list[Columns]) -> Columns:
    return {
        name: np.concatenate([part[name] for part in parts])
        if isinstance(first, np.ndarray)
        else [cell for part in parts for cell in part[name]]
        for name, first in parts[0].items()
    }


def _write_csv(file: BinaryIO, blocks: Iterator[Columns], delimiter: str = ",") -> None:
    from pyarrow import csv

    for columns in blocks:
        arrays = list(map(_csv_array, columns.values()))
        table = pa.Table.from_arrays(arrays, names=[escape_formula(name) for name in columns])
        options = csv.WriteOptions(include_header=not file.tell(), delimiter=delimiter)
        csv.write_csv(table, file, options)


def _write_json_lines(file: BinaryIO, blocks: Iterator[Columns]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for columns in blocks:
        plain = [_json_values(cells) for cells in columns.values()]
        rows = (encode(dict(zip(columns, row, strict=True))) for row in zip(*plain, strict=True))
        text = "\n".join(rows) + "\n"
        # These characters are valid in JSON, but some readers take them for the end of a line.
        text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
        file.write(text.encode(errors="replace"))


def _write_parquet(file: BinaryIO, blocks: Iterator[Columns]) -> None:
    from pyarrow import parquet

    tables = (
        pa.Table.from_arrays(list(map(_typed_array, b.values())), names=list(b)) for b in blocks
    )
    if (first := next(tables, None)) is not None:
        with parquet.ParquetWriter(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))


_WRITERS: dict[str, Callable[[BinaryIO, Iterator[Columns]], None]] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, delimiter="\t"),
    **dict.fromkeys((".jsonl", ".ndjson"), _write_json_lines),
    **dict.fromkeys((".parquet", ".pq"), _write_parquet),
}


def _floats(cells: np.ndarray) -> pa.Array:
    undefined = from_numpy((~np.isfinite(cells)).view(np.uint8)).cast(pa.bool_())
    return blank_to_null(from_numpy(cells), undefined)


def _csv_array(cells: Column) -> pa.Array:
    if isinstance(cells, np.ndarray) or set(map(type, cells)) == {int}:
        return _typed_array(cells)
    return from_strings([escape_formula(c if type(c) is str else _text(c)) for c in cells])


def _text(cell: object) -> str:
    return "" if cell is None else json.dumps(strict(cell), ensure_ascii=False, default=str)


def _json_values(cells: Column) -> list[object]:
    if isinstance(cells, np.ndarray):
        # Convert through text, so that the float32 0.1 isn't written as 0.10000000149011612.
        return _floats(cells).cast(pa.string()).cast(pa.float64()).to_pylist()
    return list(map(strict, cells)) if isinstance(cells[0], list) else cells


def _typed_array(cells: Column) -> pa.Array:
    if isinstance(cells, np.ndarray):
        return _floats(cells)
    kinds = set(map(type, cells))
    if kinds == {int}:
        return from_numpy(np.array(cells, np.int64))
    if kinds == {str}:
        return from_strings(list(map(str, cells)))
    array = pa.array(cells)
    # The first block fixes the file's schema, so type a column of only nulls as text.
    unknown = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    return array.cast(unknown.get(array.type, array.type))
