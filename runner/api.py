"""The commands as Python functions."""

from collections.abc import Callable, Sequence
from pathlib import Path

from runner.config import Composer, compose
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.inference.reopen import reopen
from runner.store.records import Result


def train(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Result:
    """As `runner train`. If the run fails or is interrupted, this raises, after saving."""
    return _run(
        lambda out: lifecycle.train(compose(overrides, config_dir, config_name), out), quiet
    )


def resume(
    run: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> Result:
    """As `runner resume`, for one run."""
    return _run(lambda out: lifecycle.resume(run, overrides, out, Composer(config_dir)), quiet)


def evaluate(
    run: str | Path,
    overrides: Sequence[str] = (),
    *,
    split: str | None = None,
    weights: str | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> Result:
    """As `runner eval`."""
    from runner.inference.evaluate import evaluate

    return evaluate(reopen(run, overrides, "eval", config_dir), Output(quiet=quiet), split, weights)


def predict(
    run: str | Path,
    source: str | Path,
    output: str | Path,
    overrides: Sequence[str] = (),
    *,
    weights: str | None = None,
    quiet: bool = False,
) -> dict[str, object]:
    """As `runner predict`. Gives what `--json` prints."""
    from runner.inference.predict import predict

    return predict(reopen(run, overrides, "predict"), Output(quiet=quiet), source, output, weights)


def export(
    run: str | Path,
    output: str | Path,
    overrides: Sequence[str] = (),
    *,
    format: str | None = None,
    predictions: bool = False,
    weights: str | None = None,
    quiet: bool = False,
) -> dict[str, object]:
    """As `runner export`. Gives what `--json` prints."""
    from runner.inference.export import export

    opened = reopen(run, overrides, "export")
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
