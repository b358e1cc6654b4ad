"""Starting and continuing sweeps."""

import math
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.signals import Interrupted, Signals
from runner.common.trees import is_within
from runner.config.instantiate import Builder, make_importable
from runner.display.output import Output
from runner.display.sweep_progress import SweepProgress
from runner.errors import ConfigError
from runner.experiment import changes, provenance
from runner.store.places import remember
from runner.store.run_folder import default_path, new_id
from runner.sweep import checks
from runner.sweep.coordinator import Coordinator
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers import Launcher, Local
from runner.sweep.launchers.base import Needs
from runner.sweep.ledger import OVER, Ledger, SweepResult, new_record
from runner.sweep.plan import LAUNCH_KEYS, Plan, Request

_MOST_CHECKED = 500
"""Of a grid's points. Beyond these, only each value is checked, not each combination."""


def start(request: Request, output: Output, debug: bool = False) -> SweepResult:
    """Start a sweep, or continue the one in `sweep.dir`. A mistake raises, and changes nothing."""
    now = datetime.now().astimezone()
    with ExitStack() as held:
        signals = held.enter_context(Signals())
        plan = Plan(request, now)
        name, identifier = _name(plan), new_id()
        path = plan.folder or default_path("runs", name, identifier)
        folder = held.enter_context(SweepFolder(path))
        remember(folder.path)
        if is_old := folder.is_sweep:
            record = folder.read()
            plan = Plan(request, _moment(record))
            _refuse_changes(Plan(_request(record), _moment(record), folder.conf), plan, folder)
        else:
            record = new_record(folder, identifier, name, now)
        try:
            return _carry_out(plan, Ledger(folder, record), output, signals, debug)
        except ConfigError:
            if not is_old and all(trial["status"] == "pending" for trial in record["trials"]):
                folder.record.unlink(missing_ok=True)  # The launcher refused the first trial.
            raise


def resume(
    path: str | Path, words: Sequence[str], output: Output, debug: bool = False
) -> SweepResult:
    with ExitStack() as held:
        signals = held.enter_context(Signals())
        folder = held.enter_context(SweepFolder(path))
        record, more = folder.read(), Request.of(words)
        held.enter_context(chdir(folder.find_workdir(record["workdir"])))
        make_importable(*sorted(folder.path.glob("*/code"))[:1])
        request = _request(record)
        plan = Plan(request, _moment(record), folder.conf)
        if words:
            overrides = [*_not_replaced(request.overrides, more.overrides), *more.overrides]
            request = replace(request, overrides=overrides, space=more.space or request.space)
            plan, earlier = Plan(request, _moment(record), folder.conf), plan
            _refuse_changes(earlier, plan, folder)
        return _carry_out(plan, Ledger(folder, record), output, signals, debug)


def preview(request: Request) -> SweepResult:
    """The trials that the sweep would run, checked as far as they can be. Nothing is written."""
    now = datetime.now().astimezone()
    plan = Plan(request, now)
    folder = SweepFolder(plan.folder or "runs")
    ledger = Ledger(folder, new_record(folder, None, _name(plan), now))
    _list_grid(plan, ledger)
    launcher = _launcher(plan)
    try:
        launcher.rehearse(_check(plan, ledger))
    finally:
        launcher.close()
    if plan.options["sampler"] != "grid":
        from runner.sweep.search import Search

        search = Search(plan.space, plan.options, "min", [], None)
        for number in range(search.foreseeable):
            if (point := search.ask(number, ledger.known)) is not None:
                ledger.add_repeats(ledger.add_setting(point), plan.repeats(point), plan.words)
    for row in (ledger.content, *ledger.trials):
        row["dir"] = None
    return SweepResult(ledger.content, status="pending")


def _carry_out(
    plan: Plan, ledger: Ledger, output: Output, signals: Signals, debug: bool
) -> SweepResult:
    folder, content, options = ledger.folder, ledger.content, plan.options
    output.hide = plan.hide
    _list_grid(plan, ledger)
    ledger.reopen()
    launcher = _launcher(plan)
    try:
        signal = 0
        if count := _trials_left(plan, ledger):
            needs = replace(_check(plan, ledger), count=count)
            launcher.rehearse(needs)
            place = launcher.open(folder, needs)
            ledger.reopen()  # Trials of the last sitting may have ended only now.
            _keep(plan, ledger, needs)
            search = None
            if options["sampler"] != "grid" or options["pruner"]:
                from runner.sweep.search import Search

                search = Search(
                    plan.space, options, content["mode"], ledger.settings, folder.journal
                )
            with SweepProgress(output, content, count) as progress:
                progress.begin(folder.shown, launcher.jobs, place)
                coordinator = Coordinator(plan, ledger, launcher, search, progress, debug)
                signals.deliver = lambda number: setattr(coordinator, "signal", number)
                coordinator.run()
            signal = coordinator.signal
        else:
            output.note(f"{folder.shown} has no trials left to run.")
            content["status"] = "finished"
            ledger.save(plan.command, durable=True)
    finally:
        launcher.close()
    result = SweepResult(content)
    result.exception = Interrupted(signal) if signal else None
    return result


def _name(plan: Plan) -> str:
    if plan.config["run.name"] is None and {"model", "data", "experiment"} & set(plan.space.keys):
        fixed = (plan.config.label(g) for g in ("model", "data") if g not in plan.space.keys)
        return "-".join([*fixed, "sweep"])
    name = provenance.name_of(plan.config)
    return name if plan.config["run.name"] else f"{name}-sweep"


def _request(record: dict[str, Any]) -> Request:
    return Request(**record["request"])


def _moment(record: dict[str, Any]) -> datetime:
    return datetime.fromisoformat(record["created"])


def _not_replaced(old: list[str], new: list[str]) -> list[str]:
    """Choosing another launcher takes the keys of the former one with it."""
    if not any(word.startswith("launcher=") and word not in old for word in new):
        return old
    return [word for word in old if not word.lstrip("+").startswith("launcher")]


def _refuse_changes(old: Plan, new: Plan, folder: SweepFolder) -> None:
    """More trials may be asked for, but they must compare with those that are there."""
    advice = (
        "A sweep can take more values for the keys that it varies, more sweep.seeds, and other "
        "sweep or launcher settings. For anything else, choose another sweep.dir, or change one "
        f"trial with: runner resume {shlex.quote(str(Path(folder.shown, '000')))} KEY=VALUE"
    )
    if set(old.space.keys) != set(new.space.keys):
        was, now = (", ".join(plan.space.keys) or "nothing" for plan in (old, new))
        raise ConfigError(f"{folder.shown} holds a sweep over {was}, not over {now}.\n{advice}")
    different: changes.Changes = {}
    for point in old.space.examples():
        different |= changes.changes_between(old.compose(point).shown, new.compose(point).shown)
    different = {
        key: change
        for key, change in different.items()
        if key == "sweep.folds" or not is_within(key, *LAUNCH_KEYS)
    }
    if different:
        raise ConfigError(
            f"{folder.shown} holds a sweep with another config:\n"
            f"{changes.describe(different)}\n{advice}"
        )


def _list_grid(plan: Plan, ledger: Ledger) -> None:
    """Add the trials that the plan has and the ledger lacks."""
    if plan.options["seeds"] * plan.options["folds"] > 1:
        for setting in ledger.settings:
            ledger.add_repeats(setting, plan.repeats(plan.parse(setting["overrides"])), plan.words)
    for point in plan.grid() if plan.options["sampler"] == "grid" else ():
        if not ledger.knows(point):
            ledger.add_repeats(ledger.add_setting(point), plan.repeats(point), plan.words)


def _trials_left(plan: Plan, ledger: Ledger) -> float:
    options = plan.options
    waiting = [trial for trial in ledger.trials if trial["status"] not in OVER]
    if options["minutes"] and ledger.content["seconds"] >= options["minutes"] * 60:
        return sum(ledger.settings[trial["setting"]]["status"] != "pending" for trial in waiting)
    most = 0 if options["sampler"] == "grid" else options["trials"] or math.inf
    to_draw = max(0, min(most, plan.space.size) - len(ledger.settings))
    return len(waiting) + to_draw * options["seeds"] * options["folds"]


def _check(plan: Plan, ledger: Ledger) -> Needs:
    options = plan.options
    # Told so, torch looks for GPUs without starting CUDA, after which no copy of us could use it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    settings = plan.space.examples()
    points = [(*point, *plan.repeats(point)[0]) for point in settings]
    points += [(*settings[0], *last) for last in plan.repeats(settings[0])[1:][-1:]]
    examples = [(point, plan.compose(point)) for point in points]
    grid = plan.grid()[:_MOST_CHECKED] if options["sampler"] == "grid" else []
    checked = examples + [(point, plan.compose(point)) for point in grid]
    metric, mode = checks.check_configs(checked)
    ledger.content.update(metric=metric, mode=mode, sampler=options["sampler"])
    jobs = None if options["jobs"] == "auto" else options["jobs"]
    learns = options["sampler"] == "tpe" or options["pruner"] is not None
    return Needs(ledger.content["id"], examples, len(ledger.trials) or math.inf, jobs, learns)


def _launcher(plan: Plan) -> Launcher:
    make_importable()
    builder, node = Builder(plan.config), plan.config["launcher"]
    builder.check("launcher", node)
    launcher = builder.build("launcher", node) or Local()
    if not isinstance(launcher, Launcher):
        raise ConfigError("launcher must be local, ray or slurm, as in launcher=ray.")
    return launcher


def _keep(plan: Plan, ledger: Ledger, needs: Needs) -> None:
    """Store all that a resume needs."""
    plan.composer.copy_files(ledger.folder.conf)
    named = repr(
        [
            [config.shown[key] for key in ("model", "data", "task", "init_from")]
            for _, config in needs.examples
        ]
    )
    workdir = ledger.folder.describe_workdir(named)
    ledger.content.update(status="interrupted", request=asdict(plan.request), workdir=workdir)
    ledger.save(plan.command, durable=True)
