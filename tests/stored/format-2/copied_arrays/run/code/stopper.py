import os
import time
from pathlib import Path

import runner


class Stopper(runner.Hook):
    """Holds the run at one step until it is told to stop. Does nothing without STOP_AT."""

    def on_step_end(self, trainer):
        if os.environ.get("STOP_AT") == f"{trainer.run.folder.name}:{trainer.counter.step}":
            Path("waiting").touch()
            while not trainer.signal:
                time.sleep(0.01)
