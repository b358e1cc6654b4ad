"""The report's section on a run's spectrograms."""

import json

from runner.display.board import Board
from runner.display.sections import ReportedRun, Section


def audio_section(run: ReportedRun) -> Section | None:
    stored = json.loads((run.folder / "preprocessing.json").read_text(encoding="utf-8"))
    if stored["kind"] != "wav":
        return None
    rate, window = stored["settings"]["rate"], stored["settings"]["window"]
    rows = [["highest frequency", f"{rate / 2:g} Hz"], ["resolution", f"{rate / window:g} Hz"]]
    return Section("Spectrograms", [Board(["what", "value"], rows)])
