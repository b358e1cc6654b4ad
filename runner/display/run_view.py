"""`runner show`: one run or sweep in the terminal, as it stands or followed live."""

import shlex
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from runner.common.status import Status
from runner.common.words import counted
from runner.display.artefacts import render_artefact
from runner.display.board import STATUS_STYLES, settings_table
from runner.display.graph import render_graph
from runner.display.output import Output
from runner.display.plots import Plots, first_panels, run_panels
from runner.display.results import result_table, show_gain, show_how_to_continue
from runner.display.scores import heading, score
from runner.display.sweeps import leaderboards, show_outcome
from runner.display.text import age, literal, number, one_line
from runner.errors import UserError
from runner.results.compare import label_of
from runner.results.curves import Curves, saved_points
from runner.results.entries import SHORT_DIGEST, RunEntry, RunOrSweep, SweepEntry
from runner.results.metrics import in_order, to_plot
from runner.store.metrics import finite
from runner.store.timing import loading_advice


def show_run(
    output: Output, run: RunEntry, curves: Curves, patterns: Sequence[str], depth: int
) -> None:
    """Print one run. `patterns` choose the curves, and `depth` limits the layer tree."""
    curves = curves | saved_points(run) if patterns else curves
    panels = run_panels(curves, to_plot({run.name: curves}, run.monitored, patterns))
    panels = panels if patterns else first_panels(panels)
    _show_heading(output, run)
    if run.overrides:
        output.line(one_line(f"Overrides: {shlex.join(run.overrides)}"))
    trained = run.result
    trained.metrics = {k: v for k, v in run.metrics.items() if k not in run.saved_metrics}
    output.show(result_table(trained, str(run.path)))
    for name, saved in run.saved.items():
        rows = {"data": saved["data"], "weights": saved["weights"]}
        values = {f"{name}/{key}": finite(value) for key, value in saved["metrics"].items()}
        rows |= {heading(key): score(key, value) for key, value in values.items()}
        output.show(settings_table("Saved evaluation", rows))
    show_gain(output, trained, {run.monitored: run.direction(run.monitored)})
    if advice := loading_advice(run.timing):
        output.note(advice)
    if run.error:
        output.line(Text.assemble(("It failed with: ", "bold red"), literal(run.error)))
    if panels:
        output.show(Plots(panels))
        drawn = {each.label for series in panels.values() for each in series}
        if not patterns and (rest := [name for name in in_order(curves) if name not in drawn]):
            output.line(Text(one_line(f"Also, with --metric: {', '.join(rest[:20])}"), "dim"))
    for name, artefact in run.read_artefacts().items():
        with run.noting_damage(f"artefacts/{name}.json"):
            folder = run.path if "history" in artefact else None
            output.show(render_artefact(name, artefact, folder))
    if graph := run.read_graph():
        with run.noting_damage("graph.json"):
            output.show(render_graph(graph, depth))
    _show_next_step(output, run)


def show_sweep(output: Output, sweep: SweepEntry, top: int | None) -> None:
    _show_heading(output, sweep)
    if record := sweep.current_record():
        with sweep.noting_damage("sweep.json"):
            show_outcome(output, record, top)
    for line in _running_trials(sweep):
        output.line(line)
    if sweep.notes:
        output.note(f"To list its trials: runner ls {shlex.quote(str(sweep.path))}")
    _show_next_step(output, sweep)


def _heading(entry: RunOrSweep) -> Text:
    began = f"{datetime.fromtimestamp(entry.created):%Y-%m-%d %H:%M}"
    about = f"  {entry.id}  started {began}, {age(time.time() - entry.created)} ago"
    if resumes := len(entry.resumed):
        about += f", resumed {'once' if resumes == 1 else f'{resumes} times'}"
    status = (f"  {entry.status}", STATUS_STYLES[entry.status])
    return Text.assemble((one_line(entry.name), "bold"), status, (one_line(about), "dim"))


def _show_heading(output: Output, entry: RunOrSweep) -> None:
    output.line(_heading(entry))
    if entry.tags:
        output.line(one_line(f"Tags: {', '.join(entry.tags)}"))
    if entry.note:
        output.line("Note: " + entry.note.replace("\n", "\n      "))
    if entry.allowed:
        output.line(Text(one_line(f"Allowed: {', '.join(entry.allowed)}"), "yellow"))
    for use, rows in entry.passes.items():
        output.line(
            one_line(f"Memory ran out, so {use} went on in passes of {counted(rows, 'row')}.")
        )
    versions = entry.code_versions
    if len(versions) == 1 and versions[0]["files"]:
        output.line(one_line(f"Code: {versions[0]['digest'][:SHORT_DIGEST]}"))
    elif len(versions) > 1:
        output.line(Text(f"Trained by {len(versions)} versions of code:", "yellow"))
        for before, version in zip([versions[0], *versions], versions, strict=False):
            old, new = before["files"], version["files"]
            differ = ", ".join(sorted(name for name in old | new if old.get(name) != new.get(name)))
            line = f"  {version['digest'][:SHORT_DIGEST]} from step {version['step']:,}"
            line += f", in {version['folder']}" + (f"; differs in {differ}" if differ else "")
            output.line(one_line(line))


def _show_next_step(output: Output, entry: RunOrSweep) -> None:
    show_how_to_continue(output, entry.status, str(entry.path))
    if entry.status is Status.RUNNING:
        output.note(f"To watch it: runner show --follow {shlex.quote(str(entry.path))}")


def follow(
    output: Output, states: Iterable[tuple[RunOrSweep, Curves]], patterns: Sequence[str]
) -> None:
    """On a terminal each state is drawn in place. Elsewhere each change gets a line."""
    previous = None
    with Live(console=output.console, transient=True, auto_refresh=False) as live:
        for entry, curves in states:
            line = _progress_line(entry)
            if output.is_live:
                live.update(_live_view(output, entry, curves, patterns), refresh=True)
            elif line != previous:
                output.line(line)
            previous = line


def _progress_line(entry: RunOrSweep) -> str:
    if isinstance(entry, SweepEntry):
        parts = [f"{entry.trials_done} of {entry.trial_count} trials done"]
    else:
        total = entry.settings.get("facts.total_steps")
        parts = [f"step {entry.steps:,}" + (f"/{number(total)}" if total else "")]
        names = in_order(entry.metrics, entry.monitored)[:3]
        parts += [f"{name} {number(entry.metrics[name])}" for name in names]
    if entry.best:
        parts.append(f"best {entry.best['metric']} {number(entry.best['value'])}")
    return one_line(", ".join(parts))


def _running_trials(sweep: SweepEntry) -> list[str]:
    return [f"Running: {label_of(run)}, {_progress_line(run)}" for run in sweep.running.values()]


def _live_view(output: Output, entry: RunOrSweep, curves: Curves, patterns: Sequence[str]) -> Group:
    parts: list[RenderableType] = [_heading(entry), Text(_progress_line(entry))]
    room = output.console.height - 5
    if isinstance(entry, RunEntry):
        with suppress(UserError):  # The metric that was asked for may be yet to come.
            names = to_plot({entry.name: curves}, entry.monitored, patterns)
            panels = first_panels(run_panels(curves, names), 2)
            rows = 1 if output.console.width >= 98 else max(1, len(panels))
            parts.append(Plots(panels, height=max(6, min(18, room // rows - 1))))
    elif record := entry.current_record():
        with entry.noting_damage("sweep.json"):
            parts += leaderboards(record, max(3, room - 6 - len(entry.running)))[:1]
        parts += map(Text, _running_trials(entry))
    return Group(*parts, Text("Ctrl-C stops watching; the run goes on.", "dim"))
