"""The commands as Python functions."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files.addresses import with_addresses
from runner.config import Composer
from runner.config.overrides import Overrides, as_words
from runner.config.sources import ConfigDirs
from runner.display.output import Output
from runner.errors import ConfigError
from runner.experiment import lifecycle
from runner.experiment.provenance.notebook import cells_as_module
from runner.experiment.provenance.trust import granted
from runner.inference.reopen import using_run
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.inference.predict import LoadedRun


def train(
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    config_name: str | None = None,
    quiet: bool = False,
    trust: bool = False,
) -> Result:
    """As `runner train`. If the run fails or is interrupted, this raises, after saving.

    Args:
        overrides: Words as on the command line, or a dict or DictConfig of values. Its keys may be
            nested or dotted, and a group takes the name of an option, or a class.
        config_dir: A folder, or several, to search before ./conf.
        trust: As `--trust`, here and in the other functions: a run from elsewhere may run its code.
    """
    compose = partial(lifecycle.compose_command, config_dir=config_dir, config_name=config_name)
    return _run(lambda words, out: lifecycle.train(compose(words), out), overrides, quiet, trust)


def resume(
    run: str | Path,
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
    stored_code: bool = False,
    new_code: bool = False,
    trust: bool = False,
) -> Result:
    """As `runner resume`, for one run."""
    composer = Composer(config_dir)
    work = partial(lifecycle.resume, composer=composer, stored_code=stored_code, new_code=new_code)
    return _run(partial(work, run), overrides, quiet, trust)


def rerun(
    run: str | Path,
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
    trust: bool = False,
) -> Result:
    """As `runner rerun`. While it trains, the working folder is that of the old run."""
    from runner.experiment.rerun import rerun

    return _run(lambda words, out: rerun(run, words, out, config_dir), overrides, quiet, trust)


def load(
    run: str | Path,
    overrides: Overrides = (),
    *,
    weights: str | None = None,
    new_code: bool = False,
    stored_code: bool = True,
    trust: bool = False,
    quiet: bool = False,
    threshold: float | None = None,
) -> "LoadedRun":
    """Load a run's model and config for prediction. Overrides are those of `runner predict`.

    Args:
        weights: best or last. By default the best, or the last if the run has no best.
        new_code: Whether to use today's files in place of the run's copy of your code.
        stored_code: False means the same as `new_code=True`.
        threshold: As `runner predict --threshold`.
    """
    from runner.inference.predict import LoadedRun

    out, new_code = Output(quiet=quiet), new_code or not stored_code
    with granted(trust):
        return LoadedRun(run, as_words(overrides), out, weights, new_code, threshold)


def evaluate(
    run: str | Path,
    overrides: Overrides = (),
    *,
    split: str | None = None,
    weights: str | None = None,
    config_dir: ConfigDirs = None,
    quiet: bool = False,
    new_code: bool = False,
    stored_code: bool = True,
    trust: bool = False,
    threshold: float | None = None,
    save: str | None = None,
) -> Result:
    """As `runner eval`, for one run."""
    from runner.inference.evaluate import evaluate

    out, words, new_code = Output(quiet=quiet), as_words(overrides), new_code or not stored_code
    with using_run("eval", run, words, out, weights, new_code, trust, config_dir) as opened:
        return with_addresses(evaluate(opened, out, split, threshold, save))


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
    new_code: bool = False,
    stored_code: bool = True,
    trust: bool = False,
) -> dict[str, object]:
    """As `runner explain`. Returns what `--json` prints."""
    from runner.inference.explain import explain

    out, words, new_code = Output(quiet=quiet), as_words(overrides), new_code or not stored_code
    columns, name = [by] if isinstance(by, str) else by, None if label is None else str(label)
    with using_run("explain", run, words, out, weights, new_code, trust) as opened:
        return with_addresses(explain(opened, out, split, columns, name, repeats))


def predict(
    run: str | Path,
    source: str | Path,
    output: str | Path,
    overrides: Overrides = (),
    *,
    weights: str | None = None,
    quiet: bool = False,
    new_code: bool = False,
    stored_code: bool = True,
    trust: bool = False,
    threshold: float | None = None,
) -> dict[str, object]:
    """As `runner predict`. Returns what `--json` prints."""
    from runner.inference.predict import predict

    out, words, new_code = Output(quiet=quiet), as_words(overrides), new_code or not stored_code
    with using_run("predict", run, words, out, weights, new_code, trust) as opened:
        return with_addresses(predict(opened, out, source, output, threshold))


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
    new_code: bool = False,
    stored_code: bool = True,
    trust: bool = False,
    threshold: float | None = None,
) -> dict[str, object]:
    """As `runner export`. Returns what `--json` prints."""
    from runner.inference.exporters import ExportOptions, choose_exporter

    exporter = choose_exporter(ExportOptions(output, format, predictions, raw, adapter, threshold))
    if threshold is not None and not exporter.takes_threshold:
        raise ConfigError("threshold needs raw=True: no other export gives labels.")
    out, words, new_code = Output(quiet=quiet), as_words(overrides), new_code or not stored_code
    with using_run("export", run, words, out, weights, new_code, trust) as opened:
        return with_addresses(exporter.checked_export(opened, out))


def _run(
    work: Callable[[Sequence[str], Output], Result], overrides: Overrides, quiet: bool, trust: bool
) -> Result:
    output = Output(quiet=quiet)
    try:
        with granted(trust), cells_as_module(overrides) as words:
            result = work(words, output)
        if result.exception is None:
            return with_addresses(result)
        if result.error:
            output.error(result.exception)
        raise result.exception
    finally:
        output.close_log()
