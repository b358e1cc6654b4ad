"""Scoring a language model's labelled tokens without ever holding all their logits.

With a large vocabulary, logits are most of a small model's time and memory. So the output layer
gets only the positions that have a label, and those a chunk at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.common.tensors.devices import map_tensors
from runner.common.tensors.torch_compat import uncompiled
from runner.common.types import Batch, ModelOutput
from runner.tasks import batches

_CHUNK_LOGITS = 2**24
_CHUNK_TOKENS = 512
"""A chunk has at least this many tokens: with fewer, reading the layer's weights costs too much."""
TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""A value for each token, from logits (tokens, vocabulary) and labels."""


@dataclass
class LabelledTokens:
    """The tokens of a batch that have a label. Only the first chunk's logits exist yet."""

    output: ModelOutput
    rows: Tensor
    labels: Tensor
    logits: Tensor
    later: Sequence[Tensor] = ()
    """The output layer's input for each further chunk."""
    to_logits: Callable[[Tensor], Tensor] = torch.clone
    """Turns one of `later` into its logits."""

    def losses(self, loss: TokenLoss) -> Tensor:
        """The loss of each token."""
        first, *others = self.labels.split(max(1, len(self.logits)))
        later = map(partial(self._of_chunk, loss), self.later, others)
        return torch.cat([loss(self.logits, first), *later])

    def _of_chunk(self, loss: TokenLoss, states: Tensor, labels: Tensor) -> Tensor:
        def score(given: Tensor) -> Tensor:
            return loss(self.to_logits(given).float(), labels)

        if not torch.is_grad_enabled():
            return score(states)
        layer = self.to_logits
        if not isinstance(layer, nn.Module) or any(w.requires_grad for w in layer.parameters()):
            return checkpoint(score, states, use_reentrant=False)
        # Under a frozen layer, a token's loss depends only on its own state. So its gradient can
        # be taken at once and kept, and the logits are not needed a second time.
        values = score(leaf := states.detach().requires_grad_())
        (slopes,) = torch.autograd.grad(values.sum(), leaf)
        return values.detach() + ((states - states.detach()) * slopes).float().sum(1)


def labelled_tokens(
    model: nn.Module, inputs: Batch, targets: Tensor, ignored: int, in_chunks: bool = True
) -> LabelledTokens:
    """Call the model. `targets` has the label of each position of its output, or `ignored`."""
    rows, places = (targets != ignored).nonzero(as_tuple=True)
    labels = targets[rows, places]
    head = getattr(uncompiled(model), "get_output_embeddings", lambda: None)()
    takes_labels = isinstance(inputs, Mapping) and "labels" in inputs
    if head is None or takes_labels or torch.compiler.is_compiling():
        output = batches.call(model, inputs)
        return LabelledTokens(
            output, rows, labels, batches.main_output(output)[rows, places].float()
        )

    size = max(_CHUNK_TOKENS, _CHUNK_LOGITS // getattr(head, "out_features", 1))
    # Under FSDP, all processes must call a layer equally often.
    if len(rows) > size and (not in_chunks or any(hasattr(m, "reshard") for m in model.modules())):
        size = len(rows)
    chunks: list[Tensor] = []
    from_head: list[Tensor] = []

    def first_chunk(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        chunks[:] = args[0][rows, places].split(size)
        return chunks[0][None]

    with (
        head.register_forward_pre_hook(first_chunk),
        head.register_forward_hook(lambda *call: from_head.append(call[2][0, :1].clone())),
    ):
        output = batches.call(model, inputs)
    logits = batches.main_output(output)
    logits = (logits[0] if chunks else logits[rows, places]).float()
    tokens = LabelledTokens(output, rows, labels, logits, chunks[1:], head)
    if tokens.later and not torch.equal(from_head[-1].float(), logits[:1]):
        tokens.to_logits = partial(_through_model, uncompiled(model), inputs, head)
    return tokens


def _through_model(model: nn.Module, inputs: Batch, head: nn.Module, states: Tensor) -> Tensor:
    """The logits of a model that changes them after its output layer, as Gemma 2 caps them.

    The model is called on a single token, whose state is replaced by `states`.
    """
    one_token = map_tensors(inputs, lambda each: each[:1, :1] if each.dim() > 1 else each[:1])
    with head.register_forward_pre_hook(lambda *_: states[None]):
        return batches.main_output(batches.call(model, one_token))[0]
