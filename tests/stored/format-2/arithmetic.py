"""Tells whether this processor and these libraries round as those that made the runs did."""

import hashlib

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def digest():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    kernels = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    found = hashlib.sha256(kernels.encode())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for result in _results():
            found.update(result.detach().numpy().tobytes())
    torch.set_num_threads(threads)
    return found.hexdigest()


def _results():
    # The libraries choose their kernels by shape.
    for rows, inner, outer in ((8, 4, 3), (8, 6, 8), (5, 19, 4), (64, 8, 32), (33, 70, 17)):
        x = torch.randn(rows, inner)
        yield from _trained(nn.Linear(inner, outer), x)
        yield from _trained(nn.LayerNorm(inner), x)
        yield F.linear(x.half(), torch.randn(outer, inner).half())
        yield from (x.exp(), x.tanh(), x.sigmoid(), x.log_softmax(1), F.gelu(x), x.sum(0))
        yield torch.from_numpy(np.exp(x.numpy()))
    for layout in (torch.contiguous_format, torch.channels_last):
        layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=layout)
        yield from _trained(layers, torch.randn(8, 3, 8, 8))
    yield nn.LSTM(8, 4)(torch.randn(6, 8, 8))[0]
    yield F.scaled_dot_product_attention(*torch.randn(3, 4, 2, 8, 4))


def _trained(module, x):
    output = module(x)
    output.square().mean().backward()
    torch.optim.AdamW(module.parameters(), fused=True).step()
    return [output, *module.parameters(), *(each.grad for each in module.parameters())]
