"""The folders in which config files are looked for."""

import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

from runner.common import plugins
from runner.common.trees import Tree
from runner.config.imports import make_importable
from runner.config.resolvers import Interpolator
from runner.config.value_types import as_list
from runner.errors import ConfigError, RunnerWarning

ConfigDirs = str | Path | Sequence[str | Path] | None
"""One folder or several, of which the last that has a file wins."""


def listed(config_dir: ConfigDirs) -> list[str]:
    given = [config_dir] if isinstance(config_dir, str | Path) else config_dir or []
    return [str(folder) for folder in given]


def own_folders(config_dir: ConfigDirs) -> list[Path]:
    """The user's folders in the order of search: the named ones from the last, then ./conf."""
    folders = []
    for name in reversed(listed(config_dir)):
        if (folder := _folder(name)) is None:
            raise ConfigError(f"--config-dir {name} is not a folder.")
        folders.append(folder)
    folders += [Path("conf")] if Path("conf").is_dir() else []
    return [folder for folder in folders if not folder.samefile(plugins.CORE_CONF)]


def searchpath_folders(searchpath: object, primary: Tree) -> list[Path]:
    """The folders of `hydra.searchpath`, which may refer to the main file's keys."""
    names = as_list(searchpath or [])
    if "${" in str(names):
        try:
            names = as_list(Interpolator(primary | {"hydra": names}).resolve(("hydra",)))
        except (OmegaConfBaseException, RecursionError) as error:
            reason = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
            raise ConfigError(f"hydra.searchpath can't be resolved: {reason}.") from None
    found = {str(name): _folder(str(name)) for name in names}
    for name in (name for name in found if found[name] is None):
        message = f"hydra.searchpath has {name}, which is no file://FOLDER or pkg://PACKAGE here."
        warnings.warn(message, RunnerWarning, stacklevel=1)
    return [folder for folder in found.values() if folder is not None]


def _folder(name: str) -> Path | None:
    places = [Path(name.removeprefix("file://")).expanduser()]
    if name.startswith("pkg://"):
        make_importable()
        top, *inner = name.removeprefix("pkg://").replace("/", ".").split(".")
        spec = importlib.util.find_spec(top) if top.isidentifier() else None  # Runs no code.
        places = [Path(root, *inner) for root in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.is_dir, places), None)
