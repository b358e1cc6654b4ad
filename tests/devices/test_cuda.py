import pytest
import torch
from torch.utils.data import TensorDataset

import runner
from runner.data.array_data import ArrayData
from runner.loading import LoadOptions, make_loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_resident_and_copied_batches_are_those_of_the_cpu():
    x, y = torch.randn(300, 999), torch.arange(300)
    expected = list(make_loader(TensorDataset(x, y), LoadOptions()).micro_batches(1))
    on_gpu = LoadOptions(device=torch.device("cuda", 0))
    for data in (
        TensorDataset(x, y),
        ArrayData((x.numpy(), y.numpy())),
        list(zip(x, y, strict=True)),
    ):
        found = list(make_loader(data, on_gpu, of_samples=True).micro_batches(1))
        assert found[0][0][0].is_cuda
        torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_step_does_not_wait_for_the_device(precision):
    class Strict(runner.Hook):
        def on_step_start(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if trainer.counter.step else "default")

        def on_step_end(self, trainer):
            torch.cuda.set_sync_debug_mode("default")

        on_train_end = on_step_end

    data = TensorDataset(torch.randn(640, 5), torch.randint(3, (640,)))
    hooks = {"strict": Strict(), "log": None}
    trainer = runner.Trainer(
        torch.nn.Linear(5, 3), hooks=hooks, accumulate=2, clip_norm=1.0, precision=precision
    )
    trainer.fit(data, steps=6)
    assert (trainer.device.type, trainer.status) == ("cuda", "finished")


def test_a_resumed_run_with_dropout_follows_an_unbroken_one(project):
    settings = ["trainer.device=cuda", "model.dropout=0.3", "task.ema=0.9"]
    unbroken = runner.train([*settings, "trainer.epochs=4"], quiet=True)
    runner.train([*settings, "trainer.epochs=2", "run.dir=run"], quiet=True)
    resumed = runner.resume("run", ["trainer.epochs=4"], quiet=True)
    assert resumed.metrics["val/loss"] == pytest.approx(unbroken.metrics["val/loss"], rel=1e-5)


def test_a_step_as_a_cuda_graph_follows_the_eager_one(project, recwarn):
    settings = ["trainer.device=cuda", "scheduler=cosine", "trainer.epochs=2"]
    eager = runner.train(settings, quiet=True)
    replayed = runner.train([*settings, "trainer.compile=step"], quiet=True)
    assert not [each for each in recwarn if "eagerly" in str(each.message)]
    assert replayed.metrics == pytest.approx(eager.metrics, rel=1e-2)
