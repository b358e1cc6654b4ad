"""How large a sweep may be. Each limit is checked before anything of that size is made."""

from runner.config.settings import SweepSettings
from runner.errors import ConfigError

MAX_TRIALS = 100_000
MAX_VALUES = 10_000
"""Listed values, of all keys together. Each is composed and checked before the first trial."""
MAX_KEYS = 100
MAX_WHOLE = 2**63
"""Optuna draws whole numbers of 64 bits."""
_MOST = {"seeds": 10_000, "folds": 10_000, "jobs": 10_000, "trials": MAX_TRIALS}


def check_options(options: SweepSettings) -> None:
    for name, most in _MOST.items():
        if isinstance(value := getattr(options, name), int) and value > most:
            raise ConfigError(f"sweep.{name} is {value:,}, but can be at most {most:,}.")


def check_trials(settings: int, options: SweepSettings) -> None:
    if (count := settings * options.seeds * options.folds) > MAX_TRIALS:
        raise ConfigError(
            f"That makes {count:,} trials (settings x sweep.seeds x sweep.folds is {settings:,} x "
            f"{options.seeds:,} x {options.folds:,}), but a sweep can have at most {MAX_TRIALS:,}."
        )


def check_values(count: float, source: str) -> None:
    if count > MAX_VALUES:
        raise ConfigError(
            f"{source} gives more than {MAX_VALUES:,} values, which is the most that a sweep can "
            "list. Give fewer, or sample interval(low,high) with sweep.sampler=tpe sweep.trials=20."
        )
