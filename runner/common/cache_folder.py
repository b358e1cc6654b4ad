"""Where runner keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"
    return Path(os.environ.get("RUNNER_CACHE") or usual).expanduser()
