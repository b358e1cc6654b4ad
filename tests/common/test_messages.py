"""What one process sends to another is never unpickled."""

import json
import pickle
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from runner.common.failures import Failure, exit_code
from runner.common.processes.signals import Interrupted
from runner.distributed.collectives import Channels, Group
from runner.distributed.environment import LOOPBACK_INTERFACE
from runner.errors import ConfigError, DataError


@dataclass
class Pair:
    left: torch.Tensor
    right: str


class Batch:
    def __init__(self, ids):
        self.ids = ids


class Encoded(UserDict):
    pass


class Marks:
    """Unpickling it makes a file."""

    __slots__ = ("path",)

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Group(Channels(0))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("send", [lambda g, v: g.gather(v)[0], lambda g, v: g.broadcast(v, 0)])
def test_values_arrive_as_they_were_sent(group, send):
    plain = {1: (None, 2**70, "é\udc80", b"\0"), ("a", 2): {3.5}, "r": range(3), "p": Path("a")}
    assert send(group, plain) == plain
    for tensor in (
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.empty(0, 2),
        torch.tensor(True),
        torch.tensor([1 + 2j]),
        torch.tensor([3], dtype=torch.uint16),
        torch.eye(2).to_sparse(),
    ):
        torch.testing.assert_close(send(group, tensor), tensor, rtol=0, atol=0)
    ids = torch.arange(3)
    pair, batch, encoded, array = send(
        group, [Pair(ids, "x"), Batch(ids), Encoded(ids=ids), np.array(["a", "bc"])]
    )
    assert (type(pair), type(batch), type(encoded)) == (Pair, Batch, Encoded)
    assert pair.left.tolist() == batch.ids.tolist() == encoded["ids"].tolist() == [0, 1, 2]
    assert array.tolist() == ["a", "bc"]


def test_an_object_that_only_pickle_could_send_is_refused(group, tmp_path):
    with pytest.raises(ConfigError, match="A Marks can't be sent"):
        group.gather([Marks(tmp_path / "ran")])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("error", [DataError("no rows"), KeyError("k"), Interrupted(15)])
def test_a_failure_from_another_machine_keeps_its_class_without_its_pickle(error, tmp_path):
    posted = json.loads(Failure.of(error).to_json())
    posted["pickled"] = pickle.dumps(Marks(tmp_path / "ran"), protocol=0).decode()
    received = Failure.from_json(json.dumps(posted)).error()
    assert isinstance(received, type(error))
    assert (str(received), exit_code(received)) == (str(error), exit_code(error))
    assert not (tmp_path / "ran").exists()
