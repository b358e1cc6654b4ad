"""runner rerun: a new run from an old one's config and stored code."""

from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from runner.common.trees import assign, dotted, escaped, is_within, leaves
from runner.config import Composer, Config
from runner.config.overrides import parse_overrides
from runner.config.sources import ConfigDirs
from runner.display.output import Output
from runner.errors import ConfigError, StoreError, UserError
from runner.experiment import lifecycle
from runner.experiment.job import Origin
from runner.experiment.provenance import changes, drift, record, versions
from runner.experiment.saved import SavedRun
from runner.results.find import find_run
from runner.store.places import remember
from runner.store.records import Result
from runner.store.run_folder import RunFolder, default_path, new_id


def rerun(
    name: str | Path, overrides: Sequence[str], output: Output, config_dir: ConfigDirs = None
) -> Result:
    """The result has one more key, `rerun`, which says how it compares with the old run."""
    old = SavedRun.open(find_run(str(name), output.note))
    home, identifier = versions.home_of(old), new_id()
    version = None if old.distrust else versions.at_step(old)
    with output.showing_warnings(), versions.using_stored(old, version):
        old.make_importable()
        old.check_config()
        output.hide_environment(old.config.environment)
        old.warn_of_damage("result.json", "preprocessing.json", "splits.npz")
        config, folder = _revised(old, overrides, config_dir, identifier)
        changed = changes.changes_between(old.config.shown, config.shown)
        changed = changes.without(changed, *changes.REPORTING_KEYS)
        warnings = drift.rerun_warnings(old, config, changed)
        output.note(f"Rerunning {old.folder.shown}{' with its stored code' if version else ''}.")
        if changed:
            output.note(f"Changed:\n{changes.describe(changed)}")
        config = _with_old_weights(config, old) if "init_from" not in changed else config
        if not home.samefile(Path.cwd()):
            config = _with_absolute_paths(config, list(changed))
        sources = versions.sources_of(old, version) if version else {}
        origin = Origin(old.record, old.folder.shown, list(changed), warnings, sources)
        with chdir(home):  # The user's code may open files by relative paths.
            result = lifecycle.train_in(folder, identifier, old.reachable(config), output, origin)
    remember(folder.path)
    with suppress(StoreError, KeyError):  # Building the run may have added warnings.
        warnings = folder.read_record()["rerun"]["doubts"]
    if (same := _same_weights(old.folder, folder) if result.status.is_done else None) is False:
        say = output.note if changed or warnings else output.warn
        say(f"The last weights differ from those of {old.folder.shown}.")
    elif same:
        output.note(f"The last weights are the same, bit for bit, as those of {old.folder.shown}.")
    result["rerun"] = {"of": str(old.folder.path), "same_weights": same, "doubts": warnings}
    return result


def _revised(
    old: SavedRun, overrides: Sequence[str], config_dir: ConfigDirs, identifier: str
) -> tuple[Config, RunFolder]:
    """The new run's config and folder."""
    keys = [override.key for override in parse_overrides(overrides)]
    if unused := [key for key in keys if is_within(key, "sweep", "launcher")]:
        raise ConfigError(f"{unused[0]} would have no effect: a rerun is one run, made here.")
    config = replace(old.config, folder=None)
    config = Composer(config_dir).revise(config, overrides) if overrides else config
    if "run.dir" in keys and config.settings.run.dir:
        folder = RunFolder(config.settings.run.dir)
    else:
        folder = RunFolder(default_path("runs", record.name_of(config), identifier))
        place = escaped(str(folder.path)) if config.reads("run.dir") else None
        config = config.changed({"run.dir": place})
    if folder.path.resolve() == old.folder.path.resolve():
        raise ConfigError("A rerun is a new run. Give it another run.dir, or leave that out.")
    kept = [word for word in old.record["overrides"] if not word.lstrip("+").startswith("run.dir=")]
    return replace(config, overrides=[*kept, *overrides]), folder


def _with_old_weights(config: Config, old: SavedRun) -> Config:
    """`init_from=last`, or a sweep, may stand for another run by now."""
    initial = old.record.get("initial_weights")
    if initial and Path(initial["file"]).is_file():
        return config.changed({"init_from": escaped(initial["file"])})
    return config


def _with_absolute_paths(config: Config, changed: list[str]) -> Config:
    """The paths in overrides are meant from where the command was typed."""
    config = config.changed({})
    for key, value in leaves(config.tree, in_lists=True):
        may_be_path = key[0] in ("data", "model", "init_from") and isinstance(value, str) and value
        with suppress(OSError, ValueError):
            if may_be_path and is_within(dotted(key), *changed) and Path(str(value)).exists():
                assign(config.tree, key, escaped(str(Path(str(value)).absolute())))
    return config


def _same_weights(old: RunFolder, new: RunFolder) -> bool | None:
    """None if either run has no weights to compare."""
    from runner.experiment.provenance.fingerprint import weights_digest

    with suppress(UserError):
        return weights_digest(old.weights("last")) == weights_digest(new.weights("last"))
    return None
