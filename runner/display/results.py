"""The closing table of a run."""

import shlex
from collections.abc import Mapping
from typing import Any

from rich.table import Table

from runner.display.output import Output
from runner.display.tables import settings_table
from runner.display.text import counted, literal, number

STATUS_STYLES = {
    "finished": "green",
    "early_stopped": "green",
    "running": "cyan",
    "pruned": "yellow",
    "interrupted": "yellow",
    "failed": "bold red",
}


def result_table(result: Mapping[str, Any], folder: str, title: str = "Result") -> Table:
    rows: dict[str, Any] = {
        "status": literal(result["status"], STATUS_STYLES.get(result["status"], "")),
        "trained": f"{counted(result['steps'], 'step')}, {counted(result['epochs'], 'epoch')}",
    }
    rows |= {name: number(value) for name, value in result["metrics"].items() if name != "lr"}
    if best := result["best"]:
        rows["best"] = f"{best['metric']} {number(best['value'])} at step {best['step']:,}"
    return settings_table(title, rows | {"folder": folder})


def show_result(output: Output, result: Mapping[str, Any], folder: str) -> None:
    output.show(result_table(result, folder))
    if result["status"] in ("interrupted", "failed"):
        output.note(f"To continue: runner resume {shlex.quote(folder)}")
