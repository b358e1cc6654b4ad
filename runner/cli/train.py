"""runner train"""

from typing import Annotated

import typer

from runner.cli import config as config_command
from runner.cli import sweep as sweep_command
from runner.cli.common import ConfigDir, ConfigName, Debug, Json, Overrides, reporting


def train(
    overrides: Overrides = None,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="A sweep, as `runner sweep`.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config, data and one step; write no run.")
    ] = False,
    cfg: Annotated[
        str | None, typer.Option("--cfg", "-c", metavar="job", help="Only print the config.")
    ] = None,
    resolve: Annotated[bool, typer.Option("--resolve", hidden=True)] = False,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a model."""
    if cfg is not None:
        return config_command.config(
            overrides, False, resolve, cfg, config_dir, config_name, as_json, debug
        )
    if multirun or sweep_command.asks_for_cluster(overrides or []):
        return sweep_command.sweep(
            overrides, dry_run, True, config_dir, config_name, as_json, debug
        )
    with reporting(as_json, debug) as report:
        from runner.config import compose

        config = compose(overrides or [], config_dir, config_name)
        if dry_run:
            from runner.experiment import previews

            report.finish(previews.dry_run(config, report.output))
        from runner.experiment import lifecycle

        return report.finish(lifecycle.train(config, report.output))
