"""How a run ended: its closing table, and what to do next."""

from collections.abc import Mapping

from rich.table import Table

from runner.common.status import Direction, Status
from runner.common.words import argument, counted, first_few
from runner.display.board import settings_table, status_cell
from runner.display.output import Output
from runner.display.scores import heading, score
from runner.display.text import elapsed, number
from runner.results.metrics import best_metrics, is_rate, late_progress, repeated_names
from runner.store.metrics import finite, read_rows
from runner.store.records import KeptWeights, Result
from runner.store.run_folder import RunFolder
from runner.store.timing import PHASES, Timing, last_timing, loading_advice

_MOST_METRICS = 30


def kept_text(kept: KeptWeights) -> str:
    return f"{number(kept['value'])} at step {kept['step']:,}: {kept['file']}"


def timing_texts(seconds: float | None, timing: Timing | None) -> dict[str, str]:
    """The duration, the samples a second and each phase's share of the time, where recorded."""
    texts = {} if seconds is None else {"time": elapsed(seconds)}
    if timing and (whole := sum(timing[phase] for phase in PHASES)):
        rate = timing["samples_per_second"]
        texts["samples/s"] = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" if rate else "-"
        texts |= {phase: f"{timing[phase] / whole:.0%}" for phase in PHASES}
    return texts


def bottleneck_note(timings: Mapping[str, Timing | None]) -> str | None:
    """Names the runs that waited for their batches, with the advice for the first."""
    advice = {label: loading_advice(timing) for label, timing in timings.items()}
    first, *others = [label for label, text in advice.items() if text] or [""]
    also = f" So it is in {first_few(others)}." if others else ""
    return f"{first}: {advice[first]}{also}" if first else None


def result_table(result: Result, folder: str) -> Table:
    epochs = f", {counted(result.epochs, 'epoch')}" if result.epochs else ""
    trained = counted(result.steps, "step") + epochs
    rows: dict[str, object] = {"status": status_cell(result.status), "trained": trained}
    times = timing_texts(result.seconds, last_timing(RunFolder(result.dir or folder).timing))
    phases = ", ".join(f"{phase} {times.pop(phase)}" for phase in PHASES if phase in times)
    rows |= times | ({"by phase": phases} if phases else {})
    last = {name: score(name, value) for name, value in result.metrics.items() if not is_rate(name)}
    best = result.best
    if best:
        metric = best["metric"]
        rows["best"] = f"{heading(metric)} {score(metric, best['value'])} at step {best['step']:,}"
        if metric == "train/loss":  # The log averages it over other steps than the monitor does.
            last.pop(metric, None)
    if best and best["step"] != result.steps:
        rows["best"] = f"{rows['best']}; predict and export use these weights"
        at_best = {name: score(name, value) for name, value in best_metrics(result).items()}
        # The best evaluation can be the last one, though training went on after it.
        is_last = all(last.get(name) == value for name, value in at_best.items())
        shown = at_best.keys() if is_last else {name for name in last if name.startswith("test/")}
        rows |= at_best
        last = {f"last {name}": value for name, value in last.items() if name not in shown}
    repeated = repeated_names([result.metrics], [best["metric"]] if best else [])
    if len(last) > _MOST_METRICS:  # A module may log a value for each of its layers.
        names = sorted(last, key=lambda name: not any(s in name for s in ("val/", "test/", "loss")))
        more = f"{len(last) - _MOST_METRICS:,} metrics, in result.json"
        last = {name: last[name] for name in names[:_MOST_METRICS]} | {"more": more}
    rows |= last
    rows = {heading(k): v for k, v in rows.items() if k.removeprefix("last ") not in repeated}
    for place, kept in enumerate(result.best_weights, 1):
        rows[f"weights {place}"] = kept_text(kept)
    return settings_table("Result", rows | {"folder": folder})


def show_result(output: Output, result: Result, folder: str, unit: str = "steps") -> None:
    """Print the closing table and next steps. The run's budget is in `unit`: steps or epochs."""
    output.show(result_table(result, folder))
    show_how_to_continue(output, result.status, folder)
    if progress := late_progress(result):
        longer = f"trainer.{unit}={2 * (result.epochs if unit == 'epochs' else result.steps)}"
        output.note(
            f"Still improving: {progress.metric} went from {number(progress.before)} to "
            f"{number(progress.best)} since step {progress.since:,}."
        )
        output.note(f"To train longer: runner resume {argument(folder)} {longer}")


def show_how_to_continue(output: Output, status: Status, folder: str) -> None:
    if status in (Status.INTERRUPTED, Status.PAUSED, Status.FAILED):
        output.note(f"To continue: runner resume {argument(folder)}")


def show_gain(output: Output, result: Result, directions: Mapping[str, Direction | None]) -> None:
    """Say whether training beat the starting weights, if those were evaluated."""
    if not (result.status.is_done and result.dir and (best := result.best)):
        return
    first, metric = next(read_rows(RunFolder(result.dir).metrics), {}), best["metric"]
    before, after = finite(first.get(metric)), best["value"]
    if first.get("step") == 0 and before is not None and after is not None:
        helped = after > before if directions.get(metric) == "max" else after < before
        output.note(
            f"Training {'helped' if helped else 'did not help'}: {metric} was {number(before)} "
            f"before the first step, and {number(after)} at the best step."
        )
