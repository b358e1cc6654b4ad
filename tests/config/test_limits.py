"""A few lines that stand for billions of values, or for endless ones, and folders named `${x}`."""

import resource
from pathlib import Path

import pytest
import yaml

from runner.common.files.yaml_files import to_yaml
from runner.config import Config
from runner.config.compose import compose
from runner.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:Nothing reads the key")


def levels(first, following, count=40):
    """Each line is made from the one before, which `following` calls BEFORE."""
    lines = [
        following.replace("BEFORE", f"a{n - 1}").replace("THIS", f"a{n}") for n in range(1, count)
    ]
    return "\n".join([first, *lines])


ALIASES = levels("a0: &a0 [x]", "THIS: &THIS [*BEFORE, *BEFORE, *BEFORE, *BEFORE]", 20)
FILES = {
    "aliases": (ALIASES, "line 9: aliases copy more than 100,000"),
    "merges": (levels("a0: &a0 {x: 1}", "THIS: &THIS {<<: [*BEFORE, *BEFORE]}"), "aliases copy"),
    "long aliases": (f"a: &a {'x' * 10**5}\nb: [{'*a,' * 101}]", "10,000,000 characters"),
    "own alias": ("a: &a {b: [*a]}", r"\*a stands inside"),
    "deep aliases": (levels("a0: &a0 [x]", "THIS: &THIS [*BEFORE]"), "32 levels"),
    "brackets": ("a: " + "[" * 10**5, "32 levels"),
    "dashes": ("a:\n" + "- " * 500 + "x", "32 levels"),
    "package": ("# @package " + "a." * 400 + "b\nx: 1", "32 levels"),
    "own defaults": ("defaults: [config]", "circle.*conf/config.yaml"),
    "references": (levels("a0: ''", "THIS: ${BEFORE}${BEFORE}"), "look-ups"),
    "long references": (f"a: {'x' * 10**5}\nb: {'${oc.select:a}' * 101}", "characters"),
    "plain references": (f"a: {'x' * 10**5}\nb: {['${a}'] * 101}", "characters"),
    "circle": ("a: {x: '${b}'}\nb: {y: '${a}'}", "circle"),
    "nested references": ("a: " + "${" * 400 + "seed" + "}" * 400, "32 deep"),
    "long number": (f"a: 1\nseed: {'9' * 9000}", "line 2: a number is too long"),
    "long hexadecimal": (f"seed: 0x{'f' * 9000}", "number is too long"),
    "created number": (f"a: ${{oc.create:'[0x{'f' * 9000}]'}}", "number is too long"),
    "created": (yaml.dump({"text": ALIASES, "b": "${oc.create:${text}}"}), "aliases copy"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(project, name):
    text, message = FILES[name]
    project.write("conf/config.yaml", text)
    with pytest.raises(ConfigError, match=message):
        compose()


@pytest.mark.parametrize(
    "word",
    ["+a=" + "[" * 500, "+a=" + "{a:" * 500, "+a=" + "int(" * 500, "+" + "a." * 500 + "b=1"],
    ids=["list", "dict", "function", "key"],
)
def test_an_override_that_is_too_deep_is_refused(project, word):
    with pytest.raises(ConfigError, match="more than 32"):
        compose([word])


def test_a_dict_that_holds_itself_is_refused(project):
    endless = {}
    endless["a"] = [endless]
    with pytest.raises(ConfigError, match="more than 32"):
        compose(endless)


@pytest.mark.slow
def test_defaults_that_double_are_refused_within_a_cap_on_memory(project):
    project.write("conf/config.yaml", "defaults: [f0]")
    for n in range(25):
        project.write(f"conf/f{n}.yaml", f"defaults: [f{n + 1}@a, f{n + 1}@b]")
    project.write("conf/f25.yaml", "x: 1")
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))  # noqa: E731
    assert "limit of 1,000 files" in project.run("config", code=2, preexec_fn=cap).err


def test_what_is_within_the_limits_is_read(project):
    deep = "[" * 31 + "1" + "]" * 31
    project.write(
        "conf/config.yaml", f"a: &a {deep}\nb: *a\nc: ${{b}}\nd: ${{c}}\ne: ${{d}} ${{f}}"
    )
    values = compose([f"+f='{'(' * 99}'"]).values
    assert str(values["d"]) == deep
    assert values["e"] == f"{deep} {'(' * 99}"


@pytest.mark.parametrize("name", ["${x}", "a${", "a\\${oc.env:HOME}", "it's, (é) ${now:%Y}"])
def test_a_folder_name_is_text(project, monkeypatch, name):
    text = "a: ${hydra:runtime.cwd}\nb: ${a}/b\nc: ${oc.env:NOT_SET,${hydra:runtime.cwd}/c}"
    folder = project.write(f"{name}/conf/config.yaml", text).parents[1].resolve()
    monkeypatch.chdir(folder)
    config = compose({"d": folder}, config_dir=folder / "conf")
    stored = Config(yaml.safe_load(to_yaml(config.shown)))
    for values in (config.values, stored.values):
        assert [Path(values[key]) for key in "abcd"] == [folder, folder / "b", folder / "c", folder]


def test_long_text_that_looks_like_a_number_is_read(project):
    project.write("conf/config.yaml", f"run: {{note: '0x{'f' * 9000}'}}")
    assert len(compose([]).settings.run.note) == 9002


@pytest.mark.slow
def test_a_word_too_long_for_a_file_name_is_bad_input(project):
    done = project.run("config", f"model=0x{'f' * 9000}", code=2)
    assert done.err == f"Error: This is too long for the name of a file: 0x{'f' * 58}...\n"
