"""runner.load: a run's model in Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from runner.common import findings
from runner.common.types import Data
from runner.display.output import Output
from runner.errors import DataError
from runner.experiment.provenance import versions
from runner.inference.load import load
from runner.inference.predict import Predictor
from runner.inference.reopen import allowed_by, code_of_weights, open_run, reopen, require_same_code
from runner.results.find import find_folds, find_run
from runner.tasks.decoders import Column

if TYPE_CHECKING:
    from torch import nn


class LoadedRun:
    """What `runner.load` gives.

    Attributes:
        model: With its weights, in evaluation mode. It takes preprocessed tensors.
        config: The run's settings, as in config.yaml: `config["seed"]` or `config.seed`.
        dir: The run's folder. For a sweep, that of its best trial.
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
        version = code_of_weights(run, weights)
        self._in_its_code = versions.code_context(run, version, new_code, output.note)
        with self._as_in_training():
            self._trained = trained = load(reopen(run, overrides, "predict", weights))
            self._threads = torch.get_num_threads()
        trained.show_notes(output)
        self._silence = Output(quiet=True)
        self.model: nn.Module = trained.model
        self.config = _Section.of(trained.opened.config.shown)
        self.dir, self.weights, self.step = run.folder.path, trained.weights, trained.step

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
        """Made at its first use, since `.model` works for runs that can't predict."""
        predictor = Predictor(self._trained, self._threshold)
        weights = self._trained.opened.weights
        if not self._new_code:
            require_same_code(self._folds, weights)
        folds = [reopen(fold, self._overrides, "predict", weights) for fold in self._folds]
        predictor.average_with(folds)
        return predictor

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
    def of(cls, tree: dict[str, object]) -> _Section:
        return cls({k: cls.of(v) if isinstance(v, dict) else v for k, v in tree.items()})

    def __getattr__(self, name: str) -> object:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _is_sentence(text: str) -> bool:
    if " " not in text or "/" in text or "*" in text:
        return False
    try:
        return not Path(text).exists()
    except OSError:  # Too long for a file's name.
        return True


def _plain(cells: Column) -> list[object]:
    if not isinstance(cells, np.ndarray):
        return cells
    # Convert through text, as a file does, so that the float32 0.1 isn't 0.10000000149011612.
    values = cells.astype(str).astype(float).tolist() if cells.dtype.kind == "f" else cells.tolist()
    return [value if np.isfinite(value) else None for value in values]
