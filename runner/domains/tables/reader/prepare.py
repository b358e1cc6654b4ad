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
from runner.data.frames.sources.files import names_of_parts
from runner.data.frames.sources.sheet import Sheet
from runner.data.preprocessing import Description
from runner.data.splits import SPLITS, Origins, Splits
from runner.data.targets import Targets
from runner.domains.tables.reader.column_types import column_types, unmask
from runner.domains.tables.reader.drift import Profile, count_na_words
from runner.domains.tables.reader.encoders import (
    ENCODERS,
    CategoricalEncoder,
    Encoder,
    NumericEncoder,
)
from runner.domains.tables.reader.leaks import check_shared_groups, leak_notes, may_show_leak
from runner.domains.tables.reader.options import ColumnType, Options, Roles, Table
from runner.domains.tables.reader.preprocessing import TablePreprocessing, dropped_note, warn_of
from runner.domains.tables.reader.splitting import split_rows
from runner.domains.tables.reader.targets import FORMS, Target, form_of_values, read_weights
from runner.errors import ConfigError, DataError

MAX_ROWS = 30


VERSION = 12
"""Raise this whenever the same file and settings would be prepared differently."""
FIELDS = ("features", "targets", "weights")
MAX_KEYS = 5


class Findings(TypedDict):
    """What is cached beside the arrays."""

    preprocessing: Description
    notes: dict[str, list[str]]
    """The advice about each split's file."""
    columns: Artefact
    unit: str
    """What the validation rows' numbers count: `line`, `row` or `item`."""


class Featurizer:
    """Decides how columns become model inputs. A plug-in's reader may pass a subclass."""

    inherits_encoding = True
    """Whether the columns are encoded as in the run of `init_from`, if there is one."""

    def cache_key(self) -> object:
        """What the inputs depend on besides the table, such as a tokenizer's digest."""
        return None

    def column_types(self, frame: Frame, roles: Roles, options: Options) -> dict[str, ColumnType]:
        """The type of each column that has no other role."""
        return column_types(
            frame, roles, options.max_categories, options.rules.reads_names_as_categories
        )

    def fit_encoder(self, name: str, kind: ColumnType, column: Column, options: Options) -> Encoder:
        """`column` has the training rows only."""
        return ENCODERS[kind].fit(name, column, options)

    def adapt(self, fitted: TablePreprocessing) -> TablePreprocessing:
        """The preprocessing to use, given the plain one that was just fitted."""
        return fitted

    def restore(self, description: Description) -> TablePreprocessing:
        """The preprocessing that `adapt` gave, from its cached description."""
        return TablePreprocessing.from_description(description)


def read_features(table: Table, featurizer: Featurizer) -> Splits:
    """The table as splits of `(features, targets[, weights])`, prepared once and then cached."""
    files = table.files
    key = {
        "content": table.digests(),
        "options": table.options.as_key(),
        "split": table.plan.as_key(),
    }
    made_by = {
        "version": VERSION,
        "tokenizer": featurizer.cache_key(),  # Existing cache entries have it under this name.
        "parts": names_of_parts(files.values()),
        "inherited": inherited.cache_key(),
    }
    arrays, values = cached("table", key | made_by, lambda: _prepare(table, featurizer))
    for split, notes in values["notes"].items():
        warn_of(files[split], notes)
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
        tables={"Columns": values["columns"]},
        val_origins=Origins(values["unit"], arrays["val/lines"]),
        vouched=table.vouched_splits(),
    )


class Line(NamedTuple):
    name: str
    type: str
    missing: int = 0
    features: int = 0
    detail: str = ""


def columns_table(
    frame: Frame,
    roles: Roles,
    kinds: dict[str, ColumnType],
    columns: dict[str, Column],
    preprocessing: TablePreprocessing,
) -> Artefact:
    encoders = {encoder.name: encoder for encoder in preprocessing.encoders}
    target, lines = preprocessing.target, []
    for name in frame.source.names:
        if encoder := encoders.get(name):
            column = columns[name]
            absent = column.blank() if isinstance(column, Strings) else np.isnan(column)
            unit = preprocessing.units.get(name)
            detail = f"in {unit}, " * bool(unit) + encoder.summary()
            lines.append(Line(name, encoder.type, int(absent.sum()), encoder.width, detail))
        elif name in target.names:
            lines.append(Line(name, "target", detail=target.summary(name)))
        elif name == roles.group:
            groups = len(frame.strings(name).values)
            lines.append(Line(name, "group", detail=counted(groups, "group")))
        elif kinds.get(name) == "empty":
            if not name.startswith("column "):  # A delimiter at the end of each line is no column.
                lines.append(Line(name, "empty", len(frame), detail="left out"))
        else:
            detail = "" if name == roles.weight else "left out"
            lines.append(Line(name, roles.of(name) or kinds[name], detail=detail))
    return _abridged(lines)


def _abridged(lines: list[Line]) -> Artefact:
    """At most about MAX_ROWS rows of 80 characters. The commonest types are summed up first."""
    allowed = Counter(line.type for line in lines)
    while allowed.total() > MAX_ROWS:
        allowed[allowed.most_common(1)[0][0]] -= 1
    shown: list[Line] = []
    rest: dict[str, list[Line]] = {}
    for line in lines:
        allowed[line.type] -= 1
        (shown if allowed[line.type] >= 0 else rest.setdefault(line.type, [])).append(line)
    for kind, more in rest.items():
        missing, features = sum(m.missing for m in more), sum(m.features for m in more)
        summed = Line(f"... {len(more):,} more", kind, missing, features, f"up to {more[-1].name}")
        shown.append(summed if len(more) > 1 else more[0])
    rows: list[list[Cell]] = [
        [shorten(line.name, 18), line.type, line.missing, line.features, shorten(line.detail, 24)]
        for line in shown
    ]
    headings = ["Column", "Type", "Missing", "Inputs", "Detail"]
    return {"kind": "table", "columns": headings, "rows": rows}


def _prepare(table: Table, featurizer: Featurizer) -> Prepared[Findings]:
    files, options, plan = table.files, table.options, table.plan
    source = open_source(files["train"], options.dialect, options.target)
    source.listed.update(options.types.items(), drop=options.drop)
    roles = Roles.find(source, options)
    if options.rules.refuses_data_as_header:
        source.refuse_doubtful_header()
    old = _inherited(source, roles) if featurizer.inherits_encoding else None
    kept = {encoder.name: encoder for encoder in old.encoders} if old else {}
    frame, target = _read(source, roles, options)
    targets = target.encode(frame, roles.targets)
    kinds = featurizer.column_types(frame, roles, options)
    inferred = [n for n in kinds if kinds[n] == "numeric" and n not in (*roles.types, roles.time)]
    codes = (
        unmask(frame, kinds, inferred, targets) if options.rules.detects_disguised_numbers else {}
    )
    kinds = {name: encoder.type for name, encoder in kept.items()} | {
        n: kinds[n] for n in kinds if n not in kept
    }
    spelled = {n: frame.strings(n).values for n in kinds if kinds[n] == "categorical"}
    na_words = _na_words(frame, kinds) if options.rules.accepts_respellings else {}
    columns = _feature_columns(frame, kinds)
    columns |= {n: e.values_of(frame, n) for n, e in kept.items() if e.type == "numeric"}
    texts = [name for name in columns if kinds[name] == "text"]
    parts = split_rows(frame, roles, plan, targets, set(files), columns, texts)
    train = parts["train"]
    target.fit_training_rows(frame.source, targets[train])
    if (
        old
        and (old.target.names, old.target.transform) == (target.names, target.transform)
        and old.target.mean
        and target.mean
    ):
        target.mean, target.std = old.target.mean, old.target.std
    encoders, profiles, means = [], {}, {}
    for name in columns:
        seen = columns[name][train]
        encoder = featurizer.fit_encoder(name, kinds[name], seen, options)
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
    preprocessing = replace(_preprocessing(frame, roles, ids, encoders, target), profiles=profiles)
    preprocessing = featurizer.adapt(preprocessing)
    preprocessing.check_cuts(source, list(columns.values()))
    preprocessing.check_size(len(frame))
    source.notes += leak_notes(
        source, {n: c for n, c in columns.items() if kinds[n] != "text"}, targets, train
    )
    overview = columns_table(frame, roles, kinds, columns, preprocessing)
    weights = read_weights(frame, roles.weight) if roles.weight else None
    groups = frame.strings(roles.group)[train].compact().values if roles.group else None
    frame.columns.clear()
    scaled = replace(preprocessing, encoders=_scale_in_place(encoders, columns))
    pa.default_memory_pool().release_unused()

    splits, notes = {}, {"train": source.notes}
    for split, rows in parts.items():
        features = scaled.encode(list(columns.values()), rows)
        if split == "train":
            scaled.put_means(features, means)
        splits[split] = [features, targets[rows].astype(target.dtype)]
        if weights is not None:
            splits[split].append(weights[rows])
    del columns
    origins = {n: Origins(source.unit, frame.lines[parts.get(n, [])]) for n in ("val", "test")}
    for split in list(files)[1:]:
        splits[split], origins[split], notes[split] = preprocessing.read_labelled(files[split])
        if roles.group and split not in table.vouched_splits():
            check_shared_groups(files[split], preprocessing.dialect, roles.group, groups)
    for split, fields in splits.items():
        if weights is not None and not fields[2].any():
            raise DataError(
                f"Every weight in {show(roles.weight or '')} is 0 in the {split} split."
            )
    pa.default_memory_pool().release_unused()
    arrays = {
        f"{split}/{field}": array
        for split, fields in splits.items()
        for field, array in zip(FIELDS, fields, strict=False)
    }
    unit = origins["val"].column
    described = preprocessing.describe()
    findings = Findings(preprocessing=described, notes=notes, columns=overview, unit=unit)
    return arrays | {f"{n}/lines": np.asarray(o.values) for n, o in origins.items()}, findings


def _inherited(source: Source, roles: Roles) -> TablePreprocessing | None:
    """The encoding of `init_from`, unless that is of another table. Its types go into `roles`."""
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


def _read(source: Source, roles: Roles, options: Options) -> tuple[Frame, Target]:
    """The rows that have a target."""
    task, names = Targets(options.task), roles.targets
    verbatim = {name for name, kind in roles.types.items() if kind != "numeric"}
    is_numeric = task in FORMS and FORMS[task].is_numeric
    verbatim.update(filter(None, [roles.group]), [] if is_numeric else names)
    ignore = {name for name in source.names if roles.of(name) == "dropped" and name != roles.time}
    # People drop an id to be safe, but its rows give each other away all the same.
    ignore -= {*filter(may_show_leak, ignore), *roles.dropped[:MAX_KEYS]} - source.lists
    frame = read_frame(source, verbatim, ignore)
    declared = roles.types.get(names[0])
    if task == Targets.UNCHANGED:
        task = form_of_values(frame, names, declared)
    target = FORMS[task](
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
        source.decide(dropped_note(source, frame.lines[~keep].tolist(), "a missing target"))
        frame = frame.where(keep)
    own_type = "numeric" if target.is_numeric else "categorical"
    target.fit_column(frame, [n for n in names if roles.types.get(n) == own_type], options)
    return frame, target


def _na_words(frame: Frame, kinds: dict[str, ColumnType]) -> dict[str, dict[str, int] | None]:
    if not (frame.source.delimiter or isinstance(frame.source, Sheet)):
        return {}  # Parquet and JSON have a null of their own, so pandas leaves their words alone.
    worded = (name for name, kind in kinds.items() if kind in ("categorical", "text"))
    return {name: count_na_words(frame.strings(name)) for name in worded}


def _feature_columns(frame: Frame, kinds: dict[str, ColumnType]) -> dict[str, Column]:
    """The values of the columns that make features."""
    names = [name for name, kind in kinds.items() if kind in ENCODERS]
    columns: dict[str, Column] = {}
    merged: list[str] = []
    for name in names:
        with suppress(AmbiguousDates):  # Tried again below: other columns may show the order.
            columns[name] = ENCODERS[kinds[name]].read(frame, name)
            before, after = frame.columns[name], columns[name]
            if isinstance(before, Strings) and isinstance(after, Strings):
                merged += [name] * (len(after.values) < len(before.values))
            if kinds[name] != "date":
                frame.columns[name] = columns[name]
    columns = {n: columns[n] if n in columns else frame.dates(n) for n in names}
    ids = [name for name, kind in kinds.items() if kind == "id"]
    if not columns:
        found = f" {show_all(ids)} seems to be an id; data.numeric or data.text keeps it."
        problem = f"{frame.source.path} has no column to learn from, besides the target."
        raise DataError(problem + (found if ids else ""))
    source = frame.source
    if merged:
        source.decide(
            f"In {show_all(merged)}, values that differ only in letter case or form are one."
        )
    if ids:
        kept = "numeric" if isinstance(frame.columns[ids[0]], np.ndarray) else "categorical"
        source.decide(
            f"Left out as an id or a row number: {show_all(ids)} "
            f"({source.adding(kept, ids[0])} undoes it)."
        )
    return columns


def _scale_in_place(encoders: list[Encoder], columns: dict[str, Column]) -> list[Encoder]:
    """Standardise numeric columns to float32 early, to save memory. Returns encoders to match."""
    rest = list(encoders)
    for place, encoder in enumerate(encoders):
        column = columns[encoder.name]
        if type(encoder) is NumericEncoder and isinstance(column, np.ndarray):
            columns[encoder.name] = encoder.scaled(column).astype(np.float32)
            rest[place] = replace(encoder, mean=0.0, std=1.0, limits=None)
    return rest


def _preprocessing(
    frame: Frame, roles: Roles, ids: list[str], encoders: list[Encoder], target: Target
) -> TablePreprocessing:
    source, seen = frame.source, frame.conventions
    keys = dict.fromkeys([*ids, *filter(None, [roles.group, roles.time]), *roles.dropped])
    dialect = replace(
        source.dialect.for_other_files(),
        date_order=source.dialect.date_order or seen.date_order,
        decimal=source.dialect.decimal or seen.decimal,
    )
    joinable = [key for key in keys if key not in roles.targets][:MAX_KEYS]
    return TablePreprocessing(encoders, target, joinable, source.names, seen.units, dialect)
