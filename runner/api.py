"""The commands as Python functions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config import Composer, compose
from runner.config.mappings import Overrides, as_words
from runner.config.search_path import ConfigDirs
from runner.display.output import Output
from runner.errors import ConfigError
from runner.experiment import lifecycle
from runner.inference.reopen import reopen, using_folds, using_run
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.inference.loaded import LoadedRun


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
    stored_code: bool = False,
) -> Result:
    """As `runner resume`, for one run."""
    words, composer = as_words(overrides), Composer(config_dir)
    return _run(lambda out: lifecycle.resume(run, words, out, composer, None, stored_code), quiet)


def rerun(
    run: str | Path,
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
) -> Result:
    """As `runner rerun`. While it trains, the working folder is that of the old run."""
    from runner.experiment.rerun import rerun

    return _run(lambda out: rerun(run, as_words(overrides), out, config_dir), quiet)


def load(
    run: str | Path,
    overrides: Overrides = (),
    *,
    weights: str | None = None,
    stored_code: bool = True,
    quiet: bool = False,
    threshold: float | None = None,
) -> "LoadedRun":
    """A run's model, config and predictions. It takes the overrides of `runner predict`.

    Args:
        weights: best or last. By default the best, or the last if the run has no best.
        stored_code: Whether to build the model with the run's copy of your code.
        threshold: As `runner predict --threshold`.
    """
    from runner.inference.loaded import LoadedRun

    return LoadedRun(run, as_words(overrides), weights, stored_code, Output(quiet=quiet), threshold)


def evaluate(
    run: str | Path,
    overrides: Overrides = (),
    *,
    split: str | None = None,
    weights: str | None = None,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
    stored_code: bool = False,
    threshold: float | None = None,
) -> Result:
    """As `runner eval`."""
    from runner.inference.evaluate import evaluate

    out = Output(quiet=quiet)
    with using_run(run, out, weights, stored_code) as saved:
        opened = reopen(saved, as_words(overrides), "eval", config_dir)
        return evaluate(opened, out, split, weights, threshold)


def explain(
    run: str | Path,
    overrides: Overrides = (),
    *,
    by: str | Sequence[str] = (),
    label: str | int | None = None,
    repeats: int | None = None,
    split: str | None = None,
    weights: str | None = None,
    quiet: bool = False,
    stored_code: bool = False,
) -> dict[str, object]:
    """As `runner explain`. Gives what `--json` prints."""
    from runner.inference.explain.command import Question, explain

    out, columns = Output(quiet=quiet), [by] if isinstance(by, str) else by
    asked = Question(split, weights, columns, None if label is None else str(label), repeats)
    with using_run(run, out, weights, stored_code) as saved:
        return explain(reopen(saved, as_words(overrides), "explain"), out, asked)


def predict(
    run: str | Path,
    source: str | Path,
    output: str | Path,
    overrides: Overrides = (),
    *,
    weights: str | None = None,
    quiet: bool = False,
    stored_code: bool = False,
    threshold: float | None = None,
) -> dict[str, object]:
    """As `runner predict`. Gives what `--json` prints."""
    from runner.inference.predict import predict

    out = Output(quiet=quiet)
    with using_folds(run, out, weights, stored_code) as saved:
        opened, *folds = (reopen(each, as_words(overrides), "predict") for each in saved)
        return predict(opened, out, source, output, weights, threshold, folds)


def export(
    run: str | Path,
    output: str | Path,
    overrides: Overrides = (),
    *,
    format: str | None = None,
    predictions: bool = False,
    raw: bool = False,
    adapter: bool = False,
    weights: str | None = None,
    quiet: bool = False,
    stored_code: bool = False,
    threshold: float | None = None,
) -> dict[str, object]:
    """As `runner export`. Gives what `--json` prints."""
    from runner.inference.export import export
    from runner.inference.raw.command import export_raw

    out = Output(quiet=quiet)
    if raw:
        with using_folds(run, out, weights, stored_code) as folds:
            runs = [reopen(each, as_words(overrides), "export") for each in folds]
            return export_raw(runs, out, output, format, weights, adapter, threshold)
    if threshold is not None:
        raise ConfigError("threshold needs raw=True: no other export gives labels.")
    with using_run(run, out, weights, stored_code) as saved:
        opened = reopen(saved, as_words(overrides), "export")
        return export(opened, out, output, format, weights, predictions, adapter=adapter)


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
