"""Finding a model's frozen leading part, and testing that it always gives a row the same."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import NoReturn

import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.tensors.devices import map_tensors, tensors_in
from runner.common.tensors.digests import short_digest
from runner.common.tensors.torch_compat import has_forward_hooks
from runner.common.types import Batch, ModelOutput
from runner.experiment.frozen.calls import Call, Forward, Reached, intercepting
from runner.experiment.frozen.part import Form, Part, Rows, Skipped, UnfitError, is_plain
from runner.tasks.batches import first_rows

Run = Callable[[Batch], Tensor]
"""Runs the task on a batch, and returns the loss."""
_LEAST_WORK, _WORK_PER_VALUE = 2**18, 64
"""Multiplications that a row must save, in all and for each kept value, to pay for its look-up."""


@dataclass
class _Step:
    """A call of a module before any trained weight is used."""

    path: list[nn.Module]
    """The modules that are running, from the outermost to this one."""
    work: float
    """The multiplications so far, by the end of this call."""
    size: int
    """The values in its first argument, or for a frozen module that has returned, its output."""


def candidates(model: nn.Module, trained: set[Tensor], run: Run, batch: Batch) -> list[Part]:
    """The cuts that are worth testing, the best first. None if next to nothing frozen leads."""
    steps, cuts, used = _trace(model, trained, partial(run, batch := first_rows(batch, 2)))
    if 50 * sum(each.numel() for each in used) <= sum(w.numel() for w in model.parameters()):
        return []  # As under an adapter.
    names = {module: name for name, module in model.named_modules()}
    rows, ranked = len(tensors_in(batch)[0]), []
    for count, cut in cuts:
        before = cut is not steps[count - 1]
        chain = [*steps[:count], cut] if before else steps[:count]
        levels = zip(*(step.path for step in chain), strict=False)
        shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        if not shared or cut.work < max(_LEAST_WORK * rows, _WORK_PER_VALUE * cut.size):
            continue
        around = dict.fromkeys(m for step in chain for m in step.path[len(shared) - 1 : -1])
        modules = [step.path[-1] for step in chain if step.path[-1] is not shared[-1]]
        name = f"all {'before' if before else 'up to'} {names[cut.path[-1]]}"
        part = Part(name if modules else names[shared[-1]], shared[-1], modules, before, [*around])
        # Skipping one whole module leaves the least to go wrong, so it may keep more values.
        ranked.append(((-cut.work, cut.size * (4 if modules else 1)), part))
    if not ranked:
        raise UnfitError("it does too little work for the size of its output")
    parts = [part for _, part in sorted(ranked, key=lambda pair: pair[0])]
    # Packed rows can't be told apart, and padding costs less than a frozen half does.
    is_most = sum(each.numel() for each in used) >= sum(each.numel() for each in trained)
    packed = (p for p in parts if p.steps and hasattr(vars(p.owner).get("forward"), "__wrapped__"))
    return parts + [replace(part, unwraps=True) for part in packed if is_most]


def _trace(
    model: nn.Module, trained: set[Tensor], run: Callable[[], object]
) -> tuple[list[_Step], list[tuple[int, _Step]], set[Tensor]]:
    """The leading frozen calls; each place to cut, after so many of them; and their matrices."""
    path: list[nn.Module] = []
    steps, cuts, used, work = list[_Step](), list[tuple[int, _Step]](), set[Tensor](), 0.0
    frozen = {each for each in model.modules() if trained.isdisjoint(each.parameters())}

    def handle(module: nn.Module, forward: Forward, call: Call) -> ModelOutput:
        nonlocal work
        is_outermost, own = frozen.isdisjoint(path), list(module.parameters(recurse=False))
        path.append(module)
        if is_outermost and steps and cuts[-1][1] is steps[-1] and call[0]:
            cuts.append((len(steps), _Step([*path], work, _size(call[0][0]))))
        if not trained.isdisjoint(own):
            raise Reached
        output = forward(*call[0], **call[1])
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            used.update(matrices := [each for each in own if each.dim() > 1])
            work += sum(each[0].numel() for each in matrices) * _size(output)
        if is_outermost and module in frozen:
            steps.append(_Step([*path], work, _size(output)))
            cuts.append((len(steps), steps[-1]))
        path.pop()
        return output

    with ExitStack() as stack, suppress(Reached), torch.no_grad():
        for module in model.modules():
            stack.enter_context(intercepting(module, partial(handle, module)))
        run()
    return steps, cuts, used


def _size(value: Batch) -> int:
    return sum(tensor.numel() for tensor in tensors_in(value))


def first_fit(parts: list[Part], trained: set[Tensor], run: Run, batch: Batch) -> Part:
    """The first part that passes the tests, completed. The `trained` weights are left changed."""
    reasons = []
    for part in parts:
        try:
            _examine(part, trained, run, batch)
            return part
        except Exception as error:
            reasons.append(error.with_traceback(None))
    raise next((each for each in reasons if isinstance(each, UnfitError)), reasons[0])


def _examine(part: Part, trained: set[Tensor], run: Run, batch: Batch) -> None:
    if any(map(has_forward_hooks, {*part.inside, *part.around, *part.steps} - {part.owner})):
        raise UnfitError("it has forward hooks")
    if any(each.training and getattr(each, "track_running_stats", False) for each in part.inside):
        raise UnfitError("its batch norm is in training mode. Add it to `freeze`")

    with intercepting(part.owner, partial(_test_rows, part, trained)), suppress(Reached):
        run(batch)

    def loss_with(seed: int, padding: float) -> Tensor:
        """The loss for made-up values at the cut."""
        part.calls = 0

        def serve(forward: Forward, call: Call) -> ModelOutput:
            part.calls, rows = part.calls + 1, part.rows_of(call)
            values, draws = part.kept.zeros(rows), rng.generator(seed)
            for each, shape in zip(values, part.kept.shapes, strict=True):
                each.copy_(torch.rand(each.shape, generator=draws))
                for row, length in enumerate(rows.lengths if "width" in shape else ()):
                    each[row, length:] = padding * (each[row, length:] - 0.5)
            return part.serve(forward, call, rows, values)

        with intercepting(part.owner, serve), rng.fork_rng(0), torch.no_grad():
            drawn, earlier = _random_state(part), set(Skipped.alive)
            loss = run(batch)
            if not earlier.issuperset(Skipped.alive):
                raise UnfitError("the model keeps values from inside it")
            if part.unwraps and drawn != _random_state(part):
                raise UnfitError("dropout's masks depend on packing. Set loader.pack=false")
        return loss

    if not (loss := loss_with(0, 0)).isfinite().all():
        raise UnfitError("the loss is not finite without it")
    # A loss that ignores the tokens too, as a task's own step may give, shows nothing.
    has_tokens = any("width" in shape for shape in part.kept.shapes)
    if has_tokens and (not loss.equal(loss_with(0, 100)) or loss.equal(loss_with(1, 0))):
        raise UnfitError("the rest of the model may use its output for padding")


def _test_rows(part: Part, trained: set[Tensor], forward: Forward, call: Call) -> NoReturn:
    """Run the part on three rows, on one of them in other company, and on that one alone."""
    whole = _find_mask(part, call)
    if whole.count < 2 or any(len(tensor) != whole.count for tensor in tensors_in(call)):
        raise UnfitError("its inputs are not several rows")
    lengths = whole.lengths or [0, 1]
    short, long = lengths.index(min(lengths)), lengths.index(max(lengths))
    three, alone = _taken(call, [long, short, long], whole), _taken(call, [short] * 2, whole)
    sizes, seen = (part.rows_of(three), part.rows_of(alone)), (list[Batch](), list[Batch]())

    before = part.state(), short_digest(three)
    drawn, value = _random_state(part), part.compute(forward, three, seen[0])
    if drawn != _random_state(part):
        raise UnfitError("it draws random numbers, as dropout does")
    if before != (part.state(), short_digest(three)):
        raise UnfitError("running it changes its state or its inputs")
    if any(tensor.requires_grad for tensor in tensors_in(value)):
        raise UnfitError("gradients pass through it")

    apart = part.compute(forward, alone, seen[1])
    inputs, kept = _form(three, alone, *sizes), _form(value, apart, *sizes)
    if inputs is None or kept is None:
        raise UnfitError("its output is not made of rows, or depends on their padding")
    part.inputs, part.kept, part.probe = inputs, kept, short_digest(tensors_in(value))
    part.forms = [_form(*pair, *sizes) for pair in zip(*seen, strict=True)]

    # In a batch of the same shape, a row has the same bits whatever the other rows hold.
    for tensor in filter(Tensor.is_floating_point, tensors_in(three)):
        if not tensor[0].eq(1).all():  # That would be a mask.
            tensor[0] = 3 * tensor[0] + 1
    for weight in trained:  # The part may read them without a gradient.
        weight.detach().add_(torch.rand_like(weight), alpha=0.01)
    among_others = part.compute(forward, three)
    for ours, same, near in zip(*map(tensors_in, (value, among_others, apart)), strict=True):
        if not (ours[1].equal(same[1]) and _is_close(near, ours[1:])):
            raise UnfitError("its output for a row depends on other rows, padding or weights")
    raise Reached


def _find_mask(part: Part, call: Call) -> Rows:
    """Give the part the argument that is named like a mask, if the call shows padding in it."""
    with suppress(TypeError, ValueError):
        names = signature(partial(type(part.owner).forward, None)).parameters
        for name, value in (dict(zip(names, call[0], strict=False)) | call[1]).items():
            if "mask" in name and isinstance(value, Tensor) and value.dim() == 2:
                part.mask = [each is value for each in tensors_in(call)].index(True)
                with suppress(UnfitError):
                    if len(set((rows := part.rows_of(call)).lengths)) > 1:
                        return rows
    part.mask = None
    return part.rows_of(call)


def _taken(call: Call, chosen: list[int], rows: Rows) -> Call:
    """The call for these of its rows, padded to the longest of them."""
    width = max(rows.lengths[row] for row in chosen) if rows.lengths else 0

    def take(tensor: Tensor) -> Tensor:
        has_tokens = width and tensor.shape[1:2] == (rows.width,)
        return (tensor[:, :width] if has_tokens else tensor)[chosen]

    return map_tensors(call[0], take), map_tensors(call[1], take)


def _form(one: Batch, other: Batch, rows: Rows, other_rows: Rows) -> Form | None:
    """The form of what two calls have given, or None unless it is made of rows and tokens."""
    named = {(0, rows.count, other_rows.count): "rows", (1, rows.width, other_rows.width): "width"}
    tensors, shapes = tensors_in(one), list[tuple[int | str, ...]]()
    for ours, theirs in zip(tensors, tensors_in(other), strict=True):
        pairs = enumerate(zip(ours.shape, theirs.shape, strict=True))
        shapes.append(tuple(a if a == b else named.get((axis, a, b), -1) for axis, (a, b) in pairs))
    if not (shapes and is_plain(one)) or any(s[:1] != ("rows",) or -1 in s for s in shapes):
        return None
    empty = map_tensors(one, lambda tensor: tensor.new_empty(0))
    return Form(empty, shapes, [tensor.dim_order() for tensor in tensors])


def _is_close(one: Tensor, padded: Tensor) -> bool:
    """Whether their first rows agree within rounding. A GPU may multiply in TensorFloat-32."""
    is_narrow = one.dtype.itemsize < 4 or torch.is_autocast_enabled(one.device.type)
    rounding = 3e-2 if is_narrow else 1e-4 if one.is_cpu else 3e-3
    row, other = one[0].float(), padded[0][tuple(map(slice, one.shape[1:]))].to(one.device)
    return bool((row - other).norm() <= rounding * row.norm())


@torch.no_grad()
def agrees(part: Part, forward: Forward, call: Call, rows: Rows, values: list[Tensor]) -> bool:
    """Whether `values` are what the part now gives the call's first row, without chance."""
    with rng.fork_rng(device=next(part.owner.parameters()).device):
        drawn, fresh = _random_state(part), part.compute(forward, _taken(call, [0, 0], rows))
        return drawn == _random_state(part) and all(map(_is_close, tensors_in(fresh), values))


def _random_state(part: Part) -> str:
    return short_digest(rng.get_state(next(part.owner.parameters()).device))
