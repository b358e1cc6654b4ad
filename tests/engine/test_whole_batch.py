"""A loss over a step's whole batch is the same however the batch is cut."""

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

CODE = """
import torch
from torch import nn
import runner

def rows():
    draws = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(*torch.randn(2, 19, 4, generator=draws))

class Matching(runner.Task):
    def __init__(self, learns_scale):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1), requires_grad=learns_scale)

    def fit_batch(self, model, batch):
        own = model(batch[0])
        left = self.whole_batch({"left": own})["left"]
        right = self.whole_batch({"right": model(batch[1])})["right"]
        loss = nn.functional.cross_entropy(left @ right.T * self.scale, torch.arange(len(left)))
        return loss + own.square().mean()
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parts_give_the_whole_batchs_update(project, strategy):
    project.write("mine.py", CODE)
    project.write("conf/data/mine.yaml", "_target_: mine.rows")
    project.write(
        "conf/model/mine.yaml", "{_target_: torch.nn.Linear, in_features: 4, out_features: 3}"
    )
    project.write(
        "conf/task/mine.yaml", f"_target_: mine.Matching\nlearns_scale: {strategy == 'ddp'}"
    )
    words = ["train", "data=mine", "model=mine", "task=mine", "optimizer=sgd", "optimizer.lr=0.1"]
    words += ["split.val=0", "trainer.epochs=2", "evaluators=[]"]
    project.run(*words, "loader.batch_size=12", "run.dir=whole")
    cut = ["loader.batch_size=6", "trainer.accumulate=2", "trainer.devices=2"]
    project.run(*words, *cut, f"trainer.strategy={strategy}", "run.dir=cut")
    whole, parts = (load_file(f"{run}/weights/last.safetensors") for run in ("whole", "cut"))
    torch.testing.assert_close(parts, whole)
    assert strategy == "fsdp" or whole["runner_task/task.scale"] != 1
    losses = [project.rows(run)[-1]["train/loss"] for run in ("whole", "cut")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
