"""runner rerun"""

from runner.cli.command import (
    ConfigDir,
    Debug,
    Imports,
    Json,
    Overrides,
    Run,
    Trust,
    reporting,
    take_run,
    trusting,
    with_imports,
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
    """Train again, as a new run, from a run's config and stored code."""
    with reporting(as_json, debug) as report, trusting(trust):
        from runner.experiment.rerun import rerun

        run, words = take_run([run, *with_imports(overrides, imports)], required=True)
        report.finish(rerun(run, words, report.output, config_dir))
