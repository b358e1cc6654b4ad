"""From what a user typed to the folder of a run or sweep."""

from pathlib import Path

from runner.errors import UserError


def find_folder(name: str) -> Path:
    path = Path(name).expanduser()
    if not any((path / marker).is_file() for marker in ("run.json", "sweep.json")):
        raise UserError(f"There is no run at '{name}'. `runner ls` lists the runs here.")
    return path
