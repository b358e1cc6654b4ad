"""Mixup and CutMix: each row of a training batch is blended with the row before it."""

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors import rng
from runner.common.tensors.devices import map_tensors, to_device
from runner.errors import DataError
from runner.loading.base import LoadOptions, MicroBatch
from runner.tasks.batches import MixedBatch, unpack


def mixed(
    part: MicroBatch, mixup: float, cutmix: float, options: LoadOptions, *key: int
) -> MicroBatch:
    """Mix by one of these alphas, with draws that depend only on the seed and the batch's `key`."""
    random = np.random.default_rng(rng.derive_seed(options.seed, "mix", *key))
    (inputs, target, weight), rows, found = unpack(part[0]), part[1], list[Tensor]()
    map_tensors(inputs, found.append)
    if len(found) != 1 or not found[0].is_floating_point() or (cutmix and found[0].dim() != 4):
        raise DataError("task.mixup takes one float input, and task.cutmix images (N, C, H, W).")
    if options.batch_size == 1:
        raise DataError("Rows are mixed within a batch, so loader.batch_size must be above 1.")
    cuts = not mixup or (cutmix and random.random() < 0.5)
    share = random.beta(alpha := cutmix if cuts else mixup, alpha)
    x, own = found[0], (target,) if weight is None else (target, weight)
    blend, *other = _rows_before([x, *own], rows, options)
    if cuts:
        sides = np.array(x.shape[2:])
        centre, half = random.integers(sides), (sides * (1 - share) ** 0.5 / 2).astype(int)
        down, across = map(slice, (centre - half).clip(0).tolist(), (centre + half).tolist())
        patch, blend = blend[box := (..., down, across)], x.clone()
        blend[box], share = patch, 1 - patch.numel() / x.numel()
        if target.shape[1:][-2:] == x.shape[2:]:  # A mask gets the other row's patch too.
            target, share = target.clone(), 1.0
            target[box], own = other[0][box], (target, *own[1:])
    else:
        blend.lerp_(x, share)
    # Evaluators of training batches see the first target, so that is the one with more weight.
    first, second = (own, tuple(other)) if share >= 0.5 else (tuple(other), own)
    weight = torch.full((), max(share, 1 - share), device=x.device)
    return MixedBatch((map_tensors(inputs, lambda _: blend), *first), (None, *second), weight), rows


def _rows_before(fields: list[Tensor], rows: int, options: LoadOptions) -> list[Tensor]:
    """Each row's predecessor in the whole batch, whose rows are dealt to the processes in turn."""
    if (ranks := options.ranks).size == 1:
        return [field.roll(1, 0) for field in fields]
    counts, shapes = zip(*ranks.gather((rows, list(fields[0].shape[1:]))), strict=True)
    if shapes.count(shapes[0]) < len(shapes):
        raise DataError(f"Mixing needs inputs of one shape, but the processes have {shapes}.")
    order = sorted((place, rank) for rank, count in enumerate(counts) for place in range(count))
    own, before = [n for n, (_, rank) in enumerate(order) if rank == ranks.rank], []
    for field in fields:
        whole = field.new_zeros(len(order), *field.shape[1:])
        places = to_device(torch.tensor(own, dtype=torch.int64), field.device)
        whole[places] = field[:rows]
        whole = ranks.all_reduce_sum(whole)
        before.append(whole[places - 1] if rows else field.clone())
    return before
