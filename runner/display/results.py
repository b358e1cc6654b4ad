"""The closing table of a run."""

from rich.table import Table

from runner.common.status import Status
from runner.common.words import argument, counted
from runner.display.board import settings_table
from runner.display.output import Output
from runner.display.text import literal, number
from runner.results.best_metrics import best_metrics
from runner.results.late_progress import late_progress
from runner.results.metric_names import is_rate
from runner.store.records import KeptWeights, Result

STATUS_STYLES = {
    Status.FINISHED: "green",
    Status.EARLY_STOPPED: "green",
    Status.RUNNING: "cyan",
    Status.PRUNED: "yellow",
    Status.INTERRUPTED: "yellow",
    Status.FAILED: "bold red",
    Status.DAMAGED: "red",
    Status.PENDING: "dim",
    Status.SKIPPED: "dim",
}


def kept_text(kept: KeptWeights) -> str:
    return f"{number(kept['value'])} at step {kept['step']:,}: {kept['file']}"


def result_table(result: Result, folder: str) -> Table:
    rows: dict[str, object] = {
        "status": literal(result.status, STATUS_STYLES[result.status]),
        "trained": counted(result.steps, "step")
        + (f", {counted(result.epochs, 'epoch')}" if result.epochs else ""),
    }
    last = {name: number(value) for name, value in result.metrics.items() if not is_rate(name)}
    best = result.best
    if best:
        rows["best"] = f"{best['metric']} {number(best['value'])} at step {best['step']:,}"
    if best and best["step"] != result.steps:
        rows["best"] = f"{rows['best']}; predict and export use these weights"
        at_best = {name: number(value) for name, value in best_metrics(result).items()}
        # The best evaluation can be the last one, though training went on after it.
        is_last = all(last.get(name) == value for name, value in at_best.items())
        said = at_best.keys() if is_last else {name for name in last if name.startswith("test/")}
        rows |= at_best
        last = {f"last {name}": value for name, value in last.items() if name not in said}
    rows |= last
    for place, kept in enumerate(result.best_weights, 1):
        rows[f"weights {place}"] = kept_text(kept)
    return settings_table("Result", rows | {"folder": folder})


def show_result(output: Output, result: Result, folder: str, unit: str = "steps") -> None:
    """`unit` is that of the run's budget: steps or epochs."""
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
    if status in (Status.INTERRUPTED, Status.FAILED):
        output.note(f"To continue: runner resume {argument(folder)}")
