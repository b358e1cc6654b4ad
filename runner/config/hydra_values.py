"""`${now:...}` and `${hydra:...}`, filled in once so that a resume sees the same values."""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial

from hydra.core.override_parser.types import Quote, QuotedString

from runner.common.trees import KeyPath, Tree, assign, dotted, escaped, leaves
from runner.config.validate import SettingError
from runner.errors import did_you_mean

OUTPUT_DIR = "${hydra:runtime.output_dir}"
"""This one stays in the config, as a run's folder is made later, and may be moved."""
_HYDRA = re.compile(r"(?<!\\)\$\{\s*hydra:\s*([^}]*?)\s*\}")
_PLAIN_PATH = re.compile(r"[\w/.-]*", re.ASCII)
_NOW = re.compile(r"(?<!\\)\$\{now:([^}]*)\}")


def fill(tree: Tree, choices: Mapping[str, object], now: datetime) -> dict[KeyPath, str]:
    """Returns the values that have the time in them, as they were without it."""
    timed = {}
    for path, text in list(leaves(tree, in_lists=True)):
        if not (isinstance(text, str) and "${" in text):
            continue
        value_of = partial(_value, path, choices)
        if whole := _HYDRA.fullmatch(text):
            assign(tree, path, value_of(whole))
            continue
        text = _HYDRA.sub(partial(_text, path, choices), text)
        assign(tree, path, with_time(text, now))
        if _NOW.search(text):
            timed[path] = text
    return timed


def with_time(text: str, now: datetime) -> str:
    return _NOW.sub(lambda match: now.strftime(match[1]), text)


def _text(path: KeyPath, choices: Mapping[str, object], match: re.Match[str]) -> str:
    value, before = str(_value(path, choices, match)), match.string[: match.start()]
    is_argument = before.count("${") > before.count("}")
    if match[1] == "runtime.cwd" and is_argument and not _PLAIN_PATH.fullmatch(value):
        # There, as in ${oc.env:DATA,${hydra:runtime.cwd}/data}, such a path needs quotes.
        return "${oc.select:_," + QuotedString(value, Quote.single).with_quotes() + "}"
    return value


def _value(path: KeyPath, choices: Mapping[str, object], match: re.Match[str]) -> object:
    known: Tree = {"runtime.cwd": escaped(os.path.realpath(".")), "job.name": "train"}
    known |= {"runtime.output_dir": OUTPUT_DIR, "run.dir": OUTPUT_DIR}
    known |= {f"runtime.choices.{group}": option for group, option in choices.items()}
    known["runtime.choices"] = dict(choices)
    if match[1] in known:
        return known[match[1]]
    problem = "which isn't available here. Refer to a config key, such as ${run.dir}. A hook finds "
    problem += "the run's folder as trainer.run.folder."
    if (group := match[1].removeprefix("runtime.choices.")) != match[1]:
        problem = f"but no defaults list has that group. {did_you_mean(group, choices)}"
    raise SettingError(dotted(path), f"{dotted(path)} has {match[0]}, {problem}")
