"""The `_target_` of `data=table`."""

from collections.abc import Sequence
from pathlib import Path

from runner.common.arguments import flag, one_of, whole_number
from runner.common.signatures import signature
from runner.data.frames.dialect import Dialect, as_name, as_names
from runner.data.frames.sources import existing_table
from runner.data.pretrained import KeptFiles
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.data.targets import TRANSFORMS, Targets
from runner.domains.tables.reader import plugin_readers
from runner.domains.tables.reader.options import POLICIES, ColumnType, Names, Options, Table
from runner.domains.tables.reader.prepare import Featurizer, read_features
from runner.domains.tables.reader.targets import TARGET_TYPES
from runner.errors import ConfigError


@KeptFiles(plugin_readers.kept_arguments)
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
    revision: int = 3,
    **extra: object,
) -> Splits:
    """A table as splits of `(features, targets[, weights])`. docs/tables.md says more.

    Args:
        path, val_path, test_path: The files. A split without its own comes out of `path`.
        target: The column or columns to predict.
        split: The config's `split` section.
        task: The form of target that the task asks for.
        weight: The column of each row's weight in the loss.
        group, time: A column whose groups stay in one split, or whose order the splits follow.
        features, drop: The only columns to use, and those to leave out.
        numeric, categorical, date, text: Columns of each type, where it is not to be inferred.
        max_categories: How many of a column's commonest values get a feature of their own. The
            others are told apart by their mean target.
        text_features: How many buckets the words of a text column are hashed into.
        missing: More spellings of "no value".
        missing_target, unseen_label: `error` refuses such a row, and `drop` leaves it out.
        sheet, header, delimiter, decimal, encoding, date_order: How the file is written, where
            that is not to be detected. `header` is a line's number, or false for none.
        quoted: Whether quotation marks enclose cells.
        skip: The numbers of lines that are not data.
        clip: Whether numbers and dates are held near the range that the training rows have.
        positive: The positive one of two classes. It gets the id 1.
        rare_positive: Whether that is the rarer one, where neither `positive` nor their names tell.
        target_transform: `log` or `log1p`, for a regression to be trained on that scale.
        revision: Which rules settle a guess. A stored run keeps those that it began with.
        extra: The options of plug-ins' readers, such as `prompt`: see plugin_readers.py.
    """
    own = [name for name in signature(load_table).parameters if name != "extra"]
    plugin_readers.refuse_unknown_options(extra, own)
    types: dict[ColumnType, Names] = {
        "numeric": numeric,
        "categorical": categorical,
        "date": date,
        "text": text,
    }
    if text_features is not None:
        whole_number("data.text_features", text_features)
    transform = None
    if target_transform is not None:
        transform = one_of("data.target_transform", target_transform, TRANSFORMS)
    options = Options(
        task=one_of(
            "data.task", task, (*TARGET_TYPES, *plugin_readers.plugin_tasks(), Targets.UNCHANGED)
        ),
        target=as_names("target", target),
        weight=as_name("weight", weight),
        group=as_name("group", group),
        time=as_name("time", time),
        features=as_names("features", features) or None,
        drop=as_names("drop", drop),
        types={kind: as_names(kind, names) for kind, names in types.items()},
        max_categories=whole_number("data.max_categories", max_categories),
        text_features=text_features,
        missing_target=one_of("data.missing_target", missing_target, POLICIES),
        unseen_label=one_of("data.unseen_label", unseen_label, POLICIES),
        dialect=Dialect.checked(
            sheet, header, delimiter, decimal, encoding, date_order, quoted, skip, missing
        ),
        clip=flag("data.clip", clip),
        positive=as_name("positive", positive),
        target_transform=transform,
        revision=whole_number("data.revision", revision),
    )
    options.rare_positive = bool(rare_positive) and options.rules.allows_rare_positive
    given = {name: value for name, value in extra.items() if value is not None}
    reader = plugin_readers.choose_reader(options.task, given)
    # A reader for tasks of its own may name their targets by other options.
    if path is None or not (options.target or (reader and reader.tasks)):
        raise ConfigError("data=table needs data.path=FILE and data.target=COLUMN.")
    paths = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: existing_table(file) for name, file in paths if file is not None}
    table = Table(files, options, SplitPlan.of(split))
    if reader:
        return plugin_readers.call_reader(reader, table, given)
    return read_features(table, Featurizer())
