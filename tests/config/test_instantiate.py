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


@pytest.mark.usefixtures("project")
def test_a_metric_function_is_pointed_to_the_evaluator_class():
    with pytest.raises(ConfigError, match=r"Evaluator\. If it does the work itself"):
        Builder(compose()).build("evaluators.mine", {"_target_": "difflib.get_close_matches"})


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("key", ["loss", "criterion._target_"])
def test_a_loss_at_the_top_is_pointed_to_the_task(key):
    with pytest.raises(ConfigError, match=r"Did you mean 'task\.loss\._target_'"):
        compose([f"{key}=torch.nn.L1Loss"])
