"""`sweep.objectives`: what each finished trial scores on them, and a setting's means."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from runner.common.files.json_files import read_json
from runner.common.status import Direction
from runner.config.settings import Settings
from runner.errors import ConfigError, StoreError, did_you_mean
from runner.store.metrics import finite, row_at
from runner.store.records import Metrics
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import TrialRecord

_SIZES = ("parameters", "macs")
_COSTS: dict[str, Direction] = {"parameters": "min", "macs": "min", "seconds": "min"}


def directions_of(
    settings: Settings, declared: Mapping[str, Direction | None]
) -> dict[str, Direction]:
    """Each objective, and whether min or max is better. `declared` has the metrics' directions."""
    known, found = {**declared, **_COSTS}, dict[str, Direction]()
    for word in settings.sweep.objectives:
        name, stated = word, None
        if word.endswith((":min", ":max")):
            name, stated = word[:-4], word[-3:]
        if name.startswith("test/"):
            raise ConfigError(f"Choosing settings by {name} would spoil the test. Use a val/ one.")
        if name in _SIZES and not settings.hooks.nodes.get("summary"):
            raise ConfigError(f"The objective {name} needs hooks.summary. Don't set that to null.")
        split, _, rest = name.partition("/")
        in_first_set = f"{split}/{rest.partition('/')[2]}"  # val/noisy/loss is like val/loss.
        if not (mode := stated or known.get(name) or known.get(in_first_set)):
            hint = "" if name in known else f"{did_you_mean(name, known)}\n"
            raise ConfigError(
                f"sweep.objectives has {name}, of which no evaluator says whether higher or lower "
                f"is better. {hint}To say so yourself, write {name}:max or {name}:min."
            )
        found[name] = "max" if mode == "max" else "min"
    if len(found) == 1:
        raise ConfigError("sweep.objectives takes two or more. For one, set monitor.metric.")
    return found


def means_of(trials: Sequence[TrialRecord], names: Collection[str]) -> Metrics:
    """The finished trials' mean of each objective. It is None if one of them lacks the value."""
    for trial in trials:
        if missing := [name for name in names if name not in trial.get("objectives", ())]:
            found = _measure(trial)
            trial["objectives"] = trial.get("objectives", {}) | {n: found.get(n) for n in missing}
    means: Metrics = {}
    for name in names:
        values = [value for t in trials if (value := t["objectives"][name]) is not None]
        means[name] = statistics.mean(values) if len(values) == len(trials) else None
    return means


def why_missing(name: str) -> str:
    if name in _SIZES:
        return f"the graph summary couldn't count all {name}"
    return "no step was timed" if name in _COSTS else f"{name} has no value at the best step"


def _measure(trial: TrialRecord) -> Metrics:
    """The trial's costs, and the metrics of its best weights."""
    folder = RunFolder(trial["dir"])
    found: Metrics = {}
    with suppress(StoreError, LookupError, TypeError):
        graph = read_json(folder.graph)
        found["parameters"] = finite(graph["parameters"])
        found["macs"] = None if graph["not_counted"] else finite(graph["macs"])
    with suppress(StoreError, LookupError, TypeError, AttributeError):
        if (result := folder.read_result()).steps == trial["steps"]:  # Else it trained further.
            step = result.best["step"] if result.best else result.steps
            found = row_at(folder.metrics, step) | found | {"seconds": result.seconds}
    return {name: finite(value) for name, value in found.items()}
