import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.errors import RunnerWarning
from runner.hooks import Summary
from runner.tasks import Binary, Classification, MultiLabel, Regression

X, Y = torch.linspace(-2, 2, 120).reshape(8, 5, 3), torch.arange(8) % 2


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.head = body, nn.Linear(3, 2)
        nn.init.constant_(self.head.bias, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


def ending(last):
    return Net(lambda self, x: last(self.head(x[:, 0])))


def warned(model, task=None, data=None, target=Y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = runner.Trainer(
        model, task=task or Classification(), optimizer=optimizer, hooks=[Summary()]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RunnerWarning)
        trainer.fit(data or TensorDataset(X, target), steps=1)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    return " ".join(str(each.message) for each in caught if each.category is RunnerWarning)


def test_probabilities_in_place_of_logits():
    assert "ends in a softmax" in warned(ending(nn.Softmax(1)))
    assert "ends in a sigmoid" in warned(ending(lambda z: z.sigmoid()[:, 0].view(-1)), Binary())
    assert "ends in a sigmoid" in warned(
        ending(torch.sigmoid), MultiLabel(), target=X[:, 0, :2] > 0
    )
    assert "takes log-probabilities" in warned(ending(lambda z: z), Classification(nn.NLLLoss()))


@pytest.mark.parametrize(
    "last", [lambda z: (z, z.softmax(1)), lambda z: z * z.sigmoid(), lambda z: z.softmax(1).log()]
)
def test_a_softmax_that_is_not_the_output_is_fine(last):
    assert not warned(ending(last))


def test_tasks_that_take_no_logits_are_left_alone():
    class Own(Classification):
        def fit_batch(self, model, batch):
            return nn.functional.nll_loss(model(batch[0]).log(), batch[1])

    assert not warned(ending(nn.Softmax(1)), Own())
    assert not warned(ending(nn.Sigmoid()), Regression(), target=X[:, 0, :2])
    assert not warned(ending(nn.LogSoftmax(1)), Classification(nn.NLLLoss()))


def test_a_sequence_layer_that_takes_the_rows_for_time():
    def rows_first(self, x):
        return self.head(self.rnn(x)[0][:, -1])

    def time_first(self, x):
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])

    assert "model.rnn has batch_first=False" in warned(Net(rows_first, rnn=nn.GRU(3, 3)))
    block = nn.TransformerEncoderLayer(3, 1, 4)
    attending = Net(lambda self, x: self.head(self.block(x)[:, 0]), block=block)
    assert "model.block.self_attn has batch_first=False" in warned(attending)
    assert not warned(Net(rows_first, rnn=nn.GRU(3, 3, batch_first=True)))
    assert not warned(Net(time_first, rnn=nn.GRU(3, 3)))
    # As `pad_sequence` does, this puts time first. There are as many steps as samples.
    turned = DataLoader(range(8), 8, collate_fn=lambda _: (X, Y[:5]))
    model = Net(lambda self, x: self.head(self.rnn(x)[0][-1]), rnn=nn.GRU(3, 3))
    assert not warned(model, data=turned)


def test_layers_in_a_plain_list():
    def body(self, x):
        return self.head(self.layers[0](x[:, 0]))

    layer = nn.Linear(3, 3)
    assert "model.layers[0] is in a plain list" in warned(Net(body, layers=[layer]))
    assert not warned(Net(body, layers=[layer], registered=layer))
    assert not warned(Net(body, layers=[layer.requires_grad_(False)]))
    assert not warned(Net(body, layers=[layer], rnn=weight_norm(nn.GRU(3, 3), "weight_hh_l0")))
