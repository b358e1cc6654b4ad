"""A drawn case as its author would train it, with nothing from runner."""

from itertools import count, islice

import torch
from torch.nn import functional

from tests.differential import drawn


def loss_sum(case, output, target, weight):
    """The summed loss, and what its mean divides by."""
    output = output.float()
    if case.labels == "numbers":
        each = functional.mse_loss(output, target, reduction="none")
    elif case.labels.startswith("one logit"):
        each = functional.binary_cross_entropy_with_logits(output, target.float(), reduction="none")
    else:
        output = output.movedim(-1, 1) if case.labels == "classes last" else output
        each = functional.cross_entropy(output, target, reduction="none", ignore_index=drawn.VOID)
    weight = (target != drawn.VOID).float() if weight is None else weight
    return (each * weight).sum(), weight.sum()


def autocast(case, device):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(case.precision)
    return torch.autocast(device, dtype, enabled=dtype is not None)


def parts(case, batch, device):
    inputs, target, weight = drawn.parts(case.sample, batch)
    weight = None if weight is None else weight.to(device)
    return [each.to(device) for each in inputs], target.to(device), weight


def groups(loader, size):
    """The batches of each step. An epoch's last step may have fewer."""
    for epoch in count():
        getattr(getattr(loader, "batch_sampler", None), "set_epoch", id)(epoch)
        batches = iter(loader)
        while group := list(islice(batches, size)):
            yield group


def train(seed, device):
    case, model = drawn.draw(seed), drawn.Net(seed).to(device)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    kind = getattr(torch.optim, case.optimizer.split()[0])
    optimizer = kind(trainable, **drawn.OPTIMIZERS[case.optimizer])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, case.decay or 1.0)
    scaler = torch.amp.GradScaler(device, enabled=case.precision == "fp16")
    for group in islice(groups(drawn.data(seed)["train"], case.accumulate), case.steps):
        split = [parts(case, batch, device) for batch in group]
        total = sum(((y != drawn.VOID) if w is None else w).sum() for _, y, w in split)
        for inputs, target, weight in split:
            with autocast(case, device):
                loss = loss_sum(case, model(*inputs), target, weight)[0] / total
            scaler.scale(loss).backward()
        if case.clip_norm:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trainable, case.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def evaluate(seed, model, device):
    """The validation loss, and the model's output for each row."""
    case, sums, outputs = drawn.draw(seed), [], []
    model.eval()
    for batch in drawn.data(seed)["val"]:
        inputs, target, weight = parts(case, batch, device)
        with autocast(case, device):
            outputs.append(model(*inputs))
        sums.append(loss_sum(case, outputs[-1], target, weight))
    loss, total = map(sum, zip(*sums, strict=True))
    return float(loss / total), torch.cat(outputs).float().cpu()
