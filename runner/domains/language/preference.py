"""Direct preference optimisation: learning from a chosen and a rejected answer to each prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.common.types import Batch, ModelOutput
from runner.domains.language import generative
from runner.domains.language.reference import Reference
from runner.domains.language.token_losses import labelled_tokens
from runner.domains.language.token_rows import NO_LABEL
from runner.errors import ArgumentError, ConfigError, DataError
from runner.integrations.hf.targets import TextTargets
from runner.loading import Loader
from runner.tasks import batches
from runner.tasks.base import BatchResult, ValidationModel
from runner.tasks.losses import weighted_mean

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels")


@dataclass(frozen=True)
class Pairs:
    """A batch's answers. Each tensor is shaped (pairs, 2), with the chosen answer first."""

    policy: Tensor
    """The log-probability of each answer, under the model that is being trained."""
    reference: Tensor
    """The same, under the model as it started."""
    lengths: Tensor
    """The number of tokens in each answer."""


class Preference(generative.CausalLM):
    """DPO, as a mean over the pairs. For a variant, override `pair_losses`.

    A batch is a dict of `input_ids`, `attention_mask` and `labels`, each shaped (pairs, 2, tokens)
    and padded on the right, with the chosen answer first. It may have each pair's `weight`.

    Args:
        beta: The higher it is, the closer the model stays to the reference.
        dropout: Whether to keep the model's dropout, which the reference never has.
        ema, val_model, tokenizer, generate, longest_answer: As in `Generative`.
    """

    targets = TextTargets.PREFERENCE

    def __init__(
        self,
        beta: float = 0.1,
        dropout: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        tokenizer: str | None = None,
        generate: dict[str, object] | None = None,
        longest_answer: int | None = None,
    ) -> None:
        super().__init__(None, None, ema, val_model, tokenizer, generate, longest_answer)
        if not 0 < beta < float("inf"):
            raise ArgumentError(f"must be above 0, but is {beta}.", "beta")
        self.beta, self.dropout, self._reference = beta, dropout, Reference(self)

    def pair_losses(self, pairs: Pairs) -> Tensor:
        """The loss of each pair."""
        chosen, rejected = (pairs.policy - pairs.reference).unbind(1)
        return -nn.functional.logsigmoid(self.beta * (chosen - rejected))

    def score_answers(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ModelOutput]:
        """Each answer's log-probability, shaped (pairs, 2), and the model's output."""
        ids, mask, labels = (batch[key].flatten(0, 1) for key in _TOKEN_KEYS)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if hasattr(getattr(model, "config", None), "use_cache"):
            inputs["use_cache"] = False
        inputs, targets = self._aligned(model, inputs, labels.long())
        tokens = labelled_tokens(model, inputs, targets, NO_LABEL)
        values = -tokens.losses(partial(nn.functional.cross_entropy, reduction="none"))
        by_place = values.new_zeros(targets.shape).masked_scatter(targets != NO_LABEL, values)
        return by_place.sum(1).view(-1, 2), tokens.output

    def fit_batch(self, model: nn.Module, batch: Batch) -> BatchResult:
        _check_pairs(batch)
        _, labels, weight = batches.unpack(batch)
        policy, output = self.score_answers(model, batch)
        if self._reference.weights is not None:
            reference = self._reference.of(batch)
        elif self.counter is not None and self.counter.step:
            raise ConfigError(f"{type(self).__name__}.own_hooks must include those of super().")
        elif model.training or self.held_out_rows:
            reference = policy.detach()  # Before training, the model is its own reference.
        else:  # A trial batch needs a loss that depends on the model.
            reference = torch.zeros_like(policy)
        pairs = Pairs(policy, reference, (labels[..., 1:] != NO_LABEL).sum(2))
        loss, count = weighted_mean(self.pair_losses(pairs), weight)
        loss = generative.with_routing_loss(loss, model, output)
        rewards = self.beta * (policy.detach() - reference)
        result = generative.HeldOutResult(loss, count, rewards, None, weight)
        if not model.training:
            chosen, precision = {**batch, **_chosen(batch)}, generative.current_autocast(labels)
            result.texts = partial(self._texts, model, chosen, labels[:, 0], weight, precision)
        return result

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        if not self.dropout:
            _switch_off_dropout(model)
        super().prepare(model, device)

    def own_hooks(self) -> Sequence[object]:
        return [self._reference]

    def use_run_folder(self, folder: Path) -> None:
        self._reference.use_folder(folder)

    def before_scoring(
        self, model: nn.Module, loader: Loader, precision: str, limit: int | None
    ) -> None:
        if self._reference.weights is not None:
            self._reference.score(model, loader, precision, limit)

    def model_inputs(self, batch: Batch) -> Batch:
        _check_pairs(batch)
        return batches.inputs_of(_chosen(batch))


def _check_pairs(batch: Batch) -> None:
    parts = [batch.get(key) for key in _TOKEN_KEYS] if isinstance(batch, Mapping) else [None]
    if not all(isinstance(each, Tensor) and each.shape[1:-1] == (2,) for each in parts):
        raise DataError(
            "task=preference needs batches of input_ids, attention_mask and labels, each shaped "
            "(pairs, 2, tokens). With data=table, set data.chosen and data.rejected."
        )


def _chosen(batch: Batch) -> dict[str, Tensor]:
    return {key: batch[key][:, 0] for key in _TOKEN_KEYS}


def _switch_off_dropout(model: nn.Module) -> None:
    """Set the rates to 0. Attention layers tend to keep theirs in a plain attribute."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        rates = [k for k, v in vars(module).items() if "dropout" in k and isinstance(v, float)]
        vars(module).update(dict.fromkeys(rates, 0.0))
