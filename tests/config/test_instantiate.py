import pytest

from runner.config import compose
from runner.config.instantiate import Builder
from runner.errors import ArgumentError, ConfigError


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ArgumentError("must be even.", "width"), "model.body.width must be even."),
        (ArgumentError("Give width or depth."), "model.body: Give width or depth."),
        (ConfigError("This needs a package."), "This needs a package."),
    ],
)
def test_a_refused_argument_gets_its_place_in_the_config(error, message):
    def constructor():
        raise error

    with pytest.raises(ConfigError) as caught:
        Builder(compose()).call("model.body", constructor)
    assert str(caught.value) == message
