"""runner eval, explain, predict and export. Each opens the run before it imports torch."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from runner.cli.command import (
    ConfigDir,
    Debug,
    Imports,
    Json,
    NewCode,
    Overrides,
    Run,
    Trust,
    reporting,
    take_run,
    trusting,
)
from runner.common.files.patterns import matches


class Format(StrEnum):
    pt2 = "pt2"
    onnx = "onnx"
    hf = "hf"


class Split(StrEnum):
    val = "val"
    test = "test"


class WeightsName(StrEnum):
    best = "best"
    last = "last"


Weights = Annotated[
    WeightsName | None, typer.Option("--weights", help="Default: the best, or else the last.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The probability from which a class or label is positive."),
]
AsByDefault = Annotated[bool, typer.Option("--stored-code", hidden=True)]


def evaluate(
    run: Run,
    overrides: Overrides = None,
    split: Annotated[Split | None, typer.Option(help="Default: val, or else test.")] = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: AsByDefault = False,
    trust: Trust = False,
    threshold: Threshold = None,
) -> None:
    """Score a run's weights, on its own data or on data.path=FILE."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.inference.reopen import Request, using_runs

        run, words = take_run([run, *(overrides or [])], required=True)
        which = weights and weights.value
        request = Request("eval", run, words, which, new_code, config_dir, imports)
        with using_runs(request, report.output) as (opened,):
            from runner.inference.evaluate import evaluate

            report.finish(evaluate(opened, report.output, split and split.value, which, threshold))


def explain(
    run: Run,
    overrides: Overrides = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Errors by its values. It may be repeated."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="One class, label or target of several.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, help="Shuffles of each column. Default: 1 to 20.")
    ] = None,
    split: Annotated[Split | None, typer.Option(help="Default: val, or else test.")] = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: AsByDefault = False,
    trust: Trust = False,
) -> None:
    """Show each column's importance, calibration, thresholds and errors by segment."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.inference.reopen import Request, using_runs

        run, words = take_run([run, *(overrides or [])], required=True)
        which = weights and weights.value
        request = Request("explain", run, words, which, new_code, config_dir, imports)
        with using_runs(request, report.output) as (opened,):
            from runner.inference.explain.command import Question, explain

            asked = Question(split and split.value, which, by or (), label, repeats)
            report.document(explain(opened, report.output, asked))


def predict(
    run: Run,
    source: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="A table, images, arrays or text, as in training."),
    ],
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help=".csv, .tsv, .jsonl or .parquet")
    ],
    overrides: Overrides = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: AsByDefault = False,
    trust: Trust = False,
    threshold: Threshold = None,
) -> None:
    """Write a run's predictions for new rows, images or arrays."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.errors import UserError
        from runner.inference.reopen import Request, using_runs

        run, words = take_run([run, source, *(overrides or [])], required=True)
        paths = [word for word in words if _is_path(word)]
        if len(paths) != 1:
            given = f"{len(paths)} are given" if paths else "none is given"
            hint = " For a table's parts, quote the pattern: 'parts/*.csv'." * bool(paths)
            raise UserError(f"Name one file or folder to predict, after the run; {given}.{hint}")
        words.remove(paths[0])
        which = weights and weights.value
        request = Request("predict", run, words, which, new_code, config_dir, imports, True)
        with using_runs(request, report.output) as (opened, *folds):
            from runner.inference.predict import predict

            report.document(predict(opened, report.output, paths[0], file, which, threshold, folds))


def _is_path(word: str) -> bool:
    if "=" in word:
        return len(word) < 255 and any(matches(Path(word)))
    return word.startswith("~/") or not word.startswith(("~", "-"))


def export(
    run: Run,
    overrides: Overrides = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="Default: as FILE ends, or else pt2.")
    ] = None,
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: model.FORMAT")
    ] = None,
    predictions: Annotated[
        bool,
        typer.Option("--predictions", help="Give probabilities or the target's units, not logits."),
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="One ONNX file from a table's own columns to predictions.")
    ] = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="The LoRA adapter, not merged. Implies --format hf.")
    ] = False,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: AsByDefault = False,
    trust: Trust = False,
    threshold: Threshold = None,
) -> None:
    """Write a run's model as a file that loads without runner."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.errors import ConfigError
        from runner.inference.reopen import Request, using_runs

        run, words = take_run([run, *(overrides or [])], required=True)
        which = weights and weights.value
        named = form and form.value
        if threshold is not None and not raw:
            raise ConfigError("--threshold needs --raw: no other export gives labels.")
        request = Request("export", run, words, which, new_code, config_dir, imports, raw)
        with using_runs(request, report.output) as runs:
            if raw:
                from runner.domains.tables.raw_export.command import export_raw

                made = export_raw(runs, report.output, file, named, which, adapter, threshold)
            else:
                from runner.inference.export import export

                made = export(runs[0], report.output, file, named, which, predictions, adapter)
            report.document(made)
