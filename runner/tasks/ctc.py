"""`task=ctc`: sequences of labels that are not aligned with the input."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch, Json, ModelOutput
from runner.data.targets import Targets
from runner.errors import DataError
from runner.tasks import batches
from runner.tasks.base import BatchResult, Task
from runner.tasks.decoders import Columns, Decoder, Names
from runner.tasks.losses import Loss, unreduced, weighted_mean


class CTC(Task):
    """Unaligned sequences, with the loss as a mean over target tokens.

    The model returns logits (N, T, C), or those and each row's length. Targets are (N, L), with
    `target_lengths` in a dict batch, or else padded with the blank or a negative number.
    The arguments are those of `Task`; the blank's id is that of the loss, a `torch.nn.CTCLoss`.
    """

    targets = Targets.SEQUENCE
    predicts_without_state = True
    standard_batches = takes_logits = True

    def default_loss(self) -> Loss:
        return nn.CTCLoss(zero_infinity=True)

    @property
    def blank(self) -> int:
        return getattr(self.loss, "blank", 0)

    def process(self, model: nn.Module, batch: Batch, loss: Loss) -> BatchResult:
        inputs, target, weight = batches.unpack(batch)
        logits, output_lengths = self.frames(batches.call(model, inputs))
        if target.dim() != 2 or len(target) != len(logits):
            raise DataError(
                f"task=ctc needs logits (N, T, classes) and padded targets (N, L), but got "
                f"{tuple(logits.shape)} and {tuple(target.shape)}."
            )
        if isinstance(batch, Mapping) and "target_lengths" in batch:
            target_lengths = batch["target_lengths"]
        else:
            target_lengths = ((target != self.blank) & (target >= 0)).sum(1)
        # Given a token beyond the classes, torch's kernels read past the logits.
        classes = logits.shape[2]
        advice = (
            f"the model has {classes} outputs. It needs one for each token, and one for the blank."
        )
        too_large = target >= classes
        if not target.is_cpu:
            self._deferred_checks.refuse(too_large, f"A target token is too large: {advice}")
        elif too_large.any():
            raise DataError(f"A target token is {int(target.max())}, but {advice}")
        self._check_enough_frames(target, target_lengths, output_lengths)
        log_probabilities = logits.float().log_softmax(-1).transpose(0, 1)
        given = (log_probabilities, target.clamp(0, classes - 1), output_lengths, target_lengths)
        try:
            each = unreduced(loss)(*given)
        except NotImplementedError:  # MPS has no kernel for it.
            each = unreduced(loss)(*map_tensors(given, Tensor.cpu)).to(logits.device)
        value, count = weighted_mean(each, weight, target_lengths.clamp(min=1))
        extras = {"output_lengths": output_lengths, "target_lengths": target_lengths}
        return BatchResult(value, count, logits, target, weight, extras)

    def _check_enough_frames(self, target: Tensor, target_lengths: Tensor, frames: Tensor) -> None:
        """Flag the rows too short to align, which zero_infinity silently gives a loss of 0."""
        lengths = torch.as_tensor(target_lengths, device=target.device)
        frames = torch.as_tensor(frames, device=target.device)
        is_real = torch.arange(target.shape[1], device=target.device)[1:] < lengths[:, None]
        repeats = ((target[:, 1:] == target[:, :-1]) & is_real).sum(1)
        self._deferred_checks.refuse(
            lengths + repeats > frames,
            "Some rows have more target tokens than the model gives frames, so they teach nothing. "
            "CTC needs a frame for each token, and one more between repeated ones. Make the model "
            "downsample less, or the inputs longer, or leave those rows out.",
            "target_too_long",
        )

    def frames(self, output: ModelOutput) -> tuple[Tensor, Tensor]:
        """The logits in a model's output, and how many frames of each row are real."""
        logits = batches.main_output(output)
        if logits.dim() != 3:
            raise DataError(
                f"task=ctc needs logits shaped (N, T, classes), but got {tuple(logits.shape)}."
            )
        if isinstance(output, tuple | list) and len(output) == 2:
            return logits, output[1]
        if isinstance(output, Mapping) and "lengths" in output:
            return logits, output["lengths"]
        return logits, torch.full((len(logits),), logits.shape[1], device=logits.device)

    def predict(self, output: ModelOutput) -> Tensor:
        return batches.main_output(output).float().softmax(-1)

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        return CTCDecoder(self, classes, target_names)


class CTCDecoder(Decoder):
    """Greedy decoding: each frame's likeliest token, less repeats and blanks."""

    task: CTC
    output_is = (
        "logits (batch, frames, tokens). Take the largest in each of a row's first `lengths` "
        "frames, merge repeats, drop `blank`, and look the rest up in `classes`"
    )
    prediction_is = output_is.replace("logits", "probabilities")
    gives_sequences = True

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        labels, paths = self.labels(values.shape[2]), values.argmax(2).tolist()
        lengths, blank = self.task.frames(output)[1].tolist(), self.task.blank
        tokens = (
            [labels[token] for token, _ in groupby(path[:length]) if token != blank]
            for path, length in zip(paths, lengths, strict=True)
        )
        if not self.classes:
            return {"prediction": list(tokens)}
        are_words = any(len(label) > 1 for token, label in enumerate(labels) if token != blank)
        separator = " " if are_words else ""
        return {"prediction": [separator.join(row) for row in tokens]}

    def exported(self, output: ModelOutput, predictions: bool) -> dict[str, Tensor]:
        return super().exported(output, predictions) | {"lengths": self.task.frames(output)[1]}

    def constants(self, predictions: bool) -> dict[str, Json]:
        return {"blank": self.task.blank}
