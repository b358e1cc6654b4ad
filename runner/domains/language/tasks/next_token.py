"""`task=language`: predicting the next token at each position."""

from collections.abc import Mapping, Sequence

from runner.data.arrays.targets import TargetForm
from runner.domains.language.tasks.continuation import (
    ContinuationDecoder,
    Generation,
    NextTokenDecoder,
)
from runner.integrations.hf.targets import TextTargets
from runner.tasks.base import ValidationModel
from runner.tasks.classification import Classification
from runner.tasks.decoders import Decoder
from runner.tasks.losses import Loss


class NextTokenArrays(TargetForm):
    """For `data=arrays`, whose `x` and `y` then hold ids of one vocabulary."""

    shares_ids_with_inputs = True


class Language(Classification):
    """Logits (N, T, vocabulary) against the next ids (N, T). The loss is a mean over tokens.

    Args:
        generate: The options of `Generation`. With any, `runner predict` continues prompts.
        loss, val_loss, evaluate_training, ema, val_model, ignore_index, class_axis, shift_labels:
            As in `Classification`.
    """

    targets = TextTargets.NEXT_TOKENS
    assumes_classes_last = True
    generation: Generation | None = None

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        shift_labels: bool | None = None,
        generate: Mapping[str, object] | None = None,
    ) -> None:
        usual = (loss, val_loss, evaluate_training, ema, val_model, ignore_index)
        super().__init__(*usual, class_axis, shift_labels)
        if generate is not None:
            self.generation = Generation.of(generate)

    def make_decoder(
        self, classes: Sequence[str] | None = None, target_names: Sequence[str] | None = None
    ) -> Decoder:
        if self.generation is None:
            return NextTokenDecoder(self, classes, target_names)
        return ContinuationDecoder(self, classes, self.generation)
