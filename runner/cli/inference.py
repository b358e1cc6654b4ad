"""runner eval, explain, predict and export. torch is imported only once it is needed."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli import command
from runner.cli.command import ConfigDir, Debug, Imports, Json, NewCode, Overrides, Run, Trust
from runner.common.files.paths import matches
from runner.common.words import override
from runner.errors import ConfigError, UserError
from runner.inference.exporters import ExportOptions, choose_exporter, formats

if TYPE_CHECKING:
    from runner.store.records import Result

    Format = StrEnum
else:
    Format = StrEnum("Format", {name: name for name in formats()})
SplitName = StrEnum("SplitName", ["val", "test"])
WeightsName = StrEnum("WeightsName", ["best", "last"])

Split = Annotated[SplitName | None, typer.Option(help="Default: val, or else test.")]
Weights = Annotated[
    WeightsName | None, typer.Option("--weights", help="Default: the best, or else the last.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The probability from which a class or label is positive."),
]
IgnoredStoredCode = Annotated[bool, typer.Option("--stored-code", hidden=True)]
"""The stored code is the default, so this flag changes nothing."""


def evaluate(
    run: Run,
    overrides: Overrides = None,
    split: Split = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: IgnoredStoredCode = False,
    trust: Trust = False,
    threshold: Threshold = None,
    all_trials: Annotated[
        bool,
        typer.Option("--all", help="Score each finished trial of a sweep, not just its best."),
    ] = False,
    save: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store the values, as NAME/loss and so on.")
    ] = None,
) -> None:
    """Score a run's weights, on its own data or on data.path=FILE."""
    with command.reporting(as_json, debug) as report:
        from runner.inference.reopen import Shared, using_run
        from runner.results.find import locate_all
        from runner.store.scores import check_name

        run, words = command.take_run([run, *(overrides or [])], required=True)
        runs, flags = [run], (weights, new_code, trust, config_dir, imports, Shared())
        while (taken := command.take_run(words))[0]:
            runs, words = [*runs, taken[0]], taken[1]
        if file := next((name for name in runs[1:] if Path(name).is_file()), None):
            raise UserError(f"To score that file, give {override('data.path', file)}.")
        is_several = all_trials or len(runs) > 1 or len(locate_all(runs, "records")) > 1
        if save is not None:
            check_name(save)

        def score(name: str | Path) -> "Result":
            with using_run("eval", name, words, report.output, *flags) as opened:
                from runner.inference.evaluate import evaluate

                which = split and split.value
                return evaluate(opened, report.output, which, threshold, save, brief=is_several)

        if is_several:
            from runner.inference.evaluate_all import evaluate_each

            report.finish(evaluate_each(runs, all_trials, score, report.output, debug))
        report.finish(score(run))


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
    split: Split = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: IgnoredStoredCode = False,
    trust: Trust = False,
) -> None:
    """Show each column's importance, calibration, thresholds and errors by segment."""
    with command.reporting(as_json, debug) as report:
        from runner.inference.reopen import using_run

        run, words = command.take_run([run, *(overrides or [])], required=True)
        flags = (weights, new_code, trust, config_dir, imports)
        with using_run("explain", run, words, report.output, *flags) as opened:
            from runner.inference.explain import explain

            name = split and split.value
            report.document(explain(opened, report.output, name, by or (), label, repeats))


def predict(
    run: Run,
    source: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="A table, images, arrays or text, as in training."),
    ],
    file: Annotated[
        str, typer.Option("--output", "-o", help="A .csv, .tsv, .jsonl or .parquet, or a folder.")
    ],
    overrides: Overrides = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    new_code: NewCode = False,
    stored_code: IgnoredStoredCode = False,
    trust: Trust = False,
    threshold: Threshold = None,
) -> None:
    """Write a run's predictions for new rows, images or arrays."""
    with command.reporting(as_json, debug) as report:
        from runner.inference.reopen import using_run

        run, words = command.take_run([run, source, *(overrides or [])], required=True)
        source = _take_input(words)
        flags = (weights, new_code, trust, config_dir, imports)
        with using_run("predict", run, words, report.output, *flags) as opened:
            from runner.inference.predict import predict

            report.document(predict(opened, report.output, source, file, threshold))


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
    stored_code: IgnoredStoredCode = False,
    trust: Trust = False,
    threshold: Threshold = None,
) -> None:
    """Write a run's model as a file that loads without runner."""
    with command.reporting(as_json, debug) as report:
        from runner.inference.reopen import using_run
        from runner.results.find import locate

        run, words = command.take_run([run, *(overrides or [])], required=True)
        locate(run, "records")  # Report a mistyped run at once: loading an exporter imports torch.
        options = ExportOptions(file, form and form.value, predictions, raw, adapter, threshold)
        exporter = choose_exporter(options)
        if threshold is not None and not exporter.takes_threshold:
            raise ConfigError("--threshold needs --raw: no other export gives labels.")
        flags = (weights, new_code, trust, config_dir, imports)
        with using_run("export", run, words, report.output, *flags) as opened:
            report.document(exporter.checked_export(opened, report.output))


def _take_input(words: list[str]) -> str:
    """Remove the file to predict from among the overrides, and return it."""
    paths = [word for word in words if _is_path(word)]
    if len(paths) != 1:
        given = f"{len(paths)} are given" if paths else "none is given"
        hint = " For a table's parts, quote the pattern: 'parts/*.csv'." if paths else ""
        raise UserError(f"Name one file or folder to predict, after the run; {given}.{hint}")
    words.remove(paths[0])
    return paths[0]


def _is_path(word: str) -> bool:
    if "=" in word:
        return len(word) < 255 and any(matches(Path(word)))
    return word.startswith("~/") or not word.startswith(("~", "-"))
