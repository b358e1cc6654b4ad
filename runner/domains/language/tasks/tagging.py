"""A tag for each word of a sentence."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import nn

from runner.common.types import Batch, ModelOutput
from runner.integrations.hf.targets import TextTargets
from runner.tasks import batches
from runner.tasks.classification import Classification
from runner.tasks.decoders import ClassDecoder, Columns, Decoder


class Tagging(Classification):
    """Logits (N, T, tags) against labels (N, T), in which -100 is no label.

    The loss is a mean over the labelled tokens. The arguments are those of `Classification`.
    """

    targets = TextTargets.TAGS
    class_axis = -1
    shift_labels = False
    has_class_ids = True

    def make_decoder(
        self, classes: Sequence[str] | None = None, target_names: Sequence[str] | None = None
    ) -> Decoder:
        return TagDecoder(self, classes, target_names)


class TagDecoder(ClassDecoder):
    """A row for each word, where the inputs mark each one's first token in `word_starts`."""

    output_is = (
        "logits (batch, length, tags). A word's tag is the largest at its first token, looked up "
        "in `classes`"
    )
    prediction_is = output_is.replace("logits", "probabilities")
    gives_sequences = True

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        if not (isinstance(inputs, Mapping) and "word_starts" in inputs):
            return super().run_model(model, inputs)
        given = {key: value for key, value in inputs.items() if key != "word_starts"}
        return batches.main_output(batches.call(model, given))[inputs["word_starts"].bool()]

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        tags = self.labels(values.shape[-1])[values.argmax(-1)].tolist()
        return {"prediction": tags} | ({"confidence": values.max(1)} if values.ndim == 2 else {})
