"""The commands as Python functions."""

from collections.abc import Callable
from pathlib import Path

from runner.config import Composer, compose
from runner.config.mappings import Overrides, as_words
from runner.config.search_path import ConfigDirs
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.inference.reopen import reopen
from runner.store.records import Result


def train(
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Result:
    """As `runner train`. If the run fails or is interrupted, this raises, after saving.

    Args:
        overrides: Words as on the command line, or a dict or DictConfig of values. Its keys may be
            nested or dotted, and a group takes the name of an option, or a class.
        config_dir: A folder, or several, to search before ./conf.
    """
    return _run(
        lambda out: lifecycle.train(compose(overrides, config_dir, config_name), out), quiet
    )


def resume(
    run: str | Path,
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
) -> Result:
    """As `runner resume`, for one run."""
    return _run(
        lambda out: lifecycle.resume(run, as_words(overrides), out, Composer(config_dir)), quiet
    )


def evaluate(
    run: str | Path,
    overrides: Overrides = (),
    *,
    split: str | None = None,
    weights: str | None = None,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
) -> Result:
    """As `runner eval`."""
    from runner.inference.evaluate import evaluate

    return evaluate(
        reopen(run, as_words(overrides), "eval", config_dir), Output(quiet=quiet), split, weights
    )


def predict(
    run: str | Path,
    source: str | Path,
    output: str | Path,
    overrides: Overrides = (),
    *,
    weights: str | None = None,
    quiet: bool = False,
) -> dict[str, object]:
    """As `runner predict`. Gives what `--json` prints."""
    from runner.inference.predict import predict

    return predict(
        reopen(run, as_words(overrides), "predict"), Output(quiet=quiet), source, output, weights
    )


def export(
    run: str | Path,
    output: str | Path,
    overrides: Overrides = (),
    *,
    format: str | None = None,
    predictions: bool = False,
    weights: str | None = None,
    quiet: bool = False,
) -> dict[str, object]:
    """As `runner export`. Gives what `--json` prints."""
    from runner.inference.export import export

    opened = reopen(run, as_words(overrides), "export")
    return export(opened, Output(quiet=quiet), output, format, weights, predictions)


def _run(work: Callable[[Output], Result], quiet: bool) -> Result:
    output = Output(quiet=quiet)
    try:
        result = work(output)
        if result.exception is None:
            return result
        if result.error:
            output.error(result.exception)
        raise result.exception
    finally:
        output.close_log()
