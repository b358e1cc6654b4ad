"""Building what a `_target_` names. This is where config ends and plain arguments begin."""

import inspect
from collections.abc import Collection
from functools import partial

from runner.common.failures import user_frames
from runner.common.trees import Tree, dotted
from runner.config import arguments
from runner.config.arguments import Target, parameters_of
from runner.config.imports import locate
from runner.config.resolved import Config
from runner.config.schema import suggest_key
from runner.config.settings import Node
from runner.config.validate import source_of
from runner.config.value_types import as_list, must_be
from runner.errors import ArgumentError, ConfigError, RunnerError, closest

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
_CALLED_LATER = ("loss", "collate", "lr_lambda")
_BASE_CLASSES = {"evaluators": "runner.evaluators.Evaluator", "hooks": "runner.Hook"}


class Builder:
    """Builds the nodes of `config`. Each method's `key` is the node's place, for messages."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def target(self, key: str, node: Node) -> Target:
        target = locate(node["_target_"], f"{key}._target_")
        if not callable(target):
            raise self._error(key, f"{key}._target_ must name a class or function, not {target!r}.")
        return target

    def check(self, key: str, node: object, besides: Collection[str] = ()) -> None:
        """Refuse unknown arguments, here and further down. `besides` are keys that runner reads."""
        if isinstance(node, list):
            node = dict(enumerate(node))
        if not isinstance(node, dict):
            return
        if "_target_" in node:
            target = self.target(key, node)
            parameters, takes_any = parameters_of(target)
            for name in node:
                if not (takes_any or name in parameters or name in (*_HYDRA_KEYS, *besides)):
                    raise self._unknown(key, str(name), target, [*parameters, *besides])
        for name, value in node.items() if node.get("_recursive_", True) else ():
            self.check(f"{key}.{name}", value)

    def build(self, key: str, node: object, /, *given: object, **offered: object) -> object:
        """Build `node`. `given` are positional; `offered` fill required parameters it omits."""
        if isinstance(node, list):
            return [self.build(f"{key}.{number}", item) for number, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if "_target_" not in node:
            return {name: self.build(f"{key}.{name}", value) for name, value in node.items()}
        target = self.target(key, node)
        positional = [*given, *as_list(self.build(f"{key}._args_", node.get("_args_", [])))]
        keywords = self.keywords(key, node, target)
        if node.get("_partial_") and not given and key not in ("model", "data", "task"):
            return partial(target, *positional, **keywords)
        for name, parameter in list(parameters_of(target)[0].items())[len(positional) :]:
            if parameter.default is parameter.empty and name not in keywords:
                if offered.get(name) is not None:
                    keywords[name] = offered[name]
                elif inspect.isfunction(target) and key.endswith(_CALLED_LATER):
                    return partial(target, *positional, **keywords)
                else:
                    raise self._lacking(key, name, target)
        return self.call(key, target, *positional, **keywords)

    def keywords(self, key: str, node: Node, target: Target) -> Tree:
        """The node's arguments, built and converted to the types that `target` declares."""
        parameters = parameters_of(target)[0]
        keywords = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
        for name, value in keywords.items():
            inner, parameter = f"{key}.{name}", parameters.get(name)
            section = value if isinstance(value, dict) and "_target_" not in value else None
            if section is not None and parameter and (kind := arguments.dataclass_of(parameter)):
                keywords[name] = self._dataclass(inner, section, kind)
                continue
            built = self.build(inner, value) if node.get("_recursive_", True) else value
            if parameter is None:
                keywords[name] = built
            elif section is not None:
                keywords[name] = arguments.as_mapping(built, parameter, node.get("_convert_"))
            elif isinstance(value, str) and "." in value and arguments.wants_callable(parameter):
                keywords[name] = locate(value, inner)
            else:
                try:
                    keywords[name] = arguments.convert(built, parameter)
                except arguments.ConversionError as error:
                    raise self._unwanted(inner, value, error.wanted) from None
        return keywords

    def _dataclass(self, key: str, node: Tree, kind: type) -> object:
        parameters = parameters_of(kind)[0]
        for name in (name for name in node if name not in parameters):
            raise self._unknown(key, str(name), kind, list(parameters))
        return self.call(key, kind, **self.keywords(key, node, kind))

    def call(self, key: str, target: Target, /, *positional: object, **keywords: object) -> object:
        """Call `target`. A library's refusal of its arguments becomes a config error."""
        try:
            return target(*positional, **keywords)
        except ArgumentError as error:
            if error.argument:
                raise self._error(f"{key}.{error.argument}", f"{key}.{error}") from error
            raise self._error(key, f"{key}: {error}") from error
        except (TypeError, ValueError, AssertionError) as error:
            if isinstance(error, RunnerError) or user_frames(error):
                raise
            message = f"{key}: {_name(target)} refuses its arguments: {error}"
            raise self._error(key, message) from error

    def _error(self, key: str, message: str) -> ConfigError:
        return ConfigError(message + source_of(key, self.config.origins))

    def _unknown(self, key: str, name: str, target: Target, names: list[str]) -> ConfigError:
        names = [each for each in names if each not in ("params", "optimizer")]
        match = closest(name, names, 0.7)
        meant = f"{key}.{match}" if match else suggest_key(name)
        advice = f"Did you mean '{meant}'?" if meant else f"It takes: {', '.join(names) or 'none'}."
        inner = f"{key}.{name}"
        return self._error(inner, f"{inner} is no argument of {_name(target)}. {advice}")

    def _lacking(self, key: str, name: str, target: Target) -> ConfigError:
        advice = f"Add {key}.{name}=..."
        if key == "model":
            advice += " For a size from the data, use '${facts.features}' or '${facts.outputs}'."
        section, *inner = key.split(".")
        if len(inner) == 1 and section in _BASE_CLASSES and inspect.isfunction(target):
            advice = (
                f"It is called once, to build a {_BASE_CLASSES[section]}. If it does the work "
                f"itself, call it from a subclass of that. Otherwise, add {key}.{name}=..."
            )
        return self._error(key, f"{_name(target)} needs the argument '{name}'. {advice}")

    def _unwanted(self, key: str, value: object, wanted: str) -> ConfigError:
        if value is None and key in map(dotted, self.config.waiting):
            return self._error(key, f"{key} can't be told from this data. Set it: {key}=...")
        return self._error(key, must_be(key, wanted, value))


def _name(target: Target) -> str:
    return getattr(target, "__name__", str(target))
