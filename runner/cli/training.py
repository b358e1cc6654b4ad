"""runner train, sweep, resume and rerun"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from runner.cli.command import (
    ConfigDir,
    ConfigName,
    Debug,
    Imports,
    Json,
    NewCode,
    Overrides,
    Reporter,
    Run,
    StoredCode,
    Trust,
    reporting,
    take_run,
    trusting,
    with_imports,
)

if TYPE_CHECKING:
    from runner.sweep.state import SweepResult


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
    imports: Imports = None,
    trust: Trust = False,
) -> None:
    overrides = with_imports(overrides, imports)
    if cfg is not None:
        from runner.cli import previews

        previews.config(overrides, False, resolve, cfg, config_dir, config_name, as_json, debug)
        return
    # With `launcher=slurm`, a single run goes to the cluster too, as a sweep of one trial.
    launchers = {word for word in overrides if word.startswith("launcher=")}
    if multirun or launchers - {"launcher=local"}:
        sweep(overrides, dry_run, True, config_dir, config_name, as_json, debug, None, trust)
        return
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.experiment import lifecycle

        config = lifecycle.compose_command(overrides, config_dir, config_name)
        report.finish((lifecycle.dry_run if dry_run else lifecycle.train)(config, report.output))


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
    imports: Imports = None,
    trust: Trust = False,
) -> None:
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.display.sweeps import show_trials
        from runner.sweep import lifecycle as sweeps
        from runner.sweep.plan import read_request

        request = read_request(with_imports(overrides, imports), config_dir, config_name)
        if dry_run:
            listed = sweeps.preview(request)
            show_trials(report.output, listed.record)
            report.document(listed)
        else:
            _finish_sweep(sweeps.start(request, report.output, debug), report)


def resume(
    run: Annotated[
        str, typer.Argument(metavar="RUN_OR_SWEEP", help="A folder, name, id or `last`.")
    ],
    overrides: Overrides = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    trust: Trust = False,
    stored_code: StoredCode = False,
    new_code: NewCode = False,
) -> None:
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.config import Composer
        from runner.experiment import lifecycle
        from runner.results.find import find_folder
        from runner.store.places import is_sweep

        run, words = take_run([run, *with_imports(overrides, imports)], required=True)
        lifecycle.refuse_both_codes(stored_code, new_code)
        if is_sweep(folder := find_folder(run)):
            from runner.sweep import lifecycle as sweeps

            if new_code:
                words.append("sweep.accept=code")
            _finish_sweep(sweeps.resume(folder, words, report.output, debug), report)
        composer = Composer(config_dir) if words else None
        report.finish(
            lifecycle.resume(run, words, report.output, composer, None, stored_code, new_code)
        )


def rerun(
    run: Run,
    overrides: Overrides = None,
    config_dir: ConfigDir = None,
    as_json: Json = False,
    debug: Debug = False,
    imports: Imports = None,
    trust: Trust = False,
) -> None:
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.experiment.rerun import rerun

        run, words = take_run([run, *with_imports(overrides, imports)], required=True)
        report.finish(rerun(run, words, report.output, config_dir))


def _finish_sweep(result: "SweepResult", report: Reporter) -> NoReturn:
    from runner.display.sweeps import show_leaderboard

    show_leaderboard(report.output, result.record)
    if report.as_json:
        from runner.cli.comparing import show_settings
        from runner.results.entries import SweepEntry

        statistics = show_settings(report, SweepEntry(Path(result.dir)), [], None, "--json")
        report.document({**result, "statistics": statistics})
    raise typer.Exit(result.exit_code)
