"""One run or sweep in the terminal, as it stands or as it goes on."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from runner.display.artefacts import render_artefact
from runner.display.graph import render_graph
from runner.display.listing import age, one_line, status_style
from runner.display.output import Output
from runner.display.plots import Plots, in_order, run_panels
from runner.display.results import result_table
from runner.display.sweeps import closing_lines, leaderboard_tables
from runner.display.text import literal, number
from runner.errors import UserError
from runner.results.curves import Curve, CurveReader
from runner.results.entries import Entry, field_of
from runner.results.read import current_sweep, read_entries

_SECONDS_BETWEEN_LOOKS = 0.5


@contextmanager
def unless_damaged(entry: Entry, file: str) -> Iterator[None]:
    """A file that is JSON, but not of the shape that runner wrote, costs only its own part."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        entry.notes.append(f"{entry.path / file} is damaged, so it is left out.")


def monitored_by(entry: Entry) -> str | None:
    return entry.best["metric"] if entry.best else field_of(entry.settings, "monitor.metric", str)


def catch_up(entry: Entry, curves: Mapping[str, Curve]) -> None:
    """A live run's result.json is only as new as its last checkpoint; its metrics are newer."""
    if entry.status != "running" or not curves:
        return
    entry.steps = int(max(curve.steps[-1] for curve in curves.values()))
    entry.metrics = {name: float(curve.values[-1]) for name, curve in curves.items()}
    entry.epochs = int(entry.metrics.pop("epoch", None) or 0)
    metric = monitored_by(entry) or ""
    if metric in curves and metric.startswith("val/") and (mode := entry.direction(metric)):
        steps, values = curves[metric]
        at = values.argmax() if mode == "max" else values.argmin()
        entry.best = {"step": int(steps[at]), "metric": metric, "value": float(values[at])}


def show_run(
    output: Output, entry: Entry, curves: Mapping[str, Curve], patterns: Sequence[str], depth: int
) -> None:
    panels = run_panels(curves, monitored_by(entry), patterns)
    _show_heading(output, entry)
    output.show(result_table(entry.result, str(entry.path)))
    if entry.error:
        output.line(Text.assemble(("It failed with: ", "bold red"), literal(entry.error)))
    if panels:
        output.show(Plots(panels))
        drawn = {each.label for series in panels.values() for each in series}
        if not patterns and (rest := [n for n in in_order(curves, None) if n not in drawn]):
            output.line(Text(one_line(f"Also, with --metric: {', '.join(rest[:20])}"), "dim"))
    for name, artefact in entry.artefacts().items():
        with unless_damaged(entry, f"artefacts/{name}.json"):
            output.show(render_artefact(name, artefact))
    if graph := entry.graph():
        with unless_damaged(entry, "graph.json"):
            output.show(render_graph(graph, depth))
    _show_next_step(output, entry)


def show_sweep(output: Output, entry: Entry, top: int | None) -> None:
    _show_heading(output, entry)
    if sweep := current_sweep(entry):
        with unless_damaged(entry, "sweep.json"):
            for table in leaderboard_tables(sweep, top):
                output.show(table)
            for line in closing_lines(sweep):
                output.line(line)
    if entry.notes:
        output.note(f"To list its trials: runner ls {shlex.quote(str(entry.path))}")
    _show_next_step(output, entry)


def _heading(entry: Entry) -> Text:
    began = f"{datetime.fromtimestamp(entry.created):%Y-%m-%d %H:%M}"
    about = f"  {entry.id}  started {began}, {age(time.time() - entry.created)} ago"
    if resumes := len(field_of(entry.record, "resumes", list, [])):
        about += f", resumed {'once' if resumes == 1 else f'{resumes} times'}"
    status = (f"  {one_line(entry.status)}", status_style(entry.status))
    return Text.assemble((one_line(entry.name), "bold"), status, (one_line(about), "dim"))


def _show_heading(output: Output, entry: Entry) -> None:
    output.line(_heading(entry))
    if overrides := field_of(entry.record, "overrides", list):
        output.line(one_line(f"Overrides: {shlex.join(map(str, overrides))}"))


def _show_next_step(output: Output, entry: Entry) -> None:
    folder = shlex.quote(str(entry.path))
    if entry.status in ("interrupted", "failed"):
        output.note(f"To continue: runner resume {folder}")
    elif entry.status == "running":
        output.note(f"To watch it: runner show --follow {folder}")


def follow(output: Output, entry: Entry, reader: CurveReader, patterns: Sequence[str]) -> Entry:
    """Until it stops: redrawn in place on a terminal, and a line for each change elsewhere."""
    from rich.live import Live

    said = None
    with Live(console=output.console, transient=True, auto_refresh=False) as live:
        while entry.status == "running":
            catch_up(entry, reader.update())
            line = _progress_line(entry)
            if output.is_live:
                live.update(_live_view(output, entry, reader.curves, patterns), refresh=True)
            elif line != said:
                output.line(line)
            said = line
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            [entry] = read_entries([entry.path])
    return entry


def _progress_line(entry: Entry) -> str:
    if entry.kind == "sweep":
        statuses = [str(trial.get("status")) for trial in entry.trials]
        done = sum(status not in ("pending", "interrupted") for status in statuses)
        parts = [f"{done} of {len(statuses)} trials done"]
    else:
        total = field_of(entry.settings, "facts.total_steps", int)
        parts = [f"step {entry.steps:,}" + (f"/{total:,}" if total else "")]
        names = in_order(entry.metrics, monitored_by(entry))[:3]
        parts += [f"{name} {number(entry.metrics[name])}" for name in names]
    if entry.best:
        parts.append(f"best {entry.best['metric']} {number(entry.best['value'])}")
    return one_line(", ".join(parts))


def _live_view(
    output: Output, entry: Entry, curves: Mapping[str, Curve], patterns: Sequence[str]
) -> RenderableType:
    parts: list[Any] = [_heading(entry), Text(_progress_line(entry))]
    room = output.console.height - 5
    if entry.kind == "sweep":
        with unless_damaged(entry, "sweep.json"):
            parts += leaderboard_tables(current_sweep(entry) or {}, max(3, room - 6))[:1]
    else:
        with suppress(UserError):  # The metric that was asked for may be yet to come.
            panels = list(run_panels(curves, monitored_by(entry), patterns).items())[:2]
            rows = 1 if output.console.width >= 98 else max(1, len(panels))
            parts.append(Plots(dict(panels), height=max(6, min(18, room // rows - 1))))
    return Group(*parts, Text("Ctrl-C stops watching; the run goes on.", "dim"))
