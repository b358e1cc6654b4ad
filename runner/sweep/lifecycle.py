"""Starting and continuing sweeps."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, chdir, closing
from datetime import datetime
from pathlib import Path

from runner.common.files.addresses import address_of
from runner.common.processes.signals import Interrupted, Signals
from runner.common.status import Status
from runner.common.trees import is_within
from runner.common.words import argument
from runner.config.imports import make_importable
from runner.config.instantiate import Builder
from runner.config.resolved import refuse_secrets
from runner.display.output import Output
from runner.display.sweeps import SweepProgress
from runner.errors import ConfigError
from runner.experiment.lifecycle import is_requeued
from runner.experiment.provenance import changes, code, trust
from runner.experiment.provenance import record as run_record
from runner.experiment.provenance.environment import keys_from_environment
from runner.experiment.saved import SavedRun
from runner.store.migrations import composed_again, edition_of, names_as_in
from runner.store.places import remember
from runner.store.run_folder import RunFolder, default_path, new_id, remove
from runner.store.sweep_records import Request, SweepRecord
from runner.sweep import extension
from runner.sweep.agenda import Agenda, trials_left
from runner.sweep.basis import BasisKeeper, Guard, take_accepted
from runner.sweep.checks import check_configs, check_objectives
from runner.sweep.coordinator import Coordinator
from runner.sweep.folder import SweepFolder, digest_of, secrets_in
from runner.sweep.launchers import Launcher, Local
from runner.sweep.launchers.base import Requirements
from runner.sweep.plan import Plan, as_choices, extended, read_request
from runner.sweep.space import parse_sweeps
from runner.sweep.state import SweepResult, SweepState, new_record

_MAX_CHECKED = 500
"""The most combinations of a grid that are checked. Beyond that, each value is checked once."""


def start(request: Request, output: Output, debug: bool = False) -> SweepResult:
    """Start a sweep, or continue the one in `sweep.dir`. A mistake raises, and changes nothing."""
    now = datetime.now().astimezone()
    request, accepted = take_accepted(request)
    with Signals() as signals, ExitStack() as held:
        plan = composed_again(lambda: Plan(request, now), lambda found: found.folder)
        name, identifier = _name(plan), new_id()
        has_name = any(plan.config.follows(key, ["run.name"]) for key in ("sweep.dir", "run.dir"))
        if plan.folder and has_name and "run.name" in keys_from_environment(plan.config):
            output.warn(
                "The sweep's folder is named after run.name, which is from the environment."
            )
        path = plan.folder or default_path("runs", name, identifier)
        folder = held.enter_context(SweepFolder(path))
        remember(folder.path)
        if is_old := folder.is_sweep:
            record = _trusted_record(folder, plan)
            basis = BasisKeeper(folder, record, accepted)
            earlier = _stored_plan(basis, held)
            words = as_choices(request["overrides"], earlier.space.keys, ())
            plan = _plan_as_begun(record, request | {"overrides": words}, None)
            _refuse_changes(earlier, plan, folder)
            if not is_requeued() and (edited := basis.edited_code()):
                keep = f"runner resume {argument(folder.shown)} --stored-code"
                raise ConfigError(
                    f"{edited}\nTo go on with the copy: {keep}\n"
                    "To run all trials anew, choose another sweep.dir."
                )
        else:
            folder.refuse_orphans()
            record = new_record(folder, identifier, name, now)
            basis = BasisKeeper(folder, record, accepted)
        try:
            return _run(SweepState(plan, folder, record), basis, output, signals, debug, is_old)
        except ConfigError:
            if not is_old and all(t["status"] == Status.PENDING for t in record["trials"]):
                remove(folder.record)  # The launcher refused the first trial.
            raise


def resume(
    path: str | Path, words: Sequence[str], output: Output, debug: bool = False
) -> SweepResult:
    with Signals() as signals, SweepFolder(address_of(path) or path) as folder, ExitStack() as held:
        record, (more, accepted) = _trusted_record(folder), take_accepted(read_request(words))
        held.enter_context(chdir(folder.find_workdir(record["workdir"])))
        basis = BasisKeeper(folder, record, accepted)
        plan = earlier = _stored_plan(basis, held)
        typed = parse_sweeps(more["overrides"])
        if typed or more["space"]:
            varied = [*plan.space.keys, *extension.new_keys(plan, typed)]
            plan = _plan_as_begun(record, extended(plan.request, more, varied), folder.conf)
            _refuse_changes(earlier, plan, folder, takes_keys=True)
            extension.label_trials(record, earlier, plan)
        state = SweepState(plan, folder, record)
        extension.repeat_settings(state, earlier, typed)
        for file in record.get("config_files", {}).values():
            if file["copy"] and digest_of(Path(file["source"])) not in (file["digest"], None):
                output.warn(f"{file['source']} has changed. The sweep goes on with its own copy.")
        return _run(state, basis, output, signals, debug)


def _trusted_record(folder: SweepFolder, asked: Plan | None = None) -> SweepRecord:
    """Read sweep.json. Raises if it isn't trusted, and would run code that `asked` would not."""
    record = folder.read()
    content = trust.sweep_content(folder.record, record)
    listed = {folder.conf / str(file["copy"]) for file in record.get("config_files", {}).values()}
    found = [file for file in folder.conf.rglob("*.y*ml") if file.stat().st_size]
    has_configs = bool(found)
    for basis in record.get("bases", ()):
        listed |= {folder.code / basis["code"] / name for name in basis["code_files"]}
        found += trust.python_files(folder.path, folder.code / basis["code"])
    for file in set(found) - listed:
        content |= trust.content_of(file, [(file.name, digest_of(file))])
    if why := trust.distrust_reason(folder.path, folder.shown, record, content):
        is_own = asked is not None and _is_own_project(folder, record, asked)
        if not is_own and (has_configs or not _names_no_code(folder, record)):
            raise trust.refusal(why, ["whatever its files, configs and launcher name"])
        with trust.granted():  # The sweep names no other code, so trust it from now on.
            _trials_of(record)  # Reading the trials records them as trusted.
    return record


def _is_own_project(folder: SweepFolder, record: SweepRecord, asked: Plan) -> bool:
    """Whether this same command began the sweep, elsewhere, with copies of the files here."""
    words = set(asked.request["overrides"])
    for example in asked.space.examples():
        asked.compose(example)  # This reads the config files that the trials use.
        words |= set(asked.train_overrides(example))
    named = set(filter(trust.may_name_code, trust.overrides_of(record)))
    if record["request"] != asked.request or named - words:
        return False
    make_importable()
    own = {b"", *(path.read_bytes() for path in asked.composer.sources.files_read().values())}
    for copy in (*folder.code.glob("*"), *folder.path.glob("[0-9]*/code*")):
        names = [file.relative_to(copy).as_posix() for file in copy.rglob("*.py")]
        own |= set(code.importable(names).values())
    stored = (*trust.python_files(folder.path, folder.path), *folder.conf.rglob("*.y*ml"))
    if not all(file.is_file() and file.read_bytes() in own for file in stored):
        return False
    for trial in record["trials"]:
        if (run := RunFolder(trial["dir"])).is_run:
            SavedRun.read(run).require_trust(own_config=asked.config_of(trial["overrides"]))
    return True


def _names_no_code(folder: SweepFolder, record: SweepRecord) -> bool:
    """Whether the sweep names no code, and would import only from this working folder."""
    request, places = record["request"], [folder.find_workdir(record["workdir"])]
    for run in _trials_of(record):
        run.require_trust()
        places += run.workdirs
    return not (
        any(request[key] for key in ("config_dir", "config_name", "space"))
        or any(map(trust.may_name_code, trust.overrides_of(record)))
        or any(trust.python_files(folder.path, folder.path))
        or any(place.is_dir() and not place.samefile(".") for place in places)
    )


def _trials_of(record: SweepRecord) -> list[SavedRun]:
    folders = (RunFolder(trial["dir"]) for trial in record["trials"])
    return [SavedRun.read(each) for each in folders if each.is_run]


def _stored_plan(basis: BasisKeeper, held: ExitStack) -> Plan:
    """The plan, from the sweep's own copies of the config files and the code."""
    folder, record = basis.folder, basis.record
    held.enter_context(names_as_in(edition_of(record)))
    folder.check_config_files(record.get("config_files", {}))
    basis.use_kept_code(held)
    return _plan_as_begun(record, record["request"], folder.conf)


def _plan_as_begun(record: SweepRecord, request: Request, files: Path | None) -> Plan:
    """A plan with the time and the defaults that the sweep began with."""
    return Plan(request, datetime.fromisoformat(record["created"]), files, edition_of(record))


def preview(request: Request) -> SweepResult:
    """The trials that the sweep would run, checked as far as they can be. Nothing is written."""
    now = datetime.now().astimezone()
    plan = Plan(take_accepted(request)[0], now)
    folder = SweepFolder(plan.folder or "runs")
    state = SweepState(plan, folder, new_record(folder, None, _name(plan), now))
    state.add_planned()
    with ExitStack() as held, closing(_launcher(plan)) as launcher:
        launcher.check(_check(state, len(state.trials) or math.inf, held))
    if plan.options.sampler != "grid":
        Agenda(state).add_first_settings()
    result = SweepResult.of(state.record | {"status": Status.PENDING})
    result.update(dir=None, trials=[{**trial, "dir": None} for trial in result.trials])
    return result


def _run(
    state: SweepState,
    basis: BasisKeeper,
    output: Output,
    signals: Signals,
    debug: bool,
    same_command: bool = False,
) -> SweepResult:
    """Run the trials that are left. With `same_command`, check the inputs even if none is left."""
    folder, record, plan = state.folder, state.record, state.plan
    output.hide_environment(plan.config.environment)
    state.add_planned()
    if edited := basis.edited_code():  # Ask before `reset_unfinished` clears the failures.
        output.warn(edited)
    state.reset_unfinished()
    with ExitStack() as held, closing(_launcher(plan)) as launcher:
        has_objectives = plan.options.objectives or "objectives" in record
        if not ((count := trials_left(state)) or same_command or has_objectives):
            return _nothing_left(state, output)
        needs = _check(state, count, held)
        output.hide_environment(needs.environment)
        examples = [config for _, config in needs.examples]
        held.enter_context(run_record.as_private_as_inputs(examples, folder.path))
        refuse_secrets(secrets_in(plan.composer.sources), plan.config.settings.allow)
        folder.refuse_new_files(record.setdefault("config_files", {}), plan.composer.sources)
        basis.record_or_check(plan, examples, held)
        for config in state.starts.configs():
            basis.check_files(config, with_data=False)
        guard = Guard(state, basis)
        launcher.check(needs)
        guard.check_data(launcher)
        if not count:
            return _nothing_left(state, output)
        place = launcher.open(folder, needs)
        state.reset_unfinished()  # Trials that outlived an earlier command may have ended by now.
        folder.copy_config_files(plan.composer.sources, record["config_files"])
        record["status"], record["request"] = Status.INTERRUPTED, plan.request
        record["workdir"] = folder.describe_workdir(examples)
        state.save(durable=True)
        with SweepProgress(output, record, count, plan.options.budget) as progress:
            progress.begin(folder.shown, launcher.jobs, place)
            coordinator = Coordinator(guard, launcher, Agenda(state), needs, progress, debug)
            coordinator.run(signals)
        for obstacle in coordinator.families.obstacles:
            output.note(f"Some trials couldn't share their common steps, as {obstacle}.")
        if record["status"] == Status.FINISHED and not trials_left(state):
            coordinator.families.tidy()
        if not edited and (edited := basis.edited_code()):
            output.warn(edited)
        result = SweepResult.of(record)
        result.exception = Interrupted(coordinator.signal) if coordinator.signal else None
        return result


def _nothing_left(state: SweepState, output: Output) -> SweepResult:
    output.note(f"{state.folder.shown} has no trials left to run.")
    state.record["status"] = state.end_status
    if state.plan.options.objectives or "verdict" in state.record:  # Later resumes judge alike.
        state.record["request"] = state.plan.request
    state.save(durable=True)
    return SweepResult.of(state.record)


def _name(plan: Plan) -> str:
    config, varied = plan.config, set(plan.space.keys)
    given = config.settings.run.name and "run.name" not in keys_from_environment(config)
    if not given and {"model", "data", "experiment"} & varied:
        fixed = (config.label(group) for group in ("model", "data") if group not in varied)
        return "-".join([*fixed, "sweep"])
    return run_record.name_of(config) + ("" if given else "-sweep")


def _refuse_changes(old: Plan, new: Plan, folder: SweepFolder, takes_keys: bool = False) -> None:
    """Refuse a new plan whose trials would not be comparable with the existing ones."""
    advice = (
        "`runner resume` can give a sweep more values, another key or budget, more sweep.seeds, "
        "and other sweep or launcher settings. If more differs, choose another sweep.dir, or "
        f"change one trial with: runner resume {argument(Path(folder.shown, '000'))} KEY=VALUE"
    )
    added = set(new.space.keys) - set(old.space.keys)
    if set(old.space.keys) - set(new.space.keys) or (added and not takes_keys):
        was, now = (", ".join(plan.space.keys) or "nothing" for plan in (old, new))
        raise ConfigError(f"{folder.shown} holds a sweep over {was}, not over {now}.\n{advice}")
    found: changes.Changes = {}
    for each in old.space.examples():
        first = old.compose(each)
        again = new.compose((*each, *extension.values_had(first, old, new))).repeating(first)
        found |= changes.changes_between(first.shown, again.shown)
    launch = {key for key in found if is_within(key, *changes.LAUNCH_KEYS)} - {"sweep.folds"}
    if found := {key: change for key, change in found.items() if key not in launch | added}:
        listed = changes.describe(found)
        if not changes.without(found, *changes.LABELS):
            advice = "To change a sweep's tags or note, use `runner tag` or `runner note`."
        raise ConfigError(f"{folder.shown} holds a sweep with another config:\n{listed}\n{advice}")


def _check(state: SweepState, count: float, held: ExitStack) -> Requirements:
    """Check the trials' configs, and record what they monitor. `held` keeps scratch folders."""
    plan, record = state.plan, state.record
    # torch then counts GPUs without starting CUDA, which a forked trial could not use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    settings = list(plan.space.examples())
    trials = [(*each, *plan.repeats(each)[0]) for each in settings]
    trials += [(*settings[0], *last) for last in plan.repeats(settings[0])[1:][-1:]]
    for each in settings if plan.options.seeds == "auto" else settings[:1]:
        for repeat in plan.repeats(each, plan.options.most_seeds):  # Some trials are added later.
            state.starts.matched((*each, *repeat))
    trials = [state.starts.matched(each)[0] for each in trials]
    examples = [(t, held.enter_context(plan.compose(t).in_scratch_folder())) for t in trials]
    grid = [(each, plan.compose(each)) for each in plan.grid[:_MAX_CHECKED]]
    record["metric"], record["mode"] = monitored = check_configs(examples + grid)
    state.set_objectives(check_objectives(examples, *monitored))
    record["sampler"] = plan.options.sampler
    count = min(count, math.ceil(plan.options.budget)) if plan.options.budget else count
    return Requirements(record["id"], plan.options, examples, count)


def _launcher(plan: Plan) -> Launcher:
    make_importable()
    builder, node = Builder(plan.config), plan.config.settings.launcher
    builder.check("launcher", node)
    launcher = builder.build("launcher", node) or Local()
    if not isinstance(launcher, Launcher):
        raise ConfigError("launcher must be local, ray or slurm, as in launcher=ray.")
    return launcher
