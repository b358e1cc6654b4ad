"""Where runner keeps what it can make again."""

import os
from pathlib import Path

from runner.common.files import local_path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"
    return local_path(os.environ.get("RUNNER_CACHE") or usual, "RUNNER_CACHE")
