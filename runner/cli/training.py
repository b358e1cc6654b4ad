"""The commands `train`, `sweep`, `resume` and `rerun`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from runner.cli import command
from runner.common.debugger import POST_MORTEM
from runner.common.processes.imports import importing
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.sweep.state import SweepResult


def train(
    overrides: command.Overrides = None,
    multirun: Annotated[
        bool, Option("--multirun", "-m", help="A sweep, as `runner sweep`.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the config, data and one step; write no run.")
    ] = False,
    cfg: Annotated[
        str | None, Option("--cfg", "-c", metavar="job", help="Only print the config.")
    ] = None,
    resolve: Annotated[bool, Option("--resolve", hidden=True)] = False,
    config_dir: command.ConfigDir = None,
    config_name: command.ConfigName = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
    trust: command.Trust = False,
) -> None:
    overrides = command.with_imports(overrides, imports)
    if cfg is not None:
        from runner.cli import previews

        previews.config(overrides, False, resolve, cfg, config_dir, config_name, as_json, debug)
        return
    # With `launcher=slurm`, a single run goes to the cluster too, as a sweep of one trial.
    launchers = {word for word in overrides if word.startswith("launcher=")}
    if multirun or launchers - {"launcher=local"}:
        sweep(overrides, dry_run, True, config_dir, config_name, as_json, debug, None, trust)
        return
    with command.reporting(as_json, debug) as report, command.trusting(trust):
        with importing():
            from runner.experiment import lifecycle

        config = lifecycle.compose_command(overrides, config_dir, config_name)
        report.finish((lifecycle.dry_run if dry_run else lifecycle.train)(config, report.output))


def sweep(
    overrides: command.Overrides = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and list the trials; run none.")
    ] = False,
    multirun: Annotated[bool, Option("--multirun", "-m", hidden=True)] = False,
    config_dir: command.ConfigDir = None,
    config_name: command.ConfigName = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
    trust: command.Trust = False,
) -> None:
    with command.reporting(as_json, debug) as report, command.trusting(trust):
        from runner.display.sweeps import show_trials
        from runner.sweep import lifecycle as sweeps
        from runner.sweep.plan import read_request

        _refuse_pdb()
        request = read_request(command.with_imports(overrides, imports), config_dir, config_name)
        if dry_run:
            listed = sweeps.preview(request)
            show_trials(report.output, listed.record)
            report.document(listed)
        else:
            _finish_sweep(sweeps.start(request, report.output, debug), report)


def resume(
    run: Annotated[str, Argument(metavar="RUN_OR_SWEEP", help="A folder, name, id or `last`.")],
    overrides: command.Overrides = None,
    config_dir: command.ConfigDir = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
    trust: command.Trust = False,
    stored_code: command.StoredCode = False,
    new_code: command.NewCode = False,
) -> None:
    with command.reporting(as_json, debug) as report, command.trusting(trust):
        from runner.config import Composer
        from runner.experiment import lifecycle
        from runner.results.find import find_folder
        from runner.store.places import is_sweep

        words = [run, *command.with_imports(overrides, imports)]
        run, words = command.take_run(words, required=True)
        lifecycle.refuse_both_codes(stored_code, new_code)
        if is_sweep(folder := find_folder(run, "records")):
            from runner.sweep import lifecycle as sweeps

            _refuse_pdb()
            if new_code:
                words.append("sweep.accept=code")
            _finish_sweep(sweeps.resume(folder, words, report.output, debug), report)
        composer = Composer(config_dir) if words else None
        result = lifecycle.resume(run, words, report.output, composer, None, stored_code, new_code)
        report.finish(result)


def rerun(
    run: command.Run,
    overrides: command.Overrides = None,
    config_dir: command.ConfigDir = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    imports: command.Imports = None,
    trust: command.Trust = False,
) -> None:
    with command.reporting(as_json, debug) as report, command.trusting(trust):
        from runner.experiment.rerun import rerun

        words = [run, *command.with_imports(overrides, imports)]
        run, words = command.take_run(words, required=True)
        report.finish(rerun(run, words, report.output, config_dir))


def _refuse_pdb() -> None:
    if POST_MORTEM.get():
        POST_MORTEM.set(False)
        raise UserError("--pdb can't reach a sweep's trials. Run one with: runner train --pdb")


def _finish_sweep(result: "SweepResult", report: command.Reporter) -> NoReturn:
    from runner.display.sweeps import show_leaderboard

    show_leaderboard(report.output, result.record)
    if report.as_json:
        from runner.cli.comparing import show_settings
        from runner.results.entries import SweepEntry

        statistics = show_settings(report, SweepEntry(Path(result.dir)), [], None, "--json")
        report.document({**result, "statistics": statistics})
    raise typer.Exit(result.exit_code)
