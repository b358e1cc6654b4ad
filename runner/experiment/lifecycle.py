"""Starting and continuing runs. What can be refused without importing torch is refused here."""

from __future__ import annotations

import gc
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from runner.common import findings
from runner.common.failures import summarise
from runner.common.files.addresses import with_addresses
from runner.common.files.atomic import writing
from runner.common.files.json_files import write_json
from runner.common.files.locks import FolderLostError
from runner.common.processes.signals import Signals
from runner.common.secrets import is_credential
from runner.common.status import Status
from runner.common.trees import is_within, lookup
from runner.common.words import argument
from runner.config import Composer, Config, compose
from runner.config.overrides import Overrides
from runner.config.sources import ConfigDirs
from runner.display.output import Output
from runner.display.results import show_gain, show_result
from runner.distributed.environment import find_launcher
from runner.errors import ConfigError, DataError, StoreError, UserError, warn
from runner.experiment import damage, launch
from runner.experiment.damage import DamageError
from runner.experiment.provenance import changes, code, environment, notebook, record, versions
from runner.experiment.provenance.changes import Changes, Unstored
from runner.experiment.saved import Job, Origin, SavedRun
from runner.results.find import find_folder
from runner.store.bucket import fetch_runs
from runner.store.migrations import composed_again, kept_defaults, names_as_in
from runner.store.places import remember
from runner.store.records import Result
from runner.store.run_folder import RunFolder, default_path, new_id
from runner.store.timing import last_timing, loading_advice

if TYPE_CHECKING:
    from runner.distributed.join import JoinedGroup
    from runner.engine.hook import Hook
    from runner.experiment.sharing.request import Sharing


def compose_command(
    overrides: Overrides, config_dir: ConfigDirs = None, config_name: str | None = None
) -> Config:
    """Compose a `train` command's config. If `run.dir` holds an old run, old names still work."""
    return composed_again(
        lambda: compose(overrides, config_dir, config_name), lambda found: found.settings.run.dir
    )


def train(
    config: Config,
    output: Output,
    hooks: Mapping[str, Hook] | None = None,
    data: object = None,
    origin: Origin | None = None,
    place: tuple[str, RunFolder] | None = None,
    sharing: Sharing | None = None,
) -> Result:
    """Start a run, or continue the one in `run.dir` if its config is the same.

    A mistake before the first step raises, and leaves no run behind. Anything later is in the
    result, whose `exception` the caller reports. `place` is the id and the folder, if the caller
    has chosen them. The other arguments are those of a `Job`.
    """
    identifier, folder = place or _new_place(config)

    def plan(held: ExitStack) -> Job | Result:
        held.enter_context(folder)
        if folder.is_run:
            run = _open_for_command(folder, config)
            held.enter_context(names_as_in(run.config.edition))
            return _repeat(run, config, output)
        damage.refuse_remains(folder)
        return _new_job(config, folder, identifier, origin)

    stored = _as_stored(folder) if is_requeued() else None
    requeued = _open_for_command(stored, config) if stored and stored.is_run else None
    with ExitStack() as stack:
        if requeued and not _has_failed(requeued):
            stack.enter_context(_using_own_code(requeued, output))
        return _run(plan, None if origin else config.as_written, output, hooks, data, sharing)


def dry_run(config: Config, output: Output) -> Result:
    """Like `train`, but with one step and a proof of its resume, no trackers, and no run kept."""

    def plan(held: ExitStack) -> Job:
        identifier, real = _new_place(config)
        if (real := _as_stored(real)).is_run:
            run = _open_for_command(real, config)
            held.enter_context(names_as_in(run.config.edition))
            _refuse_other_config(run, config)
        elif not real.address:
            real.check_usable()
        scratch = held.enter_context(TemporaryDirectory(prefix="runner-dry-"))
        folder = held.enter_context(RunFolder(Path(scratch, "run")))
        folder.shown = "Dry run"
        return replace(_new_job(config, folder, identifier, None), is_dry=True)

    result = _run(plan, config.as_written, output)
    if result.exception is not None:
        raise result.exception
    output.note("The config, the data and one step work. No run was kept.")
    result.dir, result.status = None, Status.FINISHED
    return result


def resume(
    name: str | Path | RunFolder,
    overrides: Sequence[str],
    output: Output,
    composer: Composer | None = None,
    hooks: Mapping[str, Hook] | None = None,
    stored_code: bool = False,
    new_code: bool = False,
    data: object = None,
    sharing: Sharing | None = None,
) -> Result:
    refuse_both_codes(stored_code, new_code)

    def plan(held: ExitStack) -> Job | Result:
        folder = name
        if not isinstance(folder, RunFolder):
            folder = RunFolder(SavedRun.read(find_folder(str(name), "records")).folder.shown)
        run = SavedRun.open(held.enter_context(folder))
        held.enter_context(names_as_in(run.config.edition))
        run.check_config()
        stored = run.config
        run.config = (composer or Composer()).revise(stored, overrides) if overrides else stored
        changed = changes.changes_between(stored.shown, run.config.shown)
        if launch_keys := [key for key in changed if is_within(key, *changes.LAUNCH_KEYS)]:
            raise ConfigError(f"{', '.join(launch_keys)} can't change when a run is resumed.")
        return _continue(run, changed, output, new_code, overrides)

    with ExitStack() as stack:
        if stored_code or (is_requeued() and not new_code and not _has_failed(SavedRun.open(name))):
            stack.enter_context(_using_own_code(SavedRun.open(name), output))
        shown = name.shown if isinstance(name, RunFolder) else str(name)
        return _run(plan, [shown, *overrides], output, hooks, data, sharing)


def is_requeued() -> bool:
    """Whether Slurm is repeating the command. The job then goes on with the code it began with."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def refuse_both_codes(stored_code: bool, new_code: bool) -> None:
    if stored_code and new_code:
        raise ConfigError("Give only one of --stored-code and --new-code.")


def _open_for_command(folder: RunFolder, config: Config) -> SavedRun:
    """Open the run, trusting code that `config` names too: another node may lack the trust list."""
    run = SavedRun.read(folder)
    run.require_trust(own_config=config)
    return run


def _as_stored(folder: RunFolder) -> RunFolder:
    """The folder, for reading without its lock. A bucket's is fetched."""
    return RunFolder(fetch_runs([folder.path], "files")[0]) if folder.address else folder


def _new_place(config: Config) -> tuple[str, RunFolder]:
    """A new id, and the folder in which a run with that id would be."""
    identifier = new_id()
    default = default_path("runs", record.name_of(config), identifier)
    return identifier, RunFolder(config.settings.run.dir or default)


def _has_failed(run: SavedRun) -> bool:
    return (result := run.result()) is not None and result.status == Status.FAILED


def _using_own_code(run: SavedRun, output: Output) -> AbstractContextManager[None]:
    if not run.distrust and (change := versions.describe_change(run)):
        output.note(f"{change} The run goes on with that copy.")
    return versions.using(run, versions.stored(run, versions.at_step(run)))


def _new_job(config: Config, folder: RunFolder, identifier: str, origin: Origin | None) -> Job:
    notebook.refuse_cells(config)
    needs_folder = config.in_folder or config.settings.callbacks  # A callback's setup may ask.
    placed = replace(config, folder=folder.path) if needs_folder else config
    run = SavedRun(folder, placed, record.new_record(config, identifier))
    is_private = "run.name" in environment.keys_from_environment(config)
    if is_private and config.follows("run.dir", ["run.name"]):
        warn("run.dir puts run.name, which is from the environment, into the folder's name.")
    write_json(folder.result, Result.empty(str(folder.path), Status.INTERRUPTED), durable=False)
    if origin:  # Store the rerun's code now: after a failed start, the working folder lacks it.
        code.write_sources(folder.code, origin.sources)
        run.record["rerun"] = {"of": origin.record["id"], "doubts": list(origin.warnings)}
    run.write()
    folder.upload(is_patient=False)  # A bucket that can't be written to is best known now.
    return Job(run, is_new=True, origin=origin)


def _repeat(run: SavedRun, config: Config, output: Output) -> Job | Result:
    """Continue the run that this same command started, as when a cluster job is requeued."""
    run.check_config()
    _refuse_other_config(run, config)
    given = {key: lookup(config.tree, key) for key in changes.LABELS if lookup(config.tree, key)}
    if (result := run.result()) and result.status.is_done:
        _refuse_stale_result(run)
    stored, run.config = run.config, run.config.changed(given)
    changed = changes.changes_between(stored.shown, run.config.shown)
    return _continue(run, changed, output, new_code=False, overrides=())


def _refuse_stale_result(run: SavedRun) -> None:
    """Raise if the code, data or initial weights have changed since the run finished."""
    from runner.experiment.provenance import same_data

    advice = "Its result is from before. To train anew, choose another run.dir."
    if change := versions.describe_change(run):
        raise ConfigError(f"{change} {advice}")
    if changed := same_data.changed_input(run):
        raise DataError(f"{changed} changed since {run.folder.shown} was trained. {advice}")


def _refuse_other_config(run: SavedRun, config: Config) -> None:
    kept = kept_defaults(config.tree, run.config.tree, run.config.edition)
    config = config.repeating(run.config).with_defaults(kept)
    stored, asked = (c.without_facts().shown for c in (run.config, config))
    different = changes.changes_between(stored, asked)
    if different := changes.without(_environment_changes(run) | different, *changes.NO_WORK):
        raise ConfigError(
            f"{run.folder.shown} holds a run with another config:\n{changes.describe(different)}\n"
            "Choose another run.dir for a command that differs, or change that run with: "
            f"runner resume {argument(run.folder.shown)} KEY=VALUE"
        )


def _continue(
    run: SavedRun, changed: Changes, output: Output, new_code: bool, overrides: Sequence[str]
) -> Job | Result:
    changed = _with_edits(run, changed)
    run.warn_of_damage("result.json", "preprocessing.json")
    result = run.result()  # Without a result, the checkpoint tells where the run stands.
    was_done = result is not None and result.status.is_done
    changed = _environment_changes(run) | changed
    if result is not None and was_done and not changes.without(changed, *changes.LABELS):
        if changed:
            run.write()
            output.note(f"Changed:\n{changes.describe(changed)}")
        if change := versions.describe_change(run):
            output.note(f"{change} The result is that of the copy.")
        run.warn_of_damage("splits.npz")
        run.folder.upload()
        output.note(f"{run.folder.shown} is already {result.status}; there is nothing to do.")
        _show(output, result, run)
        return result
    if change := versions.describe_change(run):
        if not (new_code or _has_failed(run)) and any(run.folder.checkpoints.glob("[!.]*")):
            raise _choose_code_error(run, change, overrides)
        output.note(f"{change} The run goes on with the new code, and keeps both versions.")
    if find_launcher():  # Other machines get the checkpoint from the bucket.
        run.folder.upload()
    return Job(run, is_new=False, changed=changed, was_done=was_done)


def _with_edits(run: SavedRun, overridden: Changes) -> Changes:
    """Add the edits made to config.yaml by hand. An override may take one back."""
    if edits := changes.without(run.edits, *changes.NO_WORK):
        warn(f"{run.folder.config} was edited: {', '.join(edits)}. That counts as an override.")
    both = {key: (edits.get(key, pair)[0], pair[1]) for key, pair in (edits | overridden).items()}
    return {key: (old, new) for key, (old, new) in both.items() if old != new}


def _environment_changes(run: SavedRun) -> Changes:
    """The values changed by the environment, except machine settings, paths and credentials."""
    keys = environment.changed_keys(run.config, run.record.get("environment"))
    free = (*changes.MACHINE_KEYS, "loader.eval_batch_size", "init_from")
    return {
        key: (lookup(run.config.shown, key), Unstored("another value from the environment"))
        for key in keys
        if not (key in free or changes.is_location(key) or is_credential(key))
    }


def _choose_code_error(run: SavedRun, change: str, overrides: Sequence[str]) -> ConfigError:
    resume = " ".join(["runner resume", argument(run.folder.shown), *map(shlex.quote, overrides)])
    stored = f"{resume} --stored-code{' --trust' if run.distrust else ''}"
    if "__main__.py" in versions.differing(run, versions.at_step(run)):
        stored = "run the script as it was, since --stored-code can't replace a running script"
    return ConfigError(
        f"{change} Choose which code goes on.\n"
        f"  The run's copy: {stored}\n  Today's files: {resume} --new-code\n"
        "In Python, these are stored_code=True and new_code=True."
    )


def _run(
    plan: Callable[[ExitStack], Job | Result],
    asked: object,
    output: Output,
    hooks: Mapping[str, Hook] | None = None,
    data: object = None,
    sharing: Sharing | None = None,
) -> Result:
    """Plan a job, execute it and write its result. All processes must have equal `asked`."""
    with ExitStack() as held, output.showing_warnings():
        signals = held.enter_context(Signals())
        ranks = launch.join_launcher(held, output, signals)
        job = launch.planned_by_first(lambda: plan(held), asked, ranks)
        if isinstance(job, Result):
            return job
        if ranks and not ranks.is_main and job.run.folder.address:
            job = launch.on_this_machine(job, held)
        held.enter_context(names_as_in(job.run.config.edition))
        job = replace(job, hooks=hooks or {}, data=data, sharing=sharing)
        if not job.is_dry:
            remember(job.run.folder.path)
        output.hide_environment(job.run.config.environment)
        try:
            result = launch.execute(job, ranks, output, signals)
            if job.is_dry and result.exception is None:
                _prove_resume(job, result, ranks, output, signals)
        except (Exception, KeyboardInterrupt) as error:
            is_refusal = isinstance(error, UserError | DamageError | KeyboardInterrupt)
            if not job.is_new and (job.was_done or is_refusal):
                raise  # Nothing has been changed.
            so_far = job.run.result() or Result.empty(str(job.run.folder.path), Status.FAILED)
            result = so_far.ended_by(error)
        signals.ignore()  # Only the result is left to write.
        if job.is_dry:
            output.close_log()
        elif ranks is None or ranks.is_main:
            _conclude(job, result, output)
        return result


def _prove_resume(
    job: Job, result: Result, ranks: JoinedGroup | None, output: Output, signals: Signals
) -> None:
    from runner.experiment import proof

    folder, unbroken = job.run.folder, None

    def plan() -> Job | Result:
        nonlocal unbroken
        if ranks and not ranks.launcher.on_loopback:  # The other machines can't read the folder.
            return result
        unbroken = proof.rewind(folder)
        return Job(SavedRun.open(folder), is_new=False, is_dry=True) if unbroken else result

    if isinstance(again := launch.planned_by_first(plan, None, ranks), Job):
        gc.collect()  # The first model must not take the second one's memory.
        error = launch.execute(again, ranks, quiet := Output(quiet=True), signals).exception
        quiet.close_log()
        if error:
            error.add_note("This happened after the dry run was resumed from its first step.")
            raise error
        with findings.gathering(again.run.config.settings.allow, output.note):
            is_exact = again.run.record.get("device") == "cpu"
            if unbroken and proof.compare(unbroken, folder, is_exact):
                how = "bit for bit" if is_exact else "to within rounding"
                output.note(f"Resumed from step 1, the run repeats step 2 {how}.")


def _conclude(job: Job, result: Result, output: Output) -> None:
    """Write and show the result, or discard a new run that was refused before its first step."""
    folder, error = job.run.folder, result.exception
    if job.is_new and isinstance(error, UserError) and not result.steps:
        output.close_log()
        folder.discard()
        raise error
    with suppress(FolderLostError), writing(folder.log):  # The next write reports it.
        output.keep_log(folder.log)
    failure = None if isinstance(error, KeyboardInterrupt) else error
    result.error = None if failure is None else output.hide(summarise(failure))
    try:
        folder.upload(is_patient=failure is None)  # No outcome is told before its files are there.
        write_json(folder.result, with_addresses(result))
        folder.upload(is_patient=failure is None)
    except StoreError as unwritten:
        if failure is None:
            result.ended_by(unwritten).error = str(unwritten)
        if isinstance(unwritten, FolderLostError) or folder.address:
            return  # The closing lines would advise resuming whatever is there now.
    _show(output, result, job.run)


def _show(output: Output, result: Result, run: SavedRun) -> None:
    unit = "epochs" if run.config.settings.trainer.epochs else "steps"
    show_result(output, result, run.folder.shown, unit)
    show_gain(output, result, run.record.get("directions", {}))
    if advice := loading_advice(last_timing(run.folder.timing)):
        output.note(advice)
