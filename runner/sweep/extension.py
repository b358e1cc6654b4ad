"""Extending a sweep by a key that it didn't vary, or to another budget."""

from collections.abc import Sequence
from contextlib import suppress

from runner.common.status import Status
from runner.common.trees import ABSENT, lookup, subtree
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.overrides import Override
from runner.config.settings import Settings
from runner.errors import ConfigError
from runner.experiment.provenance.changes import affects_result
from runner.experiment.sharing.request import BUDGET_KEYS
from runner.store.sweep_records import SweepRecord
from runner.sweep import space
from runner.sweep.plan import Plan
from runner.sweep.space import Choices, Combination, Space
from runner.sweep.state import SweepState

_SEARCH_BUDGETS = ("sweep.trials", "sweep.minutes", "sweep.budget")


def new_keys(plan: Plan, typed: Sequence[Override]) -> list[str]:
    """The keys that are given another value. Their trials are added, and replace none."""
    given = (each for each in typed if each.sign != "~" and _may_vary(each.key))
    return [each.key for each in given if each.value != _value_in(plan.config, each.key)]


def _may_vary(key: str) -> bool:
    """A top-level key of the user's own may, as may any that tells trials apart."""
    return affects_result(key) or key.partition(".")[0] not in Settings.model_fields


def values_had(config: Config, old: Plan, new: Plan) -> Combination:
    """What the keys that only `new` varies were in a config of `old`, written as `new` has them."""
    found = []
    for key in (key for key in new.space.keys if key not in old.space.keys):
        value = _value_in(config, key)
        listed = [each for row in new.space.examples() for each in row if each.key == key]
        if value is not ABSENT:
            # Python takes 0 for False.
            alike = (o for o in listed if isinstance(o.value, bool) == isinstance(value, bool))
            equal = (each for each in alike if each.value == value)
            found.append(next(equal, space.override_of(listed[0].sign, key, value)))
    return tuple(found)


def _value_in(config: Config, key: str) -> object:
    """The key's value. An argument that the config leaves out has its function's default."""
    if (value := config.choices.get(key, lookup(config.shown, key))) is not ABSENT:
        return value
    section, _, name = key.rpartition(".")
    with suppress(ConfigError, KeyError):
        target = Builder(config).target(section, subtree(config.values, section))
        default = parameters_of(target)[0][name].default
        if isinstance(default, str | int | float | list | tuple | None):
            return list(default) if isinstance(default, tuple) else default
    return ABSENT


def label_trials(record: SweepRecord, old: Plan, new: Plan) -> None:
    """Have the settings so far stand for the values that they had of the new keys."""
    if set(new.space.keys) == set(old.space.keys):
        return
    record["request"] = new.request
    for setting in record["settings"]:
        had = values_had(old.config_of(setting["overrides"]), old, new)
        setting["overrides"] += map(str, had)
        for row in (setting, *(record["trials"][number] for number in setting["trials"])):
            row["params"] = row["params"] | space.params_of(had)


def repeat_settings(state: SweepState, old: Plan, typed: Sequence[Override]) -> None:
    """Add each setting so far with the new values, unless the command says what else to try.

    A search repeats only the settings that it has finished.
    """
    plan, keys = state.plan, {each.key for each in typed}
    varied, is_grid = keys.intersection(plan.space.keys), plan.options.sampler == "grid"
    if not varied or varied.intersection(old.space.keys) - set(BUDGET_KEYS):
        return
    dimensions = [each for each in plan.space.dimensions if varied.intersection(each.keys)]
    is_listed = all(isinstance(each, Choices) or each.step for each in dimensions)
    if not is_grid and (keys.intersection(_SEARCH_BUDGETS) or not is_listed):
        return
    space.check_trials(len(state.settings) * int(Space(dimensions).size), plan.options)
    rows = list(space.product([each.rows for each in dimensions]))
    repeated = [each for each in state.settings if is_grid or each["status"] == Status.FINISHED]
    for setting in repeated:
        kept = tuple(each for each in plan.parse(setting["overrides"]) if each.key not in varied)
        for combination in (kept + row for row in rows):
            if not (space.identity(combination) in state.known or plan.space.excludes(combination)):
                state.add_setting(combination)
