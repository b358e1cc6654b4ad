"""One of two processes that train on a device each. `ranks_lab.py RANK`, in a shared folder."""

import os
import sys

import torch
import torch.distributed as dist
from test_cuda import NAME, Waits, points
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.distributed.collectives import Channels, start_group
from runner.distributed.ddp import Replicated
from runner.distributed.environment import LOOPBACK_INTERFACE
from runner.tasks import Classification


class Counting(runner.Task):
    """Its loss has the count of rows, a Python number."""

    def fit_batch(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Updating(Counting):
    def fit_step(self, model, step):
        step.update("default", lambda batch: self.fit_batch(model, batch))


def sparse_weights(task, ranks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 3))
    data = TensorDataset(torch.randint(9, (32, 2)), torch.randint(3, (32,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    where = "cpu" if NAME == "standin" else device  # The stand-in has no sparse tensors.
    trainer = runner.Trainer(model, task=task, optimizer=optimizer, device=where, ranks=ranks)
    trainer.fit(data, steps=3, batch_size=8)
    return model.state_dict()


if __name__ == "__main__":
    rank = int(sys.argv[1])
    device = f"{NAME}:{rank if NAME == 'cuda' else 0}"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    start_group(dist.FileStore("store", 2), rank, 2)
    channels = Channels(rank)
    for task in (Counting(), Updating(), Classification(mixup=1.0)):
        settings = {"task": task, "device": device, "ranks": Replicated(channels), "accumulate": 3}
        # The last batch of a step has one row, so one process gets filler.
        runner.Trainer(nn.Linear(5, 3), hooks=[Waits()], **settings).fit(
            points(17), steps=4, batch_size=8
        )
        assert Waits.found == [], (task, Waits.found)
    for kind in (Counting, Updating):
        together, alone = (sparse_weights(kind(), ranks) for ranks in (Replicated(channels), None))
        torch.testing.assert_close(together, alone)
    dist.destroy_process_group()
