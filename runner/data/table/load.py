"""The `_target_` of `data=table`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.data.cache import cached, digest_files
from runner.data.splits import SPLITS, Origins, SplitPlan, Splits
from runner.data.table.options import Dialect, Names, Options, as_name, as_names, one_of, whole
from runner.data.table.prepare import FIELDS, prepare
from runner.data.table.preprocessing import TablePreprocessing, warn_of
from runner.data.table.sources import existing_file
from runner.data.table.tokens import TokenPreprocessing, Tokens
from runner.errors import ConfigError
from runner.integrations.hf.processors import keeps_processor

VERSION = 3
"""Raised whenever the same file and settings would be prepared differently."""


@keeps_processor
def load_table(
    path: str | Path,
    target: Names,
    *,
    split: Mapping[str, Any] | None = None,
    task: str = "classification",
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
    pretrained: str | None = None,
    max_length: int | None = None,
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
) -> Splits:
    """A table as splits of `(features, targets[, weights])`. docs/tables.md has each option."""
    types = {"numeric": numeric, "categorical": categorical, "date": date, "text": text}
    if pretrained and features:  # Whatever a text model is given, it reads as text.
        types["text"] = [*as_names("text", text), *as_names("features", features)]
    if max_length is not None and not pretrained:
        raise ConfigError("data.max_length counts tokens, so it applies only with model=hf.")
    options = Options(
        task=one_of("task", task, ("classification", "regression", "multilabel", "other")),
        target=as_names("target", target),
        weight=as_name("weight", weight),
        group=as_name("group", group),
        time=as_name("time", time),
        features=as_names("features", features) or None,
        drop=as_names("drop", drop),
        types={kind: as_names(kind, names) for kind, names in types.items()},
        max_categories=whole("max_categories", max_categories, 1),
        text_features=None if text_features is None else whole("text_features", text_features, 1),
        missing_target=one_of("missing_target", missing_target, ("error", "drop")),
        unseen_label=one_of("unseen_label", unseen_label, ("error", "drop")),
        dialect=Dialect.checked(
            sheet=sheet,
            header=header,
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            date_order=date_order,
            quoted=quoted,
            skip=skip,
            missing=missing,
        ),
    )
    if not options.target or path is None:
        raise ConfigError("data=table needs data.path=FILE and data.target=COLUMN.")
    if options.group and options.time:
        raise ConfigError("data.group and data.time each decide the split. Set only one of them.")
    given = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: existing_file(file) for name, file in given if file is not None}
    tokens = Tokens.of(pretrained, max_length) if pretrained else None
    return _load(files, options, SplitPlan(**(split or {})), tokens)


def _load(
    files: dict[str, Path], options: Options, plan: SplitPlan, tokens: Tokens | None
) -> Splits:
    content = {name: digest_files([file]) for name, file in files.items()}
    key = {"content": content, "options": asdict(options), "split": asdict(plan)}
    made_by = {"version": VERSION, "tokenizer": tokens and tokens.digest}
    arrays, values = cached("table", key | made_by, lambda: prepare(files, options, plan, tokens))
    for name, notes in values["notes"].items():
        if name != "train" and content[name] == content["train"]:
            notes = [
                *notes,
                f"data.{name}_path is the same as data.path, so its scores are a leak.",
            ]
        warn_of(files[name], notes)
    described, data = values["preprocessing"], {}
    if tokens is None:
        preprocessing = TablePreprocessing.from_description(described)
    else:
        preprocessing = TokenPreprocessing.from_description(
            described | {"tokenizer": tokens.source}
        )
        preprocessing.tokens = tokens  # Loaded already.
    for name in SPLITS:
        if fields := [arrays[f"{name}/{f}"] for f in FIELDS if f"{name}/{f}" in arrays]:
            data[name] = preprocessing.dataset(fields)
    return Splits(
        data["train"],
        data.get("val"),
        data.get("test"),
        outputs=preprocessing.target.outputs,
        classes=preprocessing.target.classes,
        target_mean=preprocessing.target.mean,
        target_std=preprocessing.target.std,
        preprocessing=preprocessing,
        fingerprint=hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest(),
        tables={"Columns": values["columns"]},
        val_origins=Origins(values["unit"], arrays["val/lines"]),
    )
