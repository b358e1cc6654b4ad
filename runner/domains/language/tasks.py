"""`task=language` and `task=tagging`: a class for each token, and continuing prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import arguments
from runner.common.types import Batch, ModelOutput
from runner.data.arrays.targets import TargetForm
from runner.errors import ConfigError, did_you_mean
from runner.integrations.hf.targets import TextTargets
from runner.tasks.base import Task, ValidationModel
from runner.tasks.batches import call, main_output
from runner.tasks.classification import Classification
from runner.tasks.decoders import ClassDecoder, Columns, Decoder, Names
from runner.tasks.losses import Loss


@dataclass(frozen=True)
class Generation:
    """`task.generate`, under the names that transformers uses.

    Unless `do_sample` says otherwise, tokens are sampled if a later field is set, and else the
    likeliest is taken.
    """

    max_new_tokens: int = 200
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(options, Mapping):
            raise ConfigError("task.generate holds options, as in task.generate.top_k=10.")
        if unknown := options.keys() - set(names):
            name = min(unknown)
            advice = did_you_mean(name, names)
            raise ConfigError(f"There is no key 'task.generate.{name}'. {advice}")
        given = {name: value for name, value in options.items() if value is not None}
        return cls(**given)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        arguments.whole_number("task.generate.max_new_tokens", self.max_new_tokens)
        if self.do_sample is not None:
            arguments.flag("task.generate.do_sample", self.do_sample)
        if self.top_k is not None:
            arguments.whole_number("task.generate.top_k", self.top_k)
        for name, most in (("temperature", math.inf), ("top_p", 1)):
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and 0 < value <= most):
                limit = " and at most 1" if most == 1 else ""
                raise ConfigError(
                    f"task.generate.{name} must be above 0{limit}, but is "
                    f"{value!r}. For the likeliest token each time: task.generate.do_sample=false."
                )

    @property
    def samples(self) -> bool:
        is_implied = any((self.temperature, self.top_k, self.top_p))
        return is_implied if self.do_sample is None else self.do_sample

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of logits, given a uniform number in [0, 1) for each."""
        if not self.samples:
            return logits.argmax(1)
        best, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        probabilities = ((best - best[:, :1]) / (self.temperature or 1)).softmax(1)
        if self.top_p is not None:
            probabilities *= probabilities.cumsum(1) - probabilities < self.top_p
        totals = probabilities.cumsum(1)
        place = (totals < draws[:, None] * totals[:, -1:]).sum(1, keepdim=True)
        return tokens.gather(1, place)[:, 0]


class Language(Classification):
    """Logits (N, T, vocabulary) against the next ids (N, T). The loss is a mean over tokens.

    With `generate`, which holds the fields of `Generation`, `runner predict` continues prompts.
    The other arguments are those of `Classification`.
    """

    targets = TextTargets.NEXT_TOKENS
    predicts_without_state = True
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

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        if self.generation is None:
            return NextTokenDecoder(self, classes, target_names)
        return ContinuationDecoder(self, classes, self.generation)


class NextTokenArrays(TargetForm):
    """Next-token targets for `data=arrays`, whose `x` and `y` hold ids of one vocabulary."""

    shares_ids_with_inputs = True


class NextTokenDecoder(Decoder):
    """Predicts the token that follows each row's last."""

    output_is = "logits (batch, length, vocabulary) of the token after each position"
    prediction_is = output_is.replace("logits", "probabilities")
    gives_sequences = True

    def values(self, output: ModelOutput) -> np.ndarray:
        values = super().values(output)
        if values.ndim != 3:
            return values
        return np.moveaxis(values, self.class_axis(output), -1)[:, -1:]

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        if values.ndim != 3:
            return super().columns(values, output)
        tokens = self.labels(values.shape[2])[values[:, 0].argmax(1)]
        return {"prediction": tokens.tolist(), "confidence": values[:, 0].max(1)}


class ContinuationDecoder(NextTokenDecoder):
    """The prediction is the new text, or the new ids if the data has no characters for them."""

    continues_prompts = True

    def __init__(self, task: Task, classes: Names, generation: Generation) -> None:
        super().__init__(task, classes)
        self.generation = generation

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        """Continue the prompts of `Preprocessing.prompts`. A row with NaN logits becomes NaN."""
        if not isinstance(inputs, Tensor) or inputs.dim() != 2 or inputs.is_floating_point():
            raise ConfigError("task.generate needs a model that takes one tensor of token ids.")
        (rows, context), new = inputs.shape, self.generation.max_new_tokens
        each, lengths = torch.arange(rows, device=inputs.device), (inputs >= 0).sum(1)
        # A causal model doesn't see the padding after a row, so any id will do there.
        ids, longest = nn.functional.pad(inputs.long().clamp(min=0), (0, new)), int(lengths.max())
        # Draw a row at a time, so that a prompt's draws don't depend on the batch size.
        draws = torch.stack([torch.rand(new) for _ in range(rows)]).to(inputs.device)
        failed = torch.zeros(rows, dtype=torch.bool, device=inputs.device)
        for step in range(new):
            ends = lengths + step
            starts = (ends - context).clamp(min=0)
            window = torch.arange(min(context, longest + step), device=inputs.device)
            output = call(model, ids.gather(1, starts[:, None] + window))
            logits = main_output(output).movedim(self.class_axis(output), -1)
            logits = logits[each, ends - starts - 1, : len(self.classes or ()) or None].float()
            failed |= logits.isnan().any(1)
            ids[each, ends] = self.generation.choose(logits.nan_to_num(), draws[:, step])
        added = ids.gather(1, lengths[:, None] + torch.arange(new, device=inputs.device))
        return np.where(failed.cpu().numpy()[:, None], np.nan, added.cpu().numpy())

    def values(self, output: ModelOutput) -> np.ndarray:
        return output

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        rows = np.nan_to_num(values).astype(int).tolist()
        if not (names := self.classes):
            return {"prediction": rows}
        space = " " if any(len(name) > 1 for name in names) else ""
        return {"prediction": [space.join(names[token] for token in row) for row in rows]}


class Tagging(Classification):
    """Logits (N, T, tags) against labels (N, T), in which -100 is no label.

    The loss is a mean over the labelled tokens. The arguments are those of `Classification`.
    """

    targets = TextTargets.TAGS
    predicts_without_state = True
    class_axis = -1
    shift_labels = False
    has_class_ids = True

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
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
        return main_output(call(model, given))[inputs["word_starts"].bool()]

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        tags = self.labels(values.shape[-1])[values.argmax(-1)].tolist()
        return {"prediction": tags} | ({"confidence": values.max(1)} if values.ndim == 2 else {})
