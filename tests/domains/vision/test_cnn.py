import pytest
import torch
from torch import nn

from runner.domains.vision.models.cnn import CNN
from runner.errors import ConfigError


@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (8, 8), (3, 224, 224), (3, 37, 101), (1, 1, 1), (2, 1, 40), (3, 3, 3)]
)
@pytest.mark.slow
def test_it_fits_any_image_and_channels_last_changes_nothing(shape):
    torch.manual_seed(0)
    model = CNN(shape, 5, [4, 4, 8], [1, 2, 1], batch_norm=True, hidden=[6], dropout=0.1).eval()
    images = torch.randn(2, *shape)
    scores = model(images)
    assert scores.shape == (2, 5)
    torch.testing.assert_close(model.to(memory_format=torch.channels_last)(images), scores)


def test_the_default_is_two_convolutions_with_relu_and_pooling():
    first, second, head = nn.Conv2d(1, 16, 3, 1, 1), nn.Conv2d(16, 32, 3, 1, 1), nn.Linear(1568, 10)
    pool = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    reference = nn.Sequential(first, pool, second, pool, nn.Flatten(), head)
    model = CNN((1, 28, 28), 10)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(reference.parameters()), model.parameters()
    )
    images = torch.randn(3, 1, 28, 28)
    torch.testing.assert_close(model(images), reference(images))


def test_channels_may_come_last():
    first, last = CNN((3, 10, 12), 4), CNN((10, 12, 3), 4)
    last.load_state_dict(first.state_dict())
    images = torch.randn(2, 3, 10, 12)
    torch.testing.assert_close(last(images.permute(0, 2, 3, 1)), first(images))


def test_the_head_does_not_grow_with_the_image():
    assert CNN((3, 224, 224), 2).head[-1].in_features == 32 * 8 * 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": [30]}, r"shape \(30,\). Use model=mlp"),
        ({"input_shape": None}, "model=mlp"),
        ({"channels": 16}, "model.channels must be a list"),
        ({"hidden": [0]}, "model.hidden"),
        ({"convolutions": [1, 2, 3]}, "has 2 stages"),
        ({"dropout": 1.0}, "model.dropout"),
    ],
)
def test_mistakes_name_the_fix(arguments, message):
    with pytest.raises(ConfigError, match=message):
        CNN(**{"input_shape": (1, 8, 8), "outputs": 3} | arguments)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 2, 3), (3, 1, 9), (4, 4)])
def test_batch_norm_trains_on_a_last_batch_of_one(shape):
    model = CNN(shape, 2, [4, 4, 4, 4], batch_norm=True)
    assert model(torch.randn(1, *shape)).shape == (1, 2)


def test_mirror_averages_both_views_outside_training():
    model, images = CNN((8, 8, 3), 5, mirror=True), torch.randn(2, 8, 8, 3)
    plain, mirrored = model(images), model(images.flip(2))
    assert not torch.allclose(plain, mirrored)
    torch.testing.assert_close(model.eval()(images), (plain + mirrored) / 2)
