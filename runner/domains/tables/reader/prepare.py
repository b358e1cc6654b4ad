"""From a table to cached arrays: assign roles, read, infer types, split, fit and encode."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from runner.common.artefacts import Artefact, Cell
from runner.common.types import Data
from runner.common.words import counted
from runner.data import inherited
from runner.data.cache import Prepared, cached
from runner.data.frames.arrow import Strings
from runner.data.frames.frame import AmbiguousDates, Column, Frame, read_frame
from runner.data.frames.names import shorten, show, show_all
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Source
from runner.data.frames.sources.sheet import Sheet
from runner.data.preprocessing import Description
from runner.data.splits import SPLITS, Origins, Splits
from runner.data.targets import Targets
from runner.domains.tables.reader.column_types import detect_disguised_numbers, infer_type
from runner.domains.tables.reader.drift import Profile, count_na_words
from runner.domains.tables.reader.encoders import ENCODERS, CategoricalEncoder, NumericEncoder
from runner.domains.tables.reader.leaks import check_shared_groups, may_show_leak, note_leaks
from runner.domains.tables.reader.options import Kinds, Options, Roles, Table
from runner.domains.tables.reader.preprocessing import TablePreprocessing, warn_about_file
from runner.domains.tables.reader.splitting import split_rows
from runner.domains.tables.reader.targets import TARGET_TYPES, Target, infer_task, read_weights
from runner.errors import ConfigError, DataError

VERSION = 12
"""Raise this whenever the same file and settings would be prepared differently."""
FIELDS = ("features", "targets", "weights")
MAX_KEYS, _MOST_SHOWN = 5, 30


class _Metadata(TypedDict):
    """What is cached beside the arrays."""

    preprocessing: Description
    notes: dict[str, list[str]]
    """The warnings about each split's file."""
    columns: Artefact
    unit: str
    """What the validation rows' numbers count: `line`, `row` or `item`."""


class Featurizer:
    """Decides how columns become model inputs. A plug-in's reader may pass a subclass."""

    inherits_encoding = True
    """Whether the columns are encoded as in the run of `init_from`, if there is one."""
    reads_names_as_categories = True

    def cache_key(self) -> object:
        """What the inputs depend on besides the table, such as a tokenizer's digest."""
        return None

    def column_types(self, frame: Frame, roles: Roles, options: Options) -> Kinds:
        """The declared or inferred type of each column that has no other role."""
        by_name = self.reads_names_as_categories and options.rules.reads_names_as_categories
        return {
            name: roles.types.get(name) or infer_type(frame, name, options.max_categories, by_name)
            for name in frame.source.names
            if roles.of(name) is None
        }

    def adapt(self, fitted: TablePreprocessing) -> TablePreprocessing:
        """The preprocessing to use, given the plain one that was just fitted."""
        return fitted

    def restore(self, description: Description) -> TablePreprocessing:
        """The preprocessing that `adapt` gave, from its cached description."""
        return TablePreprocessing.from_description(description)


def read_features(table: Table, featurizer: Featurizer) -> Splits:
    """The table as splits of `(features, targets[, weights])`, prepared once and then cached."""
    files, key = table.files, table.fingerprint_key()
    made_by = {
        "version": VERSION,
        "tokenizer": featurizer.cache_key(),  # Existing cache entries have it under this name.
        "parts": table.names_of_parts(),
        "inherited": inherited.cache_key(),
    }
    arrays, values = cached("table", key | made_by, lambda: _prepare(table, featurizer))
    for split, notes in values["notes"].items():
        warn_about_file(files[split], notes)
    preprocessing = featurizer.restore(values["preprocessing"])
    data: dict[str, Data] = {}
    for split in SPLITS:
        if fields := [arrays[f"{split}/{f}"] for f in FIELDS if f"{split}/{f}" in arrays]:
            data[split] = preprocessing.dataset(fields)
            if (lines := arrays.get(f"{split}/lines")) is not None:
                dialect = preprocessing.dialect if split in files else table.options.dialect
                path = files.get(split, files["train"])
                data[split].cells = preprocessing.cells(path, lines, dialect)
    return Splits(
        **data,
        outputs=preprocessing.target.outputs,
        classes=preprocessing.target.classes,
        target_mean=preprocessing.target.mean,
        target_std=preprocessing.target.std,
        target_transform=preprocessing.target.transform,
        preprocessing=preprocessing.with_source_files(table.source_files()),
        fingerprint=hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest(),
        files_digest=str(key["content"]),
        tables={"Columns": values["columns"]},
        val_origins=Origins(values["unit"], arrays["val/lines"]),
        vouched=table.vouched_splits(),
        positive_chosen=table.options.positive is not None or table.options.rare_positive,
    )


class _Summary(NamedTuple):
    name: str
    type: str
    missing: int = 0
    features: int = 0
    detail: str = ""


def _columns_table(
    frame: Frame, roles: Roles, kinds: Kinds, columns: dict[str, Column], fitted: TablePreprocessing
) -> Artefact:
    """What each column was taken to be, as the run's header shows it."""
    encoders = {encoder.name: encoder for encoder in fitted.encoders}
    target, lines = fitted.target, []
    for name in frame.source.names:
        if encoder := encoders.get(name):
            column = columns[name]
            absent = column.blank() if isinstance(column, Strings) else np.isnan(column)
            unit = fitted.units.get(name)
            detail = f"in {unit}, {encoder.summary()}" if unit else encoder.summary()
            lines.append(_Summary(name, encoder.type, int(absent.sum()), encoder.width, detail))
        elif name in target.names:
            lines.append(_Summary(name, "target", detail=target.summary(name)))
        elif name == roles.group:
            groups = len(frame.strings(name).values)
            lines.append(_Summary(name, "group", detail=counted(groups, "group")))
        elif kinds.get(name) == "empty":
            if not name.startswith("column "):  # A delimiter at the end of each line is no column.
                lines.append(_Summary(name, "empty", len(frame), detail="left out"))
        else:
            detail = "" if name == roles.weight else "left out"
            lines.append(_Summary(name, roles.of(name) or kinds[name], detail=detail))
    return _abridged(lines)


def _abridged(lines: list[_Summary]) -> Artefact:
    """At most about _MOST_SHOWN rows of 80 characters. The commonest types are summed up first."""
    allowed = Counter(line.type for line in lines)
    while allowed.total() > _MOST_SHOWN:
        allowed[allowed.most_common(1)[0][0]] -= 1
    shown: list[_Summary] = []
    rest: dict[str, list[_Summary]] = {}
    for line in lines:
        allowed[line.type] -= 1
        (shown if allowed[line.type] >= 0 else rest.setdefault(line.type, [])).append(line)
    for kind, more in rest.items():
        missing, features = sum(m.missing for m in more), sum(m.features for m in more)
        name, detail = f"... {len(more):,} more", f"up to {more[-1].name}"
        shown.append(_Summary(name, kind, missing, features, detail) if len(more) > 1 else more[0])
    rows: list[list[Cell]] = [
        [shorten(line.name, 18), line.type, line.missing, line.features, shorten(line.detail, 24)]
        for line in shown
    ]
    headings = ["Column", "Type", "Missing", "Inputs", "Detail"]
    return {"kind": "table", "columns": headings, "rows": rows}


def _prepare(table: Table, featurizer: Featurizer) -> Prepared[_Metadata]:
    options, rules = table.options, table.options.rules

    # Read the training file.
    source = open_source(table.files["train"], options.dialect, options.target)
    source.listed.update(options.types.items(), drop=options.drop)
    roles = Roles.find(source, options)
    if rules.refuses_data_as_header:
        source.refuse_data_as_header()
    old = _inherited_encoding(source, roles) if featurizer.inherits_encoding else None
    kept = {encoder.name: encoder for encoder in old.encoders} if old else {}
    frame, target = _read_rows(source, roles, options)
    targets = target.encode(frame, roles.targets)

    # Give each column a type, and parse it. Inherited columns keep their type and their order.
    kinds, codes = featurizer.column_types(frame, roles, options), {}
    if rules.detects_disguised_numbers:
        declared = (*roles.types, roles.time)
        inferred = [name for name in kinds if kinds[name] == "numeric" and name not in declared]
        codes = detect_disguised_numbers(frame, kinds, inferred, targets)
    old_kinds = {name: encoder.type for name, encoder in kept.items()}
    kinds = old_kinds | {name: kind for name, kind in kinds.items() if name not in kept}
    spelled = {n: frame.strings(n).values for n in kinds if kinds[n] == "categorical"}
    na_words = {}
    # Parquet and JSON have a null of their own, so pandas leaves their words alone.
    if rules.accepts_respellings and (source.delimiter or isinstance(source, Sheet)):
        with_words = (name for name, kind in kinds.items() if kind in ("categorical", "text"))
        na_words = {name: count_na_words(frame.strings(name)) for name in with_words}
    columns = _feature_columns(frame, kinds)
    columns |= {n: e.values_of(frame, n) for n, e in kept.items() if e.type == "numeric"}

    # Split the rows, and fit the encoders to the training rows.
    texts = [name for name in columns if kinds[name] == "text"]
    parts = split_rows(table, frame, roles, columns, texts, targets)
    train = parts["train"]
    target.fit_training_rows(source, targets[train])
    is_same = old and (old.target.names, old.target.transform) == (target.names, target.transform)
    if old and is_same and old.target.mean and target.mean:
        target.mean, target.std = old.target.mean, old.target.std
    encoders, profiles, means = [], {}, {}
    for name in columns:
        seen = columns[name][train]
        encoder = ENCODERS[kinds[name]].fit(name, seen, options)
        if isinstance(encoder, NumericEncoder):
            encoder.codes = codes.get(name, [])
        encoder = kept[name].extended(encoder) if name in kept else encoder
        if isinstance(encoder, CategoricalEncoder) and encoder.rare and isinstance(seen, Strings):
            means[name] = encoder.fit_means(seen, target.scaled(targets[train]))
            encoder.written = [text for text in spelled[name].to_pylist() if not text.isascii()]
        encoders.append(encoder)
        profiles[name] = replace(Profile.of(encoder, seen), na_words=na_words.get(name))
    for place, encoder in enumerate(target.as_columns()):
        profiles[encoder.name] = Profile.of(encoder, targets[train, place])
    ids = [name for name, kind in kinds.items() if kind == "id"]
    keys = dict.fromkeys([*ids, *filter(None, [roles.group, roles.time]), *roles.dropped])
    joinable = [key for key in keys if key not in roles.targets][:MAX_KEYS]
    dialect, found = source.dialect.for_other_files(), frame.conventions
    dialect.date_order = dialect.date_order or found.date_order
    dialect.decimal = dialect.decimal or found.decimal
    fitted = TablePreprocessing(encoders, target, joinable, source.names, found.units, dialect)
    preprocessing = featurizer.adapt(replace(fitted, profiles=profiles))

    # Finish all that needs the cells, and then free them.
    preprocessing.check_cuts(source, list(columns.values()))
    preprocessing.check_size(len(frame))
    note_leaks(source, {n: c for n, c in columns.items() if n not in texts}, targets, train)
    overview = _columns_table(frame, roles, kinds, columns, preprocessing)
    weights = read_weights(frame, roles.weight) if roles.weight else None
    groups = frame.strings(roles.group)[train].compact().values if roles.group else None
    frame.columns.clear()
    scaled = _scale_in_place(preprocessing, columns)
    pa.default_memory_pool().release_unused()

    # Encode the splits of the training file, and then those that have their own file.
    splits, notes = {}, {"train": source.notes}
    for split, rows in parts.items():
        features = scaled.encode(list(columns.values()), rows)
        if split == "train":
            scaled.write_training_means(features, means)
        splits[split] = [features, targets[rows].astype(target.dtype)]
        if weights is not None:
            splits[split].append(weights[rows])
    del columns
    origins = {n: Origins(source.unit, frame.lines[parts.get(n, [])]) for n in ("val", "test")}
    for split, path in list(table.files.items())[1:]:
        with table.reading(split):
            splits[split], origins[split], notes[split] = preprocessing.read_labelled(path)
        if roles.group and split not in table.vouched_splits():
            check_shared_groups(path, preprocessing.dialect, roles.group, groups)
    pa.default_memory_pool().release_unused()

    arrays: dict[str, np.ndarray] = {}
    for split, fields in splits.items():
        if roles.weight and not fields[2].any():
            raise DataError(f"Every weight in {show(roles.weight)} is 0 in the {split} split.")
        arrays |= {f"{split}/{name}": array for name, array in zip(FIELDS, fields, strict=False)}
    arrays |= {f"{split}/lines": np.asarray(each.values) for split, each in origins.items()}
    described, unit = preprocessing.describe(), origins["val"].column
    return arrays, _Metadata(preprocessing=described, notes=notes, columns=overview, unit=unit)


def _inherited_encoding(source: Source, roles: Roles) -> TablePreprocessing | None:
    """The encoding of `init_from`, unless it is for another table. Adds its types to `roles`."""
    old = inherited.preprocessing(TablePreprocessing)
    types = {encoder.name: encoder.type for encoder in old.encoders} if old else {}
    features = {name for name in source.names if roles.of(name) is None}
    if 2 * len(types.keys() & features) <= len(types):
        return None
    if lost := [n for n in types if n not in features or roles.types.get(n, types[n]) != types[n]]:
        source.fail(
            "other_encoding",
            f"The weights of init_from read {show_all(lost)}, which here is missing, left out or "
            "of another type. Give the table those columns as they were, or leave init_from out.",
        )
        return None
    roles.types.update({name: kind for name, kind in types.items() if kind != "numeric"})
    source.decide("The columns are encoded as for init_from.")
    return old


def _read_rows(source: Source, roles: Roles, options: Options) -> tuple[Frame, Target]:
    """Reads the rows that have a target, and fits the target to them."""
    task, names = Targets(options.task), roles.targets
    verbatim = {name for name, kind in roles.types.items() if kind != "numeric"}
    is_numeric = task in TARGET_TYPES and TARGET_TYPES[task].is_numeric
    verbatim.update(filter(None, [roles.group]), [] if is_numeric else names)
    ignore = {name for name in source.names if roles.of(name) == "dropped" and name != roles.time}
    # Dropped ids are still read, to check the split for leaks.
    ignore -= {*filter(may_show_leak, ignore), *roles.dropped[:MAX_KEYS]} - source.lists
    frame = read_frame(source, verbatim, ignore)
    if task == Targets.UNCHANGED:
        task = infer_task(frame, names, roles.types.get(names[0]))
    target = TARGET_TYPES[task](
        names,
        task,
        weight=roles.weight,
        missing_target=options.missing_target,
        unseen_label=options.unseen_label,
        transform=options.target_transform,
    )
    target.check(source)
    if options.target_transform and not target.is_numeric:
        raise ConfigError("data.target_transform is for quantities. Add task=regression.")
    if options.positive is not None and task != Targets.CLASS:
        raise ConfigError("data.positive names one of two classes, so it needs task=binary.")
    keep = target.labelled_rows(frame, names)
    if not keep.any():
        raise DataError(f"{source.path} has no row with a value for {show_all(names)}.")
    if not keep.all():
        source.report_dropped(frame.lines[~keep].tolist(), "a missing target")
        frame = frame.where(keep)
    own_type = "numeric" if target.is_numeric else "categorical"
    target.fit_column(frame, [n for n in names if roles.types.get(n) == own_type], options)
    return frame, target


def _feature_columns(frame: Frame, kinds: Kinds) -> dict[str, Column]:
    """The values of the columns that make features."""
    names = [name for name, kind in kinds.items() if kind in ENCODERS]
    source, merged = frame.source, []
    columns: dict[str, Column] = {}
    for name in names:
        with suppress(AmbiguousDates):  # Tried again below: other columns may show the order.
            columns[name] = column = ENCODERS[kinds[name]].read(frame, name)
            if isinstance(column, Strings) and len(column.values) < len(frame.strings(name).values):
                merged.append(name)
            if kinds[name] != "date":
                frame.columns[name] = column
    columns = {n: columns[n] if n in columns else frame.dates(n) for n in names}
    ids = [name for name, kind in kinds.items() if kind == "id"]
    if not columns:
        found = f" {show_all(ids)} seems to be an id; data.numeric or data.text keeps it."
        problem = f"{source.path} has no column to learn from, besides the target."
        raise DataError(problem + (found if ids else ""))
    if merged:
        listed = show_all(merged)
        source.decide(f"In {listed}, values that differ only in letter case or form are one.")
    if ids:
        kept = "numeric" if isinstance(frame.columns[ids[0]], np.ndarray) else "categorical"
        undo = source.adding(kept, ids[0])
        source.decide(f"Left out as an id or a row number: {show_all(ids)} ({undo} undoes it).")
    return columns


def _scale_in_place(fitted: TablePreprocessing, columns: dict[str, Column]) -> TablePreprocessing:
    """Standardise numeric columns to float32 early, to save memory. The result encodes those."""
    encoders = list(fitted.encoders)
    for place, encoder in enumerate(fitted.encoders):
        column = columns[encoder.name]
        if type(encoder) is NumericEncoder and isinstance(column, np.ndarray):
            columns[encoder.name] = encoder.scaled(column).astype(np.float32)
            encoders[place] = replace(encoder, mean=0.0, std=1.0, limits=None)
    return replace(fitted, encoders=encoders)
