"""Pretrained weights, as FSDP loads them before it shards the model."""

import pytest
import torch

from runner.common.tensors import deferred
from runner.distributed.fsdp import build_deferred, make_real
from runner.integrations.hf.lora import Lora
from runner.integrations.hf.model import load_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("bert", Lora(r=2))])
def test_they_stay_in_their_files_and_come_out_as_one_process_loads_them(tiny, kind, lora):
    tiny(kind, hidden_size=128, intermediate_size=128, num_hidden_layers=1)

    def build():
        torch.manual_seed(1)
        return load_model(kind, "classification", 200, lora=lora)

    model, wanted = build_deferred(build), build()
    large = [weight for weight in model.parameters() if weight.numel() >= deferred.SMALLEST]
    assert len(large) > 6 and all(map(deferred.is_deferred, large))
    make_real(model.modules())
    found = dict(model.named_parameters())
    torch.testing.assert_close(found, dict(wanted.named_parameters()), rtol=0, atol=0)
    assert model.state_dict().keys() == wanted.state_dict().keys()
    assert model.state_dict().get("frozen_base") == wanted.state_dict().get("frozen_base")
