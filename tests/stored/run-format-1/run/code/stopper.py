import os
import signal

import runner


class Stopper(runner.Hook):
    def on_step_end(self, trainer):
        if str(trainer.counter.step) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGTERM)
