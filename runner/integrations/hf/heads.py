"""The head that each kind of target needs, and fitting a trained head to the data's labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.words import first_few, override
from runner.data import inherited
from runner.data.targets import Targets
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.passes import in_halves
from runner.experiment.assembly.facts import task_class
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.integrations.hf.targets import TextTargets
from runner.loading.choose import make_loader
from runner.tasks import batches

if TYPE_CHECKING:
    from runner.config import Config
    from runner.data.splits import Splits
    from runner.experiment.assembly.data import RunData

KEY = "trained_head"
"""The model's attribute that holds its `TrainedHead` until the data's labels are known."""
_ROWS_TRIED, _CLEAR = 128, 3.0
"""A head is tried on this many training rows, and must beat chance by this many deviations."""


@dataclass(frozen=True)
class Head:
    """What a kind of target needs of a model."""

    auto: str = "AutoModelForSequenceClassification"
    """The class of transformers that builds it."""
    gives: Literal["labels", "tokens", "states"] = "labels"
    """Scores for `model.outputs` labels, scores for the vocabulary, or the body's own output."""
    cuts_padding: bool = True
    """False where the labels are as long as the padded inputs."""
    problem_type: str | None = None


_CAUSAL = Head("AutoModelForCausalLM", "tokens", cuts_padding=False)
HEADS: dict[str, Head] = {
    Targets.CLASS: Head(problem_type="single_label_classification"),
    Targets.LABELS: Head(problem_type="multi_label_classification"),
    Targets.NUMBERS: Head(problem_type="regression"),
    TextTargets.CONTINUATION: _CAUSAL,
    TextTargets.PREFERENCE: _CAUSAL,
    TextTargets.NEXT_TOKENS: Head("AutoModelForCausalLM", "tokens"),
    TextTargets.TEXT: Head("AutoModelForSeq2SeqLM", "tokens", cuts_padding=False),
    TextTargets.TAGS: Head("AutoModelForTokenClassification", cuts_padding=False),
    TextTargets.EMBEDDING: Head("AutoModel", "states"),
}


def kind_of_head(splits: Splits, config: Config) -> str:
    """`facts.head`. A task with a kind of target of its own gets the head of its base class."""
    kinds = (getattr(each, "targets", None) for each in task_class(config).__mro__)
    return str(next((kind for kind in kinds if kind in HEADS), Targets.UNCHANGED))


def last_layer(model: nn.Module) -> tuple[str, nn.Linear]:
    """The layer that gives the scores, and its name."""
    layers = [each for each in model.named_modules() if isinstance(each[1], nn.Linear)]
    return [each for each in layers if not re.search("lora_|original_module", each[0])][-1]


@dataclass
class TrainedHead:
    """The last layer that a model came with."""

    labels: list[str]
    """Empty if it was trained for another kind of target."""
    read: Callable[[], list[Tensor]]
    """Gives its weight and bias, which may take loading the model again."""

    def fit(self, context: ModelContext, data: RunData) -> None:
        """Give each label its own weights: by name, or else by what the head says of some rows."""
        model, kind, splits = context.model, context.task.targets, data.splits
        layer = last_layer(model)[1]
        has_classes = kind in (Targets.CLASS, TextTargets.TAGS)
        outputs, count = (max(n, 1 + has_classes) for n in (layer.out_features, len(self.labels)))
        names = splits.classes or getattr(splits.preprocessing, "target_names", None) or []
        names = names if len(names) == outputs else list(map(str, range(outputs)))
        places = inherited.places_among(self.labels, names)
        reason = "by name"
        if len(self.labels) == 1 or not inherited.are_most_known(places):
            places, reason = [], "by position"
            if self.labels and count == outputs:
                if len(self.labels) == 1 or are_ids(names) or are_ids(self.labels):
                    places = list(range(count))
                if has_classes:
                    self._write(layer, range(count))
                    if found := _best_match(_agreement(context, data, count), places):
                        places, reason = found, "by their scores on training rows"
        if not places:
            if self.labels and count == outputs:
                listed = first_few(map(repr, self.labels))
                findings.decide(f"The head is new, as the model's own is for {listed}.")
            self._renew(layer, range(layer.out_features))
            return
        self._write(layer, places)
        if len(self.labels) == 1 and has_classes:
            self._report_logit(context, names, names[places.index(1)])
        elif count > 1 and (names != self.labels or places != list(range(count))):
            pairs = zip(names, places, strict=True)
            taken = (f"{name!r} from {self.labels[at]!r}" for name, at in pairs if at is not None)
            findings.decide(f"Labels take the trained head's weights {reason}: {first_few(taken)}.")
        if not splits.classes and None not in places and layer.out_features == count:
            config = getattr(model, "config")  # noqa: B009  # The user's ids keep their names.
            config.id2label = dict(enumerate(self.labels[at or 0] for at in places))
            config.label2id = {label: number for number, label in config.id2label.items()}

    def _report_logit(self, context: ModelContext, names: list[str], high: str) -> None:
        if high == names[1]:
            findings.decide(f"The model's one logit is kept, and is high for {high!r}.")
        elif context.config.settings.data.get("positive", "") is None:
            findings.fail(
                "positive_class",
                f"The model's one logit is high for {high!r}, but the positive class is "
                f"{names[1]!r}, so its ranking would be reversed. Set "
                f"{override('data.positive', high)}.",
            )
        else:
            findings.decide(f"The model's one logit is negated, to be high for {names[1]!r}.")

    @torch.no_grad()
    def _write(self, layer: nn.Linear, places: Sequence[int | None]) -> None:
        """Give output `n` the weights of the label at `places[n]`, or with None, new ones."""
        for own, old in zip(layer.parameters(), self.read(), strict=False):
            if len(old) == 1 and len(places) == 2:  # One logit is two, of which the first is 0.
                old = torch.cat([torch.zeros_like(old), old])
            rows = old[[at or 0 for at in places]]
            own.copy_(rows if len(rows) == len(own) else rows[1:] - rows[:1])
        self._renew(layer, [row for row in range(layer.out_features) if places[row] is None])

    @torch.no_grad()
    def _renew(self, layer: nn.Linear, rows: Sequence[int]) -> None:
        if rows and (len(rows) < layer.out_features or len(self.labels) in (0, len(rows))):
            layer.weight[list(rows)] = 0.02 * torch.randn_like(layer.weight[: len(rows)])
            if layer.bias is not None:
                layer.bias[list(rows)] = 0


class TrainedHeads(ModelTransform[None]):
    """Fits the head that `model=hf` has loaded to the labels of a new run."""

    def set_up(self, context: ModelContext) -> None:
        head: TrainedHead | None = vars(context.model).pop(KEY, None)
        if head and context.data and context.config.settings.init_from is None:
            head.fit(context, context.data)


def are_ids(labels: list[str]) -> bool:
    return all(re.fullmatch(r"(LABEL_)?-?\d+(\.0)?", label) for label in labels)


def _agreement(context: ModelContext, data: RunData, count: int) -> Tensor:
    """For each class and each output, by how many deviations their correlation is above chance."""
    options = replace(data.loaders["train"].options, shuffle=True, ranks=Ranks(), workers=0)
    scores, labels, rows = [], [], 0
    loader = make_loader(data.splits.train, options, of_samples=True)
    with closing(loader), loader.keeping_position(), evaluating(context.model):
        for batch, size in loader.micro_batches(0):
            inputs, target, _ = batches.unpack(batch)
            outputs = in_halves(partial(batches.call, context.model), inputs)
            logits = torch.cat([batches.main_output(each).float().cpu() for each in outputs])
            if not isinstance(target, Tensor) or target.numel() != logits[..., 0].numel():
                return torch.zeros(count, count)
            logits, target = logits.flatten(0, -2), target.flatten().long().cpu()
            logits = nn.functional.pad(logits, (count - logits.shape[1], 0))
            scores.append((logits - logits.mean(1, keepdim=True))[target >= 0])
            labels.append(target[target >= 0])
            is_scarce = count == 2 and int(torch.cat(labels).bincount(minlength=2).min()) < 10
            if (rows := rows + size) >= _ROWS_TRIED * (8 if is_scarce else 1):
                break
    members = torch.cat(labels) == torch.arange(count)[:, None]
    correlations = torch.cat([members, torch.cat(scores).T]).double().corrcoef()[:count, count:]
    return correlations.nan_to_num() * float(members.shape[1] ** 0.5)


def _best_match(agreement: Tensor, usual: Sequence[int | None]) -> list[int | None]:
    """An output for each class, if that is clearly better than chance, and than `usual`."""
    left, classes = agreement.clone(), list(range(len(agreement)))
    best = [0] * len(classes)
    for _ in classes:
        row, column = divmod(int(left.argmax()), len(left))
        best[row] = column
        left[row], left[:, column] = -torch.inf, -torch.inf
    bar = max(_CLEAR, float(agreement.diagonal().mean()) + 1) if usual else _CLEAR
    return [*best] if agreement[classes, best].mean() > bar else []
