"""Samplers and tasks keep their plain attributes through the same class."""

import copy
import random

import pytest
import torch

from runner.engine.state import HeldState
from runner.loading.dataset_state import Position


class Shuffler:
    def __init__(self):
        self.order, self.epoch, self.size, self.random = list(range(9)), 0, 9, random.Random(0)

    def advance(self):
        self.random.shuffle(self.order)
        self.epoch += 1
        return list(self.order), self.epoch


def as_sampler(owner):
    position = Position([owner])
    return lambda: position.get()[0], lambda state: position.set([state])


def as_task(owner):
    held = HeldState(owner, torch.device("cpu"))
    return held.state_dict, held.load_state_dict


@pytest.mark.parametrize("keep", [as_sampler, as_task])
def test_only_what_changed_is_saved_and_a_new_object_goes_on_from_it(keep):
    old, new = Shuffler(), Shuffler()
    (save, _), (_, load) = keep(old), keep(new)
    old.advance()
    state = save()
    assert state["attributes"].keys() == {"order", "epoch"}
    load(copy.deepcopy(state))
    assert new.advance() == old.advance()


def test_a_look_ahead_leaves_a_sampler_where_it_was():
    sampler = Shuffler()
    with Position([sampler]).kept():
        ahead = sampler.advance()
    assert sampler.advance() == ahead
