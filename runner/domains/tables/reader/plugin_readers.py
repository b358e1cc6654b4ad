"""How a plug-in adds options to `data=table`, and takes over the reading. See docs/tables.md.

A reader is an entry of `[table_readers]` in a plugin.toml. It is imported only if it is used:

    [table_readers]
    pairs = { target = "mine:read_pairs", options = ["chosen", "rejected"], tasks = ["preference"] }

Its function takes a `Table`, and by keyword those of its `options` that are not null, converted to
the types that it declares. It returns `Splits`. A reader applies to its `tasks`, which are values
of `facts.task`. A reader without `tasks` applies whenever one of its options is set.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import cast

from runner.common import plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.plugins import Extension
from runner.config.arguments import ConversionError, convert, parameters_of
from runner.config.schema import suggest_key
from runner.config.value_types import must_be
from runner.data.pretrained import Arguments
from runner.data.splits import Splits
from runner.domains.tables.reader.options import Table
from runner.errors import ArgumentError, ConfigError, closest

_CONFIG = Path(__file__).parents[1] / "conf" / "data" / "table.yaml"


def plugin_tasks() -> list[str]:
    """The tasks whose targets only a plug-in's reader can prepare."""
    return list(dict.fromkeys(task for reader in _installed() for task in reader.tasks))


def refuse_unknown_options(extra: Mapping[str, object], own: Collection[str]) -> None:
    """Each of the `extra` options must be some reader's. `own` are those of `load_table` itself."""
    known = dict.fromkeys([*own, *(name for reader in _installed() for name in reader.options)])
    for name, value in extra.items():
        if name in known:
            continue
        if name not in read_yaml(_CONFIG):
            match = closest(name, known, 0.7)
            meant = f"data.{match}" if match else suggest_key(name)
            advice = f"Did you mean '{meant}'?" if meant else f"It takes: {', '.join(known)}."
            raise ArgumentError(f"is no argument of load_table. {advice}", name)
        if value is not None:
            raise ConfigError(
                f"data.{name} is set, but the plug-in that reads it is not installed. Install "
                f"runner with all of its domains, or set data.{name}=null."
            )


def choose_reader(task: str, given: Collection[str]) -> Extension | None:
    """The reader for this task and these options, or None for a plain table."""
    applying = [reader for reader in _installed() if task in reader.tasks]
    if not applying:
        applying = [reader for reader in _taking(given) if not reader.tasks]
    chosen = max(applying, key=lambda r: sum(name in r.options for name in given), default=None)
    for name in given:
        if chosen and name in chosen.options:
            continue
        takers = _taking([name])
        tasks = dict.fromkeys(each for reader in takers for each in reader.tasks)
        if task not in tasks and all(reader.tasks for reader in takers):
            raise ConfigError(f"data.{name} needs task={' or task='.join(tasks)}.")
        used = [f"data.{each}" for each in given if chosen and each in chosen.options]
        raise ConfigError(f"data.{name} can't be used with {', '.join([f'task={task}', *used])}.")
    return chosen


def call_reader(reader: Extension, table: Table, given: Mapping[str, object]) -> Splits:
    read = cast("Callable[..., Splits]", reader.load())
    parameters, keywords = parameters_of(read)[0], dict(given)
    for name in filter(parameters.__contains__, given):
        try:
            keywords[name] = convert(given[name], parameters[name])
        except ConversionError as error:
            raise ConfigError(must_be(f"data.{name}", error.wanted, given[name])) from None
    return read(table, **keywords)


def kept_arguments(folder: Path, arguments: Arguments) -> Arguments:
    """A reader may be decorated with `KeptFiles`, as a `_target_` may."""
    changed: dict[str, object] = {}
    for reader in _taking([name for name, value in arguments.items() if value is not None]):
        if kept := getattr(reader.load(), "kept_files", None):
            changed.update(kept.arguments(folder, arguments))
    return changed


def _installed() -> Collection[Extension]:
    return plugins.extensions("table_readers").values()


def _taking(options: Collection[str]) -> list[Extension]:
    """The readers that take any of these options."""
    return [reader for reader in _installed() if any(name in reader.options for name in options)]
