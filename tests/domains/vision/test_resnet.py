import inspect

import pytest
import torch
import yaml
from torch.nn import functional as F

from runner.common import plugins
from runner.domains.vision.models.resnet import ResNet
from runner.errors import ConfigError


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 47), (1, 8, 100), (3, 224, 224)])
def test_one_image_of_any_size_trains_in_either_layout(shape):
    model = ResNet(shape, 7, channels=[4, 4, 8, 8, 8], dropout=0.1)
    image = torch.randn(1, *shape)
    expected = model.eval()(image)
    model.to(memory_format=torch.channels_last)
    torch.testing.assert_close(model(image), expected)
    scores = model.train()(image)
    scores.sum().backward()
    assert scores.shape == (1, 7)
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.slow
def test_it_learns():
    torch.manual_seed(0)
    model, images, labels = ResNet((1, 8, 8), 4), torch.randn(16, 1, 8, 8), torch.arange(16) % 4
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert torch.equal(model(images).argmax(1), labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": [30]}, "model=mlp"),
        ({"outputs": 0}, "model.outputs"),
        ({"channels": 16}, "model.channels"),
        ({"channels": []}, "model.channels"),
        ({"blocks": [1, 2]}, "a list of 3"),
        ({"blocks": 1.5}, "model.blocks"),
        ({"dropout": 1}, "model.dropout"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ResNet(**{"input_shape": [1, 8, 8], "outputs": 2} | arguments)


def test_the_option_lists_every_argument_with_its_default():
    option = yaml.safe_load((plugins.installed()["vision"] / "conf/model/resnet.yaml").read_text())
    parameters = inspect.signature(ResNet).parameters
    assert list(option) == ["_target_", *parameters]
    option["channels"] = tuple(option["channels"])
    assert all(p.default in (p.empty, option[name]) for name, p in parameters.items())


@pytest.mark.parametrize(
    ("shape", "first", "arrange"),
    [
        ((10, 12, 3), (3, 10, 12), lambda images: images.permute(0, 2, 3, 1)),
        ((10, 12), (1, 10, 12), lambda images: images[:, 0]),
    ],
)
def test_channels_may_come_last_or_be_absent(shape, first, arrange):
    reference, model, images = ResNet(first, 4), ResNet(shape, 4), torch.randn(2, *first)
    model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(model(arrange(images)), reference(images))
