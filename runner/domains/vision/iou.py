"""Intersection over union, also known as the Jaccard score."""

from collections.abc import Sequence

from torch import Tensor

from runner.common.artefacts import Artefact
from runner.common.types import Batch, ModelOutput
from runner.evaluators.decisions import ClassCountEvaluator
from runner.evaluators.tensors import as_tensor

MOST_LISTED = 256


class IoU(ClassCountEvaluator):
    """The mean over the classes of each one's IoU, counted over all the pixels of the set.

    Args:
        positive_label: Gives this class's `iou` in place of the mean.
        class_axis: 1 or -1, for outputs of more than two axes. None goes by the target's shape.
    """

    type = "iou"
    _classes: Sequence[str] = ()

    def __init__(
        self,
        positive_label: int | None = None,
        threshold: float = 0.5,
        class_axis: int | None = None,
        prefix: str = "",
        ignore_index: int | None = -100,
    ) -> None:
        self.names = {"mean_iou" if positive_label in (None, -1) else "iou": "max"}
        self.class_axis = self._choice("class_axis", class_axis, (None, 1, -1))
        super().__init__(positive_label, threshold, prefix, ignore_index)

    def name_classes(self, classes: Sequence[str] | None) -> None:
        self._classes = classes or ()

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        output = as_tensor(output, "output")
        if output.ndim > 2:
            target = as_tensor(target, "target", output)
            axis = self.class_axis or self._axis_of(output, target)
            output = output.movedim(axis, -1)
            target = target.movedim(axis, -1) if target.ndim == output.ndim else target
        super().update(output, target, weight)

    def _axis_of(self, output: Tensor, target: Tensor) -> int:
        shape, given = output.shape, target.shape
        if given in (shape[:-1], (*shape[:-1], 1)):
            return -1
        if given in ((shape[0], *shape[2:]), (shape[0], 1, *shape[2:])):
            return 1
        if given == shape:
            raise self._error(
                f"the scores and the masks are both shaped {tuple(shape)}, which doesn't show "
                "where the labels are. Set class_axis to 1 for (N, C, H, W), or to -1 for the last "
                "axis. Give a single mask's scores as (N, 1, H, W)."
            )
        return -1

    def _by_class(self) -> dict[int, float]:
        if (counts := self._count_table()) is None:
            return {}
        missed, hits, predicted = counts
        scores = (hits / (missed + predicted)).nan_to_num(0).tolist()
        return {c: scores[c] for c in self._occurring(counts).nonzero().flatten().tolist()}

    def compute(self) -> dict[str, float]:
        if not (scores := self._by_class()):
            return self._undefined()
        if self.positive_label is not None:
            return {"iou": scores.get(self.positive_label, 0.0)}
        return {"mean_iou": sum(scores.values()) / len(scores)}

    def artefacts(self) -> dict[str, Artefact]:
        self._finish_batches()
        worst = sorted(self._by_class().items(), key=lambda item: item[1])[:MOST_LISTED]
        names = dict(enumerate(self._classes))
        rows = [[names.get(label, label), iou] for label, iou in worst]
        table: Artefact = {"kind": "table", "columns": ["label", "iou"], "rows": rows}
        return {f"{self.prefix}iou": table} if worst else {}
