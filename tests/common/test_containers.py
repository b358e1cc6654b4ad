from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import runner
from runner.common.tensors.devices import map_tensors, to_device
from runner.errors import ConfigError
from runner.tasks import batches

META = torch.device("meta")
Pair = namedtuple("Pair", "x name")


class Tagged(tuple):
    def __new__(cls, x, tag):
        made = super().__new__(cls, [x])
        made.tag = tag
        return made


class Frames(list):
    def __init__(self, x, rate):
        super().__init__([x])
        self.rate = rate


class Attributes(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


class Dotted(dict):
    __getattr__ = dict.__getitem__


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


CONTAINERS = {
    "namedtuple": (lambda x: Pair(x, "a"), lambda b: b.name and b.x),
    "tuple subclass": (lambda x: Tagged(x, "a"), lambda b: b.tag and b[0]),
    "list subclass": (lambda x: Frames(x, 25), lambda b: b.rate and b[0]),
    "struct sequence": (lambda x: x.max(0), lambda b: b.values),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda b: b["new"] or b["x"]),
    "OrderedDict": (lambda x: OrderedDict(x=x), lambda b: b["x"]),
    "UserDict": (lambda x: UserDict(x=x), lambda b: b["x"]),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda b: b["x"]),
    "own __dict__": (lambda x: Attributes(x=x), lambda b: b.x),
    "own __getattr__": (lambda x: Dotted(x=x), lambda b: b.x),
    "deque": (lambda x: deque([x]), lambda b: b[0]),
    "dataclass": (Record, lambda b: b.x),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda b: b.x),
    "graph": (Graph, lambda b: b.x),
    "packed": (lambda x: pack_sequence([x]), lambda b: b.batch_sizes.is_cpu and b.data),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_nested_container_is_moved_and_keeps_its_class(kind):
    make, tensor_of = CONTAINERS[kind]
    original = make(torch.ones(2, 3))
    moved, target = to_device(({"in": original}, torch.ones(2)), META)
    assert type(moved["in"]) is type(original)
    assert tensor_of(moved["in"]).is_meta and target.is_meta
    assert tensor_of(original).is_cpu


def test_detaching_keeps_a_packed_sequence():
    packed = map_tensors(pack_sequence([torch.ones(2, requires_grad=True)]), torch.detach)
    assert isinstance(packed, PackedSequence) and not packed.data.requires_grad


def test_a_subclass_is_unpacked_only_if_forward_takes_its_parts():
    class Two(nn.Module):
        def forward(self, x, name=None):
            return x, name

    pair, packed = Pair(torch.ones(1), "a"), pack_sequence([torch.ones(2)])
    assert batches.call(nn.Identity(), pair) is pair
    assert batches.call(nn.Identity(), named := UserDict(a=1, b=2)) is named
    assert batches.call(Two(), pair) == batches.call(Two(), UserDict(pair._asdict())) == (*pair,)
    assert batches.call(Two(), packed)[0] is packed


PACKED = """
import torch
from torch import nn

def lines():
    return [(torch.full((2 + i % 3, 2), float(i % 2)), i % 2) for i in range(20)]

def pack(samples):
    xs, ys = zip(*samples)
    return nn.utils.rnn.pack_sequence(xs, enforce_sorted=False), torch.tensor(ys)

class Net(nn.GRU):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, packed):
        return super().forward(packed)[1][0]
"""


def test_packed_sequences_train_and_are_named_in_errors(project):
    project.write("packed.py", PACKED)
    data = ["data._target_=packed.lines", "loader.collate=packed.pack", "trainer.epochs=2"]
    assert runner.train([*data, "model._target_=packed.Net"], quiet=True).steps == 2
    with pytest.raises(ConfigError, match=r"The batch was: \(PackedSequence, int64 \(\d+,\)\)"):
        runner.train([*data, "model._target_=torch.nn.PReLU"], quiet=True)
