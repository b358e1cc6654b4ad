"""runner sweep"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.common import ConfigDir, ConfigName, Debug, Json, Overrides, Report, reporting

if TYPE_CHECKING:
    from runner.sweep.ledger import SweepResult


def sweep(
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the trials; run none.")
    ] = False,
    multirun: Annotated[bool, typer.Option("--multirun", "-m", hidden=True)] = False,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train many models: key=a,b tries both. A YAML file may give the search space."""
    with reporting(as_json, debug) as report:
        from runner.display.sweep_progress import show_trials
        from runner.sweep import sweeps
        from runner.sweep.plan import Request

        request = Request.of(overrides or [], config_dir, config_name)
        if dry_run:
            listed = sweeps.preview(request)
            show_trials(report.output, listed)
            return report.document(listed)
        return _finish(sweeps.start(request, report.output, debug), report)


def resume_sweep(folder: Path, words: list[str], report: Report) -> None:
    from runner.sweep import sweeps

    _finish(sweeps.resume(folder, words, report.output, report.debug), report)


def asks_for_cluster(words: list[str]) -> bool:
    """With `launcher=slurm` typed, one run goes there too, as a sweep of one trial."""
    return any(word.startswith("launcher=") and word != "launcher=local" for word in words)


def _finish(result: SweepResult, report: Report) -> None:
    from runner.display.sweep_progress import show_leaderboard

    show_leaderboard(report.output, result)
    report.document(result)
    raise typer.Exit(result.exit_code)
