"""runner predict"""

from pathlib import Path
from typing import Annotated

import typer

from runner.cli.common import ConfigDir, Debug, Json, Overrides, Run, reporting
from runner.cli.evaluate import Weights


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
) -> None:
    """Write a run's predictions for new rows, images or arrays."""
    with reporting(as_json, debug) as report:
        from runner.cli.words import take_run
        from runner.errors import UserError
        from runner.inference.reopen import reopen

        run, words = take_run([run, source, *(overrides or [])], required=True)
        paths = [word for word in words if _is_path(word)]
        if len(paths) != 1:
            given = f"{len(paths)} are given" if paths else "none is given"
            raise UserError(f"Name one file or folder to predict, after the run; {given}.")
        words.remove(paths[0])
        opened = reopen(run, words, "predict", config_dir)
        from runner.inference.predict import predict

        report.document(predict(opened, report.output, paths[0], file, weights and weights.value))


def _is_path(word: str) -> bool:
    if "=" in word:
        return len(word) < 255 and Path(word).exists()
    return word.startswith("~/") or not word.startswith(("~", "-"))
