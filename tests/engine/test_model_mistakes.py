"""Mistakes that would train without an error, and their nearest innocent neighbours."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.common import findings
from runner.common.findings import CheckError
from runner.tasks import CTC, Binary, Classification, MultiLabel, Regression
from runner.tasks.inspection import has_own_batch_code

X, Y = torch.randn(8, 6, 3, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 2


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.head = body, nn.Linear(3, 2)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ending(last):
    return Net(lambda self, x: last(self.head(x[:, 0])))


def stop(model, task=None, data=None, target=Y, steps=1, **options):
    """The message that training stops with, if any."""
    trainer = runner.Trainer(model, task=task, device="cpu", **options)
    try:
        trainer.fit(data or TensorDataset(X, target), steps=steps)
    except CheckError as error:
        assert trainer.counter.step == 0
        return str(error)
    finally:
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    return ""


def test_probabilities_in_place_of_logits():
    assert "ends in a softmax" in stop(ending(nn.Softmax(1)))
    assert "ends in a softmax" in stop(ending(lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2))
    assert "ends in a sigmoid" in stop(ending(lambda z: z.sigmoid()[:, 0].view(-1)), Binary())
    assert "ends in a sigmoid" in stop(ending(lambda z: 1 / (1 + (-z[:, 0]).exp())), Binary())
    assert "ends in a sigmoid" in stop(ending(torch.sigmoid), MultiLabel(), target=X[:, 0, :2] > 0)
    assert "ends in a softmax" in stop(ending(nn.Softmax(1)), runner.Task())
    assert "takes log-probabilities" in stop(ending(lambda z: z - 9), Classification(nn.NLLLoss()))


@pytest.mark.parametrize(
    "last", [lambda z: (z, z.softmax(1)), lambda z: z * z.sigmoid(), lambda z: z.softmax(1).log()]
)
def test_a_softmax_that_is_not_the_output_is_fine(last):
    assert not stop(ending(last))


def test_tasks_that_take_no_logits_are_left_alone():
    class Own(Classification):
        def compare(self, output, target, weight, loss):
            return super().compare(output.log(), target, weight, loss)

    assert not stop(ending(nn.Softmax(1)), Own())
    assert not stop(ending(nn.Sigmoid()), Regression(), target=X[:, 0, :2].sigmoid())
    assert not stop(ending(nn.LogSoftmax(1)), Classification(nn.NLLLoss()))
    averaged = ending(lambda z: (z.log_softmax(1) + (9 * z).log_softmax(1)) / 2)
    assert not stop(averaged, Classification(nn.NLLLoss()))
    gated = Net(lambda self, x: self.head(x[:, 0].sigmoid()))
    nn.init.constant_(gated.head.weight, 0.1), nn.init.constant_(gated.head.bias, 0.1)
    assert not stop(gated)


def rows_first(self, x):
    return self.head(self.rnn(x)[0][:, -1])


def looped(self, x):
    states = [None]
    for step in x:
        states.append(self.cell(step, states[-1]))
    return self.head(torch.stack(states[1:])[:, -1])


def test_rows_that_are_mixed():
    assert "recurrence in model.rnn runs along" in stop(Net(rows_first, rnn=nn.GRU(3, 3)))
    flat = Net(lambda self, x: self.head(self.rnn(x[:, 0])[0]), rnn=nn.LSTM(3, 3, batch_first=True))
    assert "recurrence in model.rnn" in stop(flat)
    block = nn.TransformerEncoderLayer(3, 1, 4)
    attending = Net(lambda self, x: self.head(self.block(x)[:, 0]), block=block)
    assert "attention in model.block.self_attn" in stop(attending)
    assert "softmax in model " in stop(ending(lambda z: z.log_softmax(0)))
    assert "depends on the rows beside it" in stop(Net(looped, cell=nn.GRUCell(3, 3)))
    viewed = Net(lambda self, x: self.head(self.rnn(x.view(6, -1, 3))[0][-1]), rnn=nn.GRU(3, 3))
    assert "should be a transpose" in stop(viewed)

    def padded(samples):
        return pad_sequence([x for x, _ in samples], batch_first=True), Y[: len(samples)]

    data = DataLoader(TensorDataset(X, Y), 8, collate_fn=padded)
    assert "model.rnn" in stop(Net(rows_first, rnn=nn.GRU(3, 3)), data=data)


def test_rows_that_are_not_mixed_by_mistake():
    def time_first(self, x):
        return self.head(self.rnn(x[:, :5].transpose(0, 1))[0][-1])

    assert not stop(Net(rows_first, rnn=nn.GRU(3, 3, batch_first=True)))
    assert not stop(Net(time_first, rnn=nn.GRU(3, 3)))  # As many steps as a trial has rows.
    assert not stop(ending(nn.BatchNorm1d(2, affine=False, track_running_stats=False)))
    assert not stop(ending(lambda z: z + torch.randn_like(z)))
    turned = DataLoader(range(8), 8, collate_fn=lambda _: (X, Y[:6]))
    model = Net(lambda self, x: self.head(self.rnn(x)[0][-1]), rnn=nn.GRU(3, 3))
    assert not stop(model, data=turned)


def test_layers_that_are_not_registered():
    def body(self, x):
        return self.head(self.layers["a"][0](x[:, 0]))

    def in_training(self, x):
        return body(self, x) if self.training else self.head(x[:, 0])

    layer = nn.Linear(3, 3)
    assert "model.layers['a'][0] is in a plain" in stop(Net(body, layers={"a": [layer]}))
    assert "model.layers['a'][0] is in a plain" in stop(Net(in_training, layers={"a": [layer]}))
    assert "The forward of model uses" in stop(ending(lambda z: nn.Linear(2, 2)(z)))
    assert not stop(Net(body, layers={"a": [layer]}, registered=layer))
    teacher = torch.no_grad()(lambda self, x: self.hidden[0](x))
    assert not stop(Net(lambda self, x: self.head(teacher(self, x[:, 0])), hidden=[layer]))
    assert not stop(Net(body, layers={"a": [layer.requires_grad_(False)]}))
    rnn = weight_norm(nn.GRU(3, 3, batch_first=True), "weight_hh_l0")
    assert not stop(Net(rows_first, rnn=rnn))


def test_one_message_has_all_the_mistakes_and_each_can_be_allowed():
    def build():
        return Net(
            lambda self, x: self.head(self.rnn[0](x)[0][:, -1]).softmax(1), rnn=[nn.GRU(3, 3)]
        )

    assert stop(build()).startswith("3 checks failed")
    with runner.allow("not_logits", "unregistered_layer", "mixed_rows"):
        assert not stop(build())


def test_a_misspelt_method():
    class Misspelt(Classification):
        def fit_bach(self, model, batch): ...

    class Borrowed(Classification):
        def fit_batch(self, model, batch):
            return super().fit_batch(model, batch)

        def validation_step(self, model, batch): ...

    class WithHelper(Classification):
        def evaluate_batches(self): ...

        def finish_evaluation(self):
            return self.evaluate_batches() or {}

    assert "Misspelt.fit_bach. Did you mean 'fit_batch'" in stop(ending(abs), Misspelt())
    assert "Did you mean 'evaluate_batch'" in stop(ending(abs), Borrowed())
    assert not stop(ending(abs), WithHelper())


def test_an_axis_of_classes_that_the_shapes_leave_open():
    square = TensorDataset(X[:, :3], X[:, :3].argmax(1))
    assert "task.class_axis=1" in stop(nn.Conv1d(3, 3, 1), data=square)
    assert not stop(nn.Conv1d(3, 3, 1), Classification(class_axis=1), data=square)


def test_ctc_targets_need_a_frame_each_and_one_between_repeats():
    def trained(*tokens):
        return stop(nn.Linear(3, 3), CTC(), target=torch.tensor([tokens] * 8))

    assert not trained(1, 2, 1, 2, 1, 2, 0, 0)
    assert not trained(1, 1, 2, 2)
    assert "more target tokens than the model gives frames" in trained(1, 1, 2, 2, 1)


def test_fp16_that_skips_every_step():
    def trained(size, steps):
        model, target = ending(abs), size * X[:, 0, :2]
        return stop(model, Regression(), target=target, steps=steps, precision="fp16")

    assert "every step is skipped" in trained(1e9, 10)
    assert not trained(1e3, 20)  # The scale comes down in time.
    with pytest.raises(CheckError, match="every step is skipped"):  # Too near for a trial to tell.
        runner.Trainer(ending(abs), task=Regression(), precision="fp16", device="cpu").fit(
            TensorDataset(X, 30 * X[:, 0, :2]), steps=2
        )


def test_batch_norm_that_would_leave_evaluation_mode():
    def build():
        return Net(lambda self, x: self.head(self.norm(x[:, 0])), norm=nn.BatchNorm1d(3).eval())

    assert "model.norm was put in evaluation mode" in stop(build())
    model = build()
    model.norm.requires_grad_(False)
    assert not stop(model)
    assert not model.norm.running_mean.any()


@pytest.mark.parametrize(
    ("build", "unit"),
    [
        (lambda o: lr_scheduler.StepLR(o, 2), "epoch"),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.9), "epoch"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 3), "epoch"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda epoch: 0.5**epoch), "epoch"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5**step), "step"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 12), "step"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12), "step"),
        (lambda o: lr_scheduler.MultiStepLR(o, [2, 8]), None),
        (lambda o: lr_scheduler.LambdaLR(o, lambda x: 0.5**x), None),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.9999), None),
    ],
)
def test_a_scheduler_without_a_unit(build, unit):
    model, said = ending(abs), []
    optimizer, plain = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    trainer = runner.Trainer(model, optimizer=optimizer, scheduler=build(optimizer), device="cpu")
    if unit is None:
        with pytest.raises(CheckError, match="scheduler_unit=epoch or scheduler_unit=step"):
            trainer.fit(TensorDataset(X, Y), epochs=3, batch_size=2)
        return
    with findings.allow(say=said.append):
        trainer.fit(TensorDataset(X, Y), epochs=3, batch_size=2)
    expected = build(plain)
    plain.step()
    for _ in range(3 if unit == "epoch" else 12):
        expected.step()
    assert optimizer.param_groups[0]["lr"] == plain.param_groups[0]["lr"]
    assert ("after each epoch" in "".join(said)) == (unit == "epoch")


def test_a_final_sigmoid_that_keeps_a_regression_from_its_targets():
    far, shares = 50 + X[:, 0, :2], X[:, 0, :2].sigmoid()
    assert "far outside 0 to 1" in stop(ending(torch.sigmoid), Regression(), target=far)
    assert not stop(ending(torch.sigmoid), Regression(), target=shares)
    assert not stop(ending(lambda z: 100 * z.sigmoid()), Regression(), target=far)


def test_a_plain_tensor_that_requires_a_gradient():
    def scaled(scale):
        return Net(lambda self, x: self.head(x[:, 0] * self.scale), scale=scale)

    assert "model.scale is a plain tensor" in stop(scaled(torch.ones(3, requires_grad=True)))
    assert not stop(scaled(torch.ones(3)))


def test_a_task_declares_that_its_batch_code_can_be_tried():
    class Own(Classification):
        def process(self, model, batch, loss):
            return super().process(model, batch, loss)

    class Declared(Own):
        standard_batches = takes_logits = True

    class ChangedAgain(Declared):
        def fit_batch(self, model, batch):
            return super().fit_batch(model, batch)

    assert "ends in a softmax" in stop(ending(nn.Softmax(1)), Declared())
    assert not stop(ending(nn.Softmax(1)), Own())
    assert not stop(ending(nn.Softmax(1)), ChangedAgain())


@pytest.mark.needs("language")
@pytest.mark.parametrize("name", ["CausalLM", "Seq2Seq", "Language", "Tagging"])
def test_a_plugins_tasks_get_the_trial_too(name):
    kind = getattr(runner.tasks, name)
    assert not has_own_batch_code(kind.__new__(kind))
