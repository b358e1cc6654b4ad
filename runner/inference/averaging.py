"""A cross-validated sweep as one model: the mean of what its best setting's trials predict."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.types import Batch, Data, ModelOutput
from runner.common.words import argument
from runner.data.splits import Splits
from runner.display.text import short_path
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError
from runner.experiment.assembly.data import make_loaders
from runner.inference.load import Trained, load
from runner.inference.reopen import Reopened
from runner.tasks import Decoder, batches

_LEAST = torch.finfo(torch.float32).tiny


def load_members(
    opened: Reopened, changes: Mapping[str, object] | None = None, scoring: bool = False
) -> list[Trained]:
    """The run, and then the other folds that `runner predict` would average it with."""
    return with_folds(load(opened, changes, scoring), opened.folds, changes)


def with_folds(
    first: Trained, folds: Sequence[Reopened], changes: Mapping[str, object] | None = None
) -> list[Trained]:
    """`first` and the other folds, or `first` alone if their predictions have no mean."""
    decoder = first.make_decoder() if folds else None
    if decoder and (decoder.gives_sequences or not decoder.can_average):
        findings.decide(f"This task's folds can't be averaged. Using {first.run.folder.shown}.")
        return [first]
    return [first, *(load(fold, changes) for fold in folds)]


def weights_title(members: Sequence[Trained]) -> str:
    trials = ", ".join(sorted(each.run.folder.path.name for each in members))
    averaged = f"{members[0].weights}; the mean of the folds in trials {trials}"
    return averaged if members[1:] else members[0].title


def refusal(first: Reopened, problem: str) -> ConfigError:
    """The error for a mean that a command can't handle. `problem` may name a way of its own."""
    folder = first.run.folder.path
    fold, sweep = (argument(short_path(path)) for path in (folder, folder.parent))
    return ConfigError(
        f"{sweep} stands for the mean of its folds, as in runner predict. {problem}\nFor a single "
        f"model, name one fold, as in {fold}, or train on all the rows with the "
        f"refit command of `runner show {sweep}`."
    )


def mean_output(decoder: Decoder, output: ModelOutput, others: Sequence[Tensor]) -> Tensor:
    """The output from which the task predicts the mean of its own prediction and the `others`."""
    like, task = batches.main_output(output), decoder.task
    mean = torch.stack([task.predict(output), *others]).mean(0)
    if decoder.kind not in ("classes", "labels"):
        return getattr(task, "scaled", torch.clone)(mean).reshape(like.shape).to(like.dtype)
    logits = mean.clamp(min=_LEAST).log()
    if decoder.kind == "labels":
        logits = logits - (1 - mean).clamp(min=_LEAST).log()
    elif mean.dim() != like.dim() or mean.shape[1:] != like.shape[1:]:  # One logit, two classes.
        negative, positive = logits.unbind(decoder.class_axis(output))
        logits = positive - negative
    return logits.reshape(like.shape)


def require_mean_output(first: Trained, decoder: Decoder, output: ModelOutput) -> None:
    """Raise if the task predicts in a way of its own, which `mean_output` doesn't undo."""
    wanted, problem = first.task.predict(output), "The task's own `predict` has no known inverse."
    try:
        found = first.task.predict(mean_output(decoder, output, []))
    except (RuntimeError, ValueError):
        raise refusal(first.opened, problem) from None
    if not torch.allclose(found, wanted, rtol=1e-2, atol=1e-4, equal_nan=True):
        raise refusal(first.opened, problem)


def aligned_batches(
    members: Sequence[Trained], data: Sequence[Data]
) -> Generator[list[Batch], None, None]:
    """The same rows for each member, as its own preprocessing has encoded them."""
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(s)) for s in map(_batches, members, data)]
        for first in streams[0]:
            others = [next(stream, None) for stream in streams[1:]]
            if not all(_same_targets(first, other) for other in others):
                raise refusal(members[0].opened, "They don't read the same rows and labels here.")
            yield [first, *others]


@contextmanager
def answering_together(members: Sequence[Trained], data: Sequence[Data]) -> Iterator[None]:
    """Inside, the first member's model gives the mean of all, for one pass over its data."""
    first, *others = members
    if not others:
        yield
        return
    decoders = [each.make_decoder() for each in members]
    problem = "That can be scored only if the task calls the model once for each batch."

    def average(_model: nn.Module, _inputs: object, output: ModelOutput) -> Tensor:
        if (same_rows := next(stream, None)) is None:
            raise refusal(first.opened, problem)
        require_mean_output(first, decoders[0], output)
        parts = zip(others, decoders[1:], same_rows[1:], strict=True)
        predicted = [
            each.task.predict(decoder.run_model(each.model, batches.unpack(batch)[0]))
            for each, decoder, batch in parts
        ]
        return mean_output(decoders[0], output, predicted)

    stream = aligned_batches(members, data)
    with closing(stream), first.model.register_forward_hook(average):
        yield
        if next(stream, None):
            raise refusal(first.opened, problem)


def _batches(trained: Trained, data: Data) -> Generator[Batch, None, None]:
    loaders = make_loaders(Splits(None, val=data), trained.config, trained.device, Ranks())
    for loader in loaders.values():
        with closing(loader):
            yield from (batch for batch, rows in loader.micro_batches(0) if rows)


def _same_targets(one: Batch, other: Batch) -> bool:
    ours, theirs = (None if batch is None else batches.unpack(batch)[1] for batch in (one, other))
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape):
        return False
    return torch.allclose(ours.to_dense().double(), theirs.to_dense().double(), equal_nan=True)
