"""The `_target_` of `data=table`, which reads the table itself or hands it to a plug-in's reader.

A reader is an entry of `[table_readers]` in a plugin.toml: see docs/tables.md.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

from runner.common import plugins
from runner.common.arguments import flag, one_of, whole_number
from runner.common.files.yaml_files import read_yaml
from runner.common.plugins import Extension
from runner.common.signatures import signature
from runner.config.arguments import ConversionError, convert, parameters_of
from runner.config.schema import suggest_key
from runner.config.value_types import must_be
from runner.data.frames.dialect import Dialect, as_name, as_names
from runner.data.frames.sources.files import existing_table
from runner.data.preprocessing import Arguments, KeptFiles
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.data.targets import TRANSFORMS, Targets
from runner.domains.tables.reader.encoders import ENCODERS
from runner.domains.tables.reader.options import POLICIES, Names, Options, Table
from runner.domains.tables.reader.prepare import Featurizer, read_features
from runner.domains.tables.reader.targets import TARGET_TYPES
from runner.errors import ArgumentError, ConfigError, closest

_CONFIG = Path(__file__).parents[1] / "conf" / "data" / "table.yaml"


def _kept_arguments(folder: Path, arguments: Arguments) -> Arguments:
    """The arguments that readers decorated with `KeptFiles` take from the run's folder."""
    changed: dict[str, object] = {}
    for reader in _readers_taking([name for name, value in arguments.items() if value is not None]):
        if kept := getattr(reader.load(), "kept_files", None):
            changed.update(kept.arguments(folder, arguments))
    return changed


@KeptFiles(_kept_arguments)
def load_table(
    path: str | Path,
    target: Names = None,
    *,
    split: SplitOptions | None = None,
    task: Targets | str = Targets.CLASS,
    val_path: str | Path | None = None,
    test_path: str | Path | None = None,
    weight: Names = None,
    group: Names = None,
    time: Names = None,
    features: Names = None,
    drop: Names = None,
    numeric: Names = None,
    categorical: Names = None,
    date: Names = None,
    text: Names = None,
    max_categories: int = 100,
    text_features: int | None = None,
    missing: Names = None,
    missing_target: str = "error",
    unseen_label: str = "error",
    sheet: str | int | None = None,
    header: int | bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
    quoted: bool = True,
    skip: int | Sequence[int] | None = None,
    clip: bool = True,
    positive: Names = None,
    rare_positive: bool | None = None,
    target_transform: str | None = None,
    revision: int = 4,
    **extra: object,
) -> Splits:
    """A table as splits of `(features, targets[, weights])`.

    conf/data/table.yaml has a line on each option, and docs/tables.md says more. `split` is the
    config's section, `task` is the form of target that the task asks for, and `extra` are the
    options of plug-ins' readers, such as `prompt`.
    """
    arguments = dict(locals())  # By name, for the column types and the dialect.
    _refuse_unknown_options(extra)
    plugin_tasks = dict.fromkeys(each for reader in _installed_readers() for each in reader.tasks)
    if text_features is not None:
        whole_number("data.text_features", text_features)
    transform = None
    if target_transform is not None:
        transform = one_of("data.target_transform", target_transform, TRANSFORMS)
    options = Options(
        task=one_of("data.task", task, (*TARGET_TYPES, *plugin_tasks, Targets.UNCHANGED)),
        target=as_names("target", target),
        weight=as_name("weight", weight),
        group=as_name("group", group),
        time=as_name("time", time),
        features=as_names("features", features) or None,
        drop=as_names("drop", drop),
        types={kind: as_names(kind, arguments[kind]) for kind in ENCODERS},
        max_categories=whole_number("data.max_categories", max_categories),
        text_features=text_features,
        missing_target=one_of("data.missing_target", missing_target, POLICIES),
        unseen_label=one_of("data.unseen_label", unseen_label, POLICIES),
        dialect=Dialect.checked(**arguments),
        clip=flag("data.clip", clip),
        positive=as_name("positive", positive),
        target_transform=transform,
        revision=whole_number("data.revision", revision),
    )
    options.rare_positive = bool(rare_positive) and options.rules.allows_rare_positive
    given = {name: value for name, value in extra.items() if value is not None}
    reader = _choose_reader(options.task, given)
    # A reader for tasks of its own may name their targets by other options.
    if path is None or not (options.target or (reader and reader.tasks)):
        raise ConfigError("data=table needs data.path=FILE and data.target=COLUMN.")
    paths = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: existing_table(file) for name, file in paths if file is not None}
    table = Table(files, options, SplitPlan.of(split))
    return _call_reader(reader, table, given) if reader else read_features(table, Featurizer())


def _refuse_unknown_options(extra: Mapping[str, object]) -> None:
    """Refuse any of the `extra` options that no installed reader takes."""
    own = [name for name in signature(load_table).parameters if name != "extra"]
    known = dict.fromkeys(
        [*own, *(name for reader in _installed_readers() for name in reader.options)]
    )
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


def _choose_reader(task: str, given: Collection[str]) -> Extension | None:
    """The reader for this task and these options, or None for a plain table."""
    applying = [reader for reader in _installed_readers() if task in reader.tasks]
    applying = applying or [reader for reader in _readers_taking(given) if not reader.tasks]
    chosen = max(applying, key=lambda r: sum(name in r.options for name in given), default=None)
    for name in given:
        if chosen and name in chosen.options:
            continue
        takers = _readers_taking([name])
        tasks = dict.fromkeys(each for reader in takers for each in reader.tasks)
        if task not in tasks and all(reader.tasks for reader in takers):
            raise ConfigError(f"data.{name} needs task={' or task='.join(tasks)}.")
        used = [f"data.{each}" for each in given if chosen and each in chosen.options]
        raise ConfigError(f"data.{name} can't be used with {', '.join([f'task={task}', *used])}.")
    return chosen


def _call_reader(reader: Extension, table: Table, given: Mapping[str, object]) -> Splits:
    read = cast("Callable[..., Splits]", reader.load())
    parameters, keywords = parameters_of(read)[0], dict(given)
    for name in filter(parameters.__contains__, given):
        try:
            keywords[name] = convert(given[name], parameters[name])
        except ConversionError as error:
            raise ConfigError(must_be(f"data.{name}", error.wanted, given[name])) from None
    return read(table, **keywords)


def _installed_readers() -> Collection[Extension]:
    return plugins.extensions("table_readers").values()


def _readers_taking(options: Collection[str]) -> list[Extension]:
    """The readers that take any of these options."""
    return [
        reader for reader in _installed_readers() if any(name in reader.options for name in options)
    ]
