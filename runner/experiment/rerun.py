"""runner rerun: a new run from an old one's config and stored code."""

from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from runner.common.files.addresses import with_addresses
from runner.common.secrets import is_credential
from runner.common.status import Status
from runner.common.trees import assign, dotted, escaped, is_within, leaves
from runner.config import Composer, Config
from runner.config.overrides import parse_overrides
from runner.config.sources import ConfigDirs
from runner.display.output import Output
from runner.errors import ConfigError, StoreError, UserError
from runner.experiment import lifecycle
from runner.experiment.provenance import changes, code, environment, record, versions
from runner.experiment.provenance.changes import REPORTING_KEYS, Changes
from runner.experiment.saved import Origin, SavedRun
from runner.results.find import find_run
from runner.store.places import remember
from runner.store.records import Result
from runner.store.run_folder import RunFolder, default_path, new_id


def rerun(
    name: str | Path, overrides: Sequence[str], output: Output, config_dir: ConfigDirs = None
) -> Result:
    """Train the run again. The result's extra key `rerun` compares it with the old run."""
    old = SavedRun.open(find_run(str(name), output.note))
    home, version = versions.home_of(old), versions.at_step(old)
    copy = versions.stored(old, version)
    with output.showing_warnings(), versions.using(old, copy):
        old.make_importable()
        old.check_config()
        output.hide_environment(old.config.environment)
        old.warn_of_damage("result.json", "preprocessing.json", "splits.npz")
        identifier = new_id()
        config, folder = _revised(old, overrides, config_dir, identifier)
        changed = changes.changes_between(old.config.shown, config.shown)
        changed = changes.without(changed, *REPORTING_KEYS)
        warnings = _warnings(old, config, changed)
        output.note(f"Rerunning {old.folder.shown}{' with its stored code' if copy else ''}.")
        if changed:
            output.note(f"Changed:\n{changes.describe(changed)}")
        initial = old.record.get("initial_weights")
        if initial and "init_from" not in changed and Path(initial["file"]).is_file():
            # `init_from=last`, or a sweep, may stand for another run by now.
            config = config.changed({"init_from": escaped(with_addresses(initial["file"]))})
        if not home.samefile(Path.cwd()):
            config = _with_absolute_paths(config, list(changed))
        sources = code.importable(version["files"], [copy.folder]) if version and copy else {}
        origin = Origin(old.record, old.folder.shown, list(changed), warnings, sources)
        place = identifier, folder
        with chdir(home):  # The user's code may open files by relative paths.
            result = lifecycle.train(old.reachable(config), output, origin=origin, place=place)
    remember(folder.path)
    with suppress(StoreError, KeyError):  # Building the run may have added warnings.
        warnings = folder.read_record()["rerun"]["doubts"]
    same = _same_weights(old.folder, folder) if result.status.is_done else None
    for name, each in ((old.folder.shown, old.result()), ("the rerun", result)):
        rows = getattr(each, "passes", {}).get("training")
        if rows and same is False:
            cause = f"Memory ran out in {name}, whose smaller passes round and draw differently."
            warnings = [*warnings, f"{cause} Its size was trainer.micro_batch={rows}."]
            output.warn(warnings[-1])
    if same is False:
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
    if folder.shown == old.folder.address or folder.path.resolve() == old.folder.path.resolve():
        raise ConfigError("A rerun is a new run. Give it another run.dir, or leave that out.")
    kept = [word for word in old.record["overrides"] if not word.lstrip("+").startswith("run.dir=")]
    return replace(config, overrides=[*kept, *overrides]), folder


def _warnings(old: SavedRun, config: Config, changed: Changes) -> list[str]:
    """Why a rerun may not give the same bits, as far as is known before it is built."""
    # A rerun doesn't repeat the changes that were made to the old run when it was resumed.
    found, shown = [], old.folder.shown
    for resume in (each for each in old.record["resumes"] if each["step"]):
        keys = sorted(key for key in resume["changed"] if not is_within(key, *REPORTING_KEYS))
        keys += [key for key in ("device", "threads", "processes") if key in resume]
        if keys:
            found.append(
                f"{shown} was resumed at step {resume['step']:,} with changes to "
                f"{', '.join(keys)}. The rerun has its last settings from the start."
            )
    if len(ran := versions.of_run(old)) > 1 and ran[-1]["step"]:
        found.append(
            f"{shown} was trained by {len(ran)} versions of the code. The rerun has the "
            f"last, in {ran[-1]['folder']}, from the start."
        )
    if (result := old.result()) and (result.status == Status.PRUNED or not result.status.is_done):
        found.append(f"{shown} did not use its budget ({result.status}), but the rerun will.")
    if edits := changes.without(old.edits, *REPORTING_KEYS):
        found.append(f"{old.folder.config} was edited after training: {', '.join(edits)}.")
    keys = environment.changed_keys(config, old.record.get("environment"))
    if keys := [key for key in keys if key not in changed and not is_credential(key)]:
        found.append(f"The environment gives other values than in training: {', '.join(keys)}.")
    if not old.distrust and (change := versions.describe_change(old)):  # Such as a running script.
        found.append(change)
    return found


def _with_absolute_paths(config: Config, changed: list[str]) -> Config:
    """Make overridden paths absolute: they are relative to where the command was typed."""
    config = config.changed({})
    for key, value in leaves(config.tree, in_lists=True):
        may_be_path = key[0] in ("data", "model", "init_from") and isinstance(value, str) and value
        with suppress(OSError, ValueError):
            if may_be_path and is_within(dotted(key), *changed) and Path(str(value)).exists():
                assign(config.tree, key, escaped(str(Path(str(value)).absolute())))
    return config


def _same_weights(old: RunFolder, new: RunFolder) -> bool | None:
    """Whether the runs' last weights are identical. None if either has none."""
    from runner.experiment.provenance.fingerprint import weights_digest

    with suppress(UserError):
        return weights_digest(old.weights("last")) == weights_digest(new.weights("last"))
    return None
