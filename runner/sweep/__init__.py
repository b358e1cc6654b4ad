"""Hyperparameter sweeps. `run` and `resume` are the commands as Python functions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.config.overrides import Overrides
    from runner.config.sources import ConfigDirs
    from runner.display.output import Output
    from runner.sweep.state import SweepResult

__all__ = ["resume", "run"]


def run(
    overrides: Overrides = (),
    *,
    config_dir: ConfigDirs = None,
    config_name: str | None = None,
    quiet: bool = False,
    trust: bool = False,
) -> SweepResult:
    """As `runner sweep`. Returns the content of sweep.json, also if trials failed."""
    from runner.display.output import Output
    from runner.experiment.provenance.notebook import cells_as_module
    from runner.experiment.provenance.trust import granted
    from runner.sweep import lifecycle
    from runner.sweep.plan import read_request

    output = Output(quiet=quiet)
    with granted(trust), cells_as_module(overrides) as words:
        request = read_request(words, config_dir, config_name)
        return _shown(lifecycle.start(request, output), output)


def resume(
    sweep: str | Path, overrides: Overrides = (), *, quiet: bool = False, trust: bool = False
) -> SweepResult:
    """As `runner resume`, for a sweep."""
    from runner.display.output import Output
    from runner.experiment.provenance.notebook import cells_as_module
    from runner.experiment.provenance.trust import granted
    from runner.results.find import find_folder
    from runner.sweep import lifecycle

    output = Output(quiet=quiet)
    with granted(trust), cells_as_module(overrides) as words:
        return _shown(lifecycle.resume(find_folder(str(sweep), "records"), words, output), output)


def _shown(result: SweepResult, output: Output) -> SweepResult:
    from runner.common.files.addresses import with_addresses
    from runner.display.sweeps import show_leaderboard

    show_leaderboard(output, result.record)
    if result.exception is not None:
        raise result.exception
    return with_addresses(result)
