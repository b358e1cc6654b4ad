"""The `_target_` of `data=table`."""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from runner.common.arguments import flag, one_of, whole_number
from runner.common.types import Data
from runner.data import inherited
from runner.data.cache import cached
from runner.data.frames.dialect import Dialect, as_name, as_names
from runner.data.frames.sources import existing_table
from runner.data.frames.sources.files import digest_table, names_of_parts, table_files
from runner.data.splits import SPLITS, Origins, SplitOptions, SplitPlan, Splits
from runner.data.targets import TRANSFORMS, Targets
from runner.domains.language.from_tables.examples import wording_of
from runner.domains.language.from_tables.prompts import load_prompts
from runner.domains.language.from_tables.tokens import TokenPreprocessing, Tokens
from runner.domains.tables.reader.options import POLICIES, ColumnType, Names, Options
from runner.domains.tables.reader.prepare import FIELDS, prepare
from runner.domains.tables.reader.preprocessing import TablePreprocessing, warn_of_files
from runner.domains.tables.reader.splitting import vouched_splits
from runner.domains.tables.reader.targets import FORMS
from runner.errors import ConfigError
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.targets import GENERATED

VERSION = 12
"""Raised whenever the same file and settings would be prepared differently."""


@keeps_processor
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
    clip: bool = True,
    positive: Names = None,
    rare_positive: bool | None = None,
    target_transform: str | None = None,
    revision: int = 3,
    prompt: Names = None,
    messages: Names = None,
    template: str | None = None,
    chat: bool | None = None,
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
        pretrained, max_length: A Hugging Face tokenizer, and how many tokens a row keeps.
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
        prompt, messages, template, chat: For a model that writes: see docs/language-models.md.
    """
    types: dict[ColumnType, Names] = {
        "numeric": numeric,
        "categorical": categorical,
        "date": date,
        "text": text,
    }
    if pretrained and features:  # Whatever a text model is given, it reads as text.
        types["text"] = [*as_names("text", text), *as_names("features", features)]
    if max_length is not None and not pretrained:
        raise ConfigError("data.max_length counts tokens, so it applies only with model=hf.")
    if text_features is not None:
        whole_number("data.text_features", text_features)
    transform = None
    if target_transform is not None:
        transform = one_of("data.target_transform", target_transform, TRANSFORMS)
    options = Options(
        task=one_of("data.task", task, (*FORMS, *GENERATED, Targets.UNCHANGED)),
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
    options.rare_positive = bool(rare_positive) and options.corrects
    wording = wording_of(options, prompt, messages, text, template, chat)
    if not (options.target or wording) or path is None:
        raise ConfigError("data=table needs data.path=FILE and data.target=COLUMN.")
    given = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: existing_table(file) for name, file in given if file is not None}
    if wording:
        return load_prompts(files, options, SplitPlan.of(split), wording, pretrained, max_length)
    tokens = Tokens.of(pretrained, max_length) if pretrained else None
    return _load(files, options, SplitPlan.of(split), tokens)


def _load(
    files: dict[str, Path], options: Options, plan: SplitPlan, tokens: Tokens | None
) -> Splits:
    content = {name: digest_table(file) for name, file in files.items()}
    key = {"content": content, "options": options.as_key(), "split": plan.as_key()}
    parts = names_of_parts(files.values())
    made_by = {
        "version": VERSION,
        "tokenizer": tokens and [tokens.digest, tokens.may_cut],
        "parts": parts,
        "inherited": inherited.cache_key(),
    }
    arrays, values = cached("table", key | made_by, lambda: prepare(files, options, plan, tokens))
    warn_of_files(files, values["notes"])
    if tokens:
        tokens.may_cut = bool(values["preprocessing"]["may_cut"])
    encoding = TokenPreprocessing if tokens else TablePreprocessing
    preprocessing = encoding.from_description(values["preprocessing"] | {"tokens": tokens})
    data: dict[str, Data] = {}
    for name in SPLITS:
        if fields := [arrays[f"{name}/{f}"] for f in FIELDS if f"{name}/{f}" in arrays]:
            data[name] = preprocessing.dataset(fields)
            if (lines := arrays.get(f"{name}/lines")) is not None:
                dialect = preprocessing.dialect if name in files else options.dialect
                data[name].cells = preprocessing.cells(
                    files.get(name, files["train"]), lines, dialect
                )
    return Splits(
        **data,
        outputs=preprocessing.target.outputs,
        classes=preprocessing.target.classes,
        target_mean=preprocessing.target.mean,
        target_std=preprocessing.target.std,
        target_transform=preprocessing.target.transform,
        preprocessing=preprocessing.with_source_files(chain(*map(table_files, files.values()))),
        fingerprint=hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest(),
        tables={"Columns": values["columns"]},
        val_origins=Origins(values["unit"], arrays["val/lines"]),
        vouched=vouched_splits(files),
    )
