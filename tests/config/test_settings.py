import pickle

import pytest

from runner.common import plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import flatten
from runner.config import compose, schema
from runner.data.targets import Targets
from runner.errors import ConfigError

pytestmark = pytest.mark.usefixtures("project")


def test_the_types_and_the_defaults_have_the_same_keys():
    defaults = read_yaml(plugins.CORE_CONF / "config.yaml")
    del defaults["defaults"], defaults["optimizers"], defaults["callbacks"]
    assert flatten(defaults).keys() == flatten(schema.TYPES).keys()


def test_values_are_converted_in_the_settings_and_in_the_plain_tree():
    config = compose(["trainer.precision=16-mixed", "trainer.threads='2'", "run.name=none"])
    assert (config.settings.trainer.precision, config.settings.trainer.threads) == ("fp16", 2)
    assert config.values["trainer"] == config.settings.trainer.model_dump()
    assert config.settings.run.name is None


def test_the_repr_that_checkpoints_digest_keeps_its_order_and_types():
    assert repr(compose(["optimizer.lr='1'"]).values["optimizer"]) == (
        "{'_target_': 'torch.optim.AdamW', 'lr': 1, 'betas': [0.9, 0.999], 'eps': 1e-08, "
        "'weight_decay': 0.01}"
    )


def test_hooks_keep_their_order_when_off_or_replaced():
    words = ["+hooks.mine._target_=a.B", "+hooks.log._target_=a.C", "hooks.summary=false"]
    hooks = compose(words).settings.hooks
    assert list(hooks.ordered) == [*schema.BUILT_IN_HOOKS, "mine"]
    assert (hooks.log, hooks.summary, hooks.ordered["summary"]) == (None, None, None)
    assert hooks.ordered["log"]["_target_"] == "a.C"
    assert hooks.ordered["checkpoint"].keep == hooks.checkpoint.keep == 2


def test_a_setting_can_wait_for_a_fact():
    config = compose(["hooks.log.every=${facts.total_steps}"])
    assert config.settings.hooks.log.every is None
    assert config.with_facts(total_steps=9).settings.hooks.log.every == 9
    with pytest.raises(ConfigError, match="hooks.log.every must be a number above 0"):
        config.with_facts(total_steps=0).settings  # noqa: B018


def test_the_task_fact_is_typed_but_stored_as_text():
    config = compose().with_facts(task=Targets.NUMBERS)
    assert config.settings.facts.task is Targets.NUMBERS
    assert type(config.shown["facts"]["task"]) is str
    assert config.with_facts(task="ranking").settings.facts.task == "ranking"


def test_a_change_may_add_an_argument_but_no_other_key():
    config = compose()
    assert config.changed({"model.width": 3}).settings.model["width"] == 3
    with pytest.raises(KeyError, match="trainer.epohcs"):
        config.changed({"trainer.epohcs": 3})


def test_a_checked_config_can_go_to_another_process():
    config = compose(["seed=3"])
    assert pickle.loads(pickle.dumps(config)).settings == config.settings


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("seed=true", "seed must be a whole number, 0 or more, but is True."),
        ("trainer.threads=0", "must be a whole number, 1 or more, or auto, but is 0."),
        ("sweep.pruner=medain", "asha or median, or null, but is 'medain'. Did you mean 'median'?"),
        ("freeze=[[a]]", "freeze must be text, but is [['a']]."),
        ("optimizer.lr=inf", "optimizer.lr must be a number at least 0, or null, but is inf."),
        ("hooks.summary=3", "is a section and can't be 3. Set its keys: hooks.summary.depth."),
        (
            "+hooks.log.zzz=2",
            "no key 'hooks.log.zzz'. hooks.log has: every, unit, start, grad_norm.",
        ),
    ],
)
def test_a_message_says_what_is_wanted(word, message):
    with pytest.raises(ConfigError) as caught:
        compose([word])
    assert str(caught.value).endswith(message)
