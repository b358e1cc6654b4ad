"""runner eval"""

from enum import StrEnum
from typing import Annotated

import typer

from runner.cli.common import ConfigDir, Debug, Json, Overrides, Run, reporting


class Split(StrEnum):
    val = "val"
    test = "test"


class Which(StrEnum):
    best = "best"
    last = "last"


Weights = Annotated[
    Which | None, typer.Option("--weights", help="Default: the best, or else the last.")
]


def evaluate(
    run: Run,
    overrides: Overrides = None,
    split: Annotated[Split | None, typer.Option(help="Default: val, or else test.")] = None,
    weights: Weights = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Score a run's weights, on its own data or on data.path=FILE."""
    with reporting(as_json, debug) as report:
        from runner.cli.words import take_run
        from runner.inference.reopen import reopen

        opened = reopen(*take_run([run, *(overrides or [])], required=True), "eval", config_dir)
        from runner.inference.evaluate import evaluate

        chosen = (split and split.value, weights and weights.value)
        report.finish(evaluate(opened, report.output, *chosen))
