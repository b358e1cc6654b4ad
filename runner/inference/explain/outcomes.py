"""How each row was predicted, in a few numbers a row however many classes there are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from runner.common.tensors.devices import autocast, to_device
from runner.common.types import Batch
from runner.errors import ConfigError, RunnerError, did_you_mean
from runner.experiment.assembly.classes import positive_id
from runner.inference.load import Trained
from runner.store.explanation import Kind, Scores
from runner.tasks import batches
from runner.tasks.decoders import ClassDecoder, Decoder, LabelDecoder, NumberDecoder
from runner.tasks.losses import ignored_label

_LEAST_PROBABILITY = 1e-15
_KINDS: dict[type[Decoder], Kind] = {
    ClassDecoder: "classes",
    LabelDecoder: "labels",
    NumberDecoder: "numbers",
}


@dataclass
class Outcomes:
    """Each field is (rows, K), where K is 1 unless several labels or targets are pooled."""

    weight: np.ndarray
    """0 for an ignored label."""
    loss: np.ndarray
    """The log loss, or the squared error."""
    error: np.ndarray
    """1 for a wrong decision, or the absolute error."""
    predicted: np.ndarray
    true: np.ndarray
    """A probability and whether its event happened, or a prediction and the target."""

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: np.ndarray) -> Outcomes:
        return Outcomes(*(values[rows] for values in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Outcomes]) -> Outcomes:
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def mean(self, values: np.ndarray) -> float | None:
        return ratio((values * self.weight).sum(), self.weight.sum())


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


class Judge:
    """Runs the model on labelled batches. `label` is the one class, label or target to look at."""

    def __init__(
        self, trained: Trained, target_names: Sequence[str] | None, label: str | None
    ) -> None:
        self.trained = trained
        self.decoder = decoder = trained.task.make_decoder(trained.inputs["classes"], target_names)
        kinds = [kind for each, kind in _KINDS.items() if isinstance(decoder, each)]
        if not kinds or decoder.gives_sequences:
            raise _unsupported()
        self.kind, self.label = kinds[0], label
        self._names = target_names if self.kind == "numbers" else decoder.classes
        self._place: int | None = None
        self._is_pooled = False

    @property
    def metric(self) -> str:
        return "rmse" if self.kind == "numbers" else "log_loss"

    @cached_property
    def class_weights(self) -> np.ndarray | None:
        """The loss's weight for each class, or for the positive rows of each label."""
        loss = self.trained.task.loss
        name = "weight" if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else "pos_weight"
        found = getattr(loss, name, None)
        if not isinstance(found, torch.Tensor) or self.kind == "numbers":
            return None
        return found.cpu().double().reshape(-1).numpy()

    def in_metric(self, mean_loss: float) -> float:
        return max(mean_loss, 0) ** 0.5 if self.kind == "numbers" else mean_loss

    def outcomes(self, batch: Batch, as_trained: bool = False) -> Outcomes:
        """With `as_trained`, classes count by the weights that the training loss gave them."""
        emphasis = self.class_weights if as_trained else None
        device, decoder = self.trained.device, self.decoder
        inputs, target, weight = batches.unpack(to_device(batch, device))
        with torch.no_grad(), autocast(self.trained.config.settings.trainer.precision, device):
            output = decoder.run_model(self.trained.model, inputs)
        values = decoder.values(output)
        if values.ndim != 2 or not isinstance(target, torch.Tensor):
            raise _unsupported()
        if not np.isfinite(values).all():
            raise RunnerError("The model gives NaN or infinity, so there is nothing to explain.")
        if self._place is None and not self._is_pooled:
            self._choose(values.shape[1])
        true = target.to_dense().reshape(len(values), -1).cpu().double().numpy()
        weights = np.ones(len(values)) if weight is None else weight.cpu().double().numpy()
        if self.kind == "classes":
            return self._of_classes(values, true, weights, emphasis)
        chosen = slice(None) if self._place is None else [self._place]
        predicted, true = values[:, chosen].astype(float), true[:, chosen]
        weights = np.broadcast_to(weights[:, None], true.shape)
        if self.kind == "numbers":
            return Outcomes(
                weights, (predicted - true) ** 2, abs(predicted - true), predicted, true
            )
        of_true = true if emphasis is None else true * np.resize(emphasis, values.shape[1])[chosen]
        loss = -of_true * _log(predicted) - (1 - true) * _log(1 - predicted)
        counted = true != self.trained.task.ignore_index
        wrong = (predicted > 0.5) != (true > 0.5)
        return Outcomes(weights * counted, loss, wrong, predicted, true)

    def _choose(self, outputs: int) -> None:
        names = [*(self._names or ())]
        names += map(str, range(len(names), outputs))
        if self.label is not None:
            if self.label not in names:
                raise ConfigError(
                    f"--label is '{self.label}', which the model doesn't predict. "
                    + did_you_mean(self.label, names)
                )
            self._place = names.index(self.label)
        elif outputs == (2 if self.kind == "classes" else 1):
            self._place = positive_id(self.trained.config) if self.kind == "classes" else 0
            self.label = names[self._place]
        self._is_pooled = self._place is None

    def _of_classes(
        self, values: np.ndarray, true: np.ndarray, weights: np.ndarray, emphasis: np.ndarray | None
    ) -> Outcomes:
        ids = true.argmax(1) if true.shape[1] > 1 else true[:, 0].astype(int)
        counted = (ids >= 0) & (ids < values.shape[1]) & (ids != ignored_label(self.trained.task))
        if emphasis is not None:  # A binary loss has only the weight of the second class.
            by_class = np.append(1, emphasis) if len(emphasis) == 1 else emphasis
            weights = weights * by_class[ids * counted]
        rows, chosen = np.arange(len(ids)), values.argmax(1)
        event = chosen if self._place is None else self._place
        loss = -_log(values[rows, ids * counted].astype(float))
        fields = (weights * counted, loss, chosen != ids, values[rows, event], ids == event)
        return Outcomes(*(each.astype(float)[:, None] for each in fields))

    def scores(self, found: Outcomes) -> Scores:
        loss, error = found.mean(found.loss), found.mean(found.error)
        scores: Scores = {self.metric: loss and self.in_metric(loss)}
        if self.kind == "numbers":
            scores["mae"] = error
        else:
            scores["accuracy"] = None if error is None else 1 - error
        if self.label is None:
            return scores
        return scores | {
            "predicted": found.mean(found.predicted),
            "observed": found.mean(found.true),
        }


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))


def _unsupported() -> ConfigError:
    return ConfigError(
        "runner explain is for a run that predicts a class, labels or numbers for each row. "
        "For this one, use runner eval."
    )
