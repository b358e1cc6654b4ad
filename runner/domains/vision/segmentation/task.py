"""`task=segmentation`: a class for each pixel, scored and predicted at each mask's own size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor, nn
from torch.nn.functional import interpolate

from runner.common.artefacts import Cell
from runner.common.types import Batch, ModelOutput
from runner.common.words import first_few
from runner.data.preprocessing import Inputs
from runner.domains.vision.segmentation.encoding import MaskEncoding
from runner.domains.vision.segmentation.masks import nearest
from runner.errors import DataError
from runner.tasks import BatchResult, Classification, batches
from runner.tasks.decoders import ClassDecoder, Columns, Names, RowErrors
from runner.tasks.losses import Loss, ignored_label

OUTSIDE = -101
"""Pads the masks of a held-out batch to one size."""


class Segmentation(Classification):
    """Class ids (N, H, W), from logits (N, C, h, w), which are resized to fit.

    The loss is taken at the size of the images. Evaluators get each mask at its own size.
    """

    targets = "masks"
    class_axis = 1
    has_class_ids = standard_batches = takes_logits = predicts_without_state = True

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        if output.dim() != 4:
            raise DataError(
                "task=segmentation needs scores shaped (N, classes, H, W), but the model gave "
                f"{tuple(output.shape)}. Use model=unet, or another that keeps the positions."
            )
        target = target if target.is_floating_point() else target.long()
        return super().compare(_resized(output, target.shape[-2:]), target, weight, loss)

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        images, padded, weight = batches.unpack(batch)
        if padded.dtype != torch.int16 or weight is not None:  # Not from `data=segmentation`.
            return super().evaluate_batch(model, batch)
        masks, size = _unpadded(padded), images.shape[2:]
        shrunk = (interpolate(m[None, None].float(), size, mode="nearest-exact")[0] for m in masks)
        result = super().evaluate_batch(model, (images, torch.cat([*shrunk]).long()))
        if isinstance(result, Tensor) or result.output is None:
            return result
        return _AtOwnSize(result.loss, result.count, result.output, masks, values=result.values)

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> "MaskDecoder":
        return MaskDecoder(self, classes, target_names)


class _AtOwnSize(BatchResult):
    def parts(self) -> Iterator[BatchResult]:
        for logits, mask in zip(self.output.movedim(-1, 1).split(1), self.target, strict=True):
            scores = _resized(logits.float(), mask.shape).movedim(1, -1)
            yield BatchResult(self.loss, self.count, scores, mask[None].long())


@dataclass
class NewImages(Inputs):
    sizes: np.ndarray
    """Each image's own height and width."""
    encoding: MaskEncoding


class MaskDecoder(ClassDecoder):
    """A prediction is a PIL image."""

    file_suffix = ".png"
    draws = True

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        return _resized(batches.main_output(batches.call(model, inputs)), inputs.shape[2:])

    def columns_for(self, batch: Inputs, values: np.ndarray, output: ModelOutput) -> Columns:
        if not isinstance(batch, NewImages):  # Arrays, for a run on the user's own Dataset.
            return {"prediction": [Image.fromarray(self._ids(v, v.shape[1:])) for v in values]}
        pairs = zip(values, batch.sizes.tolist(), strict=True)
        return {"prediction": [batch.encoding.image(self._ids(*pair)) for pair in pairs]}

    def write(self, prediction: object, path: Path, mark: str) -> None:
        assert isinstance(prediction, Image.Image)
        about = PngImagePlugin.PngInfo()
        about.add_text("Software", mark)
        prediction.save(path, "PNG", pnginfo=about)

    def _ids(self, probabilities: np.ndarray, size: Sequence[int]) -> np.ndarray:
        logits = torch.from_numpy(probabilities[None].clip(1e-38)).log()
        scores = _resized(logits, size)
        scores = scores if self.threshold is None else scores.softmax(1)
        return self.chosen(scores.numpy(), 1)[0].astype(np.uint16)

    def summarise(self, values: np.ndarray, target: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each image's pixels by class: those that are predicted and hit, and the true ones."""
        counts, classes = [], values.shape[1]
        for each, mask in zip(values, _unpadded(target.cpu()), strict=True):
            kept = mask.numpy() != ignored_label(self.task)
            true, chosen = mask.numpy()[kept].astype(int), self._ids(each, mask.shape)[kept]
            kinds = (chosen, true[true == chosen], true)
            counts.append(np.concatenate([np.bincount(k, minlength=classes) for k in kinds]))
        return np.array(counts)[:, :-classes], np.array(counts)[:, -classes:]

    def errors(self, predicted: np.ndarray, true: np.ndarray) -> RowErrors:
        (chosen, hits), labels = np.hsplit(predicted, 2), self.labels(true.shape[1])
        union = chosen + true - hits
        ious = np.ma.masked_where(union == 0, hits / union.clip(1)).mean(1).filled(np.nan)

        def cells(row: int) -> list[Cell]:
            largest = ((-n[row]).argsort()[: np.count_nonzero(n[row])] for n in (true, chosen))
            return [*(first_few(map(str, labels[ids]), 3) for ids in largest), ious[row].item()]

        return RowErrors(-ious, "mean IoU", cells)

    def draw(self, image: np.ndarray, values: np.ndarray, target: Tensor) -> np.ndarray:
        """The image with its true mask, and below that with the predicted one."""
        true = nearest(target.cpu().numpy().reshape(target.shape[-2:]), size := image.shape[1:])
        return np.hstack([overlay(image, true), overlay(image, self._ids(values, size))])


def overlay(image: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Bytes (C, H, W) with a tint for each class. The first has none, and void is white."""
    tints = 128 + 127 * np.cos(2.4 * (ids - 1) - np.array([0, 2.1, 4.2])[:, None, None])
    shown = np.where(ids > 0, 0.45 * image + 0.55 * tints, image)
    return np.where(ids < 0, 255, shown).astype(np.uint8)


def _unpadded(masks: Tensor) -> list[Tensor]:
    return [m[m[:, 0] != OUTSIDE][:, m[0] != OUTSIDE] for m in masks.flatten(0, -3)]


def _resized(scores: Tensor, size: Sequence[int]) -> Tensor:
    size = tuple(size)
    return scores if scores.shape[2:] == size else interpolate(scores, size, mode="bilinear")
