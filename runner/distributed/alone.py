"""Running code that was written for several processes in just one."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from runner.distributed.environment import LOOPBACK_INTERFACE

T = TypeVar("T")


def with_group_if_needed(work: Callable[[], T]) -> T:
    """If `work` asks torch for its rank, as a DistributedSampler does, it is the first of one."""
    try:
        return work()
    except Exception as error:
        reasons = f"{error} {error.__cause__} {error.__context__}"
        if "init_process_group" not in reasons or dist.is_initialized():
            raise
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return work()
