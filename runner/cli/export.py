"""runner export"""

from enum import StrEnum
from typing import Annotated

import typer

from runner.cli.common import ConfigDir, Debug, Json, Overrides, Run, reporting
from runner.cli.evaluate import Weights


class Format(StrEnum):
    pt2 = "pt2"
    onnx = "onnx"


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
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a run's model as a file that loads without runner."""
    with reporting(as_json, debug) as report:
        from runner.cli.words import take_run
        from runner.inference.reopen import reopen

        opened = reopen(*take_run([run, *(overrides or [])], required=True), "export", config_dir)
        from runner.inference.export import export

        chosen = (form and form.value, weights and weights.value)
        report.document(export(opened, report.output, file, *chosen, predictions))
