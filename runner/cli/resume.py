"""runner resume"""

from typing import Annotated

import typer

from runner.cli.common import ConfigDir, Debug, Json, Overrides, reporting
from runner.cli.sweep import resume_sweep


def resume(
    run: Annotated[
        str, typer.Argument(metavar="RUN_OR_SWEEP", help="A folder, name, id or `last`.")
    ],
    overrides: Overrides = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Continue a run or a sweep where it stopped."""
    with reporting(as_json, debug) as report:
        from runner.cli.words import take_run
        from runner.config import Composer
        from runner.experiment import lifecycle
        from runner.results.find import find_folder

        run, words = take_run([run, *(overrides or [])], required=True)
        if ((folder := find_folder(run)) / "sweep.json").is_file():
            resume_sweep(folder, words, report)
        composer = Composer(config_dir) if words else None
        report.finish(lifecycle.resume(run, words, report.output, composer))
