"""runner clips"""

from collections import Counter
from pathlib import Path

from runner.cli.command import Debug, Json, reporting
from runner.display.board import Board
from runner_audio.reader import find_clips


def clips(folder: Path, as_json: Json = False, debug: Debug = False) -> None:
    with reporting(as_json, debug) as report:
        counts = Counter(file.parent.name for file in find_clips(folder))
        report.output.show(Board(["class", "clips"], list(counts.items())))
        report.document({"clips": counts})
