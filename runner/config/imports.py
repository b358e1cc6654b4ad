"""Importing what a config names."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.common.processes.imports import importing
from runner.config.value_types import as_list
from runner.errors import ConfigError, closest
from runner.store.migrations import current_name


def make_importable(*folders: Path) -> None:
    """Let `_target_` name modules in the working folder, or failing that in `folders`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)
    importlib.invalidate_caches()


def locate(name: object, key: str) -> object:
    """Import what a dotted name stands for. `key` is its place in the config, for messages."""
    parts = str(name).replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts) or "py" in parts[1:]:
        raise ConfigError(
            f"{key} must be a dotted name such as my_module.Net, without .py, but is '{name}'."
        )
    if (moved := current_name(str(name))) != name:
        raise ConfigError(f"{key} is '{name}', which has moved. Name '{moved}'.")
    found: object = None
    for number, part in enumerate(parts):
        if number and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: number + 1])
        try:
            with importing():  # A user's module is often the first to import torch.
                found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise  # The module is there, but something that it imports is not.
            raise ConfigError(f"{key} is '{name}', but {_missing(parts, number, found)}") from None
    return found


def _missing(parts: list[str], number: int, parent: object) -> str:
    if number == 0:
        problem = f"there is no module '{parts[0]}' installed or in the working folder."
        names = [module.name for module in pkgutil.iter_modules(["."])] + ["torch", "runner"]
    else:
        problem = f"{'.'.join(parts[:number])} has no '{parts[number]}'."
        inside = pkgutil.iter_modules(getattr(parent, "__path__", []))
        names = [*dir(parent), *(module.name for module in inside)]
    match = closest(parts[number], names)
    meant = ".".join([*parts[:number], match or "", *parts[number + 1 :]])
    if match:
        problem += f" Did you mean '{meant}'?"
    if number == 2 and parts[0] == "runner" and parts[1] in ("tasks", "evaluators", "hooks"):
        problem += " If it is from a plug-in, install that."
    return problem


def import_modules(names: object, folders: Sequence[Path] = ()) -> None:
    """Import the modules of an `imports` key. `folders` are searched after the working one."""
    for name in [] if names is None else as_list(names):
        if not isinstance(name, str) or name not in sys.modules:
            make_importable(*folders)
            locate(name, "imports")
