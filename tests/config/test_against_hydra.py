"""Generated config trees, composed here and by Hydra itself."""

import copy
import os
import random

import hydra
import pytest
import yaml
from hydra._internal.config_repository import CachingConfigRepository
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.common.trees import flatten
from runner.config import compose
from runner.errors import ConfigError

GROUPS = ["alpha", "bravo", "gamma", "alpha/inner"]
OPTIONS = ["one", "two", "three"]
KEYS = ["x", "y", "z"]
ACCEPTED_HERE = ("Could not delete from config", "appears more than once", "Could not override '")
TREES = int(os.environ.get("HYDRA_TREES", 8))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Generated:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.sample = self.random.choice, self.random.sample

    def chance(self, share):
        return self.random.random() < share

    def value(self):
        return self.pick([1, 2.5, "text", True, None, [1, 2], ["a"], "${anchor}", "a-${anchor}"])

    def content(self):
        content = {key: self.value() for key in self.sample(KEYS, self.pick([0, 1, 2, 3]))}
        if self.chance(0.4):
            content["deep"] = {self.pick(KEYS): self.value(), "w": 0, "v": "${.w}"}
        return content

    def option(self):
        return self.pick([*OPTIONS, *OPTIONS, None, self.sample(OPTIONS, 2)])

    def entry(self, group):
        package = self.pick([*[""] * 6, "@moved", "@_global_", "@_here_", "@_global_.far.away"])
        if self.chance(0.15):
            return {f"optional {group}{package}": self.pick(["one", "absent"])}
        return {group + package: self.option()}

    def text(self, entries, overrides=(), content=None, header=None):
        if self.chance(0.7):
            entries.insert(self.random.randint(0, len(entries)), "_self_")
        file = {"defaults": [*entries, *overrides]} | self.content() | (content or {})
        return (f"# @package {header}\n" if header else "") + yaml.safe_dump(file)

    def files(self):
        files = {"shared.yaml": self.text([])}
        for group in GROUPS:
            files[f"{group}/base.yaml"] = self.text([])
            for option in OPTIONS:
                entries = ["base"] * self.chance(0.3)
                entries += [self.entry("inner")] * (group == "alpha" and self.chance(0.6))
                entries += [self.entry("/gamma")] * (group == "bravo" and self.chance(0.3))
                header = self.pick([*[None] * 5, "_global_", "placed.here"])
                files[f"{group}/{option}.yaml"] = self.text(entries, header=header)
        self.listed = self.sample(GROUPS[:3], self.pick([1, 2, 3]))
        entries = [self.entry(group) for group in self.listed] + ["shared"] * self.chance(0.3)
        files["config.yaml"] = self.text(entries, content={"anchor": 7})
        changes = [{f"override /{self.pick(self.listed)}": self.option()}]
        files["trial/one.yaml"] = self.text([], changes, header="_global_")
        return files

    def override(self, keys):
        group, key = self.pick([*self.listed, *GROUPS]), self.pick(keys)
        values = ["word", "null", "[4,5]", "${anchor}", "'q r'"]
        value = self.pick(values if self.chance(0.6) else ["3", "1e-3", "false"])
        return self.pick(
            [
                f"{group}={self.pick([*OPTIONS, '[one,two]', '[]'])}",
                f"{group}@moved={self.pick(OPTIONS)}",
                f"+{group}{self.pick(['', '@extra'])}={self.pick(OPTIONS)}",
                f"~{group}",
                "+trial=one",
                f"{key}={value}",
                f"++{key}={value}",
                f"~{key}",
                f"{self.pick(['+', '++'])}{self.pick(['', 'deep.', 'fresh.'])}new={value}",
                "++deep={x:1,u:{t:2}}",
            ]
        )


@pytest.fixture(autouse=True)
def _hydra_copies_its_files(monkeypatch):
    """Otherwise what is merged over a file's first use leaks into its second, through the cache."""
    load = CachingConfigRepository.load_config
    copying = lambda self, config_path: copy.deepcopy(load(self, config_path))  # noqa: E731
    monkeypatch.setattr(CachingConfigRepository, "load_config", copying)


def without_single_numbers(value):
    """A number given for a list becomes a list of one, which is intended."""
    if isinstance(value, dict):
        return {key: without_single_numbers(item) for key, item in value.items()}
    is_single = isinstance(value, list) and len(value) == 1 and not isinstance(value[0], str)
    return value[0] if is_single else value


def by_hydra(words):
    try:
        return OmegaConf.to_container(hydra.compose("config", words), resolve=True)
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        return error


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(TREES))
def test_generated_trees_compose_as_in_hydra(project, seed):
    built_in = compose().tree.keys()
    generated = Generated(seed)
    for name, text in generated.files().items():
        project.write(f"conf/{name}", text)
    with hydra.initialize_config_dir(str(project.path / "conf"), version_base="1.3"):
        plain = by_hydra([])
        keys = [*flatten(plain)] if isinstance(plain, dict) else ["anchor"]
        cases = [[generated.override(keys) for _ in range(count)] for count in (1, 2, 3)]
        for words, expected in [([], plain), *((words, by_hydra(words)) for words in cases)]:
            try:
                values = compose(words).values
            except ConfigError as error:
                assert isinstance(expected, Exception), (words, error)
                continue
            if isinstance(expected, Exception) and any(m in str(expected) for m in ACCEPTED_HERE):
                continue
            own = {k: v for k, v in values.items() if k not in built_in}
            assert without_single_numbers(own) == without_single_numbers(expected), words


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["crops=two"],
        ["crops.0.size=8", "+crops@views.weak=two"],
        ["crops=[one,two]"],
        ["experiment=long"],
        ["experiment=long", "debug=short"],
    ],
)
def test_list_options_and_groups_after_the_experiment_compose_as_in_hydra(project, words):
    groups = "[_self_, crops: one, experiment: null, debug: null]"
    project.write("conf/config.yaml", f"defaults: {groups}\nrounds: 5")
    project.write("conf/crops/one.yaml", "- {size: '${rounds}'}\n- {size: 2}")
    project.write("conf/crops/two.yaml", "- 3")
    project.write("conf/experiment/long.yaml", "# @package _global_\nrounds: 50")
    project.write("conf/debug/short.yaml", "# @package _global_\nrounds: 1")
    with hydra.initialize_config_dir(str(project.path / "conf"), version_base="1.3"):
        expected = by_hydra(words)
    values = compose(words).values
    assert {key: values[key] for key in expected} == expected


def test_a_new_key_in_an_own_section_needs_a_plus(project):
    project.write("conf/config.yaml", "paths: {output: a}\nrun: {name: '${paths.output}'}")
    with pytest.raises(ConfigError, match="no key 'paths.ouput'.*output"):
        compose(["paths.ouput=b"])
